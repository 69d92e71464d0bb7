"""Chooses the tuned pool from a trial: kernels in the order of what each adds to those before."""

import sys

import numpy as np
import pandas as pd

import perfmodel
from perfmodel.core import schema
from perfmodel.core.kernel import Kernel

SIZE = 48


def chosen(rows: pd.DataFrame) -> list[tuple[Kernel, float]]:
    """Each with the speed that the pool has by then, as a geometric mean against cuBLAS."""
    rows = schema.normalize(rows[rows["status"] == "ok"])
    kernels, index = schema.kernels(rows)
    times = rows.assign(kernel=index).pivot_table("runtime_us", ["m", "n", "k"], "kernel")
    default = kernels.index(Kernel("cublas"))
    times = times[times[default].notna()]
    # A kernel that a shape did not get counts as four times slower than cuBLAS.
    losses = np.log(times.div(times.pop(default), axis=0).fillna(4))
    best, pool = pd.Series(np.inf, losses.index), []
    for _ in range(SIZE):
        kernel = losses.clip(upper=best, axis=0).mean().idxmin()
        best = np.minimum(best, losses[kernel])
        pool.append((kernels[kernel], float(np.exp(-best.mean()))))
    return pool


if __name__ == "__main__":
    for kernel, speed in chosen(pd.concat(map(perfmodel.read_table, sys.argv[1:]))):
        print(f"{speed:.4f}x  {kernel}")
