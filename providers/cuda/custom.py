"""Runs a custom operator's CUDA source, as one more kernel that is written by hand."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
from onnx.defs import OpSchema

from onnx_gpu.device.device import Device
from onnx_gpu.errors import EPFail
from onnx_gpu.ir.structure import describe, subgraphs
from onnx_gpu.ir.types import type_of
from onnx_gpu.operators.custom import CustomOperator, custom_operator
from onnx_gpu.operators.registry import UnsupportedNode
from onnx_gpu.providers.cuda.codegen.kernel_text import headers_text
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import Argument, Pointer
from onnx_gpu.providers.cuda.kernel_cache import KernelSource, load_kernels
from onnx_gpu.providers.cuda.sizes.polynomial import example_of
from onnx_gpu.providers.cuda.values.element_types import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT64,
    DType,
    c_type,
    is_complex,
    is_narrow,
    is_supported,
)
from onnx_gpu.providers.cuda.values.scalars import constant
from onnx_gpu.providers.cuda.values.tensor import Tensor

_HALF_FLOATS = {FLOAT16: "custom::float16", BFLOAT16: "custom::bfloat16"}
_ATTRIBUTE_DTYPES = {OpSchema.AttrType.INT: INT64, OpSchema.AttrType.FLOAT: FLOAT32}


def kernel_function(
    operator: CustomOperator, node: ir.Node, attributes: Mapping[str, Any]
) -> Callable[..., tuple[Tensor, ...]]:
    kernel = operator.kernel
    if kernel is None:
        raise UnsupportedNode("this custom operator has neither a composition nor a cuda kernel")
    input_dtypes = _input_dtypes(node)
    output_dtypes = operator.output_dtypes(input_dtypes)
    for dtype in (*input_dtypes, *output_dtypes):
        if dtype not in _HALF_FLOATS and (not is_supported(dtype) or is_narrow(dtype) or is_complex(dtype)):
            raise UnsupportedNode(f"it passes no {dtype} to a custom kernel")

    def lower(*inputs: Tensor, builder: Builder) -> tuple[Tensor, ...]:
        sizes, shapes = kernel.shapes.apply([each.shape for each in inputs], attributes)
        stored = [builder.empty(each.shape, each.dtype) if each.is_empty else builder.dense(each) for each in inputs]
        outputs = tuple(builder.empty(shape, dtype) for shape, dtype in zip(shapes, output_dtypes, strict=True))
        arguments: list[Argument] = [
            *map(Pointer, stored),
            *(Pointer(each, written=True) for each in outputs),
            *sizes,
            *(constant(attributes[name], _ATTRIBUTE_DTYPES[kind]) for name, kind in operator.attribute_types.items()),
        ]
        # Any grid is right, so the largest tensor is chosen without a guard.
        elements = max((math.prod(each.shape) for each in (*inputs, *outputs)), key=example_of)
        builder.launch(
            _code(operator, input_dtypes),
            f"custom_{kernel.function}",
            arguments,
            blocks=(elements + kernel.threads - 1) // kernel.threads,
            threads=kernel.threads,
        )
        return outputs

    return lower


def check_custom_sources(nodes: Iterable[ir.Node], device: Device) -> None:
    """Kernels are compiled in the first run, but a mistake in a user's source should stop the session being made."""
    for node, source in trial_sources(nodes):
        try:
            load_kernels([source], device)
        except EPFail as error:
            raise EPFail(f"the CUDA source for {describe(node)} cannot be used. {error.reason}") from error


def trial_sources(nodes: Iterable[ir.Node]) -> Iterator[tuple[ir.Node, KernelSource]]:
    for node in nodes:
        for graph in subgraphs(node):
            yield from trial_sources(graph)
        if operator := custom_operator(node):
            headers = headers_text(("generated.cuh", _code(operator, _input_dtypes(node))))
            text = f'using index_t = int;\n{headers}\nextern "C" __global__ void trial() {{}}\n'
            yield node, KernelSource("trial", text)


def _input_dtypes(node: ir.Node) -> list[DType]:
    return [type_of(value).leaf_dtype for value in node.inputs if value is not None]


def _code(operator: CustomOperator, input_dtypes: Sequence[DType]) -> str:
    """The user's source, in a namespace where its names hide ours, and a function that calls it with public types."""
    kernel = operator.kernel
    assert kernel is not None
    pointers = [("const ", dtype) for dtype in input_dtypes]
    pointers += [("", dtype) for dtype in operator.output_dtypes(input_dtypes)]
    numbers = [INT64] * len(kernel.shapes.size_names)
    numbers += [_ATTRIBUTE_DTYPES[kind] for kind in operator.attribute_types.values()]
    ours = [f"{const}{c_type(dtype)}*" for const, dtype in pointers] + list(map(c_type, numbers))
    theirs = [f"{const}{_HALF_FLOATS.get(dtype, c_type(dtype))}*" for const, dtype in pointers] + ours[len(pointers) :]
    parameters = ", ".join(f"{kind} argument{at}" for at, kind in enumerate(ours))
    arguments = ", ".join(f"({kind})argument{at}" for at, kind in enumerate(theirs))
    name = f"{operator.schema.domain}.{operator.schema.name}"
    lines = [
        '#include "custom_operator.cuh"',
        "namespace custom {",
        f"#line 1 {json.dumps(name)}",  # so that the compiler's messages count the user's own lines
        kernel.source,
        "}",
        f"#line 1 {json.dumps(f'the call of {name}')}",
        f"__device__ inline void custom_{kernel.function}({parameters}) {{",
        f"  custom::{kernel.function}({arguments});",
        "}\n",
    ]
    return "\n".join(lines)
