"""Checks what a user says of a custom operator, and registers it."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx.defs import OpSchema

from onnx_gpu.errors import InvalidArgument
from onnx_gpu.ir.types import STRING, dtype_name
from onnx_gpu.operators.custom import CUSTOM_OPERATORS, CustomKernel, CustomOperator, OutputType
from onnx_gpu.operators.shape_rule import ShapeRule

_RESERVED_DOMAINS = re.compile(r"|(ai\.onnx|com\.microsoft|onnx_gpu)(\..*)?")
_WARP, _MAX_THREADS = 32, 1024

_ATTRIBUTE_TYPES: dict[Any, OpSchema.AttrType] = {
    int: OpSchema.AttrType.INT,
    float: OpSchema.AttrType.FLOAT,
    str: OpSchema.AttrType.STRING,
    list[int]: OpSchema.AttrType.INTS,
    list[float]: OpSchema.AttrType.FLOATS,
    list[str]: OpSchema.AttrType.STRINGS,
    np.ndarray: OpSchema.AttrType.TENSOR,
}


@dataclass(frozen=True)
class CudaKernel:
    """CUDA C++ for a custom operator. Every thread of a grid of any size calls the `__device__` `function`.

    It is passed a pointer to each input and each output, then each size that the inputs name in `shapes`, then each
    attribute. `shapes` reads like `[..., n], [n] -> [..., 2 * n]`, and `threads` is the size of a block.
    """

    source: str
    _: KW_ONLY
    function: str
    shapes: str
    threads: int = 256


def register_operator(
    domain: str,
    name: str,
    function: Callable[..., Any],
    *,
    inputs: Sequence[DTypeLike],
    outputs: Sequence[DTypeLike],
    types: Mapping[str, Sequence[DTypeLike]] | None = None,
    attributes: Mapping[str, Any] | None = None,
    pure: bool = False,
    composition: str | onnx.FunctionProto | None = None,
    cuda: CudaKernel | None = None,
) -> None:
    """Add an operator, for every session that this process makes from now on.

    `function` takes an array for each input and the attributes by keyword, and returns an array or a tuple of them.
    Each of `inputs` and `outputs` is an element type, or a key of `types`, which lists what that may stand for. An
    attribute is given by its default, or by its type if a node must have it. Only an operator that is `pure` is
    computed at load or merged with its duplicates. To run on the GPU, it needs a `composition` or a `cuda` kernel.
    """
    if not (isinstance(domain, str) and isinstance(name, str) and name):
        raise InvalidArgument(f"an operator's domain and name are strings, not {domain!r} and {name!r}")
    try:
        if _RESERVED_DOMAINS.fullmatch(domain):
            raise ValueError(f"the domain {domain!r} is reserved; use one of your own, such as 'com.example'")
        if composition is not None and cuda is not None:
            raise ValueError("give either a composition or a cuda kernel, since only one can run")
        variables = {key: _allowed_types(key, allowed) for key, allowed in (types or {}).items()}
        given, made = _parameters("inputs", inputs, variables), _parameters("outputs", outputs, variables)
        if not made:
            raise ValueError("it needs an output")
        output_types = [_output_type(each, given) for each in made]
        declared = [_attribute(*each) for each in (attributes or {}).items()]
        attribute_types = {each.name: each.type for each in declared}
        _check_function(function, len(given), attribute_types)
        counts = len(given), len(made)
        operator = CustomOperator(
            _schema(domain, name, given, made, variables, declared),
            output_types,
            attribute_types,
            function,
            pure,
            None if composition is None else _composition(composition, counts, attribute_types),
            None if cuda is None else _kernel(cuda, counts, attribute_types),
        )
        if CUSTOM_OPERATORS.setdefault((domain, name), operator) is not operator:
            raise ValueError("it is registered already, and stays so until the process ends")
    except ValueError as error:
        raise InvalidArgument(f"cannot register the operator {name!r} of domain {domain!r}: {error}") from error


def _dtype(given: DTypeLike) -> np.dtype[Any]:
    try:
        dtype = STRING if given is str else np.dtype(given)
        dtype_name(dtype)
    except (TypeError, ValueError, KeyError):
        dtype = None
    if dtype is None or given is None:  # numpy reads None as float64
        raise ValueError(f"{given!r} is neither an element type of ONNX nor a key of types")
    return STRING if dtype.kind == "U" else dtype


def _allowed_types(variable: str, allowed: Sequence[DTypeLike]) -> list[np.dtype[Any]]:
    if not isinstance(variable, str) or not isinstance(allowed, list | tuple) or not allowed:
        raise ValueError(f"types maps a name to a list of element types, not {variable!r} to {allowed!r}")
    return list(map(_dtype, allowed))


def _parameters(side: str, stated: Sequence[DTypeLike], variables: Mapping[str, Any]) -> list[str | np.dtype[Any]]:
    if not isinstance(stated, list | tuple):
        raise ValueError(f"{side} must be a list with a type for each, not {stated!r}")
    return [each if isinstance(each, str) and each in variables else _dtype(each) for each in stated]


def _output_type(output: str | np.dtype[Any], inputs: Sequence[str | np.dtype[Any]]) -> OutputType:
    if not isinstance(output, str):
        return output
    for position, each in enumerate(inputs):
        if isinstance(each, str) and each == output:
            return position
    raise ValueError(f"an output has the type {output!r}, which no input settles")


def _attribute(name: str, stated: Any) -> OpSchema.Attribute:
    for kind, attribute_type in _ATTRIBUTE_TYPES.items():
        if type(stated) is type(kind) and stated == kind:
            return OpSchema.Attribute(name, attribute_type, required=True)
    try:
        default = onnx.numpy_helper.from_array(stated) if isinstance(stated, np.ndarray) else stated
        attribute = OpSchema.Attribute(name, onnx.helper.make_attribute(name, default))
    except (TypeError, ValueError):
        attribute = None
    if attribute is None or isinstance(stated, Mapping | Set) or attribute.type not in _ATTRIBUTE_TYPES.values():
        raise ValueError(
            f"the attribute {name!r} is {stated!r}, but must be one of the types int, float, str, list[int], "
            "list[float], list[str] and numpy.ndarray, or a default of such a type that is no empty list"
        )
    return attribute


def _check_function(function: Callable[..., Any], input_count: int, attributes: Mapping[str, Any]) -> None:
    if not callable(function):
        raise ValueError(f"its function must be callable, and is {type(function).__name__}")
    try:
        signature = inspect.signature(function)
    except ValueError:
        return  # a built-in may have none
    try:
        signature.bind(*range(input_count), **attributes)
    except TypeError as error:
        raise ValueError(
            f"its function cannot take {input_count} inputs and the attributes {list(attributes)}: {error}"
        ) from error


def _schema(
    domain: str,
    name: str,
    inputs: Sequence[str | np.dtype[Any]],
    outputs: Sequence[str | np.dtype[Any]],
    variables: Mapping[str, Sequence[np.dtype[Any]]],
    attributes: Sequence[OpSchema.Attribute],
) -> OpSchema:
    """Never registered with ONNX, whose table the whole process shares."""

    def spelt(each: str | np.dtype[Any]) -> str:
        return each if isinstance(each, str) else f"tensor({dtype_name(each)})"

    def formals(side: Sequence[str | np.dtype[Any]]) -> list[OpSchema.FormalParameter]:
        return [OpSchema.FormalParameter(str(position), spelt(each)) for position, each in enumerate(side)]

    constraints = [(variable, list(map(spelt, allowed)), "") for variable, allowed in variables.items()]
    return OpSchema(
        name,
        domain,
        1,
        inputs=formals(inputs),
        outputs=formals(outputs),
        type_constraints=constraints,
        attributes=attributes,
    )


def _composition(
    given: str | onnx.FunctionProto, counts: tuple[int, int], attributes: Mapping[str, Any]
) -> onnx.FunctionProto:
    if not isinstance(given, str | onnx.FunctionProto):
        raise ValueError(f"a composition is text or a FunctionProto, not {type(given).__name__}")
    function = onnx.FunctionProto()
    try:
        function.CopyFrom(onnx.parser.parse_function(given) if isinstance(given, str) else given)
    except onnx.parser.ParseError as error:
        (detail,) = error.args
        detail = detail.decode(errors="replace") if isinstance(detail, bytes) else detail
        raise ValueError(f"its composition is no function in ONNX's text syntax: {detail}") from error
    _check_counts("its composition has", (len(function.input), len(function.output)), counts)
    if not function.opset_import:
        raise ValueError('its composition must import an opset, as in <opset_import: ["" : 21]>')
    used = {attribute.ref_attr_name for node in function.node for attribute in node.attribute}
    used.update(function.attribute, (attribute.name for attribute in function.attribute_proto))
    if unknown := used - {"", *attributes}:
        raise ValueError(f"its composition has the attribute {min(unknown)!r}, which attributes lacks")
    del function.attribute_proto[:]  # the defaults are those that the numpy function gets
    return function


def _kernel(cuda: CudaKernel, counts: tuple[int, int], attributes: Mapping[str, OpSchema.AttrType]) -> CustomKernel:
    if not isinstance(cuda, CudaKernel) or not all(
        isinstance(each, str) for each in (cuda.source, cuda.function, cuda.shapes)
    ):
        raise ValueError("cuda must be a CudaKernel, whose source, function and shapes are strings")
    if not (cuda.function.isidentifier() and cuda.function.isascii()):
        raise ValueError(f"its kernel's function must be a plain name, not {cuda.function!r}")
    if re.search(r"^\s*#\s*include", cuda.source, re.MULTILINE):
        raise ValueError("its kernel's source cannot #include anything, since NVRTC is given no headers")
    if not isinstance(cuda.threads, int) or cuda.threads not in range(_WARP, _MAX_THREADS + 1, _WARP):
        raise ValueError(f"threads must be a multiple of {_WARP} up to {_MAX_THREADS}, not {cuda.threads!r}")
    for name, kind in attributes.items():
        if kind not in (OpSchema.AttrType.INT, OpSchema.AttrType.FLOAT):
            raise ValueError(f"a kernel takes only int and float attributes, and {name!r} is neither")
    try:
        rule = ShapeRule(cuda.shapes, [name for name, kind in attributes.items() if kind == OpSchema.AttrType.INT])
    except ValueError as error:
        raise ValueError(f"the shapes {cuda.shapes!r} are malformed: {error}") from error
    _check_counts("its kernel's shapes have", (len(rule.inputs), len(rule.outputs)), counts)
    return CustomKernel(cuda.source, cuda.function, rule, cuda.threads)


def _check_counts(what: str, found: tuple[int, int], wanted: tuple[int, int]) -> None:
    if found != wanted:
        raise ValueError(f"{what} {found[0]} inputs and {found[1]} outputs, but it has {wanted[0]} and {wanted[1]}")
