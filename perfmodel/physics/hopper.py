"""CUTLASS's persistent, warp-specialised Hopper kernels: TMA loads feeding wgmma."""

from typing import NamedTuple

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
from perfmodel.physics.memory import miss_share

CONSTANTS = {
    "launch_us": Constant(2.5, 0.5, 20),
    "matrix_efficiency": Constant(0.97, 0.3, 1.1),
    "smem_read_bytes_per_clock": Constant(250, 32, 1024),
    "smem_write_bytes_per_clock": Constant(140, 32, 1024),
    "load_latency_us": Constant(1.2, 0.05, 5),
    "tma_bytes_per_clock": Constant(85, 8, 1024),
    # Extra cost of rows that start inside a 32-byte sector, or inside a 128-byte line.
    "tma_split_sector": Constant(0.7, 0.001, 8),
    "tma_split_line": Constant(0.2, 0.001, 8),
    "l2_split_sector": Constant(0.3, 0.001, 5),
    "l2_split_line": Constant(0.2, 0.001, 5),
    "store_split_sector": Constant(0.5, 0.001, 5),
    # TMA fills what lies past a matrix's edge with zeros, and is slower at that than at loading.
    "fill_clocks": Constant(7, 0.1, 50),  # For 128 bytes, with every SM at it.
    "fill_multicast": Constant(0.8, 0.01, 5),
    "fill_crowding": Constant(0.6, 0.01, 2),
    "fill_beside_loads": Constant(0.7, 0.01, 2),
    "fill_depth_clocks": Constant(6, 0.01, 50),
    "l2_bytes_per_clock": Constant(50, 4, 256),  # For each SM, when all of them load at once.
    "l2_usable": Constant(1.0, 0.05, 2),
    "dram_efficiency": Constant(0.95, 0.3, 1.05),
    "dram_write_cost": Constant(0.9, 0.3, 4),
    "store_bytes_per_clock": Constant(24, 2, 512),
    "tile_us": Constant(0.3, 0.005, 5),
    "stream_k_us": Constant(0.35, 0.01, 20),
    "barrier_clear_us": Constant(1.5, 0.01, 20),
    "peer_us": Constant(0.9, 0.01, 20),
    "reduce_bytes_per_clock": Constant(32, 2, 1024),
    "sm_overlap": Constant(8.0, 1, 16),
    "overlap": Constant(2.5, 1, 16),
}
_MIN_STREAM_K_STEPS = 8
_SMS_PER_GPC = 18
_KERNEL_FEATURES = ("tile_m", "tile_n", "tile_k", "cluster_m", "cluster_n", "pingpong", "stream_k")


class Grid(NamedTuple):
    """How CUTLASS's tile scheduler deals out the work."""

    clusters_m: Array
    clusters_n: Array
    tiles: Array  # Padded to whole clusters.
    steps: Array  # Along k, for one tile.
    along_m: Array  # Whether consecutive blocks walk down m.
    slots: Array  # Blocks in the persistent grid.
    active: Array  # Those that get work.
    rounds: Array  # Tiles' worth of work on the busiest block.
    splits: Array  # Whether stream-K shares tiles out.
    peers: Array  # Blocks that then share one tile.


def grid(p: Problems, k: Kernels, gpu: Gpu) -> Grid:
    clusters_m = np.ceil(p.m / (k.tile_m * k.cluster_m))
    clusters_n = np.ceil(p.n / (k.tile_n * k.cluster_n))
    size = k.cluster_m * k.cluster_n
    tiles = clusters_m * clusters_n * size * p.batch
    steps = np.ceil(p.k / k.tile_k)
    # A cluster cannot span two GPCs, so clusters of 4 leave some SMs unused.
    gpcs, rest = divmod(gpu.sm_count, _SMS_PER_GPC)
    slots = (gpcs * np.floor(_SMS_PER_GPC / size) + np.floor(rest / size)) * size
    full = np.floor(tiles / slots)
    tail = tiles - full * slots
    # Stream-K shares out the last two waves, but only if the very last is under half full.
    splits = (k.stream_k * tail > 0) & (tail + tail < slots) & (steps > _MIN_STREAM_K_STEPS)
    whole = np.maximum(full - 1, 0)
    shared = tiles - whole * slots
    most_clusters = np.maximum(np.floor(shared * steps / (_MIN_STREAM_K_STEPS * size)), 1)
    units = np.minimum(slots, most_clusters * size)
    return Grid(
        clusters_m=clusters_m,
        clusters_n=clusters_n,
        tiles=tiles,
        steps=steps,
        along_m=clusters_n * k.cluster_n > clusters_m * k.cluster_m,
        slots=slots,
        active=np.where(splits, units, np.minimum(tiles, slots)),
        rounds=np.where(splits, whole + shared / units, full + (tail > 0)),
        splits=splits,
        peers=splits * np.maximum(np.ceil(units / shared), 2),
    )


