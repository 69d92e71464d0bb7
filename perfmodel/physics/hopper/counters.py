"""What Nsight Compute would count for one launch of a Hopper kernel on an empty L2."""

from typing import NamedTuple

import numpy as np

from perfmodel.physics.hopper.epilogue import slice_bytes
from perfmodel.physics.hopper.grid import Grid, grid, streamed_and_kept
from perfmodel.physics.quantities import Constant, Constants, Kernels, Machine, Problems
from perfmodel.physics.tracing import Array

CONSTANTS = {
    "code_bytes": Constant(25e3, 1e3, 1e6),  # The kernel and its descriptors come from DRAM too.
    "stream_k_code_bytes": Constant(4e4, 100, 1e6),  # More, for its scheduler and reduction.
    "evicted_bytes": Constant(2e6, 1e4, 2e7),  # Dirty lines that were there before the launch.
    # Shares of L2 at which it starts to lose data.
    "kept_capacity": Constant(0.8, 0.05, 4),
    "drift_capacity": Constant(0.3, 0.02, 4),
    "dirty_capacity": Constant(0.45, 0.05, 1),
    "capacity_sharpness": Constant(5, 1, 12),
    "output_pressure": Constant(2, 0.05, 8),
    "read_pressure": Constant(0.7, 0.01, 4),
    "drift": Constant(0.06, 0.001, 1),
    "drift_growth": Constant(0.7, 0.05, 2),
    "drift_split_line": Constant(1.5, 0.2, 10),
    "drift_pingpong": Constant(1.2, 0.2, 10),
    "drift_room": Constant(0.5, 0.01, 20),
    "drift_sharpness": Constant(1.5, 0.5, 6),
    "drift_crowd": Constant(0.7, 0.01, 1.5),
    "drift_kept": Constant(1, 0.001, 8),
    "drift_skewed": Constant(0.06, 0.001, 1),
    "merging_sms": Constant(5, 1, 32),
    "merging_spread": Constant(0.4, 0.01, 1),
    "merging_kept": Constant(4, 0.1, 16),
    "merging_split_sector": Constant(0.25, 0.001, 0.5),
    "merging_split_line": Constant(0.3, 0.001, 0.5),
    "merging_rounds": Constant(0.15, 0.001, 1),
    "merging_steps": Constant(0.1, 0.001, 1),
    "merging_clustered": Constant(0.5, 0.001, 1),
    # L2 bytes for each byte of something else.
    "split_sector": Constant(0.15, 0.001, 2),
    "split_line": Constant(0.07, 0.001, 2),
    "fill": Constant(0.25, 0.001, 2),
    "fill_multicast": Constant(1, 0.001, 2),
    "fill_depth": Constant(1.8, 0.001, 8),
    "far_reads": Constant(0.5, 0.01, 3),
    "far_kept": Constant(0.4, 0.01, 3),
    "far_streamed": Constant(0.7, 0.01, 3),
    "stores": Constant(1.6, 0.5, 4),
    "split_stores": Constant(0.4, 0.001, 3),
    "partial_sums": Constant(1.5, 0.1, 8),
    "launch_l2_bytes": Constant(3e5, 1e4, 5e6),
    "stream_k_l2_bytes": Constant(4e5, 1e3, 1e7),
    "block_l2_bytes": Constant(4e3, 10, 1e5),
    "read_misses": Constant(1.5, 0.3, 3),
    "split_line_hits": Constant(0.3, 0.001, 0.7),
    "far_misses": Constant(0.45, 0.001, 1.5),
    "partial_sum_misses": Constant(0.2, 0.001, 1),
    "launch_misses": Constant(0.3, 0.001, 1),
}


class Counters(NamedTuple):
    dram_bytes: Array
    l2_bytes: Array
    l2_hit_rate: Array


class Reads(NamedTuple):
    """From DRAM."""

    total: Array
    wave: Array  # The bytes that one wave puts through L2.
    lost: Array  # The share of the kept operand that L2 loses by the next wave.
    drifted: Array


def _clamp(x: Array, low: Array, high: Array) -> Array:
    return np.minimum(np.maximum(x, low), high)


def _overflow(size: Array, share: Array, gpu: Machine, c: Constants) -> Array:
    """From 0 to 1, as `size` outgrows that share of L2."""
    return 1 / (1 + (share * gpu.l2_mb * 2**20 / size) ** c["capacity_sharpness"])


def _merging(p: Problems, k: Kernels, g: Grid, c: Constants) -> Array:
    """Nearby SMs' requests for one line merge, as long as the blocks keep in step."""
    merging = 1 - c["merging_split_sector"] * (p.input_alignment < 32)
    merging = merging - c["merging_split_line"] * (p.input_alignment < 128)
    merging = merging * g.steps ** -c["merging_steps"] * g.rounds ** -c["merging_rounds"]
    return merging * np.where(k.cluster_size > 1, c["merging_clustered"], 1)


def _requested_bytes(p: Problems, k: Kernels, g: Grid, c: Constants) -> tuple[Array, Array]:
    """What the SMs ask of L2 for real rows, and for the zeros past the edges."""
    merging = _merging(p, k, g, c)
    nearby = _clamp(g.active * c["merging_spread"], 1, c["merging_sms"])
    depth = g.steps * k.tile_k * k.split_k
    loads = fills = 0.0
    for size, span, own, times, multicast, is_streamed in (
        (p.m, k.span_m, g.clusters_m, g.clusters_n, k.cluster_n > 1, 1 - g.along_m),
        (p.n, k.span_n, g.clusters_n, g.clusters_m, k.cluster_m > 1, g.along_m),
    ):
        readers = _clamp(np.where(is_streamed, nearby, c["merging_kept"] * nearby / own), 1, times)
        loads = loads + size * p.k * times * (1 - (1 - multicast) * merging * (1 - 1 / readers))
        outside = (own * span - size) * depth + c["fill_depth"] * size * (depth - p.k)
        fills = fills + outside * times * np.where(multicast, c["fill_multicast"], c["fill"])
    split = 1 + c["split_sector"] * (p.input_alignment < 32)
    split = split + c["split_line"] * (p.input_alignment < 128)
    return loads * split * p.in_bytes * p.batch, fills * p.in_bytes * p.batch


