"""What Nsight Compute would count for one launch of a Hopper kernel on an empty L2."""

from typing import NamedTuple

import numpy as np

from perfmodel.core.gpu import Gpu
from perfmodel.physics.gemms import Array, Constant, Constants, Kernels, Problems
from perfmodel.physics.hopper import Grid, grid, split_bytes

CONSTANTS = {
    "code_bytes": Constant(25e3, 1e3, 1e6),  # The kernel and its descriptors come from DRAM too.
    "evicted_bytes": Constant(2e6, 1e4, 2e7),  # Dirty lines that were there before the launch.
    # Shares of L2 at which it starts to lose data.
    "kept_capacity": Constant(0.8, 0.05, 4),
    "drift_capacity": Constant(0.3, 0.02, 4),
    "dirty_capacity": Constant(0.45, 0.05, 1),
    "capacity_sharpness": Constant(5, 1, 12),
    "output_pressure": Constant(2, 0.05, 8),
    "read_pressure": Constant(0.7, 0.01, 4),
    "drift": Constant(0.03, 0.001, 1),
    "drift_rounds": Constant(0.6, 0.01, 2),
    "drift_depth": Constant(0.7, 0.01, 2),
    "drift_crowd": Constant(0.7, 0.01, 2),
    "drift_kept": Constant(0.05, 0.001, 2),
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


def requested_bytes(
    p: Problems, k: Kernels, g: Grid, alignment: Array, c: Constants
) -> tuple[Array, Array]:
    """What the SMs ask of L2 for real rows, and for the zeros past the edges."""
    # Nearby SMs' requests for one line merge, as long as the blocks keep in step.
    merging = 1 - c["merging_split_sector"] * (alignment < 32)
    merging = merging - c["merging_split_line"] * (alignment < 128)
    merging = merging * g.steps ** -c["merging_steps"] * g.rounds ** -c["merging_rounds"]
    merging = merging * np.where(k.cluster_size > 1, c["merging_clustered"], 1)
    nearby = np.clip(g.active * c["merging_spread"], 1, c["merging_sms"])
    depth = g.steps * k.tile_k * k.split_k
    loads = fills = 0.0
    for size, span, own, times, multicast, is_streamed in (
        (p.m, k.span_m, g.clusters_m, g.clusters_n, k.cluster_n > 1, ~g.along_m),
        (p.n, k.span_n, g.clusters_n, g.clusters_m, k.cluster_m > 1, g.along_m),
    ):
        readers = np.clip(np.where(is_streamed, nearby, c["merging_kept"] * nearby / own), 1, times)
        loads = loads + size * p.k * times * (1 - ~multicast * merging * (1 - 1 / readers))
        outside = (own * span - size) * depth + c["fill_depth"] * size * (depth - p.k)
        fills = fills + outside * times * np.where(multicast, c["fill_multicast"], c["fill"])
    split = 1 + c["split_sector"] * (alignment < 32) + c["split_line"] * (alignment < 128)
    return loads * split * p.in_bytes * p.batch, fills * p.in_bytes * p.batch


def count(p: Problems, k: Kernels, gpu: Gpu, c: Constants) -> tuple[Counters, dict[str, Array]]:
    """The counters, and features for the trees that correct them."""
    g, inputs, l2_size = grid(p, k, gpu), p.a_bytes + p.b_bytes, gpu.l2_mb * 2**20
    a_alignment, b_alignment, d_alignment = p.row_alignments()
    alignment = np.minimum(a_alignment, b_alignment)

    def overflow(size: Array, share: float) -> Array:
        return 1 / (1 + (share * l2_size / size) ** c["capacity_sharpness"])

    streamed: Array = np.where(g.along_m, p.b_bytes, p.a_bytes)
    kept = inputs - streamed
    wave = (kept + (streamed + c["output_pressure"] * p.d_bytes) / g.passes) / p.batch
    lost = overflow(wave, c["kept_capacity"])
    # Blocks that share a load drift apart, until L2 has dropped it before the last one asks.
    drift = c["drift"] * g.rounds ** c["drift_rounds"] * (p.k / 4096) ** c["drift_depth"]
    drift = np.minimum(drift * g.sharers ** -c["drift_crowd"] + c["drift_skewed"] * g.skewed, 1)
    shared_loads = streamed * (g.sharers - 1) + c["drift_kept"] * kept * (g.bands - g.passes)
    drifted = drift * overflow(wave, c["drift_capacity"]) * shared_loads
    reads = c["code_bytes"] + inputs + lost * kept * (g.passes - 1) + drifted
    # The end of the output is still in L2 when the kernel ends.
    resident = c["dirty_capacity"] * l2_size * p.d_bytes / (p.d_bytes + c["read_pressure"] * reads)
    evicted = c["evicted_bytes"] * overflow(inputs + 2 * p.d_bytes, c["kept_capacity"])
    slices = split_bytes(p, k)
    spilled = np.maximum(slices - c["dirty_capacity"] * l2_size, 0)
    writes = np.maximum(p.d_bytes - resident, 0) + evicted + 2 * spilled

    loads, fills = requested_bytes(p, k, g, alignment, c)
    # L2 has two halves. A line that an SM wants from the far one is counted in both.
    far = c["far_kept"] * (kept * (1 - 1 / g.bands) + reads - inputs)
    far = far + c["far_streamed"] * streamed * (1 - 1 / g.sharers)
    stores = p.d_bytes * (c["stores"] + c["split_stores"] * (d_alignment < 32))
    partial_sums = c["partial_sums"] * g.splits * g.active * k.area * 4
    partial_sums = partial_sums + slices * (c["stores"] + 1)
    launch = c["launch_l2_bytes"] + c["block_l2_bytes"] * g.active
    l2_bytes = launch + loads + fills + c["far_reads"] * reads + far + stores + partial_sums
    misses = (c["read_misses"] - c["split_line_hits"] * (alignment < 128)) * reads
    misses = misses + c["far_misses"] * far + c["launch_misses"] * launch
    hit_rate = np.clip(1 - (misses + c["partial_sum_misses"] * partial_sums) / l2_bytes, 0.02, 1)

    parts = {"load": loads, "fill": fills, "far": far, "store": stores, "launch": launch}
    features = {
        **{f"{name}_bytes_share": part / l2_bytes for name, part in parts.items()},
        **{"kept_to_l2": kept / l2_size, "wave_to_l2": wave / l2_size, "passes": g.passes},
        **{"lost": lost, "reads_to_inputs": reads / inputs, "drifted_share": drifted / reads},
        "unmerged": loads / (p.a_bytes * g.clusters_n + p.b_bytes * g.clusters_m),
        **{"hit_rate": hit_rate, "bands": g.bands},
    }
    return Counters(reads + writes, l2_bytes, hit_rate), features
