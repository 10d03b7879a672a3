"""Folds a bias, a residual or an activation into a library call that has not been made yet."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from onnx_gpu.ir.structure import is_operator
from onnx_gpu.operators.registry import Operation
from onnx_gpu.providers.cuda.choices import LIBRARY_EPILOGUE
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.conv.channel_padding import ChannelPadded, Fill, padded_form, trimmed
from onnx_gpu.providers.cuda.kernels.gemm.lazy import Gemm
from onnx_gpu.providers.cuda.libraries.calls import ConvCall, GemmCall, PointwiseCall
from onnx_gpu.providers.cuda.libraries.problems import Activation
from onnx_gpu.providers.cuda.sizes.polynomial import plain
from onnx_gpu.providers.cuda.values.element_types import FLOAT32, FLOAT64
from onnx_gpu.providers.cuda.values.memory import Buffer, channels_last, dense_strides
from onnx_gpu.providers.cuda.values.tensor import Tensor, from_array
from onnx_gpu.providers.cuda.values.views import reshape

_Pending: TypeAlias = GemmCall | ConvCall | Gemm


def fuse_epilogue(operation: Operation, arguments: Sequence[Any], builder: Builder) -> Tensor | None:
    """The operation's result as part of the call that produces one of its inputs, if it can be."""
    node = operation.node
    if not is_operator(node, "Add", "Relu", "Gelu") or "axis" in operation.keywords:
        return None
    refusals = []
    for position, tensor in enumerate(arguments):
        made = padded_form(tensor) or tensor
        call = made.call
        if not isinstance(call, _Pending) or made.view is not None:
            continue
        fused = _why_no_epilogue(call, tensor, builder) or _with_operation(
            call, made, operation, arguments, position, builder
        )
        if isinstance(fused, str):
            refusals.append((fused, call.nodes[0]))
            continue
        result = Tensor(made.shape, made.dtype) if made is tensor else ChannelPadded(made.shape, made.dtype)
        result.call = dataclasses.replace(fused, nodes=(*call.nodes, node))
        return trimmed(result, tensor.shape[1]) if isinstance(result, ChannelPadded) else result
    for reason, producer in refusals:
        builder.note_refusal("epilogue", reason, producer, node)
    return None


def _why_no_epilogue(call: _Pending, result: Tensor, builder: Builder) -> str | None:
    if result.readers != 1:
        return "something else reads the result as it is"
    if result.dtype == FLOAT64:
        return "float64 calls take no epilogue"
    if not builder.choices.allows(call.nodes[0], LIBRARY_EPILOGUE):
        return "the library refused the fused call"
    return None


def _with_operation(
    call: _Pending, made: Tensor, operation: Operation, arguments: Sequence[Any], position: int, builder: Builder
) -> _Pending | str:
    """This and the functions that it calls give the longer call, or else why there is none."""
    if isinstance(call, ConvCall) and call.transposed:
        return "a transposed convolution takes no epilogue"
    if operation.node.op_type == "Relu":
        return _with_activation(call, made, "relu")
    if operation.node.op_type == "Gelu":
        if operation.keywords["approximate"] != "tanh":
            return "the libraries have no exact GELU"
        if made.dtype == FLOAT32 and not builder.target.allow_tf32:
            return "the library's GELU may be only as precise as TF32"
        return _with_activation(call, made, "gelu_tanh")
    tensor, addend = arguments[position], arguments[1 - position]
    if made is not tensor:
        addend = padded_form(addend) if addend.shape == tensor.shape else None
        if addend is None or addend.fill is not Fill.COPIES:
            return "the convolution's channels are padded, and those of the addend are not padded alike"
    return _with_addend(call, made, addend, builder)


def _with_addend(call: _Pending, result: Tensor, addend: Tensor, builder: Builder) -> _Pending | str:
    if not isinstance(call, ConvCall):
        # Anything but a bias is better added by the kernel that follows, which is nearly always a norm.
        if call.has_epilogue or not is_bias(addend, result, call, builder):
            return "a product adds only one constant bias; the kernel that follows adds anything else"
        return dataclasses.replace(call, bias=builder.library_buffer(reshape(addend, [addend.size])))
    if call.residual or call.relu:
        return "the convolution already ends in a residual or an activation"
    if not _is_residual(addend, result):
        return "the addend is not stored in the shape and layout of the convolution's result"
    residual = builder.library_buffer(addend, channels_last(addend.rank))
    return dataclasses.replace(call, residual=residual, bias=_bias_for_epilogue(call, result))


def is_bias(addend: Tensor, result: Tensor, call: GemmCall | Gemm, builder: Builder) -> bool:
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


def _with_activation(call: _Pending, result: Tensor, activation: Activation) -> _Pending | str:
    if not isinstance(call, ConvCall):
        if call.activation:
            return "the product already ends in an activation"
        return dataclasses.replace(call, activation=activation)
    if activation != "relu":
        return "ReLU is the only activation that a convolution takes"
    return dataclasses.replace(call, relu=True, bias=_bias_for_epilogue(call, result))


def _bias_for_epilogue(call: ConvCall, result: Tensor) -> Buffer | None:
    """All of cuDNN's fused engines add a bias."""
    if call.bias or isinstance(call, PointwiseCall):
        return call.bias
    channels = int(result.shape[1])
    view = from_array(np.zeros(channels, result.dtype), "zeros").view
    assert view is not None
    return view.buffer
