"""Roofline plots, for speed and for energy."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize, to_rgba

from perfmodel.api import AnyModel, Model, as_models
from perfmodel.core import cells, schema
from perfmodel.core.context import BURST, IMPORTED, PROGRAM
from perfmodel.core.errors import PerfmodelError, unknown
from perfmodel.core.gpu import find_gpu
from perfmodel.core.operation import DTYPES, SPARSE, Operation, parse_dtype
from perfmodel.core.problem import flop, operand_bytes
from perfmodel.io import kernel_work
from perfmodel.plots import style
from perfmodel.predictor.fitted import Fitted
from perfmodel.predictor.shared_power import EXTRAPOLATED
from perfmodel.source.hardware import architecture
from perfmodel.source.requests import LINE_BYTES
from perfmodel.source.timing import L2_BYTES_PER_SM_CYCLE
from perfmodel.workloads import display

COLOURINGS = ("tile", "power", "efficiency", "gpu", "name")
_ROOF_COLOURS = ("#222222", "#c0392b", "#1f618d", "#1e8449", "#7d3c98", "#b9770e", "#117a8b")
_MAX_TILES = 12
_MAX_NAME = 40
_BANDWIDTH_REACH = 4
# By context. A filled mark is a measurement, and one of strokes a prediction.
_MEASURED_MARKS = {PROGRAM: "o", BURST: "s", IMPORTED: "^"}
_PREDICTED_MARKS = {PROGRAM: "x", BURST: "+", IMPORTED: "1"}


def roofline(
    gpus: AnyModel | Sequence[AnyModel],
    points: pd.DataFrame | str | Path | None = None,
    *,
    dtype: str | Sequence[str] | None = None,
    color: str | None = None,
    energy: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Each GPU's roofs, with measured (`runtime_us`) and predicted (`pred_runtime_us`) points.

    The points are GEMMs, or any kernels with their FLOP and bytes. `dtype` chooses the roofs; by
    default they are the points'. `energy` plots GFLOP/J.
    """
    points = None if points is None else _table(points)
    is_work = points is not None and kernel_work.states_work(points)
    color = color or ("name" if is_work else "tile")
    if color not in COLOURINGS:
        raise unknown("colouring", color, COLOURINGS)
    models = [model.fitted for model in as_models(gpus)]
    dtypes = [parse_dtype(d) for d in ([dtype] if isinstance(dtype, str) else dtype or ())]
    dots = None
    if points is None:
        dtypes = dtypes or [next(iter(models[0].achieved_tflops or models[0].gpu.peak_tflops))]
    else:
        work = kernel_work.normalize(points, *dtypes[:1]) if is_work else None
        dots = _dots(points, models, energy) if work is None else _work_dots(work, models, energy)
        dtypes = dtypes or list(dots["dtype"].unique())
    dtypes = list(dict.fromkeys(DTYPES[name].units for name in dtypes))
    roofs = [(m, Operation(d)) for m in models for d in dtypes if d in m.gpu.peak_tflops]
    if not roofs:
        models[0].gpu.peak_flops(dtypes[0])
    if dots is not None and "sparsity" in dots:
        sparse = set(dots.loc[dots["sparsity"] == SPARSE, ["gpu", "dtype"]].itertuples(index=False))
        roofs += [
            (m, replace(x, sparsity=SPARSE)) for m, x in roofs if (m.gpu.name, x.dtype) in sparse
        ]

    # The view always takes in the ridges, wherever the points are.
    marks = [m.gpu.peak_flops_of(x) / m.gpu.dram_gbps / 1e9 for m, x in roofs]
    reach = [min(marks) / 30, max(marks) * 8]
    if dots is not None and dots["x"].notna().any():
        reach += [dots["x"].min() / 1.6, dots["x"].max() * 1.6]
    ax = style.axes(ax)
    heights = _draw_roofs(ax, roofs, (min(reach), max(reach)), energy)
    if dots is not None:
        # A GPU's points take the colour of its first roof.
        pairs = [(m.gpu.name, to_rgba(c)) for (m, _), c in zip(roofs, cycle(_ROOF_COLOURS))]
        if "slope" in dots:
            # With no FLOP, a kernel is somewhere on the line of its bandwidth. Its start is shown.
            dots["x"] = dots["x"].fillna(min(reach))
            dots["y"] = dots["y"].fillna(dots["slope"] * min(reach))
        _draw_dots(ax, dots, color, dict(reversed(pairs)) if color == "gpu" else {})
        heights += [dots["y"].min(), dots["y"].max()]
    ax.set(xlim=(min(reach), max(reach)), ylim=(min(heights) / 1.6, max(heights) * 1.8))
    y_label = "Energy efficiency (GFLOP/J)" if energy else "Speed (TFLOP/s)"
    per = "DRAM" if is_work else "operand"
    style.log_axes(ax, f"Arithmetic intensity (FLOP per {per} byte)", y_label)
    ax.set_title(style.plain(", ".join(m.gpu.title for m in models)))
    bases = () if points is None else points.get("power_basis", ())
    if (energy or color == "power") and EXTRAPOLATED in set(bases):
        style.footnote(ax, f"Some predicted power is {EXTRAPOLATED}, with an unmeasured error.")
    style.legend_beside(ax)
    return ax


