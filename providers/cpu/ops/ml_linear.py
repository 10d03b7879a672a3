"""Linear models and support vector machines. They compute in float64."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_gpu.operators.inputs import one_of
from onnx_gpu.operators.shapes import same_size
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.ml_scores import ML, both_classes, class_labels, feature_rows, parameter_rows, transformed
from onnx_gpu.providers.cpu.registry import operators
from onnx_gpu.providers.cpu.special import sigmoid
from onnx_gpu.providers.cpu.specialization import prepared

# libsvm's, so that probabilities agree with those of the model that was exported.
_MIN_PROBABILITY = 1e-7
_COUPLING_TOLERANCE = 0.005
_COUPLING_ROUNDS = 100


@operators.register("LinearRegressor", domain=ML)
def linear_regressor(
    x: Array,
    *,
    node: ir.Node,
    targets: int,
    post_transform: str,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
) -> Array:
    weights = prepared(node, lambda: parameter_rows("coefficients", coefficients, targets))
    return transformed(_products(x, weights) + np.array(intercepts or 0), post_transform)


@operators.register("LinearClassifier", domain=ML)
def linear_classifier(
    x: Array,
    *,
    node: ir.Node,
    coefficients: Sequence[float],
    post_transform: str,
    multi_class: int,  # says how the model was trained
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> tuple[Array, Array]:
    labels = class_labels(classlabels_ints, classlabels_strings)
    count = len(intercepts) or len(coefficients) // max(feature_rows(x).shape[1], 1)
    scores = _products(x, prepared(node, lambda: parameter_rows("coefficients", coefficients, count)))
    scores += np.array(intercepts or 0)
    if scores.shape[1] == 1 and len(labels) == 2:
        both = both_classes(scores, is_probability=post_transform == "NONE")
        return labels[(scores[:, 0] > 0).astype(np.int64)], transformed(both, post_transform)
    same_size(scores.shape[1], len(labels), "the numbers of scores and of labels")
    return labels[scores.argmax(axis=1)], transformed(scores, post_transform)


@operators.register("SVMRegressor", domain=ML)
def svm_regressor(
    x: Array,
    *,
    node: ir.Node,
    kernel_type: str,
    n_supports: int,
    one_class: int,
    post_transform: str,
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (0.0, 0.0, 0.0),
    rho: Sequence[float] = (0.0,),
    support_vectors: Sequence[float] = (),
) -> Array:
    if n_supports:
        vectors = prepared(node, lambda: parameter_rows("support_vectors", support_vectors, n_supports))
        x = _kernel(x, vectors, kernel_type, kernel_params)
    scores = _products(x, parameter_rows("coefficients", coefficients, 1)) + rho[0]
    return np.where(scores > 0, 1, -1) if one_class else transformed(scores, post_transform)


@operators.register("SVMClassifier", domain=ML)
def svm_classifier(
    x: Array,
    *,
    node: ir.Node,
    kernel_type: str,
    post_transform: str,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (0.0, 0.0, 0.0),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    rho: Sequence[float] = (0.0,),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Array, Array]:
    """With support vectors, each pair of classes has a score, and its sign is a vote."""
    labels = class_labels(classlabels_ints, classlabels_strings)
    if not sum(vectors_per_class):
        scores = (
            _products(x, prepared(node, lambda: parameter_rows("coefficients", coefficients, len(labels)))) + rho[0]
        )
        return labels[scores.argmax(axis=1)], transformed(scores, post_transform)
    same_size(len(vectors_per_class), len(labels), "the numbers of vectors_per_class and of labels")
    vectors, weights = prepared(
        node,
        lambda: (
            parameter_rows("support_vectors", support_vectors, sum(vectors_per_class)),
            _pair_weights(coefficients, vectors_per_class),
        ),
    )
    scores = _kernel(x, vectors, kernel_type, kernel_params) @ weights.T + np.array(rho)
    first, second = np.triu_indices(len(labels), 1)
    ballots = np.eye(len(labels))
    votes = (scores > 0) @ ballots[first] + ~(scores > 0) @ ballots[second]
    if prob_a:
        pairwise = np.zeros((len(scores), len(labels), len(labels)))
        wins = sigmoid(-(scores * np.array(prob_a) + np.array(prob_b))).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        pairwise[:, first, second], pairwise[:, second, first] = wins, 1 - wins
        scores = _coupled_probabilities(pairwise)
    elif len(labels) == 2:
        scores = both_classes(scores, is_probability=False)
    return labels[votes.argmax(axis=1)], transformed(scores, post_transform)


def _products(x: Array, weights: Array) -> Array:
    rows = feature_rows(x)
    same_size(rows.shape[1], weights.shape[1], "the numbers of features given and expected")
    return np.asarray(rows @ weights.T)


def _kernel(x: Array, vectors: Array, kernel_type: str, parameters: Sequence[float]) -> Array:
    gamma, constant, degree = parameters
    products = _products(x, vectors)
    match one_of("kernel_type", kernel_type, "LINEAR", "POLY", "RBF", "SIGMOID"):
        case "POLY":
            return np.power(gamma * products + constant, degree)
        case "SIGMOID":
            return np.tanh(gamma * products + constant)
        case "RBF":
            squares = np.square(feature_rows(x), dtype=np.float64).sum(axis=1)[:, None] + np.square(vectors).sum(axis=1)
            return np.asarray(np.exp(-gamma * np.maximum(squares - 2 * products, 0)))
    return products


def _pair_weights(coefficients: Sequence[float], vectors_per_class: Sequence[int]) -> Array:
    """[pairs, vectors]. A vector has a coefficient against each class but its own."""
    classes = len(vectors_per_class)
    against = parameter_rows("coefficients", coefficients, classes - 1)
    owners = np.repeat(np.arange(classes), vectors_per_class)
    first, second = np.triu_indices(classes, 1)
    return np.asarray((owners == first[:, None]) * against[second - 1] + (owners == second[:, None]) * against[first])


def _coupled_probabilities(pairwise: Array) -> Array:
    """The second method of Wu, Lin and Weng (2004). Each row stops at the round where libsvm would."""
    classes = pairwise.shape[1]
    quadratic = -pairwise * pairwise.swapaxes(1, 2)
    quadratic[:, range(classes), range(classes)] = np.square(pairwise).sum(axis=1)
    p = np.full(pairwise.shape[:2], 1 / classes)

    def residuals() -> Array:
        gradient = (quadratic @ p[..., None])[..., 0]
        return np.asarray((p * gradient).sum(axis=1, keepdims=True) - gradient)

    for _ in range(max(_COUPLING_ROUNDS, classes)):
        is_moving = np.abs(residuals()).max(axis=1) >= _COUPLING_TOLERANCE / classes
        if not is_moving.any():
            break
        for label in range(classes):
            p[:, label] += is_moving * residuals()[:, label] / quadratic[:, label, label]
            p /= p.sum(axis=1, keepdims=True)
    return p
