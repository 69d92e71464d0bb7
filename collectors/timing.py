"""Runtime: short bursts on cold operands. docs/measuring.md gives the reasons."""

import statistics
from collections.abc import Callable

import torch

from collectors import graphs
from collectors.launcher import Launcher
from collectors.operands import Workload
from perfmodel.sweep.job import Row

BURST_US = 300
MAX_LAUNCHES = 32
MIN_REST_US = 100
EVENT_US = 3  # What a pair of events adds to a single launch.
FLUSH_BYTES = 160 << 20
# Three bursts that agree this well are enough. Otherwise there are two more.
AGREEMENT = 0.015


def _launches(runtime_us: float) -> int:
    return min(max(round(BURST_US / runtime_us), 1), MAX_LAUNCHES)


class Timer:
    def __init__(self, clock_mhz: float, l2_bytes: float) -> None:
        self._clock_mhz = clock_mhz
        self.flush_bytes = int(max(FLUSH_BYTES, 2.5 * l2_bytes))
        self._flush = torch.ones(self.flush_bytes // 4, device="cuda")
        self._sum = torch.empty((), device="cuda")
        self._events = [
            (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
            for _ in range(3)
        ]

    def measure(self, launcher: Launcher, workload: Workload) -> Row:
        """Checks the kernel's result, then times it."""
        operands = workload.poisoned()
        launcher.launch(operands)
        error = workload.error()
        (single_us,) = self.bursts(lambda: launcher.launch(operands), 1, BURST_US)
        estimate_us = max(single_us - EVENT_US, 1.0)
        check_error = workload.require_correct(error)

        # A delay on the host inflates the estimate, and too few launches then read too slow.
        for _ in range(2):
            launches = _launches(estimate_us)
            graph = graphs.capture(launcher, workload.sets(launches), launches)
            if launches > 1:
                graph.replay()  # The first replay uploads the graph.
            rest_us = max(estimate_us * launches, MIN_REST_US)
            times = self.bursts(graph.replay, 3, rest_us)
            estimate_us = min(times) / launches
            if _launches(estimate_us) <= 1.4 * launches:
                break
        if max(times) - min(times) > AGREEMENT * min(times):
            times += self.bursts(graph.replay, 2, rest_us)
        median = statistics.median(times)
        return {
            "runtime_us": round(median / launches, 4),
            "spread": round((max(times) - min(times)) / median, 4),
            "launches": launches,
            "check_error": float(f"{check_error:.2g}"),
            "kernel_name": graphs.kernel_names(graph, launches),
        }

    def flush(self) -> None:
        """Empties L2 by reading, which leaves no dirty lines for the kernel to write back."""
        torch.sum(self._flush, dim=0, out=self._sum)

    def bursts(self, run: Callable[[], object], count: int, rest_us: float) -> list[float]:
        """Microseconds of each run. Resting on the GPU keeps launch delay out of the window."""
        events = self._events[:count]
        for start, end in events:
            torch.cuda._sleep(int(rest_us * self._clock_mhz))
            self.flush()
            start.record()
            run()
            end.record()
        events[-1][1].synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in events]
