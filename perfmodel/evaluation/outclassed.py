"""Finds the kinds of kernel that default advice can skip, as they add next to nothing."""

from dataclasses import replace

import numpy as np

from perfmodel.advice.ranking import Candidates, Goal
from perfmodel.core.schema import SIZE_COLUMNS
from perfmodel.models.coverage import Coverage
from perfmodel.models.fitted import Fitted
from perfmodel.models.part import Part
from perfmodel.models.samples import Samples

_LEAST_GAIN = 0.01  # As a geometric mean over the shapes.
_SHAPES = 200


def mark_outclassed(fitted: Fitted, measured: list[Samples]) -> Fitted:
    """Each part is judged on its own training shapes, against all but the vendor's library."""
    frames = {samples.key: samples.frame for samples in measured}

    def marked(part: Part, coverage: Coverage) -> Coverage:
        if part.family == "library" or part.key not in frames:
            return coverage
        pool = Candidates(fitted, coverage.dtype, coverage.layout, every=True)
        shapes = frames[part.key][list(SIZE_COLUMNS)].drop_duplicates()
        shapes = shapes.sample(min(len(shapes), _SHAPES), random_state=0)
        costs = pool.costs(shapes.to_numpy(np.float64).T, Goal(), top=1)
        own = np.array([route.part is part for route in pool.routes])
        rivals = ~own & [route.part.family != "library" for route in pool.routes]
        with_it, without = (
            costs[:, some].min(axis=1, initial=np.inf) for some in (own | rivals, rivals)
        )
        usable = np.isfinite(with_it)
        gain = np.log(without[usable] / with_it[usable]).sum()
        return replace(coverage, outclassed=bool(gain < _LEAST_GAIN * usable.sum()))

    parts = [replace(p, coverage=[marked(p, c) for c in p.coverage]) for p in fitted.parts]
    return replace(fitted, parts=parts)