def edge_fill(
    p: Problems, k: Kernels, g: Grid, gpu: Gpu, c: Constants
) -> tuple[np.ndarray, np.ndarray]:
    """For the edges in m and in n, stacked: a step's time to fill, and one block's visits."""
    clusters = np.array([g.clusters_m, g.clusters_n])
    tile, across, sharers, size = (
        np.array(np.broadcast_arrays(*pair, g.tiles)[:2])
        for pair in ((k.tile_m, k.tile_n), (k.cluster_m, k.cluster_n), (k.cluster_n, k.cluster_m), (p.m, p.n))
    )
    count = clusters * across
    outside = count * tile - size
    # Under multicast each block loads one slice for all, and the worst slice sets the pace.
    rows = np.minimum(outside, tile / sharers) * (1 + c["fill_multicast"] * (sharers > 1))
    crowding = (np.ceil(outside / tile) / count * (g.active / gpu.sm_count)) ** c["fill_crowding"]
    fill_us = rows * crowding * (k.tile_k * (p.in_bytes * c["fill_clocks"] / 128 / gpu.clock_mhz))
    # Blocks stride through the tiles, so with a common factor the same few get every edge tile.
    stride = (g.slots / (k.cluster_m * k.cluster_n)).astype(np.int64)
    strided = np.array([g.along_m, ~g.along_m]) & ~g.splits
    repeats = np.where(strided, np.gcd(stride, clusters.astype(np.int64)), 1)
    return fill_us, np.maximum(g.rounds * repeats / clusters, np.minimum(g.rounds, 1))


def dram_reads(p: Problems, k: Kernels, g: Grid, gpu: Gpu, c: Constants) -> Array:
    """One operand streams past once. The other is read for each wave, from L2 while it fits."""
    inputs = p.a_bytes + p.b_bytes
    kept = np.where(g.along_m, p.a_bytes, p.b_bytes)
    passes = np.minimum(g.tiles / (p.batch * g.slots), np.where(g.along_m, g.clusters_n, g.clusters_m))
    passes = np.maximum(passes, 1)
    missed = miss_share((kept + (inputs - kept) / passes) / p.batch, gpu, c["l2_usable"])
    return inputs + missed * kept * (passes - 1)


