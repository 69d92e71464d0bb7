"""Predictions for a table of problems and kernels."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from perfmodel.core import schema
from perfmodel.core.errors import PerfmodelError
from perfmodel.core.gpu import Gpu
from perfmodel.core.problem import Problem
from perfmodel.models import routing
from perfmodel.models.counters import METRICS, with_rates
from perfmodel.models.coverage import Coverage, find, is_aligned
from perfmodel.models.fitted import Fitted
from perfmodel.models.part import MEASURED, TRANSFERRED, Part
from perfmodel.models.routing import Route
from perfmodel.physics.gemms import Array, Estimate, Kernels, Problems, take
from perfmodel.physics.roofline import roofline_us

NUMBER_COLUMNS = (
    *("pred_runtime_us", "pred_runtime_lo_us", "pred_runtime_hi_us", "pred_tflops"),
    *("pred_sustained_us", "pred_power_w", "pred_energy_j", "pred_gflops_per_w"),
)
COLUMNS = (*NUMBER_COLUMNS, "bound", "in_range", "basis", "power_basis")
CHUNK_ROWS = 8192


@dataclass(frozen=True)
class Chunk:
    """Some rows of a table that one part answers."""

    rows: np.ndarray  # Positions in the table.
    part: Part
    coverage: Coverage
    p: Problems
    k: Kernels
    seen: np.ndarray  # Whether each row's kernel was measured.


def refuse(
    frame: pd.DataFrame, row: Any, error: PerfmodelError, reasons: dict[int, str] | None
) -> None:
    if reasons is None:
        place = f"{schema.where(frame, row)}: " if frame.attrs.get("source") != "" else ""
        raise PerfmodelError(f"{place}{error}") from None
    reasons[int(row)] = str(error)


def chunks(fitted: Fitted, frame: pd.DataFrame, reasons: dict[int, str] | None) -> Iterator[Chunk]:
    """Splits a normalized table. A row with no answer is an error, or an entry in `reasons`."""
    written, index = schema.kernels(frame)
    sizes = frame[list(schema.SIZE_COLUMNS)].to_numpy(np.float64).T
    reads_c = 1.0 * (schema.scalars(frame)[1] != 0)

    for (dtype, layout), group in frame.groupby(["dtype", "layout"], sort=False).indices.items():
        by_part: dict[int, dict[int, Route]] = {}
        for i in np.unique(index[group]):
            try:
                route = routing.find_route(fitted, written[i], dtype, layout)
                by_part.setdefault(id(route.part), {})[i] = route
            except PerfmodelError as error:
                for row in group[index[group] == i]:
                    refuse(frame, row, error, reasons)
        for numbered in by_part.values():
            routes, numbers = list(numbered.values()), list(numbered)
            part, coverage = routes[0].part, routes[0].coverage
            kernels, alignment, seen = routing.as_arrays(routes)
            mine = group[np.isin(index[group], numbers)]
            for rows in np.split(mine, range(CHUNK_ROWS, len(mine), CHUNK_ROWS)):
                which = np.searchsorted(numbers, index[rows])
                m, n, k, batch = sizes[:, rows]
                p = Problems.of(m, n, k, batch, dtype, layout, fitted.gpu)
                p = p._replace(reads_c=reads_c[rows])
                good = routing.answerable(p, alignment[which], coverage, fitted)
                for row, i in zip(rows[~good], which[~good], strict=True):
                    (problem,) = schema.problems(frame.iloc[[row]])
                    refuse(frame, row, routing.refusal(routes[i], problem, fitted), reasons)
                if good.any():
                    which = which[good]
                    yield Chunk(
                        rows[good], part, coverage, take(p, good), take(kernels, which), seen[which]
                    )


def predict(
    fitted: Fitted, frame: pd.DataFrame, reasons: dict[int, str] | None = None
) -> pd.DataFrame:
    """A normalized table with the predicted columns added. What is unknown stays empty."""
    return frame.assign(**_gather(chunks(fitted, frame, reasons), len(frame), fitted.gpu))


def predict_routes(fitted: Fitted, problem: Problem, routes: list[Route]) -> list[dict[str, Any]]:
    """The predicted columns of one problem's kernels, without pandas. Unknown values are None."""
    pieces = []
    for part in {id(route.part): route.part for route in routes}.values():
        rows = np.flatnonzero([route.part is part for route in routes])
        own = [routes[row] for row in rows]
        sizes = (problem.m, problem.n, problem.k, problem.batch)
        m, n, k, batch = (np.full(len(rows), float(size)) for size in sizes)
        p = Problems.of(m, n, k, batch, problem.dtype, problem.layout, fitted.gpu)
        kernels, alignment, seen = routing.as_arrays(own)
        for i in np.flatnonzero(~routing.answerable(p, alignment, own[0].coverage, fitted)):
            raise routing.refusal(own[i], problem, fitted)
        pieces.append(Chunk(rows, part, own[0].coverage, p, kernels, seen))
    columns = _gather(pieces, len(routes), fitted.gpu)
    return [
        {name: None if pd.isna(value) else value for name, value in zip(columns, row, strict=True)}
        for row in zip(*(column.tolist() for column in columns.values()), strict=True)
    ]


