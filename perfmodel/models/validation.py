"""Cross-validation by whole shapes, which also calibrates the intervals."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from perfmodel.models import fitting
from perfmodel.models.learners import Learner
from perfmodel.models.part import Interval, Part, PowerModel
from perfmodel.models.samples import Samples
from perfmodel.physics.counters import Counters
from perfmodel.physics.roofline import roofline_us

FOLDS = 5
MIN_POWER_ROWS = 20
MIN_COUNTER_ROWS = 100


@dataclass(frozen=True)
class Recipe:
    """How a part is fitted."""

    learner: Learner
    base: Part | None = None
    same_arch: bool = False
    sibling: Samples | None = None

    def without(self, test: Samples, columns: list[str]) -> "Recipe":
        """A held-out shape is held out of the sibling's rows too."""
        if self.sibling is None:
            return self
        theirs, held_out = (rows.frame.set_index(columns).index for rows in (self.sibling, test))
        return replace(self, sibling=self.sibling[~theirs.isin(held_out)])

    def runtime(self, samples: Samples) -> Part:
        return fitting.fit_runtime(samples, self.learner, self.base, self.same_arch, self.sibling)

    def power(self, part: Part, samples: Samples) -> PowerModel:
        rows = samples[samples.has_power]
        return fitting.fit_power(part, rows, self.learner, self.base.power if self.base else None)


@dataclass(frozen=True)
class Validation:
    """Predictions for each row by a model that never saw its shape."""

    predicted: pd.DataFrame  # runtime_us, lo_us, hi_us, power_w, energy_j and the counters
    physics: pd.DataFrame  # The same with no trees.
    interval: Interval
    keep_runtime_trees: bool
    keep_power_trees: bool
    keep_time_trees: bool


def _enough(samples: Samples, rows: np.ndarray, least: int) -> bool:
    return rows.sum() >= least and len(set(samples.folds(FOLDS)[rows])) > 2


def has_enough_power(samples: Samples) -> bool:
    return _enough(samples, samples.has_power, MIN_POWER_ROWS)


def has_enough_counters(samples: Samples) -> bool:
    return samples.key[1] == "hopper" and _enough(samples, samples.has_counters, MIN_COUNTER_ROWS)


def cross_validate(samples: Samples, recipe: Recipe, on_fold: Callable[[], None]) -> Validation:
    folds, gpu, with_power = samples.folds(FOLDS), samples.gpu, has_enough_power(samples)
    names = "runtime", "physics", "power", "sustained", "plain_power", "plain_sustained"
    out = {name: np.full(len(samples), np.nan) for name in (*names, "trust")}
    counted = np.full((len(Counters._fields), len(samples)), np.nan)
    for fold in np.unique(folds):
        rows = np.flatnonzero(folds == fold)
        train, test = samples[folds != fold], samples[rows]
        part = recipe.without(test, samples.held_out_columns).runtime(train)
        e, trust = part.estimate(test.p, test.k, gpu), part.trust(test.p)
        out["trust"][rows] = trust
        out["runtime"][rows] = runtime_us = part.runtime_us(test.p, e, gpu, trust)
        out["physics"][rows] = np.maximum(e.time_us, roofline_us(test.p, gpu))
        if with_power:
            model = recipe.power(part, train)
            for prefix, weight in ("", trust), ("plain_", 0.0):
                load = model.load(test.p, e, runtime_us, gpu, weight)
                out[f"{prefix}power"][rows] = load.power_w
                out[f"{prefix}sustained"][rows] = load.sustained_us
        if has_enough_counters(samples):
            counters = fitting.fit_counters(part, train[train.has_counters], recipe.learner)
            counted[:, rows] = counters.predict(test.p, test.k, e, gpu, trust)
        on_fold()

    def choose(name: str, plain: str, measured: str) -> tuple[bool, np.ndarray]:
        known = not np.isnan(out[name]).all()
        keep = known and fitting.gains(out[name], out[plain], samples.column(measured))
        return keep, out[name if keep else plain]

    keep_runtime, runtime_us = choose("runtime", "physics", "runtime_us")
    keep_power, power_w = choose("power", "plain_power", "power_w")
    keep_time, sustained_us = choose("sustained", "plain_sustained", "sustained_us")

    # Each fold's interval is calibrated on the others, so its coverage is held out too.
    e = part.estimate(samples.p, samples.k, gpu)
    shapes = samples.frame.groupby(["m", "n", "k"]).ngroup().to_numpy()
    errors = np.log(samples.runtime_us / runtime_us), np.log(samples.runtime_us / out["physics"])
    bounds = np.empty((2, len(samples)))
    for fold in np.unique(folds):
        interval = fitting.fit_interval(
            e, *errors, shapes, np.flatnonzero((folds != fold) & samples.has_runtime)
        )
        bounds[:, folds == fold] = np.array(interval.bounds(e, out["trust"]))[:, folds == fold]
    lo_us, hi_us = runtime_us * np.exp(bounds)
    return Validation(
        predictions(runtime_us, power_w, sustained_us).assign(
            lo_us=lo_us, hi_us=hi_us, **Counters(*counted)._asdict()
        ),
        predictions(out["physics"], out["plain_power"], out["plain_sustained"]),
        fitting.fit_interval(e, *errors, shapes, np.flatnonzero(samples.has_runtime)),
        keep_runtime,
        keep_power,
        keep_time,
    )


def predictions(
    runtime_us: np.ndarray, power_w: np.ndarray, sustained_us: np.ndarray
) -> pd.DataFrame:
    energy_j = power_w * sustained_us * 1e-6
    return pd.DataFrame({"runtime_us": runtime_us, "power_w": power_w, "energy_j": energy_j})


def final_part(samples: Samples, recipe: Recipe, validation: Validation) -> Part:
    """Fitted on all rows, with only the corrections that gained on held-out shapes."""
    part = replace(
        recipe.runtime(samples), coverage=samples.coverage(), interval=validation.interval
    )
    if not validation.keep_runtime_trees:
        part = replace(part, trees=None)
    if has_enough_counters(samples):
        rows = samples[samples.has_counters]
        part = replace(part, counters=fitting.fit_counters(part, rows, recipe.learner))
    if not has_enough_power(samples):
        return part
    model = recipe.power(part, samples)
    model = replace(
        model,
        # fp16 switches more bits than bf16 does, so power is not shared between them.
        coverage=samples[samples.has_power].coverage(share_dtypes=False),
        power_trees=model.power_trees if validation.keep_power_trees else None,
        time_trees=model.time_trees if validation.keep_time_trees else None,
    )
    return replace(part, power=model)
