"""Fills in what a model does not declare about its outputs' shapes, as onnxruntime does. Nothing is run by them."""

import math

import onnx
from onnx import shape_inference

_MOST_SHAPE_ELEMENTS = 64  # a larger constant is no shape, so its type is enough


def refine_output_shapes(model: onnx.ModelProto) -> None:
    inputs, outputs = model.graph.input, model.graph.output
    inputs_are_static = all(map(_is_static, inputs))
    if not any(_may_be_refined(output, inputs_are_static) for output in outputs):
        return
    try:
        inferred = shape_inference.infer_shapes(_without_weights(model), data_prop=True).graph.output
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError, IndexError):
        return  # the real checks follow, and word it better
    for output, found in zip(outputs, inferred, strict=True):
        if output.type.HasField("tensor_type") or not output.HasField("type"):
            _merge(
                output.type, found.type, {axis.dim_param for each in inputs for axis in each.type.tensor_type.shape.dim}
            )


def _is_static(value: onnx.ValueInfoProto) -> bool:
    tensor = value.type.tensor_type
    return tensor.HasField("shape") and all(axis.HasField("dim_value") for axis in tensor.shape.dim)


def _may_be_refined(output: onnx.ValueInfoProto, inputs_are_static: bool) -> bool:
    tensor = output.type.tensor_type
    is_vague = not tensor.HasField("shape") or any(not axis.WhichOneof("value") for axis in tensor.shape.dim)
    return is_vague or (inputs_are_static and not _is_static(output))


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = onnx.GraphProto(node=model.graph.node, input=model.graph.input)
    graph.output.extend(onnx.ValueInfoProto(name=output.name) for output in model.graph.output)
    declared = {value.name for value in graph.input}
    for tensor in model.graph.initializer:
        if tensor.name in declared and model.ir_version >= 4:  # a feed may override it
            continue
        if math.prod(tensor.dims) <= _MOST_SHAPE_ELEMENTS and tensor.data_location != tensor.EXTERNAL:
            graph.initializer.append(tensor)
        elif tensor.name not in declared:
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return onnx.ModelProto(
        ir_version=max(model.ir_version, 4), opset_import=model.opset_import, functions=model.functions, graph=graph
    )


def _merge(declared: onnx.TypeProto, found: onnx.TypeProto, input_axes: set[str]) -> None:
    if not found.tensor_type.HasField("shape"):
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