def _gather(pieces: Iterable[Chunk], count: int, gpu: Gpu) -> dict[str, np.ndarray]:
    out: dict[str, np.ndarray] = {name: np.full(count, np.nan) for name in NUMBER_COLUMNS}
    out["bound"] = np.full(count, None, dtype=object)
    out["in_range"] = np.zeros(count, dtype=bool)
    out |= {name: np.full(count, None, dtype=object) for name in ("basis", "power_basis")}
    for chunk in pieces:
        for name, values in _columns(chunk, gpu).items():
            out[name][chunk.rows] = values
    return out


def predict_counters(fitted: Fitted, frame: pd.DataFrame) -> pd.DataFrame:
    """`predict`, and the counters. A row that no counter model covers is an error."""
    table = predict(fitted, frame)
    out = {f"pred_{name}": np.full(len(frame), np.nan) for name in METRICS}
    for chunk in chunks(fitted, frame, None):
        part, p, dtype, layout = chunk.part, chunk.p, chunk.coverage.dtype, chunk.coverage.layout
        measured = part.counters and find(part.counters.coverage, dtype, layout)
        if part.family != "hopper":
            error = PerfmodelError(
                "counters are predicted for CUTLASS's Hopper kernels: name a tile"
            )
            refuse(frame, chunk.rows[0], error, None)
        if not (part.counters and measured):
            what = f"counters in {dtype} {layout}"
            raise routing.no_model(fitted, what, part.backend, dtype, layout, mode="counters")
        e, trust = part.estimate(p, chunk.k, fitted.gpu), measured.range.trust(p) * chunk.seen
        trust = trust * (1 - chunk.k.is_split)  # The trees know nothing of a split k's slices.
        counted = part.counters.predict(p, chunk.k, e, fitted.gpu, trust)
        runtime_us = table["pred_runtime_us"].to_numpy()[chunk.rows]
        for name, values in with_rates(counted, p.flop, runtime_us).items():
            out[f"pred_{name}"][chunk.rows] = values
    return table.assign(**out)


def _columns(chunk: Chunk, gpu: Gpu) -> dict[str, Any]:
    part, p = chunk.part, chunk.p
    e = part.estimate(p, chunk.k, gpu)
    trust = part.trust(p) * chunk.seen
    runtime_us = part.runtime_us(p, e, gpu, trust)
    in_range = chunk.seen & (chunk.coverage.range.excess(p) == 1) & (part.basis == MEASURED)
    in_range &= (p.reads_c == 0) | chunk.coverage.reads_c
    columns = {
        "pred_runtime_us": runtime_us,
        "pred_tflops": p.flop / runtime_us / 1e6,
        "bound": bottleneck(e),
        "in_range": in_range,
        "basis": part.basis,
    }
    if part.interval is not None:
        low, high = part.interval.bounds(e, trust)
        columns["pred_runtime_lo_us"] = np.maximum(runtime_us * np.exp(low), roofline_us(p, gpu))
        columns["pred_runtime_hi_us"] = runtime_us * np.exp(high)
    if (load := sustained_load(part, chunk.coverage, p, e, runtime_us, gpu, trust)) is not None:
        sustained_us, power_w = load
        columns["pred_sustained_us"], columns["pred_power_w"] = sustained_us, power_w
        columns["pred_energy_j"] = energy_j = power_w * sustained_us * 1e-6
        columns["pred_gflops_per_w"] = p.flop / energy_j / 1e9
        lender = part.power and part.power.measured_on
        basis = np.array(f"{TRANSFERRED} from {lender}" if lender else MEASURED, dtype=object)
        columns["power_basis"] = np.where(np.isnan(power_w), np.array(None), basis)
    return columns


def bottleneck(e: Estimate) -> np.ndarray:
    terms = np.broadcast_arrays(*e.terms_us.values())
    return np.array(list(e.terms_us), dtype=object)[np.argmax(terms, axis=0)]


def sustained_load(
    part: Part,
    coverage: Coverage,
    p: Problems,
    e: Estimate,
    runtime_us: Array,
    gpu: Gpu,
    trust: Array,
) -> tuple[Array, Array] | None:
    """Sustained time and power: None, or NaN in a row, where no such power was measured."""
    measured = part.power and find(part.power.coverage, coverage.dtype, coverage.layout)
    if not (part.power and measured):
        return None
    known = ((p.batch == 1) | measured.batched) & (is_aligned(p) | (not any(measured.aligned_only)))
    load = part.power.load(p, e, runtime_us, gpu, np.minimum(trust, measured.range.trust(p)))
    return np.where(known, load.sustained_us, np.nan), np.where(known, load.power_w, np.nan)
