from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfmodel import backends, resources
from perfmodel.core.gpu import find_gpu, known_gpus
from perfmodel.core.kernel import Kernel
from perfmodel.physics import FAMILIES, counters, hopper, power
from perfmodel.physics.gemms import Kernels, Problems

H100 = find_gpu("h100")
HOPPER = [backends.resolve(kernel, "bf16", H100) for kernel in backends.get("cutlass").pool()]
OPTIONS = [{"split_k": 4}, {"swap_ab": 1, "pdl": 1}, {"swizzle": 8}, {"raster": "n"}]
KERNELS = {
    "hopper": HOPPER
    + [replace(kernel, **options) for kernel in HOPPER[:56:9] for options in OPTIONS],
    "library": [Kernel("cublas")],
    "tile": [Kernel("triton", 128, 64, 32), Kernel("triton", 16, 256, 64, split_k=4)],
    "tiled": backends.get("tiled").pool(),
}
sizes = st.floats(0, 17).map(lambda power: float(round(2**power)))
families = st.sampled_from(list(FAMILIES))


def estimate(family, m, n, k, gpu=H100):
    p = Problems.of(m, n, k, 1.0, "fp32" if family == "tiled" else "bf16", "tn", gpu)
    return p, FAMILIES[family].estimate(
        p, Kernels.of(KERNELS[family]), gpu, FAMILIES[family].guesses
    )


@given(families, sizes, sizes, sizes)
def test_work_and_traffic_are_never_under_the_least(family, m, n, k):
    p, e = estimate(family, m, n, k)
    assert np.all(e.executed_flop >= p.flop * (1 - 1e-9))
    assert np.all(e.dram_bytes >= (p.a_bytes + p.b_bytes + p.d_bytes) * (1 - 1e-9))
    assert np.all((e.busy_share > 0) & (e.busy_share <= 1 + 1e-9))
    assert all(np.all(np.isfinite(value)) for value in (e.time_us, *e.features.values()))


@given(families, sizes, sizes, sizes)
def test_much_more_work_takes_longer(family, m, n, k):
    # A multiple of 256 keeps the alignment, and stream-K's choice, out of the comparison.
    small, large = (estimate(family, m, n, 256 * k * times)[1].time_us for times in (4, 64))
    assert np.all(large > small)


@given(families, sizes, sizes, sizes)
def test_one_problem_and_many_agree(family, m, n, k):
    arrays = (np.full(len(KERNELS[family]), size) for size in (m, n, k))
    assert estimate(family, *arrays)[1].time_us == pytest.approx(
        estimate(family, m, n, k)[1].time_us
    )


@given(sizes, sizes, sizes)
def test_faster_memory_is_never_slower(m, n, k):
    on_h100, on_h200 = (
        estimate("hopper", m, n, k, gpu)[1].time_us for gpu in (H100, find_gpu("h200"))
    )
    assert np.all(on_h200 <= on_h100)


@given(sizes, sizes, sizes)
def test_power_stays_between_the_base_and_the_limit(m, n, k):
    p, e = estimate("hopper", m, n, k)
    c = {name: constant.guess for name, constant in power.CONSTANTS.items()}
    load = power.load(p, e, e.time_us, H100, c)
    assert np.all((load.power_w > 0.99 * c["base"] * 700) & (load.power_w <= 700))
    assert np.all(load.sustained_us >= e.time_us * c["sustained_ratio"])


@given(sizes, sizes, sizes)
def test_counters_are_physical(m, n, k):
    p, _ = estimate("hopper", m, n, k)
    c = {name: constant.guess for name, constant in counters.CONSTANTS.items()}
    counted, _ = counters.count(p, Kernels.of(HOPPER), H100, c)
    assert np.all(counted.dram_bytes >= p.a_bytes + p.b_bytes)
    assert np.all((counted.l2_hit_rate > 0) & (counted.l2_hit_rate <= 1))


@pytest.mark.parametrize(
    ("m", "cluster_n", "schedule", "slots", "rounds"),
    [
        (11 * 128, 1, "cooperative", 132, 1),
        (11 * 128 + 1, 1, "cooperative", 132, 2),
        (11 * 128, 4, "cooperative", 116, 2),
        (12 * 128, 1, "stream_k", 132, 144 / 132),
        (20 * 128, 1, "stream_k", 132, 2),
    ],
)
def test_waves(m, cluster_n, schedule, slots, rounds):
    p = Problems.of(float(m), 12 * 128.0, 4096.0, 1.0, "bf16", "tn", H100)
    g = hopper.grid(p, Kernels.of([Kernel("cutlass", 128, 128, 64, 1, cluster_n, schedule)]), H100)
    assert (g.slots[0], g.rounds[0]) == (slots, pytest.approx(rounds))


@given(sizes, sizes, sizes)
def test_a_swapped_kernel_has_the_grid_of_the_transposed_problem(m, n, k):
    plain, swapped = (
        hopper.grid(
            Problems.of(*shape, k, 1.0, "bf16", "tn", H100),
            Kernels.of([replace(kernel, swap_ab=swap_ab) for kernel in KERNELS["hopper"]]),
            H100,
        )
        for shape, swap_ab in (((m, n), 0), ((n, m), 1))
    )
    assert np.array_equal(plain.along_m, ~swapped.along_m)
    for name in ("tiles", "rounds", "sharers", "passes"):
        assert np.array_equal(getattr(plain, name), getattr(swapped, name))


@pytest.mark.parametrize(
    ("options", "tiles", "steps", "along_m"),
    [
        ({}, 5 * 9, 10, True),
        ({"split_k": 4}, 4 * 5 * 9, 3, True),
        ({"swizzle": 8}, 8 * 12, 10, True),  # Five rows of tiles allow squares of only four.
        ({"raster": "n"}, 5 * 9, 10, False),
    ],
)
def test_options_change_the_grid(options, tiles, steps, along_m):
    p = Problems.of(5 * 128.0, 9 * 128.0, 640.0, 1.0, "bf16", "tn", H100)
    g = hopper.grid(p, Kernels.of([Kernel("cutlass", 128, 128, 64, **options)]), H100)
    assert (g.tiles[0], g.steps[0], g.along_m[0]) == (tiles, steps, along_m)


def test_stages_are_those_that_the_compiler_chose():
    rows = pd.read_parquet(resources.DATASETS / "h100" / "runtime.parquet").dropna(subset="stages")
    columns = ["tile_m", "tile_n", "tile_k", "cluster_m", "cluster_n", "schedule", "stages"]
    assert {Kernel("cutlass", *row) for row in rows[columns].itertuples(index=False)} == set(HOPPER)


@pytest.mark.parametrize("gpu", known_gpus().values(), ids=list(known_gpus()))
def test_descriptions_have_sources_and_a_plausible_fp32_rate(gpu):
    assert gpu.sources
    lanes = gpu.peak_flops("fp32") / (2 * gpu.sm_count * gpu.clock_mhz * 1e6)
    assert min(abs(lanes / expected - 1) for expected in (64, 128)) < 0.08
