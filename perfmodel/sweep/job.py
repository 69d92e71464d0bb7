"""One measurement to take, and the reasons why it can fail."""

from dataclasses import asdict, dataclass
from typing import Any

from perfmodel import backends
from perfmodel.core.kernel import KERNEL_COLUMNS, Kernel
from perfmodel.core.problem import Problem

Row = dict[str, Any]
MODES = ("runtime", "energy", "counters")


@dataclass(frozen=True, slots=True)
class Job:
    """`energy` and `counters` are modes that measure the runtime too."""

    problem: Problem
    kernel: Kernel
    mode: str = "runtime"

    def to_row(self) -> Row:
        return {"mode": self.mode, **asdict(self.problem), **self.kernel.to_row()}

    @classmethod
    def from_row(cls, row: Row) -> "Job":
        problem = Problem(*(row[name] for name in ("m", "n", "k", "batch", "dtype", "layout")))
        kernel = Kernel(**{name: row[name] for name in KERNEL_COLUMNS if row.get(name)})
        if row.get("planned_solution"):  # One of the many rows of a job that tried all solutions.
            kernel = Kernel(kernel.backend, solution=row["planned_solution"])
        return cls(problem, kernel, row.get("mode") or "runtime")

    @property
    def key(self) -> tuple[str, Problem, Kernel]:
        """Equal for a job and for the row that it gave."""
        return self.mode, self.problem, backends.get(self.kernel.backend).identity(self.kernel)


def failure(status: str, reason: object) -> Row:
    return {"status": status, "reason": " ".join(str(reason).split())[:400]}
