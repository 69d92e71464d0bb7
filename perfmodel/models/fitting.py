"""Fitting one part: the physics' constants, the trees, the power model and the interval."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from perfmodel.models.counters import CounterModel
from perfmodel.models.coverage import Range
from perfmodel.models.learners import Learner, boosted, coarse_forest
from perfmodel.models.part import MEASURED, Interval, Part, PowerModel, power_features
from perfmodel.models.samples import Samples
from perfmodel.models.trees import OWN_CARD, Trees, matrix
from perfmodel.physics import FAMILIES, counters, power
from perfmodel.physics.gemms import Constant, Constants, Estimate

INTERVAL_QUANTILES = (0.05, 0.95)
_MAX_PHYSICS_ROWS = 8000  # A few dozen constants gain nothing from more.
_ERROR_SCALE = 0.05  # Larger errors count linearly, so that outliers do not drag the fit.
_MIN_TREE_SHAPES = 15
_MIN_GAIN = 0.97
_SIBLING_WEIGHT = 0.5
_MAX_COUNTER_CORRECTION = 0.15


def fit_constants(
    specs: Mapping[str, Constant],
    residuals: Callable[[Constants], np.ndarray],
    prior: Constants | None = None,
    stiffness: float = 0.02,
) -> dict[str, float]:
    """Least squares on logarithms. What the rows leave open stays near the prior or first guess."""
    from scipy.optimize import least_squares

    guess, low, high = np.log(np.array(list(specs.values()))).T
    start = guess if prior is None else np.log([prior[n] or s.guess for n, s in specs.items()])
    start = np.clip(start, low + 1e-6, high - 1e-6)

    def named(x: np.ndarray) -> dict[str, float]:
        return dict(zip(specs, np.exp(x).tolist(), strict=True))

    def penalised(x: np.ndarray) -> np.ndarray:
        errors = residuals(named(x)) / _ERROR_SCALE
        softened = errors * np.sqrt(2 / (1 + np.sqrt(1 + errors**2)))
        return np.concatenate([softened * _ERROR_SCALE, stiffness * (x - start)])

    return named(least_squares(penalised, start, bounds=(low, high), ftol=1e-4, max_nfev=50).x)


def _thinned(samples: Samples) -> Samples:
    return samples[np.random.default_rng(0).permutation(len(samples))[:_MAX_PHYSICS_ROWS]]


def fit_runtime(
    samples: Samples,
    learner: Learner,
    base: Part | None,
    same_arch: bool,
    sibling: Samples | None = None,
) -> Part:
    """A `base` lends its constants as a prior and, on the same architecture, its trees.

    A `sibling` card's rows show the trees where its own physics errs, which is much the same here.
    """
    samples = samples[samples.has_runtime]
    part = _fit_physics(samples, base, same_arch)
    inherited = part.trees
    if samples.shape_count < _MIN_TREE_SHAPES:
        return part
    e = part.estimate(samples.p, samples.k, samples.gpu)
    names = list(inherited.names if inherited else e.features)
    if sibling is not None and (sibling := sibling[sibling.has_runtime]).shape_count:
        names.append(OWN_CARD)
        own = _lessons(samples, e, names)
        e = _fit_physics(sibling, None, False).estimate(sibling.p, sibling.k, sibling.gpu)
        x, y, weight = _lessons(sibling, e._replace(features=e.features | {OWN_CARD: 0.0}), names)
        x, y, weight = map(np.concatenate, zip(own, (x, y, _SIBLING_WEIGHT * weight), strict=True))
    else:
        x, y, weight = _lessons(samples, e, names)
    trees = learner(x, y - inherited.predict(x) if inherited else y, names, weight / weight.mean())
    return replace(
        part,
        trees=inherited + trees if inherited else trees,
        boosted=learner is boosted and not inherited,
    )


def _fit_physics(samples: Samples, base: Part | None, same_arch: bool) -> Part:
    family, few = FAMILIES[samples.key[1]], _thinned(samples)
    inherited = base.trees if base and same_arch else None

    def residuals(constants: Constants) -> np.ndarray:
        time_us = family.estimate(few.p, few.k, samples.gpu, constants).time_us
        return np.log(time_us / few.runtime_us) + offset

    offset = 0.0 if base is None or inherited is None else _correction(inherited, base, few)
    # One shape's rows err together, so the prior is weighed against shapes, not rows.
    stiffness = (0.15 if inherited else 0.03) * (len(few) / few.shape_count) ** 0.5
    prior = base.constants if base else None
    constants = fit_constants(family.constants, residuals, prior, stiffness)
    part = Part(*samples.key, MEASURED, constants, [], Range.of(samples.p), inherited)
    if base and base.range and inherited:
        part = replace(part, range=base.range.joined(Range.of(samples.p)))
    return part


def _lessons(samples: Samples, e: Estimate, names: list[str]) -> tuple[np.ndarray, ...]:
    """What the trees learn from: features, the physics' log errors, and weights."""
    # Advice depends on telling the fastest kernels apart, so they count up to three times.
    best_us = samples.frame.groupby(samples.problem_ids)["runtime_us"].transform("min").to_numpy()
    weight = 1 + 2 * (best_us / samples.runtime_us) ** 4
    # The batches of one matrix size err together, so many of them count as fewer.
    batches = samples.frame.groupby(["m", "n", "k"])["batch"].transform("nunique").to_numpy()
    x = matrix(e.features, names, (len(samples),))
    return x, np.log(samples.runtime_us / e.time_us), weight / np.sqrt(batches)


