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
    any_of,
    most_swizzle,
    problem_features,
    smaller,
    soft_max,
)
from perfmodel.physics.memory import miss_share

CONSTANTS = {
    "launch_us": Constant(2.6, 0.5, 20),
    "matrix_efficiency": Constant(1.0, 0.3, 1.1),
    "smem_bytes_per_clock": Constant(128, 32, 1024),
    "smem_write_cost": Constant(0.3, 0.01, 2),
    "load_latency_us": Constant(1.3, 0.05, 5),
    "tma_bytes_per_clock": Constant(90, 8, 1024),
    "l2_bytes_per_clock": Constant(35, 4, 256),  # For each SM, when all of them load at once.
    "l2_coalesced": Constant(0.3, 0.001, 0.9),
    "l2_usable": Constant(1.2, 0.05, 3),
    "dram_efficiency": Constant(0.9, 0.3, 1.05),
    "dram_write_cost": Constant(0.85, 0.3, 4),
    "strided_write": Constant(0.1, 0.001, 5),
    # The extra cost of rows that start inside a 32-byte sector, or inside a 128-byte line.
    "tma_split_sector": Constant(0.9, 0.001, 8),
    "tma_split_line": Constant(0.3, 0.001, 8),
    "l2_split_sector": Constant(0.3, 0.001, 5),
    "l2_split_line": Constant(0.1, 0.001, 5),
    "write_split_sector": Constant(0.5, 0.001, 5),
    "store_split_sector": Constant(0.5, 0.001, 5),
    "write_seams": Constant(0.3, 0.001, 5),
    "write_drift": Constant(1, 0.001, 20),
    "write_split_line": Constant(0.15, 0.001, 5),
    # Clocks for an SM to fill 128 bytes past a matrix's edge with zeros.
    "fill_clocks": Constant(6.5, 0.1, 50),
    "fill_depth_clocks": Constant(8, 0.01, 50),
    "fill_crowding": Constant(0.4, 0.01, 1),
    "fill_thin": Constant(0.25, 0.001, 2),
    "fill_reread": Constant(0.7, 0.001, 5),
    "store_bytes_per_clock": Constant(21, 2, 512),
    "tile_us": Constant(0.15, 0.005, 5),
    "handover_us": Constant(0.18, 0.001, 5),
    "stream_k_us": Constant(0.35, 0.01, 20),
    "barrier_clear_us": Constant(1.5, 0.01, 20),
    "skew_reread": Constant(1, 0.01, 2),
    "skew_l2_usable": Constant(0.4, 0.05, 6),
    "peer_us": Constant(0.9, 0.01, 20),
    "reduce_bytes_per_clock": Constant(33, 2, 1024),
    "sm_overlap": Constant(7.0, 1, 16),
    "overlap": Constant(3.0, 1, 16),
}
# For kernels beyond the plain ones.
_OPTIONS = {
    "pdl_saving": Constant(0.4, 0.001, 0.9),  # Of the launch.
    "split_us": Constant(0.9, 0.05, 20),  # For the kernel that adds up the slices of a split k.
    "slice_bytes_per_clock": Constant(12, 1, 256),  # For each SM, in that kernel.
    "store_piece_us": Constant(0.1, 0.0005, 1),
    # An operand whose rows run along m or n, against one whose rows run along k.
    "across_fill": Constant(1, 0.05, 8),
    "across_fill_depth": Constant(1, 0.05, 8),
    "across_split": Constant(1, 0.05, 8),
    "own_alignment": Constant(0.7, 0.01, 1),
    "across_narrow": Constant(0.3, 0.001, 4),  # For a tile under 128 bytes wide.
}
CONSTANTS |= _OPTIONS
_MIN_STREAM_K_STEPS = 8
_SMS_PER_GPC = 18
_SPILL_COST = 0.7  # Of slices that outgrow half of L2, and go to DRAM.
_KERNEL_FEATURES = (
    *("tile_m", "tile_n", "tile_k", "cluster_m", "cluster_n", "pingpong", "stream_k"),
    *("split_k", "swap_ab", "pdl", "swizzle", "store_width", "stages"),
)


class Grid(NamedTuple):
    """How CUTLASS's tile scheduler deals out the work."""

    clusters_m: Array
    clusters_n: Array
    tiles: Array  # Padded to whole clusters.
    steps: Array  # Along k, for one tile.
    along_m: Array  # Whether consecutive blocks walk down m.
    sharers: Array  # Clusters in a row of that walk. They share one operand, which streams past.
    bands: Array  # Such rows. Each reads all of the other operand, which L2 should keep.
    passes: Array  # Waves that read the kept operand.
    slots: Array  # Blocks in the persistent grid.
    active: Array  # Those that get work.
    rounds: Array  # Tiles' worth of work on the busiest block.
    splits: Array  # Whether stream-K shares tiles out.
    shared: Array  # The tiles that it would share.
    peers: Array  # Blocks that then share one tile.
    skewed: Array  # Whether blocks then stand at unrelated places along k.


