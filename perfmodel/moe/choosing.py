"""The setting for each count of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from perfmodel import backends
from perfmodel.moe.frameworks import Framework
from perfmodel.moe.layer import Layer
from perfmodel.moe.settings import Setting
from perfmodel.physics.equations import named
from perfmodel.physics.families import stand_ins
from perfmodel.physics.quantities import Kernels, Machine, Problems
from perfmodel.physics.tracing import Array, Tracer
from perfmodel.predictor.columns import Evaluator
from perfmodel.predictor.part import corrected
from perfmodel.predictor.scope import Scope

# A loader takes the nearest count, so these are closer together than the frameworks' own.
TOKENS = (1, 2, 4, 8, *(step << power for power in range(3, 12) for step in (2, 3)), 8192)
# A predicted gain under this leaves the default in place. On held-out pairs of settings, it is
# where three gains in four become real.
DOUBT = 0.03


@dataclass(frozen=True)
class Choice:
    """The times are of both products, without the routing and activation kernels."""

    tokens: int
    setting: Setting
    time_us: float
    default: Setting
    default_us: float
    ranking: tuple[Setting, ...]  # Best first. No two differ only in their group size.

    @property
    def gain(self) -> float:
        return self.default_us / self.time_us

    def rivals(self, count: int) -> list[Setting]:
        return [self.default, *self.ranking[:count]]


def _both_us(layer: Layer, scope: Scope, tokens: Array, k: Kernels) -> Array:
    """A default need not have been measured, so the trees correct every setting alike."""
    part, gpu, total_us = scope.part, scope.gpu, 0.0
    for problem, more in layer.products(1):
        sizes = tokens, *problem.sizes[1:]
        p = Problems.of(sizes, problem.operation, scope.coverage.context, gpu)._replace(**more)
        e = part.estimate(p, k, Machine.of(gpu))
        total_us = total_us + corrected(e.time_us, part.trees, e.features, part.trust(p))
    return total_us


def times_us(layer: Layer, scope: Scope, settings: Sequence[Setting]) -> list[np.ndarray]:
    """Of both products, for each of `TOKENS`."""
    kernels = Kernels.of([setting.kernel for setting in settings])
    if scope.part.trees is None:  # Only they need the interpreter, which takes seconds to compile.
        return [_both_us(layer, scope, float(tokens), kernels) for tokens in TOKENS]
    tracer = Tracer()
    k = stand_ins(tracer, "k", Kernels)
    outputs = {"time_us": _both_us(layer, scope, tracer.input("tokens"), k)}
    evaluate = Evaluator(outputs, list(named("k", k)), ["tokens"])
    return [evaluate(np.array(kernels), np.array([float(tokens)]))[0] for tokens in TOKENS]


def choose(layer: Layer, scope: Scope, framework: Framework) -> list[Choice]:
    """Among the scope's kernels: all that are legal, or those of a card's own rows."""
    legal = backends.get("triton").legal_among(scope.coverage.kernels, layer.operation, scope.gpu)
    defaults = [framework.default(t, layer.experts + layer.shared, layer.dtype) for t in TOKENS]
    settings = [*map(Setting.of, legal), *defaults]
    choices = []
    for tokens, default, times in zip(
        TOKENS, defaults, times_us(layer, scope, settings), strict=True
    ):
        default_us = float(times[settings.index(default)])
        ranking = _different([settings[j] for j in np.argsort(times, kind="stable")])
        best, best_us = ranking[0], float(times.min())
        if default_us < (1 + DOUBT) * best_us:
            best, best_us = default, default_us
        choices.append(Choice(tokens, best, best_us, default, default_us, ranking))
    return choices


def _different(ranked: list[Setting]) -> tuple[Setting, ...]:
    builds: dict[Setting, Setting] = {}
    for setting in ranked:
        builds.setdefault(setting._replace(group_m=1), setting)
    return tuple(builds.values())
