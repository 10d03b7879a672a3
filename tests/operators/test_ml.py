"""ai.onnx.ml, one node at a time. Exported models are in `test_ml_exports.py`."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnx_gpu import errors
from tests.operators.onnxruntime_oracle import assert_like_onnxruntime
from tests.support import CPU, assert_same, node_model, open_session, random_array, run_node, run_onnxruntime

ML = {"domain": "ai.onnx.ml", "opset": 3}
X, WORDS = random_array((6, 3)), np.array([["b", "z"], ["a", "b"]], object)
GAPPY = np.array([[1, np.nan, 0], [np.nan, 2, 0.5], [0.5, -1, np.nan], [0, 0, 0]], np.float32)
INTEGERS = random_array((4, 3), np.int64)


def numbers(count):
    return random_array((count,)).tolist()


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("ArrayFeatureExtractor", [X[0], [2, 0]], {}),
        ("ArrayFeatureExtractor", [WORDS, [[1], [1]]], {}),
        ("Binarizer", [X], {"threshold": 0.3}),
        ("CategoryMapper", [WORDS], {"cats_strings": ["a", "b"], "cats_int64s": [5, 7]}),
        ("CategoryMapper", [INTEGERS], {"cats_strings": ["a", "b"], "cats_int64s": [5, -1], "default_string": "?"}),
        ("FeatureVectorizer", [X, X[:, :2]], {"inputdimensions": [2, 4]}),
        ("Imputer", [GAPPY], {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": np.nan}),
        ("Imputer", [INTEGERS], {"imputed_value_int64s": [99], "replaced_value_int64": int(INTEGERS[0, 0])}),
        ("LabelEncoder", [WORDS], {"opset": 1, "classes_strings": ["a", "b"]}),
        ("LabelEncoder", [GAPPY], {"opset": 4, "keys_floats": [np.nan, 0.5], "values_strings": ["none", "half"]}),
        ("LabelEncoder", [INTEGERS], {"keys_int64s": [3, -1], "values_floats": [0.5, 1.5], "default_float": 9.0}),
        ("Normalizer", [X], {"norm": "MAX"}),
        ("Normalizer", [np.nan_to_num(GAPPY)], {"norm": "L1"}),
        ("Normalizer", [INTEGERS[0]], {"norm": "L2"}),
        ("OneHotEncoder", [WORDS], {"cats_strings": ["b", "a"]}),
        ("OneHotEncoder", [X * 2], {"cats_int64s": [1, 0, -1]}),
        ("Scaler", [INTEGERS], {"offset": numbers(3), "scale": numbers(3)}),
        ("ZipMap", [X], {"classlabels_int64s": [1, 4, 6]}),
        ("LinearRegressor", [X], {"coefficients": numbers(6), "targets": 2, "post_transform": "SOFTMAX"}),
        (
            "LinearClassifier",
            [X],
            {"coefficients": numbers(3), "intercepts": [0.1], "classlabels_ints": [3, 8], "outputs": 2},
        ),
        ("SVMRegressor", [X], {"coefficients": numbers(3), "rho": [0.2], "kernel_params": [0.0] * 3, "one_class": 1}),
        (
            "SVMClassifier",
            [X],
            {
                "coefficients": numbers(9),
                "rho": [0.2] * 3,
                "kernel_params": [0.0] * 3,
                "classlabels_ints": [3, 8, 9],
                "outputs": 2,
            },
        ),
    ],
)
def test_like_onnxruntime(op_type, inputs, attributes):
    assert_like_onnxruntime(CPU, op_type, inputs, **ML | attributes)


def test_an_unknown_category_may_be_an_error():
    with pytest.raises(errors.Fail, match="'z' is not one of the categories"):
        run_node(CPU, "OneHotEncoder", [WORDS], cats_strings=["a", "b"], zeros=0, **ML)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("DictVectorizer", {"int64_vocabulary": [3, 2, 0]}),
        ("CastMap", {}),
        ("CastMap", {"map_form": "SPARSE", "max_map": 5, "cast_to": "TO_INT64"}),
    ],
)
def test_maps_as_inputs(op_type, attributes):
    model, _ = node_model(op_type, [X], **ML, **attributes)
    values = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.INT64, values))
    feed = {"in0": {3: 1.5, 0: -2.5, 7: 4.0}}
    assert_same(open_session(model, CPU).run(None, feed), run_onnxruntime(model, feed))


def two_trees(first_mode="BRANCH_LEQ", **changes):
    """The second tree is a single leaf, and nodes are numbered out of order."""
    return ML | {
        "nodes_treeids": [0, 0, 0, 0, 0, 1],
        "nodes_nodeids": [0, 4, 2, 1, 3, 0],
        "nodes_modes": [first_mode, "BRANCH_GT", "LEAF", "LEAF", "LEAF", "LEAF"],
        "nodes_featureids": [0, 1, 0, 0, 0, 0],
        "nodes_values": [0.5, 0.0, 0.0, 0.0, 0.0, 0.0],
        "nodes_truenodeids": [2, 1, 0, 0, 0, 0],
        "nodes_falsenodeids": [4, 3, 0, 0, 0, 0],
        "nodes_missing_value_tracks_true": [0, 1, 0, 0, 0, 0],
        "target_treeids": [0, 0, 0, 0, 1],
        "target_nodeids": [1, 2, 2, 3, 0],
        "target_ids": [0, 0, 1, 2, 0],
        "target_weights": [0.1, 0.2, -0.3, 0.4, 0.15],
        "n_targets": 3,
        **changes,
    }


@pytest.mark.parametrize("mode", ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])
def test_comparisons_and_missing_values(mode):
    assert_like_onnxruntime(CPU, "TreeEnsembleRegressor", [GAPPY], **two_trees(f"BRANCH_{mode}"))


@pytest.mark.parametrize(
    "changes",
    [
        *({"aggregate_function": name} for name in ("AVERAGE", "MIN", "MAX")),
        *({"post_transform": name} for name in ("SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")),
    ],
)
def test_aggregates_and_transforms(changes):
    assert_like_onnxruntime(CPU, "TreeEnsembleRegressor", [GAPPY], **two_trees(**changes))


def test_base_values_reach_targets_that_no_tree_votes_for():
    (votes,) = run_node(CPU, "TreeEnsembleRegressor", [GAPPY], **two_trees())
    got = run_node(CPU, "TreeEnsembleRegressor", [GAPPY], **two_trees(base_values=[1.0, 2.0, 3.0]))
    assert_same(got, [votes + np.float32([1, 2, 3])])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"nodes_truenodeids": [2, 0, 0, 0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [2, 9, 0, 0, 0, 0]}, "node -1 is out of range"),
        ({"nodes_featureids": [0, 3, 0, 0, 0, 0]}, "feature 3 is out of range"),
    ],
)
def test_malformed_trees(changes, reason):
    with pytest.raises(errors.OnnxGpuError, match=reason):
        run_node(CPU, "TreeEnsembleRegressor", [GAPPY], **two_trees(**changes))
