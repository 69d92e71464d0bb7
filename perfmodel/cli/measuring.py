"""Commands that use a GPU."""

import math
import sys
from pathlib import Path
from typing import Annotated

import typer


def collect(
    plan: Annotated[str, typer.Argument()],
    output: Annotated[Path, typer.Option("-o")],
    budget: float = math.inf,
) -> None:
    """Run a sweep."""
    from perfmodel.progress import show_progress
    from perfmodel.sweep.plan import read_plan
    from perfmodel.sweep.run import Options, common_gpu, run_sweep
    from perfmodel.sweep.worker import Worker

    workers = [Worker()]
    with show_progress() as progress:
        jobs = read_plan(plan).jobs(common_gpu(workers))
        summary = run_sweep(jobs, output, workers, Options(budget), progress)
    print(summary.statuses, summary.seconds, file=sys.stderr)
