"""Folds a bias, a residual or an activation into a library call that has not been made yet."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from onnx_gpu.graph.structure import is_operator
from onnx_gpu.operators.registry import Operation
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.channel_padding import ChannelPadded, padded_form, trimmed
from onnx_gpu.providers.cuda.fusion.stencils import finish_stencils
from onnx_gpu.providers.cuda.libraries.problems import Activation
from onnx_gpu.providers.cuda.planning.library_steps import ConvCall, GemmCall, LibraryUse, PointwiseCall
from onnx_gpu.providers.cuda.sizes.polynomial import plain
from onnx_gpu.providers.cuda.values.element_types import FLOAT64
from onnx_gpu.providers.cuda.values.memory import Buffer, channels_last, dense_strides
from onnx_gpu.providers.cuda.values.tensor import Tensor, from_array
from onnx_gpu.providers.cuda.values.views import reshape

if TYPE_CHECKING:
    from onnx_gpu.providers.cuda.ops.pending_products import Product

_Pending: TypeAlias = "GemmCall | ConvCall | Product"


def fuse_epilogue(operation: Operation, arguments: Sequence[Any], builder: Builder) -> Tensor | None:
    """The operation's result as part of the call that produces one of its inputs, if it can be."""
    node = operation.node
    finish_stencils(node, arguments, builder)
    if not is_operator(node, "Add", "Relu", "Gelu") or "axis" in operation.keywords:
        return None
    for position, tensor in enumerate(arguments):
        made = padded_form(tensor) or tensor
        call = made.call
        if call is None or made.view is not None or tensor.readers != 1 or tensor.dtype == FLOAT64:
            continue
        if builder.library_use(call.nodes[0]) != LibraryUse.FUSED:
            continue
        if node.op_type == "Add":
            addend = arguments[1 - position]
            if made is not tensor:
                addend = padded_form(addend) if addend.shape == tensor.shape else None
            fused = addend and _with_addend(call, made, addend, builder)
        elif node.op_type == "Relu":
            fused = _with_activation(call, made, "relu")
        else:  # cuBLASLt's GELU is the tanh form
            fused = _with_activation(call, made, "gelu_tanh") if operation.keywords["approximate"] == "tanh" else None
        if fused:
            result = Tensor(made.shape, made.dtype) if made is tensor else ChannelPadded(made.shape, made.dtype)
            result.call = dataclasses.replace(fused, nodes=(*call.nodes, node))
            return trimmed(result, tensor.shape[1]) if isinstance(result, ChannelPadded) else result
    return None


def _with_addend(call: _Pending, result: Tensor, addend: Tensor, builder: Builder) -> _Pending | None:
    if not isinstance(call, ConvCall):
        # Anything but a bias is better added by the kernel that follows, which is nearly always a norm.
        if call.has_epilogue or not is_bias(addend, result, call, builder):
            return None
        return dataclasses.replace(call, bias=builder.library_buffer(reshape(addend, [addend.size])))
    if call.transposed or call.residual or call.relu or not _is_residual(addend, result):
        return None
    residual = builder.library_buffer(addend, channels_last(addend.rank))
    return dataclasses.replace(call, residual=residual, bias=_bias_for_epilogue(call, result))


def is_bias(addend: Tensor, result: Tensor, call: GemmCall | Product, builder: Builder) -> bool:
    """Whether it is a weight with one value for each column of the product."""
    if not 0 < addend.rank <= result.rank or addend.is_lazy or addend.call:
        return False
    shape = [plain(size) for size in addend.shape]
    is_row = shape == [*[1] * (addend.rank - 1), call.n] and plain(result.shape[-1]) == call.n
    return is_row and builder.store(addend).buffer.kind == "weight"


def _is_residual(addend: Tensor, result: Tensor) -> bool:
    """Whether cuDNN can add it as it lies. If it had to be copied first, the copying kernel might as well add it."""
    if addend.view is None:
        is_channels_last = isinstance(addend.call, ConvCall)
    else:
        strides = dense_strides(addend.shape, channels_last(addend.rank)) if addend.rank > 2 else None
        is_channels_last = addend.view.strides == strides and addend.view.buffer.kind == "activation"
    return is_channels_last and addend.shape == result.shape


def _with_activation(call: _Pending, result: Tensor, activation: Activation) -> _Pending | None:
    if not isinstance(call, ConvCall):
        return None if call.activation else dataclasses.replace(call, activation=activation)
    if call.transposed or activation != "relu":
        return None
    return dataclasses.replace(call, relu=True, bias=_bias_for_epilogue(call, result))


def _bias_for_epilogue(call: ConvCall, result: Tensor) -> Buffer | None:
    """All of cuDNN's fused engines add a bias."""
    if call.bias or isinstance(call, PointwiseCall):
        return call.bias
    channels = int(result.shape[1])
    view = from_array(np.zeros(channels, result.dtype), key=("zeros", channels, result.dtype)).view
    assert view is not None
    return view.buffer