def grid(p: Problems, k: Kernels, gpu: Gpu) -> Grid:
    clusters_m = np.ceil(p.m / k.span_m)
    clusters_n = np.ceil(p.n / k.span_n)
    # Swizzling walks squares of clusters, and pads the grid to whole squares.
    shorter = np.minimum(clusters_m * k.cluster_m, clusters_n * k.cluster_n)
    swizzle = np.minimum(k.swizzle, most_swizzle(shorter))
    clusters_m = np.ceil(clusters_m / swizzle) * swizzle
    clusters_n = np.ceil(clusters_n / swizzle) * swizzle
    size = k.cluster_size
    tiles = clusters_m * clusters_n * size * (k.split_k * p.batch)
    steps = np.ceil(p.k / (k.tile_k * k.split_k))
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
    along_m = clusters_n * k.cluster_n - clusters_m * k.cluster_m > k.raster_lead
    sharers = np.where(along_m, clusters_m, clusters_n)
    bands = clusters_m * clusters_n / sharers
    return Grid(
        clusters_m=clusters_m,
        clusters_n=clusters_n,
        tiles=tiles,
        steps=steps,
        along_m=along_m,
        sharers=sharers,
        bands=bands,
        passes=np.maximum(np.minimum(tiles / (p.batch * k.split_k * slots), bands / swizzle), 1),
        slots=slots,
        active=np.where(splits, units, np.minimum(tiles, slots)),
        rounds=np.where(splits, whole + shared / units, full + (tail > 0)),
        splits=splits,
        shared=shared,
        peers=splits * np.maximum(np.ceil(units / shared), 2),
        skewed=splits & (units % shared > 0),
    )


def split_bytes(p: Problems, k: Kernels) -> Array:
    """A split k's slices. They are written in fp32, and read by a kernel that adds them up."""
    return k.is_split * k.split_k * (4 * p.m * p.n * p.batch)


def out_of_phase_bytes(
    g: Grid, k: Kernels, streamed: Array, kept: Array, gpu: Gpu, usable: float
) -> Array:
    """What stream-K's blocks fetch from DRAM again, as they stand at unrelated places along k.

    CUTLASS keeps up to 8 groups of tiles in step, if they divide the blocks evenly.
    """
    if not np.count_nonzero(g.skewed):
        return 0.0
    size = k.cluster_size
    tiles, units = (g.shared / size).astype(np.int64), (g.active / size).astype(np.int64)
    in_step = np.gcd(tiles, units)
    groups = np.minimum(np.gcd(in_step, g.sharers.astype(np.int64)), 8)
    streamed = streamed * g.shared / g.tiles
    again, both, places = 0.0, streamed + kept, tiles / in_step
    for operand, readers in (streamed, g.sharers / groups), (kept, tiles / g.sharers):
        phases = np.minimum(np.maximum(readers, 1), places)
        # Between two reads of a line, this much other data goes through L2.
        again = again + operand * (phases - 1) * miss_share(both / phases, gpu, usable)
    return again * g.skewed


def zero_fill_us(
    p: Problems, k: Kernels, g: Grid, gpu: Gpu, c: Constants
) -> tuple[Array, Array, Array]:
    """For the edges in m, n and k. TMA fills past an edge more slowly than it loads real rows."""
    per_byte_us = p.in_bytes * p.batch / (128 * gpu.clock_mhz * gpu.sm_count)
    depth = g.steps * k.tile_k * k.split_k
    # The path is shared between SMs, so a few of them fill faster than all together do.
    row_us = depth * (g.active / gpu.sm_count) ** -c["fill_crowding"]
    row_us = row_us * (c["fill_clocks"] * per_byte_us)
    rows_m = (g.clusters_m * k.span_m - p.m) * g.clusters_n
    rows_n = (g.clusters_n * k.span_n - p.n) * g.clusters_m
    across_a, across_b = 1 - p.a_row_major, p.b_row_major
    real_rows = g.clusters_n * (p.m * c["across_fill_depth"] ** across_a)
    real_rows = real_rows + g.clusters_m * (p.n * c["across_fill_depth"] ** across_b)
    return (
        rows_m * row_us * ((1 + c["fill_thin"] / p.m) * c["across_fill"] ** across_a),
        rows_n * row_us * c["across_fill"] ** across_b,
        real_rows * (depth - p.k) * (c["fill_depth_clocks"] * per_byte_us),
    )


