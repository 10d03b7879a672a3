"""The three tree ensembles: their attributes are read into a `Forest` once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_gpu.operators.inputs import one_of
from onnx_gpu.operators.shapes import same_size
from onnx_gpu.providers.cpu.arrays import Array, check_unsigned_indices
from onnx_gpu.providers.cpu.forest import AGGREGATES, LEAF, MEMBER, MODES, Forest, Votes
from onnx_gpu.providers.cpu.ml_scores import ML, POST_TRANSFORMS, both_classes, class_labels, feature_rows, transformed
from onnx_gpu.providers.cpu.registry import operators
from onnx_gpu.providers.cpu.specialization import prepared


@operators.register("TreeEnsemble", domain=ML)
def tree_ensemble(x: Array, *, node: ir.Node, aggregate_function: int, post_transform: int, **tables: Any) -> Array:
    if aggregate_function not in range(len(AGGREGATES)) or post_transform not in range(len(POST_TRANSFORMS)):
        raise ValueError("aggregate_function must be from 0 to 3, and post_transform from 0 to 4")
    scores = prepared(node, lambda: _read_forest(tables)).scores(feature_rows(x), AGGREGATES[aggregate_function])
    return transformed(scores, POST_TRANSFORMS[post_transform])


@operators.register("TreeEnsembleRegressor", domain=ML)
def tree_ensemble_regressor(
    x: Array, *, node: ir.Node, aggregate_function: str, post_transform: str, n_targets: int = 1, **tables: Any
) -> Array:
    rows = feature_rows(x)
    forest = prepared(node, lambda: _read_old_forest(tables, "target", n_targets, rows.dtype))
    scores = forest.scores(rows, one_of("aggregate_function", aggregate_function, *AGGREGATES))
    base = _floats(tables, "base_values")
    return transformed(scores + base if base.size else scores, post_transform)


@operators.register("TreeEnsembleClassifier", domain=ML)
def tree_ensemble_classifier(
    x: Array,
    *,
    node: ir.Node,
    post_transform: str,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    **tables: Any,
) -> tuple[Array, Array]:
    """Exporters give a binary classifier one column of votes: a margin, or if none is negative, a probability."""
    rows, labels = feature_rows(x), class_labels(classlabels_int64s, classlabels_strings)
    forest, voted, has_negative_votes = prepared(
        node,
        lambda: (
            _read_old_forest(tables, "class", len(labels), rows.dtype),
            np.unique(_integers(tables, "class_ids")),
            (_floats(tables, "class_weights") < 0).any(),
        ),
    )
    scores, base = forest.scores(rows, "SUM"), _floats(tables, "base_values")
    if len(labels) == 2 and len(voted) == 1:
        score = scores[:, voted] + (base[voted] if base.size == 2 else base.sum())
        scores = both_classes(score, is_probability=not has_negative_votes and post_transform in ("NONE", "PROBIT"))
        # In the output's precision, so that a tie between votes such as ten of 0.05 is seen as one.
        return labels[scores.astype(np.float32).argmax(axis=1)], transformed(scores, post_transform)
    scores = scores + base if base.size else scores
    return labels[scores.argmax(axis=1)], transformed(scores, post_transform)


def _read_forest(tables: Mapping[str, Any]) -> Forest:
    """TreeEnsemble lists its leaves apart. Here they follow the other nodes."""
    modes, targets = tables["nodes_modes"].astype(np.int64), _integers(tables, "leaf_targetids")
    branches, leaves = len(modes), len(targets)
    check_unsigned_indices(modes, LEAF, "mode")
    children = [
        _integers(tables, f"nodes_{side}nodeids") + branches * (_integers(tables, f"nodes_{side}leafs") != 0)
        for side in ("false", "true")
    ]
    listed = tables.get("membership_values", np.empty(0)).astype(np.float64)
    ends_set = np.isnan(listed)
    owners = np.flatnonzero(modes == MEMBER)[np.cumsum(ends_set)[~ends_set]]
    target_count = tables.get("n_targets", targets.max(initial=0) + 1)
    return Forest(
        roots=_integers(tables, "tree_roots"),
        modes=np.pad(modes, (0, leaves), constant_values=LEAF),
        features=np.pad(_integers(tables, "nodes_featureids"), (0, leaves)),
        thresholds=np.pad(tables["nodes_splits"], (0, leaves)),
        nan_is_true=np.pad(_nan_flags(tables, branches), (0, leaves)),
        children=np.pad(np.stack(children, axis=1), [(0, leaves), (0, 0)]),
        votes=Votes(branches + np.arange(leaves), targets, tables["leaf_weights"].astype(np.float64), target_count),
        members=owners + 1j * listed[~ends_set],
    )


def _read_old_forest(tables: Mapping[str, Any], prefix: str, target_count: int, dtype: np.dtype[Any]) -> Forest:
    """The older operators name a node by its tree and its number there. A tree's root is listed first."""
    trees, numbers = _integers(tables, "nodes_treeids"), _integers(tables, "nodes_nodeids")
    same_size(len(trees), len(numbers), "the numbers of nodes_treeids and of nodes_nodeids")
    keys = (trees << 32) + numbers
    order = np.argsort(keys)

    def positions(of_trees: Array, of_numbers: Array) -> Array:
        """-1 where there is no such node, as for the children of leaves."""
        wanted = (of_trees << 32) + of_numbers
        nearest = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
        return np.where(keys[nearest] == wanted, nearest, -1)

    names, name_indices = np.unique(np.array(tables.get("nodes_modes", ()), str), return_inverse=True)
    modes = np.array([MODES.index(one_of("a node's mode", name, *MODES)) for name in names.tolist()], np.int64)
    children = [positions(trees, _integers(tables, f"nodes_{side}nodeids")) for side in ("false", "true")]
    leaves = positions(_integers(tables, f"{prefix}_treeids"), _integers(tables, f"{prefix}_nodeids"))
    check_unsigned_indices(leaves, len(keys), "leaf")
    if MEMBER in modes:
        raise ValueError("only TreeEnsemble has the mode BRANCH_MEMBER")
    return Forest(
        roots=np.unique(trees, return_index=True)[1],
        modes=modes[name_indices],
        features=_integers(tables, "nodes_featureids"),
        thresholds=_floats(tables, "nodes_values").astype(dtype),
        nan_is_true=_nan_flags(tables, len(keys)),
        children=np.stack(children, axis=1),
        votes=Votes(leaves, _integers(tables, f"{prefix}_ids"), _floats(tables, f"{prefix}_weights"), target_count),
    )


def _integers(tables: Mapping[str, Any], name: str) -> Array:
    return np.array(tables.get(name, ()), np.int64)


def _floats(tables: Mapping[str, Any], name: str) -> Array:
    return np.array(tables.get(f"{name}_as_tensor", tables.get(name, ())), np.float64)


def _nan_flags(tables: Mapping[str, Any], count: int) -> Array:
    flags = _integers(tables, "nodes_missing_value_tracks_true")
    return flags if flags.size else np.zeros(count, np.int64)
