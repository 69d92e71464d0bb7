"""Any tiled kernel that launches one block per tile: Triton, CUTLASS 2, Tensile and others."""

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
    most_swizzle,
    problem_features,
    soft_max,
)
from perfmodel.physics.memory import dram_bytes, miss_share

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
# Each of these adds a cost, and 0 switches it off.
_EXTRAS = {
    "load_latency_us": Constant(0.3, 0.001, 5),  # Hidden by the stages in flight.
    "arrival_clocks": Constant(0.005, 1e-5, 1),  # The same, for each byte of a stage.
    "issue_clocks": Constant(3, 0.01, 300),  # For one warp's step.
    "small_matrix": Constant(0.2, 0.001, 10),  # Under 64 rows or 4 warps, there is no wgmma.
    "small_feeding": Constant(0.1, 0.001, 10),
    "spill": Constant(0.5, 0.001, 50),  # Accumulators that do not fit in registers.
    "alone": Constant(0.1, 0.001, 5),  # A block with an SM to itself has nothing to overlap with.
    # Rows that start inside a 32-byte sector. Triton loads these one element at a time.
    "narrow_clocks": Constant(0.01, 1e-5, 5),
    "narrow_crowding": Constant(1e-3, 1e-7, 1),  # Their addresses outgrow the registers.
    "narrow_latency_us": Constant(0.02, 0.0002, 10),
    "narrow_store": Constant(0.2, 0.001, 20),
    "split_line": Constant(0.1, 0.001, 5),
    "read_c": Constant(1, 0.05, 5),  # In DRAM bytes, against writing D.
    "wait_for_c": Constant(0.5, 0.01, 20),
    "empty_blocks": Constant(0.1, 0.001, 1.5),
    "thin_group": Constant(0.3, 0.001, 3),
}
CONSTANTS |= _EXTRAS
_SMEM_BYTES_PER_CLOCK = 128
_MOST_ACCUMULATORS = 224  # Of a thread's 255 registers.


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
    # CUTLASS 2 pads the grid to bands of up to 8 columns. Its empty blocks crowd the rest together.
    band_n = most_swizzle(tiles_n)
    padding = np.ceil(tiles_n / band_n) * band_n / tiles_n
    crowding = (np.ceil(per_sm * padding) - whole) * np.minimum(resident / whole, 1) ** 2
    rounds = rounds + c["empty_blocks"] * crowding

    area = k.area
    step_flop = 2 * area * k.tile_k
    step_bytes = (k.tile_m + k.tile_n) * k.tile_k * p.in_bytes
    sm_rate = p.peak_flop_per_us / gpu.sm_count
    feeding_us = step_bytes / (_SMEM_BYTES_PER_CLOCK * gpu.clock_mhz)
    common, clock = problem_features(p), gpu.clock_mhz
    small = 1.0 * ((k.tile_m < 64) | (k.warps < 4))
    narrow_rows = k.tile_m * (common["a_alignment"] < 32) + k.tile_n * (common["b_alignment"] < 32)
    narrow_bytes = narrow_rows * k.tile_k * p.in_bytes
    matrix_step_us = step_flop / sm_rate / c["matrix_efficiency"] * (1 + c["small_matrix"] * small)
    matrix_step_us = (
        matrix_step_us + (c["half_intensity"] + c["small_feeding"] * small) * feeding_us
    )
    narrow_load = narrow_bytes / (32 * p.in_bytes * k.warps)  # Elements for each thread.
    narrow_clocks = c["narrow_clocks"] * (1 + c["narrow_crowding"] * narrow_load**2)
    issue_us = (c["issue_clocks"] * k.warps + narrow_clocks * narrow_bytes) / clock
    spilled = area > 32 * _MOST_ACCUMULATORS * k.warps
    slowdown = (1 + c["spill"] * spilled) * (1 + c["alone"] / np.minimum(resident, whole))
    compute_us = rounds * steps * (matrix_step_us + issue_us) * slowdown
    store_cost = 1 + c["narrow_store"] * (common["d_alignment"] < 32) + c["wait_for_c"] * p.reads_c
    store_us = rounds * area * p.out_bytes * store_cost / (c["store_bytes_per_clock"] * clock)
    # Rows past the edge of the matrix are not loaded.
    l2_bytes = p.a_bytes * tiles_n + p.b_bytes * tiles_m + p.d_bytes * (2 * k.split_k - 1)
    l2_us = l2_bytes * rounds / tiles / (c["load_bytes_per_clock"] * clock)
    split_line = np.minimum(common["a_alignment"], common["b_alignment"]) < 128
    l2_us = l2_us * (1 + c["split_line"] * split_line)
    side = np.sqrt(gpu.sm_count * resident * area)
    traffic = dram_bytes(p, side, side, gpu, c["l2_usable"]) + c["read_c"] * p.reads_c * p.d_bytes
    # Each group of rows reads all of B, so a group thinner than a square wave reads it more often.
    band = np.maximum(k.group_m * k.tile_m, side * side / p.n)
    again = np.maximum(p.m / band - np.maximum(p.m / side, 1), 0) * p.b_bytes
    traffic = traffic + c["thin_group"] * again * miss_share(p.b_bytes / p.batch, gpu, 0.5)
    dram_us = traffic / (c["dram_efficiency"] * gpu.dram_gbps * 1e3)
    arrival_us = c["load_latency_us"] + c["arrival_clocks"] * step_bytes / clock
    wait_us = arrival_us / np.maximum(k.stages - 1, 1) + c["narrow_latency_us"] * (narrow_rows > 0)
    chain_us = waves * (steps * (c["step_us"] + wait_us) + c["tile_us"])
    fixed_us = c["launch_us"] + c["split_us"] * (k.split_k > 1)
    time_us = fixed_us + soft_max(c["overlap"], compute_us + store_us, l2_us, dram_us, chain_us)

    executed = tiles * steps * step_flop
    features = {
        **common,
        **{name: getattr(k, name) for name in ("tile_m", "tile_n", "tile_k", "stages", "warps")},
        "split_k": k.split_k,
        **{"variant": k.variant, "group_m": k.group_m, "reads_c": p.reads_c},
        **{"narrow_share": narrow_bytes / step_bytes, "stage_bytes": step_bytes, "area": area},
        **{"narrow_load": narrow_load, "rounds": rounds, "crowding": crowding, "padding": padding},
        **{"chain_share": chain_us / time_us, "waves": per_sm / resident},
        **{"filled_m": p.m / (tiles_m * k.tile_m), "bytes_per_warp": step_bytes / k.warps},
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


FAMILY = Family(CONSTANTS, estimate, dict.fromkeys(_EXTRAS, 0.0))
