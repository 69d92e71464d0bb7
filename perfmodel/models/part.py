"""One part of a model: a backend's family of kernels at one precision."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from perfmodel.core.gpu import Gpu
from perfmodel.models.counters import CounterModel
from perfmodel.models.coverage import Coverage, Range
from perfmodel.models.trees import Trees, matrix
from perfmodel.physics import FAMILIES, power
from perfmodel.physics.gemms import Array, Estimate, Kernels, Problems
from perfmodel.physics.roofline import roofline_us

# Where a part's knowledge comes from. Predictions repeat it in their `basis` column.
MEASURED, TRANSFERRED, ROOFLINE = "measured", "transferred", "roofline estimate"
# A stage's trees correct only the kernels within its margin of the last place asked for.
_STAGES = (1.2, slice(50)), (1.03, slice(50, None))
_MIN_PLACES = 5  # So that asking for fewer kernels does not change which is first.
_MIN_TO_SHORTLIST = 10


def precision(dtype: str) -> str:
    """bf16 and fp16 run on the same units with the same bytes, so they learn together."""
    return "16-bit" if dtype in ("bf16", "fp16") else dtype


@dataclass(frozen=True)
class Interval:
    """Bounds on log(measured / predicted) that held for 90% of held-out rows."""

    scale: Trees  # The typical error in each regime.
    low: float  # In units of that scale.
    high: float
    physics_low: float  # Of the physics alone.
    physics_high: float

    def bounds(self, e: Estimate, trust: Array) -> tuple[Array, Array]:
        scale = self.scale.evaluate(e.features, np.shape(e.time_us))
        low, high = np.minimum(self.low * scale, 0), np.maximum(self.high * scale, 0)
        return (
            low + (1 - trust) * np.minimum(self.physics_low - low, 0),
            high + (1 - trust) * np.maximum(self.physics_high - high, 0),
        )


@dataclass(frozen=True)
class PowerModel:
    constants: dict[str, float]
    coverage: list[Coverage]
    power_trees: Trees | None = None
    time_trees: Trees | None = None
    measured_on: str | None = None  # Another GPU, if the model is borrowed from it.

    def load(
        self, p: Problems, e: Estimate, runtime_us: Array, gpu: Gpu, trust: Array
    ) -> power.Load:
        load = power.load(p, e, runtime_us, gpu, self.constants)
        features, shape = power_features(e, load, runtime_us), np.shape(runtime_us)
        sustained_us, power_w = (
            value if trees is None else value * np.exp(trust * trees.evaluate(features, shape))
            for value, trees in (
                (load.sustained_us, self.time_trees),
                (load.power_w, self.power_trees),
            )
        )
        floor_us = roofline_us(p, gpu)
        return power.Load(
            np.maximum(sustained_us, floor_us), np.minimum(power_w, gpu.power_limit_w), load.demand
        )


def power_features(e: Estimate, load: power.Load, runtime_us: Array) -> dict[str, Array]:
    return {**e.features, "demand": load.demand, "correction": runtime_us / e.time_us}


@dataclass(frozen=True)
class Part:
    backend: str
    family: str
    precision: str
    basis: str
    constants: dict[str, float]
    coverage: list[Coverage]
    range: Range | None = None
    trees: Trees | None = None
    boosted: bool = False  # Whether `trees` is one sequence of ever smaller corrections.
    interval: Interval | None = None
    power: PowerModel | None = None
    counters: CounterModel | None = None
    library_version: str | None = None  # The release that its solution indices belong to.
    accuracy: list[dict[str, Any]] = field(default_factory=list)  # Rows of `perfmodel evaluate`.

    @property
    def key(self) -> tuple[str, str, str]:
        return self.backend, self.family, self.precision

    def estimate(self, p: Problems, k: Kernels, gpu: Gpu) -> Estimate:
        return FAMILIES[self.family].estimate(p, k, gpu, self.constants)

    def trust(self, p: Problems) -> Array:
        return 0.0 if self.range is None else self.range.trust(p)

    def runtime_us(self, p: Problems, e: Estimate, gpu: Gpu, trust: Array) -> Array:
        """The physics, corrected as far as the trees are trusted, and never under the roof."""
        time_us = e.time_us
        if self.trees is not None:
            time_us = time_us * np.exp(trust * self.trees.evaluate(e.features, np.shape(time_us)))
        return np.maximum(time_us, roofline_us(p, gpu))

    def contender_runtimes_us(
        self, p: Problems, e: Estimate, gpu: Gpu, trust: Array, usable: np.ndarray, top: int
    ) -> np.ndarray:
        """`runtime_us` for what may be among a problem's `top`, and infinity for the rest.

        `usable` has a row for each problem. The physics drops the hopeless kernels. Boosting makes
        most of its correction in its first trees, so those pick the contenders among the rest.
        """
        trees, width = self.trees, usable.shape[-1]
        if trees is None or not self.boosted or width < 2 * top + _MIN_TO_SHORTLIST:
            return np.where(usable.ravel(), self.runtime_us(p, e, gpu, trust), np.inf)
        x = matrix(e.features, trees.names, (usable.size,))
        floor_us, times = roofline_us(p, gpu), np.where(usable.ravel(), e.time_us, np.inf)
        for margin, stage in _STAGES:
            table = np.maximum(times, floor_us).reshape(usable.shape)
            bar = np.sort(table)[:, max(top, _MIN_PLACES) - 1, None] * margin
            rows = ((table <= bar) & usable).ravel().nonzero()[0]
            corrected = times[rows] * np.exp(
                trust[rows] * trees.predict(x.take(rows, axis=0), stage)
            )
            times = np.full(usable.size, np.inf)
            times[rows] = corrected
        return np.maximum(times, floor_us)
