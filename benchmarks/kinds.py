"""Scores each kind of product. Takes a folder with `GPU_kinds.csv`."""

import sys
from pathlib import Path

import pandas as pd

import perfmodel
from perfmodel.core import schema
from perfmodel.core.problem import flop, operand_bytes
from perfmodel.training.metrics import geometric_mean, relative_error


def scores(path: Path, gpu: str) -> pd.DataFrame:
    model = perfmodel.load(gpu)
    rows = model.predict(pd.read_csv(path).assign(context="program"))
    operations, index = schema.operations(rows)
    peaks = [model.gpu.peak_flops_of(operations[i]) for i in index]
    seconds = pd.DataFrame(
        {
            "compute": schema.by_operation(rows, flop) / peaks,
            "dram": schema.by_operation(rows, operand_bytes) / model.gpu.dram_gbps / 1e9,
        }
    )
    measured = rows["runtime_us"]
    rows = rows.assign(
        error=relative_error(rows["pred_runtime_us"], measured),
        roofline=relative_error(seconds.max(axis=1) * 1e6, measured),
        ratio=rows["pred_runtime_us"] / measured,
        held=measured.between(rows["pred_runtime_lo_us"], rows["pred_runtime_hi_us"]),
    )
    return rows.groupby("kind").agg(
        rows=("error", "size"),
        mean_error=("error", "mean"),
        plain_roofline=("roofline", "mean"),
        predicted_over_measured=("ratio", geometric_mean),
        in_interval=("held", "mean"),
    )


if __name__ == "__main__":
    for name in ("h100", "h200"):
        print(
            name,
            scores(Path(sys.argv[1]) / f"{name}_kinds.csv", name).round(3).to_string(),
            sep="\n",
        )
