"""Hands jobs to workers, one problem at a time, until the jobs or the time run out."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import groupby
from typing import Any, Protocol

from perfmodel.core.errors import PerfmodelError
from perfmodel.sweep.job import Job, Row
from perfmodel.sweep.worker import WorkerLost


class Measurer(Protocol):
    """A local worker, or one somewhere in a cluster."""

    def device(self) -> dict[str, Any]: ...
    def measure(self, request: dict[str, Any], timeout_s: float) -> list[Row]: ...
    def close(self) -> None: ...


def dispatch(
    jobs: Sequence[Job],
    workers: Sequence[Measurer],
    run: Callable[[Measurer, Job], None],
    deadline: float,
) -> None:
    """Calls `run` once for each job. A problem's jobs stay on one board, to be comparable."""
    shares = deque(deque(share) for _, share in groupby(jobs, key=lambda job: job.problem))
    stop = threading.Event()
    alive = list(workers)
    losses: list[WorkerLost] = []

    def going() -> bool:
        return not stop.is_set() and time.monotonic() < deadline

    def serve(worker: Measurer) -> None:
        while going():
            try:
                share = shares.popleft()
            except IndexError:
                return
            try:
                while share and going():
                    run(worker, share[0])
                    share.popleft()
            except WorkerLost as loss:
                shares.appendleft(share)
                alive.remove(worker)
                losses.append(loss)
                return

    # A share that is handed back after the others have finished needs another round.
    while shares and going():
        if not alive:
            raise PerfmodelError(f"the sweep stopped early: {losses[-1]}")
        with ThreadPoolExecutor(len(alive)) as pool:
            futures = [pool.submit(serve, worker) for worker in list(alive)]
            try:
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                stop.set()
                raise
