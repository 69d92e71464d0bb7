"""Any tiled kernel that launches one block per tile: CUTLASS 2, Tensile, and imported families."""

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
    soft_max,
)
from perfmodel.physics.memory import dram_bytes

CONSTANTS = {
    "launch_us": Constant(3.5, 0.1, 200),
    "matrix_efficiency": Constant(0.85, 0.05, 1.3),
    # FLOP per operand byte at which a tile reaches half of that efficiency, as a share of the
    # SM's own balance.
    "half_intensity": Constant(0.15, 0.001, 50),
    "step_us": Constant(0.05, 0.001, 5),
    "tile_us": Constant(0.5, 0.01, 50),
    "store_bytes_per_clock": Constant(24, 1, 512),
    "load_bytes_per_clock": Constant(48, 1, 512),
    "dram_efficiency": Constant(0.85, 0.2, 1.2),
    "l2_usable": Constant(0.5, 0.05, 16),
    "split_us": Constant(2.0, 0.05, 50),
    "whole_waves": Constant(0.8, 0.02, 1),
    "overlap": Constant(3.0, 1, 12),
}
_SMEM_BYTES_PER_CLOCK = 128


def blocks_per_sm(p: Problems, k: Kernels, gpu: Gpu) -> Array:
    """Limited by shared memory, by the 256 kB of registers and by 64 warps."""
    smem = k.stages * (k.tile_m + k.tile_n) * k.tile_k * p.in_bytes
    registers = 4 * (k.area + 64 * 32 * k.warps)
    fit = np.minimum(np.minimum(gpu.smem_per_sm_kb * 1024 / smem, 2**18 / registers), 64 / k.warps)
    return np.maximum(np.floor(fit), 1)


def estimate(p: Problems, k: Kernels, gpu: Gpu, c: Constants) -> Estimate:
    tiles_m, tiles_n = np.ceil(p.m / k.tile_m), np.ceil(p.n / k.tile_n)
    tiles = tiles_m * tiles_n * p.batch * k.split_k
    steps = np.ceil(p.k / (k.tile_k * k.split_k))
    resident = blocks_per_sm(p, k, gpu)
    per_sm = tiles / gpu.sm_count
    whole = np.ceil(per_sm)
    # Blocks that share an SM drift apart, which smooths the steps between waves.
    rounds = np.maximum(per_sm + c["whole_waves"] * (whole - per_sm), 1)
    waves = np.ceil(per_sm / resident)

    area = k.area
    step_flop = 2 * area * k.tile_k
    step_bytes = (k.tile_m + k.tile_n) * k.tile_k * p.in_bytes
    sm_rate = p.peak_flop_per_us / gpu.sm_count
    feeding_us = step_bytes / (_SMEM_BYTES_PER_CLOCK * gpu.clock_mhz)
    matrix_step_us = step_flop / sm_rate / c["matrix_efficiency"] + c["half_intensity"] * feeding_us
    compute_us = rounds * steps * matrix_step_us
    store_us = rounds * area * p.out_bytes / (c["store_bytes_per_clock"] * gpu.clock_mhz)
    # Rows past the edge of the matrix are not loaded.
    l2_bytes = p.a_bytes * tiles_n + p.b_bytes * tiles_m + p.d_bytes * (2 * k.split_k - 1)
    l2_us = l2_bytes * rounds / tiles / (c["load_bytes_per_clock"] * gpu.clock_mhz)
    side = np.sqrt(gpu.sm_count * resident * area)
    traffic = dram_bytes(p, side, side, gpu, c["l2_usable"])
    dram_us = traffic / (c["dram_efficiency"] * gpu.dram_gbps * 1e3)
    chain_us = waves * (steps * c["step_us"] + c["tile_us"])
    fixed_us = c["launch_us"] + c["split_us"] * (k.split_k > 1)
    time_us = fixed_us + soft_max(c["overlap"], compute_us + store_us, l2_us, dram_us, chain_us)

    executed = tiles * steps * step_flop
    features = {
        **problem_features(p),
        **{name: getattr(k, name) for name in ("tile_m", "tile_n", "tile_k", "stages", "warps")},
        "split_k": k.split_k,
        "variant": k.variant,
        "area_per_warp": area / k.warps,
        "blocks_per_sm": resident,
        "tiles_per_sm": per_sm,
        "last_wave_share": per_sm / resident - waves + 1,
        "steps": steps,
        "useful_share": p.flop / executed,
        "time_us": time_us,
        "compute_share": compute_us / time_us,
        "store_share": store_us / time_us,
        "l2_share": l2_us / time_us,
        "dram_share": dram_us / time_us,
    }
    return Estimate(
        time_us=time_us,
        terms_us={
            "compute": compute_us + store_us,
            "l2": l2_us,
            "dram": dram_us,
            "latency": fixed_us + chain_us,
        },
        executed_flop=executed,
        smem_bytes=2 * tiles * steps * step_bytes,
        l2_bytes=l2_bytes,
        dram_bytes=traffic,
        tiles=tiles,
        slots=gpu.sm_count * resident,
        busy_share=per_sm / whole,
        occupancy=np.minimum(resident, whole) * k.warps / 64,
        features=features,
    )


FAMILY = Family(CONSTANTS, estimate)
