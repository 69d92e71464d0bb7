"""The time of one launch in a CUDA graph, for benchmarks that time other people's kernels."""

import statistics
from collections.abc import Callable
from typing import Any

from collectors.operands import GRAPH_US
from perfmodel.torch.stopwatch import Stopwatch, capture


def graph_us(
    launch: Callable[[Any], object], sets: list[Any], stopwatch: Stopwatch, replays: int
) -> float:
    graph = capture(launch, sets, len(sets))
    graph.replay()  # The first replay uploads the graph.
    return statistics.median(stopwatch.times_us([graph.replay] * replays, GRAPH_US)) / len(sets)
