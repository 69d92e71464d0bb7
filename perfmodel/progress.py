"""Progress with time left, in a terminal, a log file or Jupyter."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import MofNCompleteColumn, TaskID
from rich.progress import Progress as Bars

# Called with a stage's name, the items done, and their total.
Progress = Callable[[str, int, int], None]
_LOG_INTERVAL_S = 10.0


def silent(stage: str, done: int, total: int) -> None:
    """Shows nothing."""


@contextmanager
def show_progress() -> Iterator[Progress]:
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield _log_lines(console)
        return
    tasks: dict[str, TaskID] = {}
    columns = (*Bars.get_default_columns(), MofNCompleteColumn())
    with Bars(*columns, console=console, transient=True, redirect_stdout=False) as bars:

        def update(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage, total=total)
            bars.update(tasks[stage], completed=done, total=total)

        yield update


def _log_lines(console: Console) -> Progress:
    first_seen: dict[str, tuple[float, int]] = {}
    printed_at = time.monotonic()

    def update(stage: str, done: int, total: int) -> None:
        nonlocal printed_at
        now = time.monotonic()
        start, done_at_start = first_seen.setdefault(stage, (now, done))
        if now - printed_at >= _LOG_INTERVAL_S and done > done_at_start:
            printed_at = now
            left = timedelta(seconds=round((now - start) / (done - done_at_start) * (total - done)))
            console.print(f"{stage}: {done:,} of {total:,}, {left} left", markup=False)

    return update
