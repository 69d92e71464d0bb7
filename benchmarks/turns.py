"""Compiles side by side, and then times one after the other on a quiet machine."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from threading import Barrier, Lock
from typing import Any

Rows = list[dict[str, Any]]
Timing = Callable[[], Rows]


def in_turns(preparations: Sequence[Callable[[], Timing]]) -> Rows:
    """Each runs in a process of its own. What it returns is called once all have returned."""
    spawn, count = multiprocessing.get_context("spawn"), len(preparations)
    with spawn.Manager() as manager, ProcessPoolExecutor(count, spawn) as pool:
        run = partial(_run, manager.Barrier(count), manager.Lock())
        return [row for rows in pool.map(run, preparations) for row in rows]


def _run(ready: Barrier, turn: Lock, prepare: Callable[[], Timing]) -> Rows:
    try:
        timing = prepare()
    finally:
        ready.wait()
    with turn:
        rows = timing()
    print(f"Timed {len(rows)} cases", flush=True)
    return rows
