"""Where the kernel of a depthwise convolution ends.

As a formula it would fuse into anything. But only a map over its own elements can share loads between neighbouring
outputs, and in a reduction or behind a resize it would be computed slowly, or several times.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnx_gpu.ir.structure import is_operator
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.values.tensor import Tensor, lazy_ancestry

_ARITHMETIC = "Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Max", "Min", "Sum", "Exp", "Erf", "Tanh", "Sin", "Cast"
_RECTIFIERS = "Relu", "LeakyRelu", "PRelu", "ThresholdedRelu", "Clip", "Elu", "Selu", "Celu", "Softplus"
_GATES = "Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Mish", "Gelu"
_QUANTIZERS = "QuantizeLinear", "DequantizeLinear"
_SHAPE_READERS = "Shape", "Size"
_CONTINUING = *_ARITHMETIC, *_RECTIFIERS, *_GATES, *_QUANTIZERS, *_SHAPE_READERS, "Identity"


class Stencil(Tensor):
    """A formula that sums over a sliding window."""


def finish_stencils(node: ir.Node, arguments: Sequence[Any], builder: Builder) -> None:
    """Store each argument that has a stencil behind it, unless the node can join that stencil's kernel."""
    if is_operator(node, *_CONTINUING) or (is_operator(node, "BatchNormalization") and len(node.outputs) == 1):
        return
    for argument in arguments:
        if isinstance(argument, Tensor) and any(isinstance(each, Stencil) for each in lazy_ancestry(argument)):
            builder.store(argument)
