"""How an operator's complaint becomes the user's error, worded alike on every provider.

An operator raises ValueError for inputs that do not fit together, and IndexError for an index out of range. It gives
only the reason; its provider adds the node and the shapes.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir

from onnx_gpu.errors import Fail, InvalidArgument, OnnxGpuError, OutOfMemory
from onnx_gpu.ir.structure import describe

OPERATOR_ERRORS = (ValueError, IndexError, ArithmeticError, MemoryError)

# numpy raises ValueError for a size that it cannot even count.
_BEYOND_NUMPY = (
    "array is too big",
    "Maximum allowed dimension exceeded",
    "Maximum allowed size",
    "iterator is too large",
)
_MAX_REASON_CHARACTERS = 2000  # a reason may quote an attribute of any size


class TooLarge(ValueError):
    """A tensor could be in no memory."""


def index_out_of_range(index: int, size: int, *, from_end: bool = True) -> IndexError:
    if size == 0:
        return IndexError("every index is out of range, since the axis is empty")
    return IndexError(f"index {index} is out of range [{-size if from_end else 0}, {size - 1}]")


def node_failure(node: ir.Node, input_shapes: Iterable[Sequence[int] | None], error: Exception) -> OnnxGpuError:
    """An input that is absent, or no tensor, has None for its shape."""
    shapes = ", ".join("-" if shape is None else str(list(shape)) for shape in input_shapes)
    reason = str(error)[:_MAX_REASON_CHARACTERS]
    is_too_large = isinstance(error, MemoryError | TooLarge) or reason.startswith(_BEYOND_NUMPY)
    kind = InvalidArgument if isinstance(error, IndexError) else OutOfMemory if is_too_large else Fail
    return kind(f"{describe(node)} with input shapes {shapes}: {reason or 'the host has run out of memory'}")


@contextmanager
def reporting_exhaustion(doing: str) -> Iterator[None]:
    """For work on a model that belongs to no one node."""
    try:
        yield
    except MemoryError as error:
        if isinstance(error, OnnxGpuError):
            raise
        raise OutOfMemory(f"the host ran out of memory while {doing}. {error}".rstrip()) from error
