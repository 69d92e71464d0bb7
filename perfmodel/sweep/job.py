"""One measurement to take, and the reasons why it can fail."""

from dataclasses import asdict, dataclass
from typing import Any

from perfmodel import backends
from perfmodel.core.kernel import KERNEL_COLUMNS, Kernel
from perfmodel.core.problem import Problem
from perfmodel.core.schema import SCALAR_COLUMNS

Row = dict[str, Any]
MODES = ("runtime", "energy", "counters")


@dataclass(frozen=True, slots=True)
class Job:
    """`energy` and `counters` are modes that measure the runtime too.

    It computes D = alpha x A x B + beta x C.
    """

    problem: Problem
    kernel: Kernel
    mode: str = "runtime"
    alpha: float = 1.0
    beta: float = 0.0

    @property
    def scalars(self) -> Row:
        """Empty for a plain product."""
        plain = (self.alpha, self.beta) == (1, 0)
        return {} if plain else {"alpha": self.alpha, "beta": self.beta}

    def to_row(self) -> Row:
        return {"mode": self.mode, **asdict(self.problem), **self.kernel.to_row(), **self.scalars}

    @classmethod
    def from_row(cls, row: Row) -> "Job":
        problem = Problem(*(row[name] for name in ("m", "n", "k", "batch", "dtype", "layout")))
        kernel = Kernel(**{name: row[name] for name in KERNEL_COLUMNS if row.get(name)})
        if row.get("planned_solution"):  # One of the many rows of a job that tried all solutions.
            kernel = Kernel(kernel.backend, solution=row["planned_solution"])
        scalars = {name: row[name] for name in SCALAR_COLUMNS if row.get(name) is not None}
        return cls(problem, kernel, row.get("mode") or "runtime", **scalars)

    @property
    def key(self) -> tuple[str, Problem, Kernel, float, float]:
        """Equal for a job and for the row that it gave."""
        kernel = backends.get(self.kernel.backend).identity(self.kernel)
        return self.mode, self.problem, kernel, self.alpha, self.beta


def failure(status: str, reason: object) -> Row:
    return {"status": status, "reason": " ".join(str(reason).split())[:400]}
