"""A model's convolutions as cuDNN would be asked for them, whichever way the CUDA provider runs them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from onnx_gpu.providers.cuda.libraries.problems import ConvProblem


def convolutions_of(path: Path, input_shape: Sequence[int]) -> list[ConvProblem]:
    """The distinct ones, of a float32 model with one input."""
    model = onnx.load(path)
    del model.graph.value_info[:]
    for dimension, size in zip(model.graph.input[0].type.tensor_type.shape.dim, input_shape, strict=True):
        dimension.dim_value = size
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info):
        shapes[value.name] = tuple(dimension.dim_value for dimension in value.type.tensor_type.shape.dim)
    problems = (_problem(node, shapes) for node in graph.node if node.op_type == "Conv")
    return list(dict.fromkeys(problems))


def _problem(node: onnx.NodeProto, shapes: dict[str, tuple[int, ...]]) -> ConvProblem:
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    x, w, y = shapes[node.input[0]], shapes[node.input[1]], shapes[node.output[0]]
    strides, dilations = (tuple(attributes.get(name, [1] * len(x[2:]))) for name in ("strides", "dilations"))
    axes = zip(x[2:], w[2:], y[2:], strides, dilations, strict=True)
    totals = [max((out - 1) * stride + (taps - 1) * step + 1 - size, 0) for size, taps, out, stride, step in axes]
    pads = attributes.get("pads") or [total // 2 for total in totals] + [total - total // 2 for total in totals]
    before, after = tuple(pads[: len(totals)]), tuple(pads[len(totals) :])
    groups = attributes.get("group", 1)
    return ConvProblem(np.dtype(np.float32), x, w, y, before, after, strides, dilations, groups, allow_tf32=True)
