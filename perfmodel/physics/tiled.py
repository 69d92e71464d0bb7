"""The textbook kernel: one thread per output, so shared memory feeds every multiply."""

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
    "launch_us": Constant(2.0, 0.1, 50),
    "read_clocks": Constant(1.0, 0.1, 8),  # For one warp's read of shared memory.
    "vector_read_clocks": Constant(2.0, 0.1, 16),
    "step_clocks": Constant(5.0, 0.1, 100),  # For one warp's loads, stores and barriers.
    "row_clocks": Constant(1.0, 0.01, 20),  # For each row of a tile that a warp touches.
    "cached_latency_us": Constant(0.2, 0.01, 3),
    "dram_latency_us": Constant(0.25, 0.01, 3),
    "multiply_latency_us": Constant(0.004, 1e-4, 0.1),
    "block_us": Constant(0.08, 0.001, 3),  # An SM starts blocks one after another.
    "wave_us": Constant(0.3, 0.001, 5),
    "overlap": Constant(2.0, 1, 12),
}
_MAX_WARPS, _MAX_BLOCKS = 64, 32


def estimate(p: Problems, k: Kernels, gpu: Gpu, c: Constants) -> Estimate:
    tile = k.tile_m
    tiles_m, tiles_n, steps = np.ceil(p.m / tile), np.ceil(p.n / tile), np.ceil(p.k / tile)
    tiles = tiles_m * tiles_n * p.batch
    warps = np.ceil(tile * tile / 32)
    resident = np.minimum(np.floor(_MAX_WARPS / warps), _MAX_BLOCKS)
    per_sm = np.ceil(tiles / gpu.sm_count)
    waves = np.maximum(per_sm / resident, 1)

    clocks = (
        _read_clocks(tile, c) + c["step_clocks"] + c["row_clocks"] * np.minimum(tile, 32 / tile)
    )
    smem_us = per_sm * steps * warps * clocks / gpu.clock_mhz
    # Nothing is prefetched, so every step waits for its loads, and a first touch goes to DRAM.
    first_touch = np.minimum((tiles_m + tiles_n) * p.batch / tiles, 1)
    cold = np.maximum(1 / waves, first_touch) * np.minimum(tile / 8, 1)
    wait_us = c["cached_latency_us"] + cold * c["dram_latency_us"]
    chain_us = waves * (steps * (wait_us + tile * c["multiply_latency_us"]) + c["wave_us"])
    starts_us = per_sm * c["block_us"]
    # Blocks walk along rows of tiles, so every band of rows reads all of B.
    band = np.maximum(gpu.sm_count * resident / tiles_n, 1) * tile
    traffic = dram_bytes(p, band, p.n, gpu, 0.6)
    dram_us = traffic / (gpu.dram_gbps * 1e3)
    time_us = c["launch_us"] + soft_max(c["overlap"], smem_us, chain_us, starts_us, dram_us)

    executed = 2 * tiles * steps * tile**3
    occupancy = np.minimum(per_sm, resident) * warps / _MAX_WARPS
    features = {
        **problem_features(p),
        "tile": tile,
        "vector_width": _vector_width(tile),
        "blocks_per_sm": resident,
        "tiles_per_sm": per_sm,
        "waves": per_sm / resident,
        "last_wave_share": per_sm / resident - np.ceil(per_sm / resident) + 1,
        "occupancy": occupancy,
        "steps": steps,
        "time_us": time_us,
        "smem_share": smem_us / time_us,
        "chain_share": chain_us / time_us,
        "starts_share": starts_us / time_us,
    }
    return Estimate(
        time_us=time_us,
        terms_us={
            "shared_memory": smem_us,
            "dram": dram_us,
            "latency": c["launch_us"] + np.maximum(chain_us, starts_us),
        },
        executed_flop=executed,
        smem_bytes=tiles * steps * warps * _read_clocks(tile, c) * 128,
        l2_bytes=p.a_bytes * tiles_n + p.b_bytes * tiles_m + p.d_bytes,
        dram_bytes=traffic,
        tiles=tiles,
        slots=gpu.sm_count * resident,
        busy_share=tiles / gpu.sm_count / per_sm,
        occupancy=occupancy,
        features=features,
    )


def _vector_width(tile: Array) -> Array:
    """The compiler reads a row of A's tile 4 or 2 floats at a time if its length allows."""
    return 1.0 + (tile % 2 == 0) + 2 * (tile % 4 == 0)


def _read_clocks(tile: Array, c: Constants) -> Array:
    width = _vector_width(tile)
    a_read = np.where(width == 4, c["vector_read_clocks"], c["read_clocks"])
    return tile * (c["read_clocks"] + a_read / width)


FAMILY = Family(CONSTANTS, estimate)
