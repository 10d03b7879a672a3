"""What the models of ai.onnx.ml share: their rows of features, their labels, and the last step on their scores."""

from collections.abc import Sequence

import numpy as np

from onnx_gpu.ir.types import STRING
from onnx_gpu.operators.inputs import one_of
from onnx_gpu.providers.cpu.arrays import Array

ML = "ai.onnx.ml"

POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # TreeEnsemble numbers them in this order

_NEARLY_ZERO = 1e-7


def feature_rows(x: Array) -> Array:
    """[rows, features] in float32, or in float64 if it is that already. A vector is one row."""
    if x.ndim not in (1, 2):
        raise ValueError("the input must have rank 1 or 2")
    return np.atleast_2d(x if x.dtype == np.float64 else x.astype(np.float32, copy=False))


def parameter_rows(name: str, values: Sequence[float], count: int) -> Array:
    if count < 1 or len(values) % count:
        raise ValueError(f"the {len(values)} {name} do not make {count} equal rows")
    return np.array(values, np.float64).reshape(count, -1)


def class_labels(integers: Sequence[int], strings: Sequence[str]) -> Array:
    if bool(integers) == bool(strings):
        raise ValueError("the class labels must be given as either integers or strings")
    return np.array(strings, STRING) if strings else np.array(integers, np.int64)


def transformed(scores: Array, post_transform: str) -> Array:
    if one_of("post_transform", post_transform, *POST_TRANSFORMS) == "NONE":
        return scores
    from scipy.special import expit, ndtri, softmax  # here, since it takes longer to import than the whole provider

    match post_transform:
        case "LOGISTIC":
            return np.asarray(expit(scores))
        case "PROBIT":
            return np.asarray(ndtri(scores))
        case "SOFTMAX":
            return np.asarray(softmax(scores, axis=1))
    counted = np.where(np.abs(scores) > _NEARLY_ZERO, scores, -np.inf)  # in SOFTMAX_ZERO, zeros take no part
    return np.asarray(np.nan_to_num(softmax(counted, axis=1)))


def both_classes(score: Array, is_probability: bool) -> Array:
    """The two scores of a binary classifier that computes only the second, as a column."""
    return np.hstack([1 - score if is_probability else -score, score])