def estimate(p: Problems, k: Kernels, gpu: Gpu, c: Constants) -> Estimate:
    g, clock, common = grid(p, k, gpu), gpu.clock_mhz, problem_features(p)
    alignment = np.minimum(common["a_alignment"], common["b_alignment"])
    split_sector, split_line = alignment < 32, alignment < 128
    area, depth_bytes = k.tile_m * k.tile_n, k.tile_k * p.in_bytes
    busy = g.tiles / (g.rounds * gpu.sm_count)
    filled = p.m * p.n * p.batch / (g.tiles * area)

    # One step along k: the matrix unit, shared memory, the TMA unit and load latency compete.
    step_flop = 2 * area * k.tile_k
    matrix_us = step_flop * (gpu.sm_count / c["matrix_efficiency"] / p.peak_flop_per_us)
    written = (k.tile_m + k.tile_n) * depth_bytes
    read = (k.tile_m + area / 64) * depth_bytes  # Every 64 rows of A read all of B's slice.
    smem_us = read / (c["smem_read_bytes_per_clock"] * clock)
    smem_us = smem_us + written / (c["smem_write_bytes_per_clock"] * clock)
    own_rows = np.minimum(p.m, k.tile_m) / k.cluster_n + np.minimum(p.n, k.tile_n) / k.cluster_m
    tma_cost = 1 + c["tma_split_sector"] * split_sector + c["tma_split_line"] * split_line
    tma_us = own_rows * depth_bytes * (tma_cost / (c["tma_bytes_per_clock"] * clock))
    wait_us = c["load_latency_us"] / k.stages
    step_us = soft_max(c["sm_overlap"], matrix_us, smem_us, tma_us, wait_us)
    mainloop_us = g.steps * step_us

    fill_us, visits = edge_fill(p, k, g, gpu, c)
    edge_step_us = soft_max(c["sm_overlap"], step_us, fill_us + c["fill_beside_loads"] * tma_us)
    edge_m_us, edge_n_us = (edge_step_us - step_us) * visits * g.steps
    edge_k_us = g.rounds * (g.steps * k.tile_k - p.k) * own_rows * busy
    edge_k_us = edge_k_us * (p.in_bytes * c["fill_depth_clocks"] / 128 / clock)
    edges_us = np.maximum(edge_m_us, edge_n_us) + edge_k_us

    store_cost = 1 + c["store_split_sector"] * (common["d_alignment"] < 32) * filled
    store_us = area * store_cost * (p.out_bytes / (c["store_bytes_per_clock"] * clock))
    store_us = store_us + c["tile_us"]
    # Pingpong stores one tile while its other warp group multiplies the next.
    exposed_us = store_us - k.pingpong * np.minimum(store_us, mainloop_us)
    stores_us = np.maximum(g.rounds - 1, 0) * exposed_us
    sm_us = g.rounds * mainloop_us + stores_us + edges_us

    loads = p.a_bytes * g.clusters_n + p.b_bytes * g.clusters_m
    l2_cost = 1 + c["l2_split_sector"] * split_sector + c["l2_split_line"] * split_line
    l2_us = (loads * l2_cost + p.d_bytes) / (c["l2_bytes_per_clock"] * clock * gpu.sm_count)
    reads = dram_reads(p, k, g, gpu, c)
    dram_us = (reads + c["dram_write_cost"] * p.d_bytes) / (c["dram_efficiency"] * gpu.dram_gbps * 1e3)

    # Stream-K's peers add their fp32 partial sums one after another.
    reduce_us = g.peers * (c["peer_us"] + area * (4 / (c["reduce_bytes_per_clock"] * clock)))
    reduce_us = reduce_us + g.splits * c["barrier_clear_us"] + k.stream_k * c["stream_k_us"]
    fixed_us = c["launch_us"] + store_us + reduce_us
    time_us = fixed_us + soft_max(c["overlap"], sm_us, l2_us, dram_us)

    block_steps, all_steps = g.rounds * g.steps, g.tiles * g.steps
    terms_us = {
        "compute": block_steps * matrix_us,
        "shared_memory": block_steps * smem_us,
        "l2": np.maximum(l2_us, block_steps * tma_us),
        "dram": dram_us,
        "edge_tiles": edges_us,
        "epilogue": stores_us + store_us + reduce_us,
        "latency": c["launch_us"] + block_steps * wait_us,
    }
    parts_us = {**terms_us, "sm": sm_us, "all_l2": l2_us, "reduce": reduce_us}
    parts_us |= {"edge_m": edge_m_us, "edge_n": edge_n_us, "edge_k": edge_k_us}
    features = {
        **common,
        **{name: getattr(k, name) for name in _KERNEL_FEATURES},
        **{f"{name}_share": part / time_us for name, part in parts_us.items()},
        **{"clusters_m": g.clusters_m, "clusters_n": g.clusters_n, "along_m": g.along_m},
        **{"rounds": g.rounds, "steps": g.steps, "peers": g.peers, "waves": g.tiles / g.slots},
        **{"busy": busy, "filled": filled, "time_us": time_us},
        "filled_m": p.m / (g.clusters_m * k.cluster_m * k.tile_m),
        "peak_share": p.flop / p.peak_flop_per_us / time_us,
        "rereads": reads / (p.a_bytes + p.b_bytes),
        "write_share": p.d_bytes / (reads + p.d_bytes),
    }
    return Estimate(
        time_us=time_us,
        terms_us=terms_us,
        executed_flop=all_steps * step_flop,
        smem_bytes=all_steps * (read + written),
        l2_bytes=loads + p.d_bytes,
        dram_bytes=reads + p.d_bytes,
        tiles=g.tiles,
        slots=g.slots,
        busy_share=busy,
        occupancy=12 / 64,  # One block on each SM: a producer and two consumer warp groups.
        features=features,
    )


FAMILY = Family(CONSTANTS, estimate)