def hierarchical_roofline(
    model: Model,
    kernels: pd.DataFrame | str | Path,
    *,
    context: str = PROGRAM,
    ax: Axes | None = None,
) -> Axes:
    """Each row against its traffic at each level: its own bytes, or a GEMM's predicted ones."""
    kernels, gpu = _table(kernels), model.gpu
    levels = {"dram": ("DRAM, datasheet", gpu.dram_gbps)}
    cycles, left_out = gpu.sm_count * gpu.clock_mhz / 1e3, 0
    if kernel_work.states_work(kernels):
        every = kernel_work.normalize(kernels)
        table = every.query("flop > 0")
        left_out = len(every) - len(table)
        if table.empty:
            raise PerfmodelError(f"{cells.source(kernels)} has no row with FLOP to plot")
        architecture(gpu)
        levels["l2"] = ("L2, sustained", L2_BYTES_PER_SM_CYCLE * cycles)
        levels["l1"] = ("L1, a line a cycle", LINE_BYTES * cycles)
        moved = table[[f"{level}_bytes" for level in levels]].set_axis(list(levels), axis=1)
        x = moved.where(moved > 0).rdiv(table["flop"], axis=0).dropna(axis=1, how="all")
        y, kinds = table["flop"] / table["runtime_us"] / 1e6, table["kind"]
    else:
        table = model.predict(kernels, counters=True, context=context)
        hopper = next(part for part in model.fitted.parts if part.counters)
        levels["l2"] = ("L2, fitted", hopper.physics.constants["l2_bytes_per_clock"] * cycles)
        x = table[[f"pred_{level}_flop_per_byte" for level in levels]].set_axis(
            list(levels), axis=1
        )
        y = table["pred_tflops"]
        kinds = pd.Series(f"predicted, {style.context_names(table)}", index=table.index)
    peak = max(gpu.peak_flops(DTYPES[dtype].units) for dtype in table["dtype"].unique()) / 1e12
    ridge = peak * 1e3 / gpu.dram_gbps
    reach = min(x.min().min() / 1.6, ridge / 30), max(x.max().max() * 1.6, ridge * 8)
    ax = style.axes(ax)
    if len(table) <= 50:
        ax.hlines(y, x.min(axis=1), x.max(axis=1), color="#bbbbbb", lw=0.7, zorder=1)
    if "kind" in table and len(table) <= _MAX_TILES:
        for name, *at in zip(_short_names(table), x.max(axis=1), y, strict=True):
            ax.annotate(style.plain(name), tuple(at), (7, -3), textcoords="offset points", size=8)
    marks = {kind: "o" if kind == "measured" else "x" for kind in kinds.unique()}
    for level, colour in zip(x, style.COLOURS, strict=False):
        name, gbps = levels[str(level)]
        corners = np.array([reach[0], max(peak * 1e3 / gbps, reach[0]), reach[1]])
        text = f"{name}: {gbps / 1e3:.3g} TB/s"
        ax.plot(corners, np.minimum(peak, corners * gbps / 1e3), color=colour, label=text)
        for kind, mark in marks.items():
            rows, look = (kinds == kind).to_numpy(), style.marker_style(len(table))
            ax.scatter(x[level][rows], y[rows], color=colour, marker=mark, **look)
    for kind, mark in marks.items():
        ax.plot([], [], mark, color="#555555", label=kind)
    ax.set(xlim=reach, ylim=(min(y.min(), reach[0] * gpu.dram_gbps / 1e3) / 1.6, peak * 1.8))
    style.log_axes(ax, "Arithmetic intensity (FLOP per byte at each level)", "Speed (TFLOP/s)")
    if left_out:
        style.footnote(ax, f"Not shown: {left_out:,} with no FLOP")
    ax.set_title(style.plain(gpu.title))
    style.legend_beside(ax)
    return ax


