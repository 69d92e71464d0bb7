"""A vendor library's default. Its kernel is unknown, so this takes the best of typical tiles."""

import numpy as np

from perfmodel.core.gpu import Gpu
from perfmodel.physics.gemms import (
    Array,
    Constant,
    Constants,
    Estimate,
    Family,
    Kernels,
    Problems,
    problem_features,
    rounded_up,
    smaller,
    soft_max,
)
from perfmodel.physics.memory import dram_bytes

CONSTANTS = {
    "launch_us": Constant(3.0, 0.1, 200),
    "matrix_efficiency": Constant(0.85, 0.05, 1.2),
    "load_bytes_per_clock": Constant(48, 1, 1024),
    "store_bytes_per_clock": Constant(24, 0.5, 1024),
    "depth_us": Constant(0.001, 1e-5, 0.1),  # The least time for one element of k.
    "tile_us": Constant(0.3, 0.005, 50),
    "split_us": Constant(2.5, 0.05, 100),
    "whole_waves": Constant(0.6, 0.01, 1),
    "dram_efficiency": Constant(0.88, 0.1, 1.05),
    "dram_write_cost": Constant(1.1, 0.3, 8),
    "l2_usable": Constant(1.0, 0.05, 16),
    "split_sector": Constant(0.3, 0.001, 5),
    # Rows that are not 16-byte aligned rule out the fast kernels and their wide loads.
    "unaligned_matrix": Constant(0.8, 0.001, 20),
    "unaligned_load": Constant(0.5, 0.001, 20),
    "unaligned_depth": Constant(1.0, 0.001, 50),
    "unaligned_us": Constant(1.0, 0.001, 50),
    "overlap": Constant(3.0, 1, 12),
}
_TILES = [
    (8, 64),
    (16, 128),
    (32, 64),
    (32, 256),
    (64, 64),
    (64, 128),
    (64, 256),
    (128, 192),
    (128, 256),
]
_TILES += [(n, m) for m, n in _TILES if m != n] + [(128, 128)]
# Every tile twice: whole, and with k split until the SMs are busy.
_TILE_M, _TILE_N = np.array(_TILES * 2, dtype=np.float64).T
_MAX_SPLIT = np.repeat([1.0, 64.0], len(_TILES))
_AREA = _TILE_M * _TILE_N
_MIN_SPLIT_DEPTH = 256


def _column(value: Array) -> Array:
    return value if isinstance(value, float) else value[:, None]


def _twos(size: Array) -> Array:
    """The largest power of two that divides it."""
    whole = int(size) if isinstance(size, float) else size.astype(np.int64)
    return whole & -whole


