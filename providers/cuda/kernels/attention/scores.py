"""Finds attention that is spelt as MatMul, Softmax, MatMul.

It follows one element through the formulas rather than match nodes, so it is blind to where the scale sits, how the
mask is made, and which reshapes, transposes and casts lie between.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_gpu._util import reachable
from onnx_gpu.providers.cuda.kernels.gemm.problem import Gemm
from onnx_gpu.providers.cuda.sizes.polynomial import Index, variables_of
from onnx_gpu.providers.cuda.values import scalars
from onnx_gpu.providers.cuda.values.element_types import FLOAT32, DType, compute_type
from onnx_gpu.providers.cuda.values.scalars import Read, Scalar, is_computed, is_nan, walk
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, lazy_ancestry, lazy_sources
from onnx_gpu.providers.cuda.values.tracing import expanded, known_value, tensors_between


class Scores(NamedTuple):
    """How one weight comes about: it is the softmax over the keys of `logit`, which is a function of `product`."""

    product: Read  # of a tensor whose call is a pending `Gemm`
    has_keys_as_rows: bool  # whether that multiplies keys by queries
    logit: Scalar
    softmax: Tensor
    nan_weights_are_zero: bool
    nodes: tuple[ir.Node, ...]


def may_be_weights(tensor: Tensor) -> bool:
    return any(each.softmax_of for each in lazy_ancestry(tensor))


def has_stored_weights(tensor: Tensor) -> bool:
    return any(each.softmax_of for each in lazy_sources(tensor))


def find_scores(weights: Tensor, index: Coordinates) -> Scores | str:
    """The scores, or why there are none. `index` has loop variables, and ends in those of the query and the key."""
    key_count = weights.shape[-1]
    reason = "the softmax's result is changed before it weights the values"
    for softmax in lazy_ancestry(weights):
        if softmax.softmax_of is None:
            continue
        logits, axis = softmax.softmax_of
        element = expanded(weights[index], tensors_between(softmax, weights))
        weight, nan_is_zero = _bare_weight(element, (softmax.dtype, weights.dtype))
        if not isinstance(weight, Read) or weight.tensor is not softmax or weight.dtype != FLOAT32:
            continue
        if not _is_only_at(index[-1], weight.indices, axis) or softmax.shape[axis] != key_count:
            reason = "the softmax does not run over the keys"
            continue
        reason = "the softmax's input is not an elementwise function of one product that is still to be computed"
        for product, has_keys_as_rows, logit in _products_behind(logits, weight.indices, index, weights):
            chain = [product.tensor, *tensors_between(product.tensor, weights)]
            if _is_read_only_within(chain, weights):
                nodes = dict.fromkeys(tensor.node for tensor in chain if tensor.node)
                return Scores(product, has_keys_as_rows, logit, softmax, nan_is_zero, tuple(nodes))
            reason = "something else reads the scores or the weights"
    return reason


def _bare_weight(value: Scalar, dtypes: Sequence[DType]) -> tuple[Scalar, bool]:
    """Without the rounding that the kernel does anyway, and without a choice of 0 in place of NaN, if there is one."""

    def unrounded(value: Scalar) -> Scalar:
        while isinstance(value, scalars.Convert) and value.target in dtypes:
            value = value.operands[0]
        return value

    value = unrounded(value)
    if isinstance(value, scalars.Select):
        condition, if_nan, weight = value.operands
        if known_value(if_nan) == 0 and condition in (is_nan(weight), is_nan(unrounded(weight))):
            return unrounded(weight), True
    return value, False


def _is_only_at(variable: Index, index: Sequence[Index], axis: int) -> bool:
    others = (at for position, at in enumerate(index) if position != axis % len(index))
    return index[axis] == variable and not any(
        is_computed(at) or variables_of(at) & variables_of(variable) for at in others
    )


def _products_behind(
    logits: Tensor, at: Sequence[Index], index: Coordinates, weights: Tensor
) -> Iterator[tuple[Read, bool, Scalar]]:
    """Each lazy GEMM of which the logit needs only the element of its own query and key."""
    (query, key), (query_count, key_count) = index[-2:], weights.shape[-2:]
    for source in lazy_sources(logits):
        product = source.call
        if source.view or not isinstance(product, Gemm) or product.packed:
            continue
        if compute_type(source.dtype) != FLOAT32 or source.rank != len(product.batch) + 2:
            continue
        logit = expanded(logits[at], tensors_between(source, logits))
        nodes = list(walk([logit]))
        reads = [node for node in nodes if isinstance(node, Read) and node.tensor is source]
        # Under a mask an index may be out of range, and a reduction needs other scores than this one.
        if len(reads) != 1 or any(isinstance(node, scalars.Masked | scalars.Reduction) for node in nodes):
            continue
        for query_axis, key_axis in ((-2, -1), (-1, -2)):
            is_in_place = _is_only_at(query, reads[0].indices, query_axis) and _is_only_at(
                key, reads[0].indices, key_axis
            )
            if is_in_place and (source.shape[query_axis], source.shape[key_axis]) == (query_count, key_count):
                yield reads[0], key_axis == -2, logit


def _is_read_only_within(chain: Sequence[Tensor], weights: Tensor) -> bool:
    """Scores that something else reads must be stored anyway. A tensor with no node is inside an operator."""

    def inner_sources(tensor: Tensor) -> Sequence[Tensor]:
        return tensor.formula.sources if tensor in chain and not tensor.node and tensor.formula else ()

    def node_results_read_by(tensors: Sequence[Tensor]) -> set[Tensor]:
        return {tensor for tensor in reachable(tensors, inner_sources) if tensor.node and tensor in chain}

    readers = Counter(node_results_read_by([weights]))
    for tensor in chain:
        if tensor.node and tensor.formula:
            readers.update(node_results_read_by(tensor.formula.sources))
    return all(tensor.readers <= readers[tensor] for tensor in chain if tensor.node)