def _correction(trees: Trees, part: Part, samples: Samples) -> np.ndarray:
    e = part.estimate(samples.p, samples.k, samples.gpu)
    return part.trust(samples.p) * trees.evaluate(e.features, (len(samples),))


def fit_power(
    part: Part, samples: Samples, learner: Learner, base: PowerModel | None
) -> PowerModel:
    """Fits on rows with power, with trees that correct its power and its time."""
    e = part.estimate(samples.p, samples.k, samples.gpu)
    predicted_us = part.runtime_us(samples.p, e, samples.gpu, 1.0)
    runtime_us = np.where(samples.has_runtime, samples.runtime_us, predicted_us)
    samples = replace(samples, frame=samples.frame.assign(runtime_us=runtime_us))
    few = _thinned(samples)
    few_e = part.estimate(few.p, few.k, few.gpu)

    def errors(load: power.Load, rows: Samples) -> tuple[np.ndarray, np.ndarray]:
        return (
            np.log(rows.column("power_w") / load.power_w),
            np.log(rows.column("sustained_us") / load.sustained_us),
        )

    def residuals(constants: Constants) -> np.ndarray:
        load = power.load(few.p, few_e, few.runtime_us, few.gpu, constants)
        return np.concatenate(errors(load, few))

    prior = base.constants if base else None
    model = PowerModel(fit_constants(power.CONSTANTS, residuals, prior), [])
    load = power.load(samples.p, e, samples.runtime_us, samples.gpu, model.constants)
    features = power_features(e, load, samples.runtime_us)
    names, weight = list(features), np.ones(len(samples))
    x = matrix(features, names, weight.shape)
    power_trees, time_trees = (learner(x, y, names, weight) for y in errors(load, samples))
    return replace(model, power_trees=power_trees, time_trees=time_trees)


def fit_counters(part: Part, samples: Samples, learner: Learner) -> CounterModel:
    measured = samples.frame[list(counters.Counters._fields)].to_numpy().T

    def errors(constants: Constants) -> np.ndarray:
        return np.log(measured / counters.count(samples.p, samples.k, samples.gpu, constants)[0])

    constants = fit_constants(counters.CONSTANTS, lambda c: errors(c).ravel())
    features = part.estimate(samples.p, samples.k, samples.gpu).features
    features |= counters.count(samples.p, samples.k, samples.gpu, constants)[1]
    names, weight = list(features), np.ones(len(samples))
    x = matrix(features, names, weight.shape)
    # Large misses come from blocks that drift apart by chance, and teach nothing about others.
    targets = np.clip(errors(constants), -_MAX_COUNTER_CORRECTION, _MAX_COUNTER_CORRECTION)
    trees = [learner(x, y, names, weight) for y in targets]
    return CounterModel(constants, trees, samples.coverage())


def gains(with_trees: np.ndarray, without: np.ndarray, measured: np.ndarray) -> bool:
    """Whether a learned correction lowered the held-out error by enough to be kept."""
    errors = [np.nanmean(np.abs(predicted / measured - 1)) for predicted in (with_trees, without)]
    return bool(errors[0] < _MIN_GAIN * errors[1])


def fit_interval(
    e: Estimate,
    errors: np.ndarray,
    physics_errors: np.ndarray,
    shapes: np.ndarray,
    rows: np.ndarray,
) -> Interval:
    """From the held-out log errors of `rows`. `shapes` numbers each row's shape."""
    names = list(e.features)
    x = matrix(e.features, names, errors.shape)[rows]
    errors, shapes = errors[rows], shapes[rows]
    # A regime needs many shapes, or its scale would only repeat their luck.
    rows_per_shape = np.bincount(shapes)[shapes].mean() * min(8000 / len(rows), 1)
    min_leaf = round(max(40, 25 * rows_per_shape))
    size = np.abs(errors) + 1e-3
    scale = coarse_forest(x, np.minimum(size, np.quantile(size, 0.98)), names, min_leaf)
    low, high = np.quantile(errors / scale.predict(x), INTERVAL_QUANTILES).tolist()
    physics_low, physics_high = np.quantile(physics_errors[rows], INTERVAL_QUANTILES).tolist()
    return Interval(scale, low, high, physics_low, physics_high)