def estimate(p: Problems, k: Kernels, gpu: Gpu, c: Constants) -> Estimate:
    g, clock, common = grid(p, k, gpu), gpu.clock_mhz, problem_features(p)
    a_bytes, b_bytes, d_bytes = p.a_bytes, p.b_bytes, p.d_bytes
    alignment = smaller(common["a_alignment"], common["b_alignment"])
    split_sector, split_line = 1.0 * (alignment < 32), 1.0 * (alignment < 128)
    split_output = common["d_alignment"] < 32
    area, depth_bytes = k.area, k.tile_k * p.in_bytes
    filled = p.m * p.n * p.batch * k.split_k / (g.tiles * area)

    # One step along k: the matrix unit, shared memory, the TMA unit and load latency compete.
    step_flop = 2 * area * k.tile_k
    matrix_us = step_flop * (gpu.sm_count / c["matrix_efficiency"] / p.peak_flop_per_us)
    written = (k.tile_m + k.tile_n) * depth_bytes
    read = (k.own_m + area / 64) * depth_bytes  # Every 64 rows of A read all of B's slice.
    smem_us = (read + c["smem_write_cost"] * written) / (c["smem_bytes_per_clock"] * clock)
    real_m, real_n = np.minimum(p.m, k.tile_m), np.minimum(p.n, k.tile_n)
    own_rows = real_m / k.cluster_n + real_n / k.cluster_m
    across_a, across_b = 1 - p.a_row_major, p.b_row_major
    if any_of(across_a + across_b):
        # The two operands' rows then differ in alignment, and each pays for its own.
        share_a = real_m / k.cluster_n / own_rows
        for_a = share_a * c["across_split"] ** across_a
        for_b = (1 - share_a) * c["across_split"] ** across_b
        a_rows, b_rows, blend = common["a_alignment"], common["b_alignment"], c["own_alignment"]
        split_sector, split_line = (
            worst + blend * (for_a * (a_rows < size) + for_b * (b_rows < size) - worst)
            for worst, size in ((split_sector, 32), (split_line, 128))
        )
        narrow = across_a * np.maximum(64 - k.tile_m, 0) + across_b * np.maximum(64 - k.tile_n, 0)
        own_rows = own_rows + c["across_narrow"] * narrow
    tma_cost = 1 + c["tma_split_sector"] * split_sector + c["tma_split_line"] * split_line
    tma_us = own_rows * depth_bytes * (tma_cost / (c["tma_bytes_per_clock"] * clock))
    wait_us = c["load_latency_us"] / k.stages
    mainloop_us = g.steps * soft_max(c["sm_overlap"], matrix_us, smem_us, tma_us, wait_us)

    sharers, passes = g.sharers, g.passes
    streamed: Array = np.where(g.along_m, b_bytes, a_bytes)
    kept = a_bytes + b_bytes - streamed
    # Blocks stride through the tiles, so with no remainder the same ones get every edge tile.
    remainder = g.slots / k.cluster_size % sharers
    uneven = (remainder == 0) | (g.rounds <= 1)
    largest = real_m * real_n / area
    stored = np.where(uneven, largest, filled)
    byte_us = 1 / (c["store_bytes_per_clock"] * clock)
    store_us = area * np.where(k.is_split, 4 * byte_us, p.out_bytes * byte_us)
    store_us = store_us * (1 + c["store_split_sector"] * split_output * stored) + c["tile_us"]
    # Pieces narrower than 32 cost a barrier each, beyond those of full pieces.
    store_us = store_us + c["store_piece_us"] * k.extra_pieces
    # Pingpong stores one tile while its other warp group multiplies the next.
    hidden_us = k.pingpong * (np.minimum(store_us, mainloop_us) - c["handover_us"])
    stores_us = np.maximum(g.rounds - 1, 0) * (store_us - hidden_us)
    sm_us = g.rounds * mainloop_us + stores_us

    loads = a_bytes * g.clusters_n + b_bytes * g.clusters_m
    # Without a cluster's multicast, neighbours' requests for the same lines partly merge anyway.
    merged = streamed * (sharers - 1) * (k.cluster_size == 1)
    merged = merged * (c["l2_coalesced"] * (1 - split_sector))
    l2_cost = 1 + c["l2_split_sector"] * split_sector + c["l2_split_line"] * split_line
    l2_us = (loads - merged) * (l2_cost / (c["l2_bytes_per_clock"] * clock * gpu.sm_count))
    edge_m_us, edge_n_us, edge_k_us = zero_fill_us(p, k, g, gpu, c)
    edges_us = edge_m_us + edge_n_us + edge_k_us
    supply_us = l2_us + edges_us

    missed = miss_share((kept + streamed / passes) / (p.batch * k.split_k), gpu, c["l2_usable"])
    # Blocks on edge tiles fall behind their neighbours, and fetch the shared operand again.
    lag = np.where(g.along_m, edge_m_us, edge_n_us) / (sm_us + supply_us) * (sharers > 1)
    rereads = missed * kept * (passes - 1) + lag * (c["fill_reread"] * streamed)
    skew = out_of_phase_bytes(g, k, streamed, kept, gpu, c["skew_l2_usable"]) * c["skew_reread"]
    rereads = rereads + skew
    reads = rereads + (a_bytes + b_bytes)
    # A sector that two tiles share costs DRAM a read and a write, unless L2 sees both halves.
    drift = np.minimum(g.rounds / 16, 1) * (stored / filled - 1)
    # Such sectors in flight grow with a tile's rows, and a cluster along n writes both at once.
    seams = split_output * k.tile_m / (128 * k.cluster_n) * (g.clusters_n > 1)
    seams = seams * np.minimum(g.rounds / 8, 1)
    write_cost = (c["write_split_sector"] + c["write_drift"] * drift) * split_output
    write_cost = write_cost + c["write_seams"] * seams
    write_cost = write_cost + (1 + c["write_split_line"] * (common["d_alignment"] < 128))
    writes = (write_cost + c["strided_write"] * g.along_m) * (c["dram_write_cost"] * d_bytes)
    moved, least_moved = reads + writes, reads + d_bytes
    dram_us = moved / (c["dram_efficiency"] * gpu.dram_gbps * 1e3)

    # Stream-K's peers add their fp32 partial sums one after another.
    reduce_us = g.peers * (c["peer_us"] + area * (4 / (c["reduce_bytes_per_clock"] * clock)))
    reduce_us = reduce_us + g.splits * c["barrier_clear_us"] + k.stream_k * c["stream_k_us"]
    slice_bytes = split_bytes(p, k)
    adding_us = slice_bytes / (c["slice_bytes_per_clock"] * clock * gpu.sm_count)
    spilled = slice_bytes > gpu.l2_mb * 2**19
    adding_us = adding_us * (1 + _SPILL_COST * spilled)
    reduce_us = reduce_us + adding_us + k.is_split * c["split_us"]
    launch_us = c["launch_us"] - (c["launch_us"] * c["pdl_saving"]) * k.pdl
    overlapped_us = soft_max(c["overlap"], sm_us, supply_us, dram_us)
    time_us = overlapped_us + store_us + reduce_us + launch_us

    block_steps, all_steps = g.rounds * g.steps, g.tiles * g.steps
    busy = g.tiles / (g.rounds * gpu.sm_count)
    terms_us = {
        "compute": block_steps * matrix_us,
        "shared_memory": block_steps * smem_us,
        "l2": np.maximum(l2_us, block_steps * tma_us),
        "dram": dram_us,
        "edge_tiles": edges_us,
        "epilogue": stores_us + store_us + reduce_us,
        "latency": launch_us + block_steps * wait_us,
    }
    parts_us = {**terms_us, "sm": sm_us, "supply": supply_us, "reduce": reduce_us}
    parts_us |= {"edge_m": edge_m_us, "edge_n": edge_n_us, "edge_k": edge_k_us}
    features = {
        **common,
        **{name: getattr(k, name) for name in _KERNEL_FEATURES},
        **{f"{name}_share": part / time_us for name, part in parts_us.items()},
        **{"sharers": sharers, "along_m": g.along_m, "waves": g.tiles / g.slots},
        **{"rounds": g.rounds, "steps": g.steps, "peers": g.peers},
        **{"busy": busy, "filled": filled, "time_us": time_us},
        "peak_share": p.flop / p.peak_flop_per_us / time_us,
        "reread_share": rereads / reads,
        "write_share": d_bytes / least_moved,
        "merged_share": merged / loads,
        "store_to_mainloop": store_us / mainloop_us,
        "stride_remainder": remainder,
        **{"active": g.active, "split_sector": split_sector, "split_line": split_line},
        "skewed": g.skewed,
        "skew_share": skew / reads,
        "drift": drift,
        "seam_share": seams * d_bytes / moved * dram_us / time_us,
        "seams": seams,
        "split_write_share": split_output * writes / moved * dram_us / time_us,
    }
    return Estimate(
        time_us=time_us,
        terms_us=terms_us,
        executed_flop=all_steps * step_flop,
        smem_bytes=all_steps * (read + written),
        l2_bytes=loads + d_bytes + 2 * slice_bytes,
        dram_bytes=least_moved + slice_bytes * (1 + spilled),  # Even L2's copy is written back.
        tiles=g.tiles,
        slots=g.slots,
        busy_share=busy,
        occupancy=12 / 64,  # One block on each SM: a producer and two consumer warp groups.
        features=features,
    )


_ABSENT = {name: constant.guess for name, constant in _OPTIONS.items()}
_ABSENT |= {"store_piece_us": 0.0, "across_narrow": 0.0, "own_alignment": 0.0}
FAMILY = Family(CONSTANTS, estimate, _ABSENT)
