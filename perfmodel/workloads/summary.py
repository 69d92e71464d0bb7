"""What a workload's GEMMs cost on one or more GPUs, and what better kernels would save."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
import pandas as pd

from perfmodel.advice import wording
from perfmodel.advice.ranking import Candidates, Goal
from perfmodel.advice.tables import advise_table
from perfmodel.core.errors import PerfmodelError
from perfmodel.core.schema import PROBLEM_COLUMNS
from perfmodel.io.text import number, percent, to_html, to_text
from perfmodel.models import prediction
from perfmodel.models.fitted import Fitted
from perfmodel.workloads.calls import Workload


@dataclass(frozen=True)
class Report:
    """`table` has a row for each GPU and distinct GEMM, the longest total time first."""

    table: pd.DataFrame
    totals: pd.DataFrame
    notes: list[str]
    models: list[Fitted]

    def readable(self) -> pd.DataFrame:
        t = self.table
        labels = ["gpu"] * (len(self.models) > 1) + ["name", *PROBLEM_COLUMNS, "count"]
        marks = t["in_range"].map({True: "", False: "*"}).where(t["reason"].isna(), "no model")
        columns = {
            "each (us)": t["pred_runtime_us"].map(number) + marks,
            "traced (us)": t["traced_us"],
            "total (ms)": t["total_us"] / 1e3,
            "share": t["share"].map(percent),
            "energy (J)": t["total_energy_j"],
            "bound": t["bound"],
            "best kernel": t["best_kernel"],
            "gain": (t["gain_us"] / t["total_us"]).map(percent),
        }
        return t[labels].assign(**columns).dropna(axis=1, how="all")

    def readable_totals(self) -> pd.DataFrame:
        t = self.totals
        columns = {
            "time (ms)": t["total_us"] / 1e3,
            "with best kernels (ms)": t["best_us"] / 1e3,
            "energy (J)": t["energy_j"],
            "calls": t["calls"],
            "calls with no model": t["uncovered_calls"],
            "calls with no energy": t["calls_without_energy"],
        }
        if len(t) > 1:
            columns["time of GEMMs that all cover (ms)"] = t["common_us"] / 1e3
        return t[["gpu"]].assign(**columns)

    def __repr__(self) -> str:
        tables = map(to_text, (self.readable(), self.readable_totals()))
        return "\n\n".join([*tables, "\n".join(self.notes)]).rstrip()

    def _repr_html_(self) -> str:
        notes = "<br>".join(map(escape, self.notes))
        return f"{to_html(self.readable())}{to_html(self.readable_totals())}<p>{notes}</p>"


def summarise(workload: Workload, models: Sequence[Fitted]) -> Report:
    """Times are the library default's, which is what the workload runs today."""
    names = [fitted.gpu.name for fitted in models]
    if not names or len(set(names)) < len(names):
        raise PerfmodelError("a report needs one or more models, each for another GPU")
    tables = [_rows(workload, fitted) for fitted in models]
    common = np.all([table["reason"].isna() for table in tables], axis=0)
    totals = pd.DataFrame([_totals(table, common) for table in tables])
    ordered = [table.sort_values("total_us", ascending=False, kind="stable") for table in tables]
    table = pd.concat(ordered, ignore_index=True)
    reasons = [f"No model: {reason}" for reason in table["reason"].dropna().unique()]
    return Report(table, totals, [*wording.caveats(table), *reasons, *workload.notes], list(models))


def _rows(workload: Workload, fitted: Fitted) -> pd.DataFrame:
    gemms = workload.gemms
    problems = gemms.loc[workload.supported, list(PROBLEM_COLUMNS)]
    reasons: dict[int, str] = {}
    default = prediction.predict(fitted, problems, {})[list(prediction.COLUMNS)]
    best = advise_table(fitted, problems, lambda *key: Candidates(fitted, *key), Goal(), 1, reasons)
    best.index = problems.index[best.index]
    best = best.assign(best_kernel=wording.kernel_names(best) if len(best) else None)
    # A model without the library's default can still time its own best kernel.
    missing = default.index[default["pred_runtime_us"].isna()].intersection(best.index)
    default.loc[missing] = best.loc[missing, list(prediction.COLUMNS)]

    table = gemms.assign(gpu=fitted.gpu.name).join(default).join(best["best_kernel"])
    table["in_range"] = table["in_range"].eq(True)
    table["best_runtime_us"] = best["pred_runtime_us"]
    table["total_us"] = table["count"] * table["pred_runtime_us"]
    table["share"] = table["total_us"] / table["total_us"].sum()
    table["total_energy_j"] = table["count"] * table["pred_energy_j"]
    table["gain_us"] = (table["total_us"] - table["count"] * table["best_runtime_us"]).clip(lower=0)
    table["reason"] = pd.Series(list(reasons.values()), problems.index[list(reasons)], dtype=object)
    unsupported = ~workload.supported
    table.loc[unsupported, "reason"] = "perfmodel does not cover " + table["dtype"][unsupported]
    return table[["gpu", *(name for name in table if name != "gpu")]]


def _totals(table: pd.DataFrame, common: np.ndarray) -> dict[str, object]:
    counts = table["count"]
    total_us = table["total_us"].sum(min_count=1)
    return {
        "gpu": table["gpu"].iloc[0],
        "total_us": total_us,
        "best_us": total_us - table["gain_us"].sum(),
        "common_us": table["total_us"][common].sum(min_count=1),
        "energy_j": table["total_energy_j"].sum(min_count=1),
        "calls": int(counts.sum()),
        "uncovered_calls": int(counts[table["reason"].notna()].sum()),
        "calls_without_energy": int(counts[table["total_energy_j"].isna()].sum()),
    }
