"""The two classification losses."""

import onnx_ir as ir

from onnx_gpu.operators.indexing import Loss, check_loss
from onnx_gpu.operators.inputs import shapes_of
from onnx_gpu.operators.shapes import normalize_axis
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.ops.indexing import position_on_axis
from onnx_gpu.providers.cuda.ops.reductions import sum_over
from onnx_gpu.providers.cuda.ops.softmax import log_softmax
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.polynomial import Index
from onnx_gpu.providers.cuda.values.element_types import INT64, compute_type
from onnx_gpu.providers.cuda.values.scalars import TRUE, Scalar, cast, choose, constant, equal
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import convert, elementwise, reshape, widened


@operators.register("NegativeLogLikelihoodLoss")
def negative_log_likelihood_loss(
    x: Tensor, target: Tensor, class_weights: Tensor | None = None, *, how: Loss, node: ir.Node, builder: Builder
) -> Tensor:
    reduction, ignore_index = how
    check_loss(x.shape, target.shape, shapes_of(class_weights)[0], how)

    def counts(index: Coordinates) -> Scalar:
        return TRUE if ignore_index is None else ~equal(cast(target[index], INT64), ignore_index)

    def label(index: Coordinates) -> Index:
        return position_on_axis(target[index], x.shape[1], node)

    def weight(index: Coordinates) -> Scalar:
        return choose(counts(index), class_weights[[label(index)]] if class_weights else constant(1, x.dtype), 0)

    def loss(index: Coordinates) -> Scalar:
        return choose(counts(index), -x[(index[0], label(index), *index[1:])] * weight(index), 0)

    if reduction == "none":
        return define(target.shape, x.dtype, loss)
    terms = (loss,) if reduction == "sum" else (loss, weight)
    totals = [
        sum_over(define(target.shape, compute_type(x.dtype), term), range(target.rank), builder) for term in terms
    ]
    result = elementwise(lambda total, *weights: total / weights[0] if weights else total, *totals, dtype=x.dtype)
    return reshape(result, ())


@operators.register("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy_loss(
    scores: Tensor, labels: Tensor, class_weights: Tensor | None = None, *, how: Loss, node: ir.Node, builder: Builder
) -> tuple[Tensor, Tensor]:
    logs = log_softmax(widened(scores), [normalize_axis(1, scores.rank)], builder)
    loss = negative_log_likelihood_loss(logs, labels, class_weights, how=how, node=node, builder=builder)
    return convert(loss, scores.dtype), convert(logs, scores.dtype)
