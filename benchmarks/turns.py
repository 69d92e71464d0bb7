"""Compiles side by side, and then times one after the other on a quiet machine."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

Rows = list[dict[str, Any]]
Timing = Callable[[], Rows]
_FORK = multiprocessing.get_context("fork")  # So the caller must not have started CUDA.
_shared: dict[str, Any] = {}


def in_turns(preparations: Sequence[Callable[[], Timing]]) -> Rows:
    """Each runs in a process of its own. What it returns is called once all have returned."""
    count = len(preparations)
    _shared.update(preparations=preparations, ready=_FORK.Barrier(count), turn=_FORK.Lock())
    with ProcessPoolExecutor(count, _FORK) as pool:
        return [row for rows in pool.map(_run, range(count)) for row in rows]


def _run(index: int) -> Rows:
    try:
        timing = _shared["preparations"][index]()
    finally:
        _shared["ready"].wait()
    with _shared["turn"]:
        rows = timing()
    print(*rows, sep="\n", flush=True)
    return rows
