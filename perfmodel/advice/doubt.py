"""When a predicted gain is large enough to leave the vendor's default for."""

from collections.abc import Iterable

import numpy as np

from perfmodel.models.part import Part
from perfmodel.models.routing import Route
from perfmodel.physics.gemms import Array, Problems, smaller

# Where no held-out error applies: an unmeasured kernel or card, or far outside the training range.
_PHYSICS_ERROR = 0.07


def typical_error(route: Route, column: str = "median_error") -> float:
    """The held-out error of the route's part, in its dtype and layout."""
    scope = route.coverage.dtype, route.coverage.layout, "plain"
    rows = (r for r in route.part.accuracy if (r["dtype"], r["layout"], r["sizes"]) == scope)
    measured = next(rows, {}).get(column, _PHYSICS_ERROR)
    return measured if route.seen else max(measured, _PHYSICS_ERROR)


def doubt(p: Problems, parts: Iterable[Part], rival_error: Array, default_error: float) -> Array:
    """The gain, as a logarithm, that the two predictions' typical errors add up to."""
    trust = 1.0
    for part in parts:
        trust = smaller(trust, part.trust(p))
    return np.hypot(rival_error, default_error) + (1 - trust) * _PHYSICS_ERROR
