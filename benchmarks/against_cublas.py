"""The pool and the shipped models' advice against cuBLAS's default, on shapes that train nothing.

The rows, in benchmarks/checks, are of the `fresh` plan, thinned to 64 kernels a shape.
"""

from pathlib import Path

import pandas as pd

import perfmodel
from perfmodel import backends
from perfmodel.core import schema
from perfmodel.evaluation.metrics import geometric_mean
from perfmodel.sweep.tuning import row_jobs

SHAPE = ["m", "n", "k"]


def summary(speed: pd.Series) -> str:
    return (
        f"{geometric_mean(speed):.3f}x, from {speed.min():.2f}x to {speed.max():.2f}x; "
        f"over 2% faster on {(speed > 1.02).sum()}, over 5% slower on {(speed < 1 / 1.05).sum()}"
    )


def score(rows: pd.DataFrame) -> None:
    model = perfmodel.load(rows["gpu"].iloc[0])
    library = rows[rows["backend"] == "cublas"].set_index(SHAPE)["runtime_us"]
    jobs = row_jobs(rows, "runtime")
    measured = dict(zip((job.key for job in jobs), rows["runtime_us"], strict=True))
    plain = set(backends.get("cutlass").pool())
    print(f"{model.gpu.name}, {len(library)} shapes")
    for title, kept in (
        ("the best CUTLASS kernel", rows["backend"] == "cutlass"),
        ("the best of the 64 plain ones", [job.key[2] in plain for job in jobs]),
    ):
        best = rows[kept].groupby(SHAPE)["runtime_us"].min()
        print(f"  {title}: {summary((library / best).dropna())}")
    for title, backend in ("the first CUTLASS advice", "cutlass"), ("the first advice", None):
        ranked = model.advise_table(library.index.to_frame(index=False), backend=backend)
        ranked["runtime_us"] = [measured.get(job.key) for job in row_jobs(ranked, "runtime")]
        picks = ranked.dropna(subset="runtime_us").drop_duplicates(SHAPE).set_index(SHAPE)
        speed = library / picks["runtime_us"]
        print(f"  {title}: {summary(speed)}")
        if later := (picks["rank"] > 1).sum():
            print(f"    on {later}, the first pick has no row, and the next stands in for it")
    print(f"  it leaves cuBLAS on {(picks['backend'] != 'cublas').sum()}")
    by_length = speed.groupby(pd.cut(library, [0, 8, 32, float("inf")]), observed=True)
    for interval, group in by_length:
        print(f"  where cuBLAS takes {interval} us, {len(group)}: {geometric_mean(group):.3f}x")


if __name__ == "__main__":
    for path in sorted(Path(__file__).with_name("checks").glob("*_fresh.parquet")):
        table = schema.normalize(perfmodel.read_table(path))
        counts = table.groupby(SHAPE)["m"].transform("size")  # A sweep may end inside a shape.
        score(table[schema.succeeded(table) & (counts == counts.max())])
