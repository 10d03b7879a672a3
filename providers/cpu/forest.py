"""Decision trees as flat tables, walked a level at a time for every row and every tree at once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from onnx_gpu.providers.cpu.arrays import CACHED_ELEMENTS, Array, blocks, check_unsigned_indices

# TreeEnsemble numbers the modes and the aggregates in these orders.
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF")
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
MEMBER, LEAF = MODES.index("BRANCH_MEMBER"), MODES.index("LEAF")

_COMPARISONS: tuple[Callable[[Array, Array], Array], ...] = (
    np.less_equal,
    np.less,
    np.greater_equal,
    np.greater,
    np.equal,
    np.not_equal,
)
_LEVELS_BETWEEN_PRUNING = 4  # dropping the walks that have ended costs about as much as a level


@dataclass(frozen=True)
class Votes:
    """Each entry adds a weight to one target when a walk ends at its leaf."""

    leaves: Array
    targets: Array
    weights: Array
    target_count: int


class Forest:
    def __init__(
        self,
        *,
        roots: Array,
        modes: Array,
        features: Array,
        thresholds: Array,
        nan_is_true: Array,
        children: Array,
        votes: Votes,
        members: Array | None = None,
    ) -> None:
        """`children` is [nodes, 2], the false branch first. A member is its node plus `1j` times its value."""
        count = len(modes)
        if not len(features) == len(thresholds) == len(nan_is_true) == len(children) == count:
            raise ValueError("the attributes that describe nodes differ in length")
        self._is_leaf = modes == LEAF
        children = np.where(self._is_leaf[:, None], np.arange(count)[:, None], children)  # a walk stays at its leaf
        check_unsigned_indices(np.append(children, roots), count, "node")
        check_unsigned_indices(votes.targets, votes.target_count, "target")
        check_unsigned_indices(modes, len(MODES), "mode")
        self._roots, self._modes, self._thresholds, self._children = roots, modes, thresholds, children.ravel()
        self._features = np.where(self._is_leaf, 0, features)
        self._feature_range = np.array([self._features.min(initial=0), self._features.max(initial=0)])
        self._nan_is_true = nan_is_true != 0 if nan_is_true.any() else None
        self._modes_in_use = np.unique(modes[~self._is_leaf]).tolist()
        self._members = np.empty(0, complex) if members is None else members
        self._votes = votes
        self._depth = self._measure_depth(children)

    def _measure_depth(self, children: Array) -> int:
        level = self._roots
        for depth in range(len(children) + 1):
            if (branching := level[~self._is_leaf[level]]).size == 0:
                return depth
            level = np.unique(children[branching])
        raise ValueError("a tree has a cycle")

    def scores(self, rows: Array, aggregate: str) -> Array:
        """[rows, targets] in float64. A target that no tree votes for scores 0."""
        check_unsigned_indices(self._feature_range, rows.shape[1], "feature")
        trees = len(self._roots)
        scores = np.zeros((len(rows), self._votes.target_count))
        for block in blocks(len(rows) if trees else 0, CACHED_ELEMENTS // max(trees, 1)):
            leaves = self._leaves(rows[block])
            if aggregate in ("MIN", "MAX"):
                extreme = np.fmin if aggregate == "MIN" else np.fmax
                found = extreme.reduce(self._weights_or_nan[leaves].reshape(-1, trees, scores.shape[1]), axis=1)
                scores[block] = np.where(np.isnan(found), 0, found)
            else:
                starts = np.arange(0, len(leaves) + 1, trees)
                reached = _sparse((np.ones(len(leaves)), leaves, starts), (len(starts) - 1, len(self._modes)))
                scores[block] = (reached @ self._sparse_weights).toarray()
        return scores / max(trees, 1) if aggregate == "AVERAGE" else scores

    @cached_property
    def _sparse_weights(self) -> Any:
        """Sparse, since a boosted tree votes for only one of what may be many classes."""
        votes = self._votes
        return _sparse((votes.weights, (votes.leaves, votes.targets)), (len(self._modes), votes.target_count))

    @cached_property
    def _weights_or_nan(self) -> Array:
        table = np.full((len(self._modes), self._votes.target_count), np.nan)
        table[self._votes.leaves, self._votes.targets] = self._votes.weights
        return table

    def _leaves(self, rows: Array) -> Array:
        """Where each row ends in each tree, flattened."""
        values = rows.ravel()
        nodes = np.tile(self._roots, len(rows))
        leaves, walks = nodes.copy(), np.arange(len(nodes))
        row_starts = np.repeat(np.arange(len(rows)) * rows.shape[1], len(self._roots))
        for level in range(1, self._depth + 1):
            is_true = self._decide(nodes, values.take(row_starts + self._features.take(nodes)))
            nodes = self._children.take(2 * nodes + is_true)
            if level % _LEVELS_BETWEEN_PRUNING == 0 and level + _LEVELS_BETWEEN_PRUNING <= self._depth:
                leaves[walks] = nodes
                going = np.flatnonzero(~self._is_leaf.take(nodes))
                nodes, walks, row_starts = nodes.take(going), walks.take(going), row_starts.take(going)
        leaves[walks] = nodes
        return leaves

    def _decide(self, nodes: Array, values: Array) -> Array:
        is_true = self._compare(self._modes_in_use[0], nodes, values)
        for mode in self._modes_in_use[1:]:
            chosen = self._modes.take(nodes) == mode
            is_true[chosen] = self._compare(mode, nodes[chosen], values[chosen])
        if self._nan_is_true is not None:
            is_true |= np.isnan(values) & self._nan_is_true.take(nodes)
        return is_true

    def _compare(self, mode: int, nodes: Array, values: Array) -> Array:
        if mode == MEMBER:
            return np.isin(nodes + 1j * values.astype(np.float64), self._members)
        return _COMPARISONS[mode](values, self._thresholds.take(nodes))


def _sparse(entries: tuple[Any, ...], shape: tuple[int, int]) -> Any:
    import scipy.sparse  # here, since it takes longer to import than the rest of the provider

    return scipy.sparse.csr_array(entries, shape=shape)