def _table(points: pd.DataFrame | str | Path) -> pd.DataFrame:
    return points if isinstance(points, pd.DataFrame) else kernel_work.read_points(Path(points))


def _work_dots(work: pd.DataFrame, models: list[Fitted], energy: bool) -> pd.DataFrame:
    """A row with no FLOP has no x and y, only their ratio: its `slope`."""
    per_flop = 1 / work["energy_j"] / 1e9 if energy else 1 / work["runtime_us"] / 1e6
    flop = work["flop"].where(work["flop"] > 0)
    dots = work[["dtype", "kind"]].assign(
        gpu=work["gpu"].fillna(models[0].gpu.name),
        name=_short_names(work),
        x=flop / work["dram_bytes"],
        y=flop * per_flop,
        slope=work["dram_bytes"] * per_flop,
        power=work["power_w"],
        legend=work["kind"].where(
            flop.notna(), work["kind"] + " bandwidth,\nwhere no FLOP are counted"
        ),
        mark=work["kind"].map({"measured": "o", "predicted": "x"}),
    )
    dots.loc[flop.isna(), "mark"] = work["kind"].map({"measured": "-", "predicted": ":"})
    if not energy:
        dots["low"], dots["high"] = (flop / work[f"runtime_{end}_us"] / 1e6 for end in ("hi", "lo"))
    cards = {model.gpu.name: model.gpu for model in models}
    for (name, dtype), rows in work.groupby([dots["gpu"], "dtype"]):
        gpu = cards.get(name) or find_gpu(name)
        compute_us = rows["flop"] / gpu.peak_flops(dtype) * 1e6
        roof_us = np.fmax(compute_us, rows["dram_bytes"] / gpu.dram_gbps / 1e3)
        dots.loc[rows.index, "efficiency"] = 100 * roof_us / rows["runtime_us"]
    dots = dots[np.isfinite(dots["slope"])].reset_index(drop=True)
    if dots.empty:
        raise PerfmodelError("no row has an energy_j to plot")
    return dots


def _short_names(work: pd.DataFrame) -> list[str]:
    names = (" ".join(name.split()) or "unnamed" for name in work["name"])
    return [name if len(name) <= _MAX_NAME else f"{name[:24]}...{name[-13:]}" for name in names]


def _dots(points: pd.DataFrame, models: list[Fitted], energy: bool) -> pd.DataFrame:
    table = schema.normalize(points, warn=False).reset_index(drop=True)
    work = pd.Series(schema.by_operation(table, flop))
    gpus = table["gpu"].fillna(models[0].gpu.name) if "gpu" in table else models[0].gpu.name
    dots = pd.DataFrame({"dtype": table["dtype"], "gpu": gpus, "tile": style.tile_names(table)})
    dots["sparsity"] = table.get("sparsity")
    if "name" in table:
        dots["name"] = [
            display.label(row) for row in schema.records(table[["name", "m", "n", "k"]])
        ]
    moved = schema.by_operation(table, operand_bytes)
    dots["x"], dots["roof_us"] = work / moved, np.nan
    cards = {model.gpu.name: model.gpu for model in models}
    for name, rows in table.groupby(dots["gpu"]):
        gpu = cards.get(name) or find_gpu(name)
        operations, index = schema.operations(rows)
        peaks = np.array([gpu.peak_flops_of(operation) for operation in operations])[index]
        seconds = np.maximum(work[rows.index] / peaks, moved[rows.index] / gpu.dram_gbps / 1e9)
        dots.loc[rows.index, "roof_us"] = seconds * 1e6

    kinds = []
    for kind, prefix in ("measured", ""), ("predicted", "pred_"):
        runtime_us, power_w, energy_j = (
            schema.numbers(table, prefix + name) if prefix + name in table else np.nan
            for name in ("runtime_us", "power_w", "energy_j")
        )
        y = work / energy_j / 1e9 if energy else work / runtime_us / 1e6
        columns = {"y": y, "power": power_w, "efficiency": 100 * dots["roof_us"] / runtime_us}
        good = np.isfinite(y) & (y > 0) & (schema.succeeded(table) | bool(prefix))
        legend, mark = _marks(table, kind)
        kinds.append(dots.assign(kind=kind, legend=legend, mark=mark, **columns)[good])
    if not any(map(len, kinds)):
        wanted = "energy_j" if energy else "runtime_us"
        source = points.attrs.get("source", "the table")
        raise PerfmodelError(f"{source} has no row with {wanted} or pred_{wanted} to plot")
    return pd.concat(kinds, ignore_index=True)


