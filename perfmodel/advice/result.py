"""The answer for one problem."""

from collections.abc import Sequence
from functools import cached_property
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from perfmodel.advice import wording
from perfmodel.advice.ranking import Candidates, Goal
from perfmodel.advice.tables import ranked_table
from perfmodel.core import schema
from perfmodel.core.errors import PerfmodelError
from perfmodel.core.kernel import Kernel
from perfmodel.core.problem import Problem
from perfmodel.io.text import to_html, to_text
from perfmodel.models import prediction, routing


class Advice(Sequence[Any]):
    """Ranked kernels, best first. `advice[0]` is a row as a dict, and `advice["bound"]` a column.

    `kernels` and `costs` are ready at once. The table behind the rest is built on first use.
    """

    def __init__(
        self, problem: Problem, pool: Candidates, goal: Goal, chosen: np.ndarray, costs: np.ndarray
    ) -> None:
        self.problem = problem
        self.kernels: list[Kernel] = [pool.routes[i].kernel for i in chosen]
        self.costs: list[float] = costs.tolist()  # Microseconds, joules or joule-seconds.
        self._pool, self._goal = pool, goal

    def to_frame(self) -> pd.DataFrame:
        return self._table.copy()

    @cached_property
    def verdict(self) -> str:
        """The first pick against the vendor library's default, in a sentence."""
        return wording.verdict(self._table, self._library, self._goal)

    @property
    def notes(self) -> list[str]:
        left_out = [f"Left out: {reason}" for reason in self._pool.left_out]
        return [*wording.caveats(self._table), *left_out]

    @cached_property
    def _table(self) -> pd.DataFrame:
        count, problems = len(self.kernels), schema.problem_table(self.problem)
        ranks = np.arange(count)
        table = ranked_table(self._pool.fitted, problems, 0 * ranks, ranks + 1, self.kernels, ranks)
        return table.reset_index(drop=True)

    @cached_property
    def _library(self) -> pd.DataFrame | None:
        fitted, problem = self._pool.fitted, self.problem
        try:
            kernel = routing.find_route(fitted, Kernel(""), problem.dtype, problem.layout).kernel
            return prediction.predict(fitted, schema.problem_table(problem, kernel))
        except PerfmodelError:
            return None

    @property
    def _title(self) -> str:
        return f"{self.problem} on {self._pool.fitted.gpu.title}"

    def __len__(self) -> int:
        return len(self.kernels)

    def __getitem__(self, key: Any) -> Any:
        return self._table[key] if isinstance(key, str) else schema.records(self._table)[key]

    def __iter__(self) -> Any:
        return iter(schema.records(self._table))

    def __repr__(self) -> str:
        table = to_text(wording.readable(self._table, with_problem=False))
        return "\n".join([self._title, "", table, "", self.verdict, *self.notes])

    def _repr_html_(self) -> str:
        table = to_html(wording.readable(self._table, with_problem=False))
        lines = "<br>".join(map(escape, [self.verdict, *self.notes]))
        return f"<p><b>{escape(self._title)}</b></p>{table}<p>{lines}</p>"
