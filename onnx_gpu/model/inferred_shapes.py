"""Fills in what a model does not declare about its outputs' shapes, as onnxruntime does. Nothing is run by them.

ONNX's inference is C++ with no bounds: forty nodes that each double a rank or a shape exhaust any machine. So it runs
in a child process with capped memory and time, and only once somebody asks for a shape.
"""

import functools
import math
import os
import subprocess
import sys
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError

from onnx_gpu.ir.limits import MAX_RANK

_MAX_SHAPE_ELEMENTS = 64  # a larger constant is no shape, so its type is enough
_SCRIPT = Path(__file__).with_name("shape_inference_process.py")
_MAX_WAITED_SECONDS = 60


class OutputInference:
    def __init__(self, model: onnx.ModelProto) -> None:
        inputs = model.graph.input
        inputs_are_static = all(map(_is_static, inputs))
        self._input_axes = {axis.dim_param for each in inputs for axis in each.type.tensor_type.shape.dim}
        self._vague = {each.name for each in model.graph.output if _may_be_refined(each, inputs_are_static)}
        try:
            self._model = _without_weights(model).SerializeToString() if self._vague else b""
        except (EncodeError, ValueError):  # it is too large, or a name is not UTF-8
            self._model, self._vague = b"", set()

    def refine(self, name: str, declared: onnx.TypeProto) -> None:
        """Add to an output's type. If inference fails, it stays as the model declares it."""
        if name in self._vague and name in self._found:
            _merge(declared, self._found[name], self._input_axes)

    @functools.cached_property
    def _found(self) -> dict[str, onnx.TypeProto]:
        if not sys.executable or getattr(sys, "frozen", False):  # there it would start the application again
            return {}
        try:
            child = subprocess.run(
                [sys.executable, "-P", _SCRIPT],
                input=self._model,
                capture_output=True,
                check=True,
                timeout=_MAX_WAITED_SECONDS,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
            )
            return {output.name: output.type for output in onnx.GraphProto.FromString(child.stdout).output}
        except (OSError, subprocess.SubprocessError, DecodeError):
            return {}


def _is_static(value: onnx.ValueInfoProto) -> bool:
    tensor = value.type.tensor_type
    return tensor.HasField("shape") and all(axis.HasField("dim_value") for axis in tensor.shape.dim)


def _may_be_refined(output: onnx.ValueInfoProto, inputs_are_static: bool) -> bool:
    if output.type.WhichOneof("value") not in (None, "tensor_type"):
        return False
    tensor = output.type.tensor_type
    is_vague = not tensor.HasField("shape") or any(not axis.WhichOneof("value") for axis in tensor.shape.dim)
    return is_vague or (inputs_are_static and not _is_static(output))


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = onnx.GraphProto(input=model.graph.input)
    for node in model.graph.node:
        if node.op_type == "Constant" and node.output and node.attribute and _is_weight(node.attribute[0].t):
            tensor = node.attribute[0].t
            graph.input.append(onnx.helper.make_tensor_value_info(node.output[0], tensor.data_type, tensor.dims))
        else:
            graph.node.append(node)
    graph.output.extend(onnx.ValueInfoProto(name=output.name) for output in model.graph.output)
    declared = {value.name for value in graph.input}
    for tensor in model.graph.initializer:
        if tensor.name in declared:  # a feed may override it
            continue
        if not _is_weight(tensor):
            graph.initializer.append(tensor)
        else:
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return onnx.ModelProto(
        ir_version=max(model.ir_version, 4), opset_import=model.opset_import, functions=model.functions, graph=graph
    )


def _is_weight(tensor: onnx.TensorProto) -> bool:
    return math.prod(tensor.dims[:MAX_RANK]) > _MAX_SHAPE_ELEMENTS or tensor.data_location == tensor.EXTERNAL


def _merge(declared: onnx.TypeProto, found: onnx.TypeProto, input_axes: set[str]) -> None:
    if not found.tensor_type.HasField("shape") or len(found.tensor_type.shape.dim) > MAX_RANK:
        return
    axes = found.tensor_type.shape.dim
    if not declared.tensor_type.HasField("shape"):
        declared.tensor_type.shape.SetInParent()
        declared.tensor_type.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in axes)
    if len(declared.tensor_type.shape.dim) != len(axes):
        return
    for own, axis in zip(declared.tensor_type.shape.dim, axes, strict=True):
        if axis.HasField("dim_value") and not own.HasField("dim_value"):
            own.dim_value = axis.dim_value
        elif axis.dim_param and axis.dim_param in input_axes and not own.WhichOneof("value"):
            own.dim_param = axis.dim_param