def _marks(table: pd.DataFrame, kind: str) -> tuple[Any, Any]:
    """The legend's words and the marker for each row's measured or predicted point."""
    contexts = pd.Series(schema.contexts(table, BURST if kind == "measured" else PROGRAM))
    marks = _MEASURED_MARKS if kind == "measured" else _PREDICTED_MARKS
    if contexts.nunique() == 1:
        return f"{kind}, " + contexts, marks[PROGRAM]
    return f"{kind}, " + contexts, contexts.map(marks)


def _draw_roofs(
    ax: Axes, roofs: list[tuple[Fitted, Operation]], reach: tuple[float, float], energy: bool
) -> list[float]:
    heights = []
    for i, (model, operation) in enumerate(roofs):
        dtype = operation.kind
        gpu, colour = model.gpu, _ROOF_COLOURS[i % len(_ROOF_COLOURS)]
        scale = 1e3 / gpu.power_limit_w if energy else 1.0
        lines = [("datasheet", "-", gpu.peak_flops_of(operation) / 1e12, gpu.dram_gbps)]
        if dtype in model.achieved_tflops and model.achieved_gbps:
            lines.append(("measured", "--", model.achieved_tflops[dtype], model.achieved_gbps))
        for kind, dashes, tflops, gbps in lines:
            ridge = tflops * 1e3 / gbps
            x = np.array([reach[0], ridge, reach[1]])
            y = np.minimum(tflops, x * gbps / 1e3) * scale
            label = f"{gpu.name} {dtype}, {kind}\n{tflops:,.4g} TFLOP/s, {gbps / 1e3:.3g} TB/s"
            label += f" at {gpu.power_limit_w:g} W" if energy else ""
            label += f"\nridge at {ridge:.0f} FLOP/B" if kind == "datasheet" else ""
            marker = "D" if kind == "datasheet" else ""
            ax.plot(
                x, y, dashes, color=colour, lw=1.4, marker=marker, ms=5, markevery=[1], label=label
            )
            heights += [y[0], y[-1]]
    return heights


def _draw_dots(ax: Axes, dots: pd.DataFrame, color: str, fixed: dict[str, Any]) -> None:
    look = style.marker_style(len(dots))
    if color not in dots:
        raise PerfmodelError(f"no point has a {color} to colour by")
    in_order, dots = dots, dots.sample(frac=1, random_state=0)  # No colour buries the others.
    if color in ("tile", "gpu", "name"):
        common = sorted(dots[color].value_counts().index[:_MAX_TILES], key=lambda s: (len(s), s))
        if color == "name":
            common = list(in_order["name"].unique()[: len(style.COLOURS)])
        palette = {n: fixed.get(n, c) for n, c in zip(common, style.COLOURS, strict=False)}
        colours = np.array([palette.get(name, (0.6, 0.6, 0.6, 1)) for name in dots[color]])
        others = (
            {f"other {color}s": (0.6, 0.6, 0.6, 1)} if len(common) < dots[color].nunique() else {}
        )
        for name, colour in (palette | others).items():
            ax.plot([], [], "s", color=colour, label=style.plain(name))
    else:
        if dots[color].isna().all():
            raise PerfmodelError(f"no point has a {color} to colour by")
        scale = ScalarMappable(Normalize(dots[color].min(), dots[color].max()), "viridis")
        colours = scale.to_rgba(dots[color].to_numpy())
        colours[dots[color].isna()] = (0.6, 0.6, 0.6, 1)
        label = "Power (W)" if color == "power" else "Share of the datasheet roof (%)"
        ax.figure.colorbar(scale, ax=ax, label=label, location="bottom", shrink=0.6, aspect=40)
    for (kind, legend, mark), rows in dots.groupby(["kind", "legend", "mark"]).indices.items():
        x, y, width = dots["x"].iloc[rows], dots["y"].iloc[rows], 0.0 if kind == "measured" else 1.2
        if mark in ("-", ":"):
            starts = np.column_stack([x, y])
            lines = np.stack([starts, starts * _BANDWIDTH_REACH], axis=1)
            ax.add_collection(LineCollection(list(lines), colors=colours[rows], linestyles=mark))
            ax.plot([], [], ls=mark, color="#555555", label=legend)
            continue
        if "low" in dots and kind == "predicted":
            ends = dots["low"].iloc[rows], dots["high"].iloc[rows]
            ax.vlines(x, *ends, colors=colours[rows], lw=1, alpha=0.4)
        ax.scatter(x, y, c=colours[rows], marker=mark, linewidths=width, zorder=1.5, **look)
        ax.plot([], [], marker=mark, ls="", color="#555555", label=legend)
