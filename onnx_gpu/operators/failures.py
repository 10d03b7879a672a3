"""How an operator's complaint becomes the user's error, worded alike on every provider.

An operator raises ValueError for inputs that do not fit together, and IndexError for an index out of range. It gives
only the reason; its provider adds the node and the shapes.
"""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnx_gpu.errors import Fail, InvalidArgument, OnnxGpuError, OutOfMemory
from onnx_gpu.graph.structure import describe

OPERATOR_ERRORS = (ValueError, IndexError, ArithmeticError)


def index_out_of_range(index: int, size: int, *, from_end: bool = True) -> IndexError:
    if size == 0:
        return IndexError("every index is out of range, since the axis is empty")
    return IndexError(f"index {index} is out of range [{-size if from_end else 0}, {size - 1}]")


def node_failure(node: ir.Node, input_shapes: Iterable[Sequence[int] | None], error: Exception) -> OnnxGpuError:
    """An input that is absent, or no tensor, has None for its shape."""
    shapes = ", ".join("-" if shape is None else str(list(shape)) for shape in input_shapes)
    kind = InvalidArgument if isinstance(error, IndexError) else OutOfMemory if isinstance(error, MemoryError) else Fail
    return kind(f"{describe(node)} with input shapes {shapes}: {error}")
