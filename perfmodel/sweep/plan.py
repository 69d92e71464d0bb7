"""Sweep plans: TOML files, or tables of rows, that expand into jobs. Both are data only."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path
from random import Random
from typing import Any

import pandas as pd

from perfmodel import backends, resources
from perfmodel.core import schema
from perfmodel.core.errors import PerfmodelError, unknown
from perfmodel.core.gpu import Gpu, read_toml
from perfmodel.core.kernel import KERNEL_COLUMNS, Kernel
from perfmodel.core.problem import Problem, parse_dtype, parse_layout, parse_size
from perfmodel.io.tables import read_table
from perfmodel.sweep import shapes
from perfmodel.sweep.job import MODES, Job
from perfmodel.sweep.tuning import row_jobs

FORMAT_VERSION = 1
MAX_JOBS = 2_000_000
_TRIES_PER_SHAPE = 10_000
_MOST_KERNELS = 64  # A larger pool is sampled.
_SIZES: dict[str, dict[str, Any]] = {
    "plain": {},
    "unaligned": {"multiple": 1, "max_gflop": 60},
    "batched": {"m": [1, 4096], "n": [32, 4096], "k": [32, 4096], "batch": [2, 512]},
}
_RANGE_KEYS = ("m", "n", "k")
_MULTIPLE_KEYS = ("multiple", "m_multiple")
_LIMIT_KEYS = ("min_gflop", "max_gflop", "max_gb")
_SWEEP_KEYS = (
    "mode",
    "backends",
    "kernels",
    "sample",
    "dtypes",
    "layouts",
    "shapes",
    "alphas",
    "betas",
)
_SHAPE_KEYS = ("kind", "count", "sizes", "batch", *_RANGE_KEYS, *_MULTIPLE_KEYS, *_LIMIT_KEYS)


@dataclass(frozen=True)
class Plan:
    """Checked when it is read. The jobs depend on the GPU only through its number of SMs."""

    source: str
    mode: str | None  # In place of the plan's own.
    values: dict[str, Any] | None
    sample: list[Job]  # A table's jobs, or a few of each sweep of a TOML plan.

    def jobs(self, gpu: Gpu) -> list[Job]:
        """A plan's problems come in random order, so a sweep cut short is still a fair sample."""
        jobs = _plan_jobs(self.values, gpu.sm_count, self.source) if self.values else self.sample
        return [replace(job, mode=self.mode) for job in jobs] if self.mode else jobs

    @property
    def modes(self) -> set[str]:
        return {self.mode} if self.mode else {job.mode for job in self.sample}

    @property
    def vendor(self) -> str | None:
        """None if no job names its backend."""
        names = {job.kernel.backend for job in self.sample} - {""}
        vendors = {backends.get(name).vendor for name in names} - {None}
        if len(vendors) > 1:
            raise PerfmodelError(f"{self.source} mixes NVIDIA's and AMD's backends")
        return next(iter(vendors), None)


def read_plan(name: str | Path, mode: str | None = None) -> Plan:
    """A shipped plan by name, a `.toml` plan, or a table with one job per row."""
    path = Path(name)
    mode = _parse_mode(mode) if mode else None
    if not path.suffix:
        shipped = {plan.stem: plan for plan in sorted(resources.PLANS.glob("*.toml"))}
        if str(name) not in shipped:
            raise unknown("plan", name, shipped)
        path = shipped[str(name)]
    if path.suffix.lower() != ".toml":
        return Plan(str(path), mode, None, table_jobs(schema.normalize(read_table(path))))
    values = read_toml(path, FORMAT_VERSION)
    plan = Plan(str(path), mode, values, _plan_jobs(values, 132, str(path), trial=True))
    if "counters" in plan.modes and len(plan.modes) > 1:
        raise PerfmodelError(f"{path}: the counters mode needs a plan of its own")
    return plan