def estimate(p: Problems, k: Kernels, gpu: Gpu, c: Constants) -> Estimate:
    common, clock, sms = problem_features(p), gpu.clock_mhz, gpu.sm_count
    inputs = smaller(common["a_alignment"], common["b_alignment"])
    alignment = smaller(inputs, common["d_alignment"])
    unaligned = alignment < 16
    load_cost = (
        1 + c["split_sector"] * (inputs < 32) + c["unaligned_load"] * unaligned * 16 / alignment
    )
    sm_rate = p.peak_flop_per_us / sms * c["matrix_efficiency"]
    multiply_us = 2 * (1 + c["unaligned_matrix"] * unaligned) / sm_rate
    load_us = p.in_bytes * load_cost / (c["load_bytes_per_clock"] * clock)
    write_us = p.out_bytes / (c["store_bytes_per_clock"] * clock)
    depth_us = c["depth_us"] * (1 + c["unaligned_depth"] * unaligned)

    # From here until the choice, the last axis runs over the tiles.
    m, n, depth = _column(p.m), _column(p.n), _column(p.k)
    outputs = np.ceil(m / _TILE_M) * np.ceil(n / _TILE_N) * _column(p.batch)
    split = np.minimum(np.minimum(sms / outputs, depth / _MIN_SPLIT_DEPTH), _MAX_SPLIT)
    split = np.maximum(np.floor(split), 1)
    per_sm = outputs * split / sms
    rounds = np.maximum(per_sm + c["whole_waves"] * (np.ceil(per_sm) - per_sm), 1)
    length = rounds * depth / split
    rows = np.minimum(m, _TILE_M) + np.minimum(n, _TILE_N)
    matrix, loading = length * _AREA * _column(multiply_us), length * rows * _column(load_us)
    waiting = length * _column(depth_us) + rounds * c["tile_us"]
    storing = rounds * _AREA * _column(write_us)
    sm = soft_max(c["overlap"], matrix, loading, waiting, storing)
    best = (sm + (split > 1) * c["split_us"]).argmin(axis=-1)
    choices = np.array([sm, matrix, loading, waiting, storing, per_sm, split, outputs, rows])
    chosen = choices[:, np.arange(len(best)), best] if best.ndim else choices[:, best].tolist()
    sm_us, matrix_us, l2_us, wait_us, store_us, per_sm, split, outputs, rows = chosen
    area = _AREA[best] if best.ndim else _AREA.item(best)

    side = (sms * area) ** 0.5
    traffic = dram_bytes(p, side, side, gpu, c["l2_usable"])
    dram_us = traffic + (c["dram_write_cost"] - 1) * p.d_bytes
    dram_us = dram_us / (c["dram_efficiency"] * gpu.dram_gbps * 1e3)
    fixed_us = c["launch_us"] + c["unaligned_us"] * unaligned + c["split_us"] * (split > 1)
    time_us = fixed_us + soft_max(c["overlap"], sm_us, dram_us)

    terms_us = {"compute": matrix_us, "l2": l2_us, "dram": dram_us, "epilogue": store_us}
    terms_us["latency"] = fixed_us + wait_us
    # The real tile may be another, so the trees also see how common ones would fill the waves.
    tiles_m, tiles_n = rounded_up(p.m / 128), rounded_up(p.n / 128)
    waves_128 = tiles_m * tiles_n * p.batch / sms
    waves_256 = tiles_m * rounded_up(p.n / 256) * p.batch / sms
    executed, flop = 2 * outputs * area * p.k, p.flop
    features = {
        **common,
        **{f"{name}_share": term / time_us for name, term in terms_us.items()},
        **{"time_us": time_us, "area": area, "split": split, "waves": per_sm},
        **{"alignment": alignment, "input_alignment": inputs, "variant": k.variant},
        **{"waves_128": waves_128, "filled_128": waves_128 / rounded_up(waves_128)},
        "filled_256": waves_256 / rounded_up(waves_256),
        **{"filled_m": p.m / (tiles_m * 128), "filled_n": p.n / (tiles_n * 128)},
        "filled_k": p.k / (rounded_up(p.k / 64) * 64),
        **{"shortest_side": smaller(p.m, p.n), "shortest": smaller(smaller(p.m, p.n), p.k)},
        **{"m_to_k": p.m / p.k, "n_to_k": p.n / p.k, "flop": flop},
        "intensity": flop / (common["a_bytes"] + common["b_bytes"] + common["d_bytes"]),
        # Rows a large power of two apart crowd into few memory channels.
        **{"m_twos": _twos(p.m), "n_twos": _twos(p.n), "k_twos": _twos(p.k)},
        # A library may choose its kernel by one matrix of a batch.
        **{"matrix_outputs": p.m * p.n, "matrix_flop": flop / p.batch},
        "depth_per_output": p.k * p.k / (p.m * p.n * p.batch),
        "useful_share": flop / executed,
        "peak_share": flop / p.peak_flop_per_us / time_us,
    }
    loads = outputs * rows * p.k * p.in_bytes
    return Estimate(
        time_us=time_us + 0 * k.variant,  # One for each solution.
        terms_us=terms_us,
        executed_flop=executed,
        smem_bytes=2 * loads,
        l2_bytes=loads + p.d_bytes,
        dram_bytes=traffic,
        tiles=np.nan,
        slots=np.nan,
        busy_share=per_sm / rounded_up(per_sm),
        occupancy=np.nan,
        features=features,
    )


FAMILY = Family(CONSTANTS, estimate)
