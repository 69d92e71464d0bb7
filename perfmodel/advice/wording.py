"""Predictions as people read them."""

import math
from typing import Any

import pandas as pd

from perfmodel.advice.ranking import Goal
from perfmodel.core import schema
from perfmodel.core.kernel import KERNEL_COLUMNS, Kernel
from perfmodel.io.text import number
from perfmodel.models import prediction
from perfmodel.models.part import MEASURED, ROOFLINE, TRANSFERRED

LIBRARY_NAMES = {"cublas": "cuBLAS", "rocblas": "rocBLAS", "hipblaslt": "hipBLASLt"}
_CAVEATS = {
    MEASURED: "* Outside the training range: it leans on the physics, and is less certain.",
    TRANSFERRED: "* Transferred from another card's model, with no measurements of this one.",
    ROOFLINE: "* A roofline estimate from the card's description: it has no measurements.",
}
_COUNTERS = {
    "pred_dram_bytes": ("DRAM (MB)", 1e-6),
    "pred_dram_gbps": ("DRAM (GB/s)", 1),
    "pred_dram_flop_per_byte": ("DRAM (FLOP/B)", 1),
    "pred_l2_bytes": ("L2 (MB)", 1e-6),
    "pred_l2_gbps": ("L2 (GB/s)", 1),
    "pred_l2_flop_per_byte": ("L2 (FLOP/B)", 1),
    "pred_l2_hit_rate": ("L2 hits (%)", 100),
    "pred_gflops": ("GFLOP/s", 1),
}


def kernel_names(table: pd.DataFrame) -> list[str]:
    kernels, index = schema.kernels(table)
    names = [str(kernel) for kernel in kernels]
    return [names[i] for i in index]


def readable(table: pd.DataFrame, with_problem: bool = True) -> pd.DataFrame:
    """Predicted or advised rows with short headers. Columns that are wholly empty are left out."""
    ours = (*KERNEL_COLUMNS, *prediction.COLUMNS, *schema.PROBLEM_COLUMNS)
    advised = ("rank", "library_runtime_us", "speedup")
    others = [name for name in table if name not in (*ours, *advised, *_COUNTERS)]
    out = table[[*schema.PROBLEM_COLUMNS, *others] if with_problem else []].copy()
    if with_problem and (table["batch"] == 1).all():
        out = out.drop(columns="batch")
    bounds = zip(table["pred_runtime_lo_us"], table["pred_runtime_hi_us"], strict=True)
    marks = table["in_range"].map({True: "", False: "*"})
    columns: dict[str, Any] = {
        "rank": table.get("rank"),
        "kernel": kernel_names(table),
        "time (us)": table["pred_runtime_us"].map(number) + marks,
        "90% interval": [
            None if math.isnan(lo) else f"{number(lo)} - {number(hi)}" for lo, hi in bounds
        ],
        "TFLOP/s": table["pred_tflops"],
        "bound": table["bound"],
        "vs library": table["speedup"].map("{:.2f}x".format, "ignore")
        if "speedup" in table
        else None,
        "sustained (us)": table["pred_sustained_us"],
        "power (W)": table["pred_power_w"],
        "energy (mJ)": table["pred_energy_j"] * 1e3,
    }
    for name, (header, scale) in _COUNTERS.items():
        columns[header] = table[name] * scale if name in table else None
    return out.assign(**columns).dropna(axis=1, how="all")


def caveats(table: pd.DataFrame | dict[str, list[Any]]) -> list[str]:
    cases = dict.fromkeys(zip(table["basis"], table["in_range"], strict=True))
    outside = [_CAVEATS[basis] for basis, inside in cases if basis in _CAVEATS and not inside]
    bases = [basis for basis in dict.fromkeys(table["power_basis"]) if isinstance(basis, str)]
    return outside + [
        f"Power and energy are {basis}, not measured on this GPU."
        for basis in bases
        if basis != MEASURED
    ]


def verdict(
    kernels: list[Kernel],
    rows: list[dict[str, Any]],
    default: dict[str, Any] | None,
    goal: Goal,
    doubt: float,
) -> str:
    """One problem's first pick against the library's default, each as a predicted row."""
    first = rows[0]
    if default is None:
        return f"The best choice is {kernels[0]}."
    name = f"{LIBRARY_NAMES[default['backend']]}'s default"
    time = f"{number(default['pred_runtime_us'])} us"
    if kernels[0].is_library_default:
        if len(kernels) == 1:
            return f"{name} takes {time}."
        saved = 1 - rows[1]["pred_runtime_us"] / first["pred_runtime_us"]
        verdict = f"{name} is the best choice, at {time}"
        if saved > 0 and not goal.needs_power:
            return f"{verdict}: rank 2's gain of {saved:.1%} is within the model's doubt."
        return f"{verdict}."
    if goal.needs_power and default["pred_power_w"] is None:
        return f"{name} takes {time}; its power is not modelled."
    costs = [
        goal.cost(row["pred_sustained_us"], row["pred_power_w"])
        if goal.needs_power
        else row["pred_runtime_us"]
        for row in (first, default)
    ]
    what = {"runtime": "time", "energy": "energy", "edp": "energy x time"}[goal.objective]
    change = f"{abs(costs[0] / costs[1] - 1):.1%}"
    if costs[0] >= costs[1]:
        return f"{name} is the best choice, at {time}: rank 1 takes {change} more {what}."
    gain = f"Rank 1 takes {change} less {what} than {name} ({time})"
    if math.log(costs[1] / costs[0]) > doubt:
        return f"{gain}."
    return f"{gain}, which is within the model's doubt: keep the default unless you measure a gain."
