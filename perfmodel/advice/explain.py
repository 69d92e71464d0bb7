"""Why a kernel takes its time, and which nearby sizes would be faster."""

import math
from dataclasses import dataclass, replace
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from perfmodel.advice import wording
from perfmodel.advice.ranking import Candidates, Goal
from perfmodel.core import schema
from perfmodel.core.kernel import Kernel
from perfmodel.core.problem import MAX_SIZE, Problem
from perfmodel.io.text import number, percent, to_html, to_text
from perfmodel.models import prediction, routing
from perfmodel.models.fitted import Fitted
from perfmodel.physics.gemms import Estimate, Kernels

BOUNDS = {
    "compute": "the matrix units",
    "shared_memory": "reading operands from shared memory",
    "l2": "loading tiles from L2",
    "dram": "traffic to DRAM",
    "edge_tiles": "filling tiles past the matrix's edge with zeros",
    "epilogue": "storing and reducing the output",
    "latency": "launch and load latency",
}
_MIN_GAIN = 0.03  # A smaller one is within the model's error.
_MAX_CHANGE = 0.15


@dataclass(frozen=True)
class Explanation:
    """`facts` is the prediction and the physics' counts. What is unknown is None."""

    title: str
    facts: dict[str, Any]
    terms_us: dict[str, float]
    nearby: list[dict[str, Any]]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        terms = {f"{name}_us": value for name, value in self.terms_us.items()}
        return {**self.facts, **terms, "nearby": self.nearby}

    @property
    def reason(self) -> str:
        return (
            f"{number(self.facts['pred_runtime_us'])} us, bound by {BOUNDS[self.facts['bound']]}."
        )

    def lines(self) -> list[str]:
        f = self.facts
        lines = [self.reason]
        if f["tiles"] is None:
            lines.append("The library picks its own tile, so its waves and occupancy are unknown.")
        else:
            lines += [
                f"Waves: {f['waves']:,}, for {f['tiles']:,} tiles "
                f"at {f['tiles_per_wave']:,} a wave. "
                f"{percent(f['last_wave_idle'])} of the last is idle.",
                f"Padding: {percent(f['padding_waste'])} of the multiplies are past the edges.",
                f"Occupancy: {percent(f['occupancy'])} of an SM's warps.",
            ]
        return [
            *lines,
            f"Arithmetic intensity: {number(f['flop_per_byte'])} FLOP per operand byte.",
        ]

    def _sections(self) -> list[tuple[str, pd.DataFrame]]:
        terms = sorted(self.terms_us.items(), key=lambda item: -item[1])
        rows = [(name, value, BOUNDS[name]) for name, value in terms]
        table = pd.DataFrame(rows, columns=["term", "time (us)", "spent on"])
        sections = [
            ("Physical terms. They overlap, so they add up to more than the runtime.", table)
        ]
        if self.nearby:
            nearby = pd.DataFrame(self.nearby).rename(columns={"pred_runtime_us": "time (us)"})
            nearby["gain"] = nearby["gain"].map(percent)
            sections.append(("Faster sizes nearby. A smaller one's gain is per FLOP.", nearby))
        return sections

    @property
    def _ending(self) -> list[str]:
        return [
            *([] if self.nearby else ["No nearby size is predicted to be faster."]),
            *self.notes,
        ]

    def __repr__(self) -> str:
        tables = [f"{heading}\n{to_text(table)}" for heading, table in self._sections()]
        return "\n\n".join([self.title, "\n".join(self.lines()), *tables, *self._ending])

    def _repr_html_(self) -> str:
        tables = "".join(f"<p>{heading}</p>{to_html(table)}" for heading, table in self._sections())
        start, end = ("<br>".join(map(escape, text)) for text in (self.lines(), self._ending))
        return f"<p><b>{escape(self.title)}</b><br>{start}</p>{tables}<p>{end}</p>"


