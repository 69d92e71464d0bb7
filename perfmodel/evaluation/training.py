"""From tables of measurements to a fitted model that knows its own held-out error."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from perfmodel.core.errors import PerfmodelError, unknown
from perfmodel.core.gpu import Gpu, find_gpu
from perfmodel.evaluation import metrics
from perfmodel.evaluation.outclassed import mark_outclassed
from perfmodel.io.descriptions import find_beside
from perfmodel.io.tables import read_table
from perfmodel.models import samples as sampling
from perfmodel.models.fitted import Fitted
from perfmodel.models.learners import LEARNERS, Learner
from perfmodel.models.part import MEASURED, TRANSFERRED, Part
from perfmodel.models.samples import Samples
from perfmodel.models.validation import FOLDS, Recipe, Validation, cross_validate, final_part
from perfmodel.progress import Progress, silent

Data: TypeAlias = pd.DataFrame | str | Path
MIN_SHAPES = 15
MIN_SHAPES_WITH_BASE = 5


@dataclass(frozen=True)
class Dataset:
    gpu: Gpu
    parts: list[Samples]
    siblings: list[Samples] = field(default_factory=list)  # Rows of another card with this chip.


def read_data(data: Data | Sequence[Data], gpu: str | Path | Gpu | None) -> Dataset:
    """Tables, files, or folders of Parquet files, all of one kind of GPU."""
    sources = [data] if isinstance(data, pd.DataFrame | str | Path) else list(data)
    frames = [source for source in sources if isinstance(source, pd.DataFrame)]
    paths = [Path(source) for source in sources if not isinstance(source, pd.DataFrame)]
    files = [f for path in paths for f in sorted(path.glob("*.parquet")) or [path]]
    tables = [sampling.good_rows(frame) for frame in (*frames, *map(read_table, files))]
    named = sorted({name for table in tables if "gpu" in table for name in table["gpu"].dropna()})
    if len(named) > 1:
        raise PerfmodelError(
            f"the rows come from several kinds of GPU ({', '.join(named)}). A model is for one"
        )
    if gpu is None and not named:
        raise PerfmodelError("the data has no gpu column. Name the card with --gpu")
    card = find_beside(named[0], files) if gpu is None else find_gpu(gpu)
    if named and named[0] != card.name:
        raise PerfmodelError(f"the rows were measured on {named[0]}, not on {card.name}")
    parts = sampling.split([table for table in tables if len(table)], card)
    if sources and not parts:
        raise PerfmodelError("the data has no row with the status ok")
    return Dataset(card, parts)


def with_sibling(dataset: Dataset, data: Data | Sequence[Data] | None) -> Dataset:
    if data is None:
        return dataset
    other, own = read_data(data, None), dataset.gpu
    same_chip = (other.gpu.arch, other.gpu.sm_count) == (own.arch, own.sm_count)
    if not same_chip or other.gpu.name == own.name:
        raise PerfmodelError(
            f"a sibling is another card with the same architecture and number of SMs, "
            f"and {other.gpu.name} is no such card to {own.name}"
        )
    return replace(dataset, siblings=other.parts)


def validate(
    dataset: Dataset, learner: str, base: Fitted | None, progress: Progress, notes: list[str]
) -> Iterator[tuple[Samples, Recipe, Validation]]:
    """Cross-validates each part that has enough shapes. The others are added to `notes`."""
    if learner not in LEARNERS:
        raise unknown("learner", learner, LEARNERS)
    if base and dataset.siblings:
        raise PerfmodelError("give a base or a sibling, not both")
    usable = []
    for samples in dataset.parts:
        recipe = _recipe(samples, LEARNERS[learner], base)
        recipe = replace(
            recipe, sibling=next((s for s in dataset.siblings if s.key == samples.key), None)
        )
        needed = MIN_SHAPES_WITH_BASE if recipe.same_arch else MIN_SHAPES
        count = samples[samples.has_runtime].shape_count
        if count >= needed:
            usable.append((samples, recipe))
        else:
            notes.append(f"{samples} has {count} shapes, and needs at least {needed}")
    if dataset.parts and not usable:
        hint = "" if base else ", or adapt a model of the same architecture with --base"
        raise PerfmodelError(f"too little data: {'; '.join(notes)}. Measure more shapes{hint}")
    steps = iter(range(1, FOLDS * len(usable) + 1))
    for samples, recipe in usable:
        _library_version(samples)
        yield (
            samples,
            recipe,
            cross_validate(
                samples, recipe, lambda: progress("fitting", next(steps), FOLDS * len(usable))
            ),
        )


def _recipe(samples: Samples, learner: Learner, base: Fitted | None) -> Recipe:
    if base is None:
        return Recipe(learner)
    part = next((part for part in base.parts if part.key == samples.key), None)
    return Recipe(learner, part, part is not None and base.gpu.arch == samples.gpu.arch)


def _library_version(samples: Samples) -> str | None:
    indexed = [i for i, kernel in enumerate(samples.kernels) if kernel.solution]
    rows = samples.frame[samples.frame["kernel"].isin(indexed)]
    versions = sorted(set(rows["library_version"].dropna().astype(str)))
    if len(versions) > 1:
        raise PerfmodelError(
            f"{samples} mixes library releases ({', '.join(versions)}), and a solution's index "
            "means another kernel in each. Train on one release"
        )
    return next(iter(versions), None)


def fit(
    dataset: Dataset,
    learner: str = "boosted",
    base: Fitted | None = None,
    progress: Progress = silent,
) -> Fitted:
    notes: list[str] = []
    parts = []
    credits = set(base.credits if base else ())
    for samples, recipe, validation in validate(dataset, learner, base, progress, notes):
        held_out = ",".join(samples.held_out_columns)
        scores = metrics.score(samples, validation.predicted)
        parts.append(
            replace(
                final_part(samples, recipe, validation),
                accuracy=[row | {"held_out": held_out} for row in scores],
                library_version=_library_version(samples),
            )
        )
        credits |= set(samples.frame["credit"].dropna().astype(str))
    if base is not None:
        fitted = {part.key for part in parts}
        parts += [part for part in _carried(base, dataset.gpu) if part.key not in fitted]
    if not parts:
        raise PerfmodelError(
            f"nothing to train on: give measurements, or a --base with {dataset.gpu.name}'s "
            f"architecture ({dataset.gpu.arch})"
        )
    left_out = [f"Left out: {note}" for note in notes]
    model = Fitted(dataset.gpu, parts, learner, sorted(credits), left_out, *_achieved(dataset))
    model = mark_outclassed(model, dataset.parts)
    return borrow_power(model, base) if base else model


def borrow_power(model: Fitted, lender: Fitted) -> Fitted:
    """Gives parts with no power rows the lender's power model, if the chips are the same.

    Its predictions say where they come from.
    """
    a, b = model.gpu, lender.gpu
    if (a.arch, a.sm_count, a.power_limit_w) != (b.arch, b.sm_count, b.power_limit_w):
        return model
    lent = {
        part.key: replace(part.power, measured_on=part.power.measured_on or b.name)
        if a.name != b.name
        else part.power
        for part in lender.parts
        if part.power
    }
    parts = [replace(part, power=part.power or lent.get(part.key)) for part in model.parts]
    origins = {p.power.measured_on for p in parts if p.power and p.power.measured_on} - {a.name}
    notes = [
        f"Power without an error above is transferred from {name}." for name in sorted(origins)
    ]
    return replace(model, parts=parts, notes=model.notes + notes)


def _achieved(dataset: Dataset) -> tuple[dict[str, float], float]:
    """The best TFLOP/s of each dtype, and the best GB/s on operands too large for the cache."""
    tflops: dict[str, float] = {}
    gbps = 0.0
    cache_bytes = max(dataset.gpu.l2_mb, dataset.gpu.last_level_cache_mb) * 2**20
    for part in dataset.parts:
        samples = part[part.has_runtime]
        rates = pd.Series(samples.p.flop / samples.runtime_us / 1e6)
        for dtype, rate in rates.groupby(samples.column("dtype")).max().items():
            tflops[dtype] = round(max(tflops.get(dtype, 0), rate), 2)
        moved = samples.p.a_bytes + samples.p.b_bytes + samples.p.d_bytes
        gbps = (moved / samples.runtime_us / 1e3).max(initial=gbps, where=moved > 4 * cache_bytes)
    return tflops, round(float(gbps))


def _carried(base: Fitted, gpu: Gpu) -> list[Part]:
    """The base's parts under the new card's description. Only one architecture's carry over."""
    measured = [part for part in base.parts if part.basis in (MEASURED, TRANSFERRED)]
    if base.gpu.name == gpu.name:
        return measured
    if base.gpu.arch != gpu.arch:
        return []
    # The base's errors, intervals, power and counters say nothing certain about another board.
    return [
        replace(p, basis=TRANSFERRED, accuracy=[], interval=None, power=None, counters=None)
        for p in measured
    ]
