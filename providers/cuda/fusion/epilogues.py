"""Folds a bias, a residual or an activation into a library call that has not been made yet."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_gpu.graph.structure import is_operator
from onnx_gpu.operators.registry import Operation
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.libraries.problems import Activation
from onnx_gpu.providers.cuda.planning.library_steps import ConvCall, GemmCall, LibraryCall, LibraryUse
from onnx_gpu.providers.cuda.sizes.polynomial import plain
from onnx_gpu.providers.cuda.values.element_types import FLOAT64
from onnx_gpu.providers.cuda.values.memory import Buffer, channels_last, dense_strides
from onnx_gpu.providers.cuda.values.tensor import Tensor, from_array
from onnx_gpu.providers.cuda.values.views import reshape


def fuse_epilogue(operation: Operation, arguments: Sequence[Any], builder: Builder) -> Tensor | None:
    """The operation's result as part of the call that produces one of its inputs, if it can be."""
    node = operation.node
    if not is_operator(node, "Add", "Relu", "Gelu") or "axis" in operation.keywords:
        return None
    for position, tensor in enumerate(arguments):
        call = tensor.call
        if call is None or tensor.view is not None or tensor.readers != 1 or tensor.dtype == FLOAT64:
            continue
        if builder.library_use(call.nodes[0]) != LibraryUse.FUSED:
            continue
        if node.op_type == "Add":
            fused = _with_addend(call, tensor, arguments[1 - position], builder)
        elif node.op_type == "Relu":
            fused = _with_activation(call, tensor, "relu")
        else:  # cuBLASLt's GELU is the tanh form
            fused = _with_activation(call, tensor, "gelu_tanh") if operation.keywords["approximate"] == "tanh" else None
        if fused:
            result = Tensor(tensor.shape, tensor.dtype)
            result.call = dataclasses.replace(fused, nodes=(*call.nodes, node))
            return result
    return None


def _with_addend(call: LibraryCall, result: Tensor, addend: Tensor, builder: Builder) -> LibraryCall | None:
    if not isinstance(call, ConvCall):
        # Anything but a bias is better added by the kernel that follows, which is nearly always a norm.
        if call.has_epilogue or not is_bias(addend, result, call, builder):
            return None
        return dataclasses.replace(call, bias=builder.library_buffer(reshape(addend, [addend.size])))
    if call.transposed or call.residual or call.relu or not _is_residual(addend, result):
        return None
    residual = builder.library_buffer(addend, channels_last(addend.rank))
    return dataclasses.replace(call, residual=residual, bias=call.bias or _zero_bias(result))


def is_bias(addend: Tensor, result: Tensor, call: GemmCall, builder: Builder) -> bool:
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


def _with_activation(call: LibraryCall, result: Tensor, activation: Activation) -> LibraryCall | None:
    if not isinstance(call, ConvCall):
        return None if call.activation else dataclasses.replace(call, activation=activation)
    if call.transposed or activation != "relu":
        return None
    return dataclasses.replace(call, relu=True, bias=call.bias or _zero_bias(result))


def _zero_bias(result: Tensor) -> Buffer:
    """All of cuDNN's fused engines add a bias."""
    channels = int(result.shape[1])
    view = from_array(np.zeros(channels, result.dtype), key=("zeros", channels, result.dtype)).view
    assert view is not None
    return view.buffer
