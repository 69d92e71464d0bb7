"""Advice as tables: for each problem its best kernels, with their predictions."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from perfmodel.advice.ranking import Candidates, Goal, best
from perfmodel.core import schema
from perfmodel.core.errors import PerfmodelError
from perfmodel.core.kernel import KERNEL_COLUMNS, Kernel
from perfmodel.models import prediction
from perfmodel.models.fitted import Fitted
from perfmodel.physics.gemms import Problems


def advise_table(
    fitted: Fitted,
    problems: pd.DataFrame,
    candidates: Callable[[str, str], Candidates],
    goal: Goal,
    top: int,
    reasons: dict[int, str] | None = None,
) -> pd.DataFrame:
    """`problems` is normalized. One with no answer is an error, or an entry in `reasons`.

    The result's index holds each problem's position.
    """
    sizes = problems[list(schema.SIZE_COLUMNS)].to_numpy(np.float64).T
    kernels: list[Kernel] = []
    picks = [np.empty((3, 0), dtype=np.int64)]
    for (dtype, layout), group in problems.groupby(["dtype", "layout"], sort=False).indices.items():
        try:
            pool = candidates(dtype, layout)
        except PerfmodelError as error:
            for row in group:
                prediction.refuse(problems, row, error, reasons)
            continue
        step = max(1, prediction.CHUNK_ROWS // len(pool.routes))
        for rows in np.split(group, range(step, len(group), step)):
            m, n, k, batch = sizes[:, rows]
            p = Problems.of(m, n, k, batch, dtype, layout, fitted.gpu)
            keys = pool.sort_keys(p, pool.costs(sizes[:, rows], goal, top), goal)
            found, ranks, chosen = best(keys, top)
            for row in np.delete(rows, found):
                (problem,) = schema.problems(problems.iloc[[row]])
                prediction.refuse(problems, row, pool.refusal(problem), reasons)
            picks.append(np.array([rows[found], ranks, chosen + len(kernels)]))
        kernels += [route.kernel for route in pool.routes]
    rows, ranks, chosen = np.hstack(picks)
    order = np.lexsort((ranks, rows))
    return _ranked_table(fitted, problems, rows[order], ranks[order], kernels, chosen[order])


def _ranked_table(
    fitted: Fitted,
    problems: pd.DataFrame,
    rows: np.ndarray,
    ranks: np.ndarray,
    kernels: list[Kernel],
    chosen: np.ndarray,
) -> pd.DataFrame:
    """Joins each pick's problem, kernel and predictions, and the library's time beside them."""
    # What described another kernel or an earlier prediction does not hold for these picks.
    stale = (*KERNEL_COLUMNS, *schema.MEASURED_COLUMNS, *prediction.COLUMNS, "rank", "status")
    problems = problems.drop(columns=list(stale), errors="ignore").reset_index(drop=True)
    library = prediction.predict(fitted, problems, reasons={})["pred_runtime_us"].to_numpy()
    table = problems.iloc[rows].assign(rank=ranks)
    for name, column in kernel_table(kernels).items():
        table[name] = column.array.take(chosen)
    table = prediction.predict(fitted, table)
    table["library_runtime_us"] = library[rows]
    table["speedup"] = table["library_runtime_us"] / table["pred_runtime_us"]
    return table


def kernel_table(kernels: list[Kernel]) -> pd.DataFrame:
    table = pd.DataFrame([kernel.to_row() for kernel in kernels], columns=list(KERNEL_COLUMNS))
    return schema.normalize(table, sizes=False)


def pareto_front(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that no other beats in both sustained time and energy, fastest first."""
    table = table.sort_values(["pred_sustained_us", "pred_energy_j"])
    energy = table["pred_energy_j"]
    front = table[energy < energy.cummin().shift(fill_value=np.inf)]
    return front.assign(rank=np.arange(1, len(front) + 1)).reset_index(drop=True)
