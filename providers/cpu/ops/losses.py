"""The two classification losses."""

import numpy as np

from onnx_gpu.operators.indexing import Loss, check_loss
from onnx_gpu.operators.inputs import shapes_of
from onnx_gpu.operators.shapes import normalize_axis
from onnx_gpu.providers.cpu.arrays import Array, check_indices
from onnx_gpu.providers.cpu.ops.softmax import log_softmax
from onnx_gpu.providers.cpu.registry import operators, widens


@operators.register("NegativeLogLikelihoodLoss")
@widens
def negative_log_likelihood_loss(x: Array, target: Array, class_weights: Array | None = None, *, how: Loss) -> Array:
    reduction, ignore_index = how
    check_loss(x.shape, target.shape, shapes_of(class_weights)[0], how)
    counts = np.ones(target.shape, bool) if ignore_index is None else target != ignore_index
    classes = np.where(counts, target, 0)
    check_indices(classes, x.shape[1])
    weights = np.where(counts, x.dtype.type(1) if class_weights is None else class_weights[classes], 0)
    losses = np.where(counts, -np.take_along_axis(x, classes[:, None], axis=1)[:, 0] * weights, 0)
    if reduction == "none":
        return losses
    return np.asarray(losses.sum() if reduction == "sum" else losses.sum() / weights.sum())


@operators.register("SoftmaxCrossEntropyLoss")
@widens
def softmax_cross_entropy_loss(
    scores: Array, labels: Array, class_weights: Array | None = None, *, how: Loss
) -> tuple[Array, Array]:
    logs = log_softmax(scores, normalize_axis(1, scores.ndim))
    return negative_log_likelihood_loss(logs, labels, class_weights, how=how), logs