def _dram_reads(p: Problems, k: Kernels, g: Grid, gpu: Machine, c: Constants) -> Reads:
    streamed, kept = streamed_and_kept(p, g)
    wave = (kept + (streamed + c["output_pressure"] * p.d_bytes) / g.passes) / p.batch
    lost = _overflow(wave, c["kept_capacity"], gpu, c)
    # Blocks that share a load drift apart, until L2 has dropped it before the last one asks.
    # The gap grows with all that a block has loaded, and L2's spare room makes up for some.
    loaded = g.rounds * p.k * (k.tile_m + k.tile_n) * p.in_bytes
    gap = c["drift"] * (loaded / 2**20) ** c["drift_growth"]
    gap = gap * np.where(p.input_alignment < 128, c["drift_split_line"], 1)
    gap = gap * np.where(k.pingpong, c["drift_pingpong"], 1)
    room = c["drift_room"] + 1 - _overflow(wave, c["drift_capacity"], gpu, c)
    drift = 1 / (1 + (room / (gap + c["drift_skewed"] * g.skewed)) ** c["drift_sharpness"])
    # A line's readers fall into a few groups, each of which fetches it.
    again = streamed * (g.sharers ** c["drift_crowd"] - 1)
    groups = np.maximum(g.bands / g.passes, 1) ** c["drift_crowd"]
    drifted = drift * (again + c["drift_kept"] * kept * g.passes * (groups - 1))
    code = c["code_bytes"] + c["stream_k_code_bytes"] * k.stream_k
    total = code + (p.a_bytes + p.b_bytes) + lost * kept * (g.passes - 1) + drifted
    return Reads(total, wave, lost, drifted)


def _dram_writes(p: Problems, k: Kernels, reads: Array, gpu: Machine, c: Constants) -> Array:
    """The end of the output is still in L2 when the kernel ends."""
    dirty_room = c["dirty_capacity"] * gpu.l2_mb * 2**20
    resident = dirty_room * p.d_bytes / (p.d_bytes + c["read_pressure"] * reads)
    evicted = c["evicted_bytes"] * _overflow(
        p.operand_bytes + p.d_bytes, c["kept_capacity"], gpu, c
    )
    spilled = np.maximum(slice_bytes(p, k) - dirty_room, 0)
    return np.maximum(p.d_bytes - resident, 0) + evicted + 2 * spilled


def _far_bytes(p: Problems, g: Grid, reads: Array, c: Constants) -> Array:
    """L2 has two halves. A line that an SM wants from the far one is counted in both."""
    streamed, kept = streamed_and_kept(p, g)
    far = c["far_kept"] * (kept * (1 - 1 / g.bands) + reads - (p.a_bytes + p.b_bytes))
    return far + c["far_streamed"] * streamed * (1 - 1 / g.sharers)


def count(p: Problems, k: Kernels, gpu: Machine, c: Constants) -> tuple[Counters, dict[str, Array]]:
    """The counters, and features for the trees that correct them."""
    g = grid(p, k, gpu)
    reads = _dram_reads(p, k, g, gpu, c)
    loads, fills = _requested_bytes(p, k, g, c)
    launch = c["launch_l2_bytes"] + c["stream_k_l2_bytes"] * k.stream_k
    parts = {
        "load": loads,
        "fill": fills,
        "far": _far_bytes(p, g, reads.total, c),
        "store": p.d_bytes * (c["stores"] + c["split_stores"] * (p.d_alignment < 32)),
        "launch": launch + c["block_l2_bytes"] * g.active,
    }
    partial_sums = c["partial_sums"] * g.splits * g.active * k.area * 4
    partial_sums = partial_sums + slice_bytes(p, k) * (c["stores"] + 1)
    l2_bytes = sum(parts.values()) + c["far_reads"] * reads.total + partial_sums

    misses = (c["read_misses"] - c["split_line_hits"] * (p.input_alignment < 128)) * reads.total
    misses = misses + c["far_misses"] * parts["far"] + c["launch_misses"] * parts["launch"]
    hit_rate = _clamp(1 - (misses + c["partial_sum_misses"] * partial_sums) / l2_bytes, 0.02, 1)
    counters = Counters(reads.total + _dram_writes(p, k, reads.total, gpu, c), l2_bytes, hit_rate)
    shares = {f"{name}_bytes_share": part / l2_bytes for name, part in parts.items()}
    return counters, shares | _features(p, g, gpu, reads, loads, hit_rate)


def _features(
    p: Problems, g: Grid, gpu: Machine, reads: Reads, loads: Array, hit_rate: Array
) -> dict[str, Array]:
    l2_size = gpu.l2_mb * 2**20
    return {
        "kept_to_l2": streamed_and_kept(p, g)[1] / l2_size,
        "wave_to_l2": reads.wave / l2_size,
        "passes": g.passes,
        "bands": g.bands,
        "lost": reads.lost,
        "reads_to_inputs": reads.total / (p.a_bytes + p.b_bytes),
        "drifted_share": reads.drifted / reads.total,
        "unmerged": loads / (p.a_bytes * g.clusters_n + p.b_bytes * g.clusters_m),
        "hit_rate": hit_rate,
    }