def explain(fitted: Fitted, problem: Problem, kernel: Kernel) -> Explanation:
    """A kernel with nothing but a backend, or not even that, means the best that has a tile."""
    if kernel == Kernel(kernel.backend) and kernel.backend not in wording.LIBRARY_NAMES:
        kernel = _best_kernel(fitted, problem, kernel.backend or None)
    kernel = routing.find_route(fitted, kernel, problem.dtype, problem.layout).kernel
    frame = schema.problem_table(problem, kernel)
    predicted = prediction.predict(fitted, frame)
    (chunk,) = prediction.chunks(fitted, frame, None)
    e = chunk.part.estimate(chunk.p, chunk.k, fitted.gpu)
    facts = schema.records(predicted)[0] | _counts(problem, e)
    return Explanation(
        f"{problem} on {fitted.gpu.title}, {kernel}",
        facts,
        {name: _scalar(term) for name, term in e.terms_us.items()},
        _nearby(fitted, problem, kernel, facts),
        wording.caveats(predicted),
    )


def _best_kernel(fitted: Fitted, problem: Problem, backend: str | None) -> Kernel:
    pool = Candidates(fitted, problem.dtype, problem.layout, backend)
    costs = pool.problem_costs(problem, Goal(), top=1)
    usable = [pool.routes[i].kernel for i in np.argsort(costs) if np.isfinite(costs[i])]
    if not usable:
        raise pool.refusal(problem)
    # The textbook kernel is explained only on request: it says nothing of why cuBLAS is slow.
    tiled = (kernel for kernel in usable if kernel.tile_m and kernel.backend != "tiled")
    return next(tiled, usable[0])


def _scalar(value: Any) -> float:
    return float(np.ravel(value)[0])


def _counts(problem: Problem, e: Estimate) -> dict[str, Any]:
    tiles, slots = _scalar(e.tiles), _scalar(e.slots)
    names = "tiles", "tiles_per_wave", "waves", "last_wave_idle", "padding_waste", "occupancy"
    values: tuple[Any, ...] = (None,) * len(names)
    if not math.isnan(tiles):
        waves = math.ceil(tiles / slots)
        waste = 1 - problem.flop / _scalar(e.executed_flop)
        values = int(tiles), int(slots), waves, waves - tiles / slots, waste, _scalar(e.occupancy)
    intensity = problem.flop / problem.operand_bytes
    return {**dict(zip(names, values, strict=True)), "flop_per_byte": intensity}


def _nearby(
    fitted: Fitted, problem: Problem, kernel: Kernel, facts: dict[str, Any]
) -> list[dict[str, Any]]:
    """For each size, the best way up and the best way down, by the same kernel."""
    changes = {}
    spans = Kernels.of([kernel])
    tiles = {"m": int(spans.span_m[0]), "n": int(spans.span_n[0])}
    for name in ("m", "n", "k"):
        size, tile = getattr(problem, name), tiles.get(name, 0)
        for multiple in filter(None, (tile, 128, 64, 8)):
            padded = -(-size // multiple) * multiple
            # Padding may grow a small size many times: the test is whether it takes less time.
            changes[name, padded] = f"pad {name} to a multiple of {multiple}"
        if tile and facts["waves"] > 1:
            across = facts["tiles"] // math.ceil(size / tile)
            fitting = (facts["waves"] - 1) * facts["tiles_per_wave"] // across * tile
            if fitting >= (1 - _MAX_CHANGE) * size:
                changes[name, fitting] = f"keep {name} under the last wave"
        elif name != "k" and not tile and size // 128 * 128 >= (1 - _MAX_CHANGE) * size:
            changes[name, size // 128 * 128] = f"trim {name} to a multiple of 128"
    changes = {key: text for key, text in changes.items() if key[1] <= MAX_SIZE}
    others = [replace(problem, **{name: size}) for name, size in changes]
    frame = pd.concat([schema.problem_table(other, kernel) for other in others], ignore_index=True)
    times = prediction.predict(fitted, frame, reasons={})["pred_runtime_us"]

    best: dict[tuple[str, bool], dict[str, Any]] = {}
    for ((name, size), change), other, time_us in zip(changes.items(), others, times, strict=True):
        gain = 1 - time_us / facts["pred_runtime_us"] / min(other.flop / problem.flop, 1)
        direction = name, size > getattr(problem, name)
        # Of two sizes that gain about the same, the rounder one comes first and stays.
        if gain >= max(_MIN_GAIN, best.get(direction, {}).get("gain", 0) + 0.01):
            sizes = {"m": other.m, "n": other.n, "k": other.k}
            best[direction] = {**sizes, "change": change, "pred_runtime_us": time_us, "gain": gain}
    return sorted(best.values(), key=lambda row: -row["gain"])
