"""Tree ensembles as plain arrays, whichever library grew them. Predicting needs only numpy."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

_CELLS_PER_PASS = 1 << 15  # Rows times trees. Larger passes fall out of the CPU's cache.
# As arrays, because numpy converts a plain number anew in every call.
_FEATURE_MASK, _CHILD_SHIFT = np.array(255), np.array(40)
_MAX_NODES = 1 << 23
OWN_CARD = "own_card"  # A feature that is 1, except on a sibling card's rows in training.


class Tree(NamedTuple):
    """One tree as its library numbers it. A row goes right if its feature reaches the threshold."""

    feature: np.ndarray
    threshold: np.ndarray
    left: np.ndarray  # -1 at a leaf.
    right: np.ndarray
    value: np.ndarray


@dataclass(frozen=True, eq=False)
class Trees:
    """A sum of trees. A node's right child follows its left one, and a leaf is its own child."""

    names: tuple[str, ...]  # Of the features.
    roots: np.ndarray
    feature: np.ndarray
    left: np.ndarray
    number: np.ndarray  # A branch's threshold, or a leaf's value.

    @classmethod
    def of(cls, names: Sequence[str], trees: Iterable[Tree]) -> "Trees":
        sizes, branches, features, numbers = [0], [], [], []
        for tree in trees:
            levels = [np.array([0])]
            while len(parents := levels[-1][tree.left[levels[-1]] >= 0]):
                levels.append(np.column_stack([tree.left[parents], tree.right[parents]]).ravel())
            order = np.concatenate(levels)
            is_branch = tree.left[order] >= 0
            sizes.append(len(order))
            branches.append(is_branch)
            features.append(tree.feature[order][is_branch])
            # Half precision keeps a correction to 0.05% of itself, and the file much smaller.
            leaves = np.where(is_branch, 0, tree.value[order]).astype(np.float16)
            numbers.append(np.where(is_branch, tree.threshold[order], leaves))
        arrays = map(np.concatenate, (branches, features, numbers))
        return cls.unpacked(tuple(names), np.cumsum(sizes[:-1]), *arrays)

    @classmethod
    def unpacked(
        cls,
        names: tuple[str, ...],
        roots: np.ndarray,
        is_branch: np.ndarray,
        feature: np.ndarray,
        number: np.ndarray,
    ) -> "Trees":
        """From nodes in breadth-first order, which fixes their children. Checks them too."""
        if len(is_branch) > _MAX_NODES or len(names) > _FEATURE_MASK:
            raise ValueError("the trees have too many nodes or features")
        roots, is_branch = roots.astype(np.intp), is_branch.astype(bool)
        nodes, sizes = np.arange(len(is_branch)), np.diff(roots, append=len(is_branch))
        before = np.cumsum(is_branch) - is_branch
        first_child = np.repeat(roots + 1 - 2 * before[roots], sizes) + 2 * before
        features = np.zeros(len(nodes), dtype=np.intp)
        features[is_branch] = feature
        inside = (nodes < first_child) & (first_child + 1 < np.repeat(roots + sizes, sizes))
        known = (features >= 0) & (features < len(names))
        if not ((inside | ~is_branch) & known & np.isfinite(number)).all():
            raise ValueError("a tree is malformed")
        left = np.where(is_branch, first_child, nodes)
        return cls(names, roots, features, left, number.astype(np.float32).reshape(left.shape))

    def packed(self) -> dict[str, np.ndarray]:
        return {
            "roots": self.roots.astype(np.int64),
            "is_branch": self.is_branch,
            "feature": self.feature[self.is_branch].astype(np.uint8),
            "number": self.number,
        }

    def __add__(self, other: "Trees") -> "Trees":
        size = len(self.left)
        return Trees(
            self.names,
            np.concatenate([self.roots, other.roots + size]),
            np.concatenate([self.feature, other.feature]),
            np.concatenate([self.left, other.left + size]),
            np.concatenate([self.number, other.number]),
        )

    @cached_property
    def is_branch(self) -> np.ndarray:
        return self.left != np.arange(len(self.left))

    @cached_property
    def depth(self) -> int:
        nodes, depth = self.roots, 0
        while len(children := self.left[nodes[self.is_branch[nodes]]]):
            nodes, depth = np.unique(np.concatenate([children, children + 1])), depth + 1
        return depth

    @cached_property
    def _words(self) -> np.ndarray:
        """Each node in 64 bits: its left child, what its threshold lacks to 2^32, its feature.

        Adding a row's key to the middle field carries into the child just if the row goes right.
        """
        lack = np.where(self.is_branch, (1 << _CHILD_SHIFT) - _keys(self.number), 0)
        return self.left << _CHILD_SHIFT | lack | self.feature

    @cached_property
    def _values(self) -> np.ndarray:
        return self.number.astype(np.float64)

    def predict(self, x: np.ndarray, trees: slice = slice(None)) -> np.ndarray:
        """The sum of some trees. `x` is float32, with a column for each name."""
        roots = self.roots[trees]
        step = max(1, _CELLS_PER_PASS // max(len(roots), 1))
        if len(x) <= step:
            return self._sum(x, roots)
        return np.concatenate([self._sum(x[i : i + step], roots) for i in range(0, len(x), step)])

    def evaluate(self, features: dict[str, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        return self.predict(matrix(features, self.names, shape)).reshape(shape)

    def _sum(self, x: np.ndarray, roots: np.ndarray) -> np.ndarray:
        # Rows run along the last axis, so that one tree's nodes are read while they are in cache.
        keys, words, node = _keys(x.ravel()), self._words, roots.repeat(len(x))
        starts = _row_starts(*x.shape, len(roots)) if len(x) > 1 else None
        for _ in range(self.depth):
            node = words.take(node)
            place = node & _FEATURE_MASK
            if starts is not None:
                place += starts
            node += keys.take(place)
            node >>= _CHILD_SHIFT
        return np.add.reduce(self._values.take(node).reshape(len(roots), len(x)))

    def importance(self) -> dict[str, float]:
        """Each feature's share of the splits, where a split counts half as much as its parent."""
        weights = np.zeros(len(self.names))
        nodes = self.roots
        for level in range(self.depth):
            nodes = nodes[self.is_branch[nodes]]
            np.add.at(weights, self.feature[nodes], 0.5**level)
            nodes = np.concatenate([self.left[nodes], self.left[nodes] + 1])
        return dict(zip(self.names, (weights / max(weights.sum(), 1)).tolist(), strict=True))


def _keys(values: np.ndarray) -> np.ndarray:
    """float32 values as 32-bit whole numbers in the same order, placed above a feature's 8 bits."""
    keys = np.abs(values).view(np.int32).astype(np.int64)
    np.negative(keys, out=keys, where=values < 0)
    keys += 1 << 31
    keys <<= 8
    return keys


@lru_cache(maxsize=128)
def _row_starts(rows: int, width: int, trees: int) -> np.ndarray:
    return np.tile(np.arange(rows) * width, trees)


def matrix(features: dict[str, Any], names: Sequence[str], shape: tuple[int, ...]) -> np.ndarray:
    """The named features, broadcast to `shape`, as the rows that `Trees.predict` takes."""
    features = {OWN_CARD: 1.0, **features}
    values = [features[name] for name in names]
    if shape == (1,):
        row = [value[0] if type(value) is np.ndarray else value for value in values]
        return np.array([row], dtype=np.float32)
    x = np.empty((len(names), *shape), dtype=np.float32)
    for i, value in enumerate(values):
        x[i] = value
    return x.reshape(len(names), math.prod(shape)).T.copy()
