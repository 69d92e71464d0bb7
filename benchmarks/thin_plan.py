"""Thins a plan of Hopper kernels to a table of the jobs that are worth their GPU time.

Each shape keeps the kernels that the physics likes best, and a random few of the others that are
not hopeless. `perfmodel collect` takes the table in place of the plan.
"""

import argparse
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd

import perfmodel
from perfmodel import backends
from perfmodel.io.tables import write_table
from perfmodel.physics.gemms import Kernels, Problems
from perfmodel.sweep.job import Job
from perfmodel.sweep.plan import read_plan

_HOPELESS = 12  # Times the best kernel's time.
_NOISE = 0.04  # So that the physics' near misses get their turn.


def thinned(jobs: list[Job], model: perfmodel.Model, best: int, others: int) -> list[Job]:
    gpu, rng = model.gpu, np.random.default_rng(0)
    part = next(part for part in model.fitted.parts if part.family == "hopper")
    kept = []
    for problem, group in groupby(jobs, key=lambda job: job.problem):
        share = list(group)
        tiled = [job for job in share if job.kernel.tile_m]
        kernels = Kernels.of([backends.resolve(job.kernel, problem.dtype, gpu) for job in tiled])
        times = part.estimate(Problems.one(problem, gpu), kernels, gpu).time_us
        order = np.argsort(times * np.exp(rng.normal(0, _NOISE, len(times))))
        rest = [i for i in rng.permutation(order[best:]) if times[i] < _HOPELESS * times.min()]
        chosen = {tiled[i] for i in (*order[:best], *rest[:others])}
        kept += [job for job in share if job in chosen or not job.kernel.tile_m]
    return kept


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan")
    parser.add_argument("output", type=Path)
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--best", type=int, default=24)
    parser.add_argument("--others", type=int, default=10)
    arguments = parser.parse_args()
    model = perfmodel.load(arguments.gpu)
    jobs = read_plan(arguments.plan).jobs(model.gpu)
    jobs = thinned(jobs, model, arguments.best, arguments.others)
    write_table(pd.DataFrame([job.to_row() for job in jobs]), arguments.output)