def coverage_plan(
    backend: str, dtype: str, layout: str, sizes: str = "plain", mode: str | None = None
) -> Plan:
    """Seeded shapes for one combination that a model lacks."""
    pool, dtype = backends.get(backend).pool(), parse_dtype(dtype)
    if sizes not in _SIZES:
        raise unknown("--sizes", sizes, _SIZES)
    group = {"count": 1500 if len(pool) == 1 else 200, "multiple": 16, **_SIZES[sizes]}
    if layout.lower().startswith("n") and sizes != "unaligned":
        group["m_multiple"] = 16
    if dtype in ("fp32", "fp64"):
        group["max_gflop"] = 1 if backend == "tiled" else 40
    sweep: dict[str, Any] = {
        "backends": [backend],
        "dtypes": [dtype],
        "layouts": [layout],
        "shapes": [group],
    }
    if len(pool) > _MOST_KERNELS:
        group["count"], sweep["sample"] = 500, _MOST_KERNELS // 2
    if mode in ("energy", "counters"):
        group["count"] = 400
        sweep["sample"] = 1
    values = {"sweep": [sweep]}
    mode = _parse_mode(mode) if mode else None
    return Plan("--backend", mode, values, _plan_jobs(values, 132, "--backend", trial=True))


def shard(jobs: list[Job], index: int, count: int) -> list[Job]:
    """Part `index` (from 0) of `count`. A problem's jobs stay together."""
    return [job for job in jobs if zlib.crc32(str(job.problem).encode()) % count == index]


def table_jobs(table: pd.DataFrame) -> list[Job]:
    by_problem: dict[Problem, list[Job]] = {}
    for job in row_jobs(table, "runtime"):
        by_problem.setdefault(job.problem, []).append(job)
    rng = Random(0)
    return [job for share in by_problem.values() for job in shapes.shuffled(rng, share)]


def _plan_jobs(
    values: dict[str, Any], sm_count: int, source: str, trial: bool = False
) -> list[Job]:
    """A trial checks everything, but expands only one shape of each group."""
    place = source
    by_problem: dict[Problem, list[Job]] = {}
    planned = 0
    try:
        _check_keys(values, ("seed", "sweep"))
        seed = parse_size("seed", values.get("seed", 1))
        for i, sweep in enumerate(_list(values, "sweep"), 1):
            place = f"{source}, sweep {i}"
            _check_keys(sweep, _SWEEP_KEYS)
            mode = _parse_mode(sweep.get("mode", "runtime"))
            kernels = _kernels(sweep)
            sample = min(parse_size("sample", sweep.get("sample", len(kernels))), len(kernels))
            dtypes = [parse_dtype(dtype) for dtype in _list(sweep, "dtypes", ["bf16"])]
            layouts = [parse_layout(layout) for layout in _list(sweep, "layouts", ["tn"])]
            scalars = list(product(_scalars(sweep, "alphas", 1.0), _scalars(sweep, "betas", 0.0)))
            for j, group in enumerate(_list(sweep, "shapes"), 1):
                place = f"{source}, sweep {i}, shapes {j}"
                _check_keys(group, _SHAPE_KEYS)
                if "sizes" in group:
                    problems = _listed_problems(group, dtypes, layouts)
                    count = len(group["sizes"]) * len(dtypes) * len(layouts)
                else:
                    count = parse_size("count", group.get("count"))
                    rng = Random(f"{seed}/{i}/{j}")
                    problems = _drawn_problems(group, dtypes, layouts, rng, sm_count)
                planned += count * sample * len(scalars)
                if planned > MAX_JOBS:
                    raise PerfmodelError(f"more than the limit of {MAX_JOBS:,} jobs")
                for problem in islice(problems, 1 if trial and "count" in group else count):
                    order = shapes.shuffled(Random(f"{seed}/{problem}"), kernels)
                    by_problem.setdefault(problem, []).extend(
                        Job(problem, kernel, mode, *pair)
                        for pair in scalars
                        for kernel in order[:sample]
                    )
    except PerfmodelError as error:
        raise PerfmodelError(f"{place}: {error}") from None
    ordered = sorted(by_problem, key=lambda problem: zlib.crc32(f"{problem}/{seed}".encode()))
    return [job for problem in ordered for job in by_problem[problem]]


