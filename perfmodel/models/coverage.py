"""What a model has seen, and so what it may answer."""

import math
from dataclasses import dataclass
from functools import cached_property
from operator import le

import numpy as np

from perfmodel.core.kernel import Kernel
from perfmodel.physics.gemms import Array, Problems, smaller

# The trees' correction fades to nothing a factor of 4 outside the training range.
_FADE_LOG = math.log(4)
FAST_ALIGNMENT_BYTES = 16


def _extents(p: Problems) -> tuple[Array, ...]:
    return p.m, p.n, p.k, p.batch, p.flop, p.a_bytes + p.b_bytes + p.d_bytes


@dataclass(frozen=True)
class Range:
    """The least and most m, n, k, batch, FLOP and bytes among the training rows."""

    low: list[float]
    high: list[float]

    @classmethod
    def of(cls, p: Problems) -> "Range":
        extents = _extents(p)
        return cls([float(np.min(x)) for x in extents], [float(np.max(x)) for x in extents])

    def joined(self, other: "Range") -> "Range":
        return Range(list(map(min, self.low, other.low)), list(map(max, self.high, other.high)))

    def excess(self, p: Problems) -> Array:
        """The factor by which a problem lies outside: 1 inside."""
        sizes = _extents(p)
        if isinstance(p.m, float) and all(map(le, (*self.low, *sizes), (*sizes, *self.high))):
            return 1.0
        factors = [
            factor
            for x, low, high in zip(sizes, self.low, self.high, strict=True)
            for factor in (low / x, x / high)
        ]
        if isinstance(p.m, float):
            return max(1.0, *factors)
        return np.maximum(np.max(factors, axis=0), 1)

    def trust(self, p: Problems) -> Array:
        """The weight of the trees' correction."""
        excess = self.excess(p)
        log = math.log(excess) if isinstance(excess, float) else np.log(excess)
        return 1 - smaller(log / _FADE_LOG, 1.0)


@dataclass(frozen=True)
class Coverage:
    """The training rows of one dtype and layout."""

    dtype: str
    layout: str
    kernels: list[Kernel]
    aligned_only: list[bool]  # For each kernel: whether it answers only for aligned rows.
    range: Range
    reads_c: bool = False  # Whether any row has a beta other than 0.
    outclassed: bool = False  # Beside the other parts' kernels, these gain next to nothing.

    @property
    def batched(self) -> bool:
        return self.range.high[3] > 1

    @cached_property
    def positions(self) -> dict[Kernel, int]:
        return {kernel: i for i, kernel in enumerate(self.kernels)}

    def answers_only_aligned(self, kernel: Kernel) -> bool:
        return kernel in self.positions and self.aligned_only[self.positions[kernel]]

    def matching(self, kernel: Kernel) -> list[Kernel]:
        """The measured kernels that agree with every setting that `kernel` states."""
        stated = {name: value for name, value in kernel.to_row().items() if value is not None}
        ones = ("split_k", "cluster_m", "cluster_n", "swizzle")
        return [
            known
            for known in self.kernels
            if all((getattr(known, name) or int(name in ones)) == v for name, v in stated.items())
        ]


def find(coverages: list[Coverage], dtype: str, layout: str) -> Coverage | None:
    return next((c for c in coverages if (c.dtype, c.layout) == (dtype, layout)), None)


def is_aligned(p: Problems) -> Array:
    a, b, d = p.row_alignments()
    return (a >= FAST_ALIGNMENT_BYTES) & (b >= FAST_ALIGNMENT_BYTES) & (d >= FAST_ALIGNMENT_BYTES)