def _kernels(sweep: dict[str, Any]) -> list[Kernel]:
    """The pools of the named backends, and the listed kernels."""
    kernels: list[Kernel] = []
    if "kernels" in sweep:
        for kernel in _list(sweep, "kernels"):
            _check_keys(kernel, KERNEL_COLUMNS)
            if not all(isinstance(value, int | str) for value in kernel.values()):
                raise PerfmodelError("a kernel's settings must be single numbers or names")
            backends.get(kernel.get("backend", ""))
        table = pd.DataFrame(sweep["kernels"], index=range(1, len(sweep["kernels"]) + 1))
        table.attrs["source"] = "kernels"
        kernels = schema.kernels(schema.normalize(table, sizes=False))[0]
    if "backends" in sweep or not kernels:
        kernels += [k for name in _list(sweep, "backends") for k in backends.get(name).pool()]
    return kernels


def _listed_problems(
    group: dict[str, Any], dtypes: list[str], layouts: list[str]
) -> Iterator[Problem]:
    for sizes in _list(group, "sizes"):
        if not isinstance(sizes, list) or len(sizes) not in (3, 4):
            raise PerfmodelError("each of sizes must be [m, n, k] or [m, n, k, batch]")
        problem = Problem.parse(*sizes)
        yield from (replace(problem, dtype=d, layout=lay) for d in dtypes for lay in layouts)


def _drawn_problems(
    group: dict[str, Any], dtypes: list[str], layouts: list[str], rng: Random, sm_count: int
) -> Iterator[Problem]:
    """Distinct problems within the group's limits, each with a drawn dtype and layout."""
    kind = str(group.get("kind", "log_uniform"))
    if kind not in shapes.GENERATORS:
        raise unknown("kind", kind, shapes.GENERATORS)
    settings: dict[str, Any] = {key: _range(group, key) for key in _RANGE_KEYS if key in group}
    settings |= {key: parse_size(key, group[key]) for key in _MULTIPLE_KEYS if key in group}
    batch = _range(group, "batch") if "batch" in group else (1, 1)
    low, high, max_gb = map(_limit, [group] * 3, _LIMIT_KEYS, (0, 300, 1.5))
    seen = set()
    misses = 0
    for sizes in shapes.GENERATORS[kind](rng, shapes.Ranges(**settings), sm_count):
        dtype, layout = shapes.choose(rng, dtypes), shapes.choose(rng, layouts)
        problem = Problem(*sizes, shapes.draw(rng, batch), dtype, layout)
        fits = low <= problem.flop / 1e9 <= high and problem.operand_bytes <= max_gb * 2**30
        if fits and problem not in seen:
            seen.add(problem)
            misses = 0
            yield problem
        elif (misses := misses + 1) > _TRIES_PER_SHAPE:
            raise PerfmodelError(
                f"found only {len(seen)} distinct shapes within these ranges and limits"
            )


def _parse_mode(mode: object) -> str:
    if mode not in MODES:
        raise unknown("mode", mode, MODES)
    return str(mode)


def _check_keys(table: object, known: tuple[str, ...]) -> None:
    if not isinstance(table, dict):
        raise PerfmodelError(f"expected a table with the keys {', '.join(known)}")
    for key in sorted(table.keys() - set(known)):
        raise unknown("key", key, known)


def _list(table: dict[str, Any], key: str, default: list[Any] | None = None) -> list[Any]:
    value = table.get(key, default)
    if not isinstance(value, list) or not value:
        raise PerfmodelError(f"{key} must be a list with at least one entry")
    return value


def _scalars(table: dict[str, Any], key: str, default: float) -> list[float]:
    values = _list(table, key, [default])
    if not all(type(value) in (int, float) and math.isfinite(value) for value in values):
        raise PerfmodelError(f"{key} must be a list of numbers")
    return [float(value) for value in values]


def _range(table: dict[str, Any], key: str) -> shapes.Range:
    bounds = [parse_size(key, bound) for bound in _list(table, key)]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise PerfmodelError(f"{key} must be [lowest, highest]")
    return bounds[0], bounds[1]


def _limit(table: dict[str, Any], key: str, default: float) -> float:
    value = table.get(key, default)
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise PerfmodelError(f"{key} must be a number, 0 or more")
    return value
