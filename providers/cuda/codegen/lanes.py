"""Gives each thread several neighbouring elements, its lanes, so that its accesses can be 16 bytes wide."""

from collections.abc import Iterable, Sequence

from onnx_gpu.providers.cuda.codegen.printer import Printer
from onnx_gpu.providers.cuda.fusion.kernels import Store
from onnx_gpu.providers.cuda.sizes.conditions import Condition, exceeds, is_multiple
from onnx_gpu.providers.cuda.sizes.division import unravel
from onnx_gpu.providers.cuda.sizes.polynomial import Index, Variable, exact_quotient
from onnx_gpu.providers.cuda.target import VECTOR_BYTES
from onnx_gpu.providers.cuda.values.memory import Buffer
from onnx_gpu.providers.cuda.values.rewrite import Rewriter
from onnx_gpu.providers.cuda.values.scalars import Load, Reduction, Scalar, walk

MAX_LANES = 8
_MAX_UNROLLED_NODES = 1200  # beyond this, compile time and registers cost more than wide accesses save


def lane_count(printer: Printer, stores: Sequence[Store], extent: Index, worth_a_variant: int) -> int:
    """How many lanes to use along `extent`, which they must divide.

    Testing that for each shape doubles the kernels that a model may need, so only an extent over `worth_a_variant` is.
    """
    nodes = list(walk([store.value for store in stores]))
    if any(isinstance(node, Reduction) and node.origin is None for node in nodes):
        return 1
    buffers = [stores[0].buffer, *(node.buffer for node in nodes if isinstance(node, Load))]
    lanes = widest_lanes(buffers)
    while lanes > 1 and lanes * len(nodes) > _MAX_UNROLLED_NODES:
        lanes //= 2
    return dividing_lanes(printer, extent, lanes, exceeds(extent, worth_a_variant))


def widest_lanes(buffers: Iterable[Buffer]) -> int:
    return min(MAX_LANES, VECTOR_BYTES // min(buffer.dtype.itemsize for buffer in buffers))


def dividing_lanes(printer: Printer, extent: Index, lanes: int, is_worth_a_variant: Condition | None = None) -> int:
    """The most lanes, up to the power of two `lanes`, that divide `extent`."""
    is_unproved = exact_quotient(extent, lanes) is None
    if is_unproved and is_worth_a_variant and printer.text.case.has(is_worth_a_variant, is_multiple(extent, lanes)):
        printer.known_divisors[extent] = lanes
        return lanes
    while exact_quotient(extent, lanes) is None:
        lanes //= 2
    return lanes


def positions(variables: Sequence[Variable], position: Index) -> dict[Variable, Index]:
    """Each variable's value at a position in their nest of loops."""
    return dict(zip(variables, unravel(position, [variable.extent for variable in variables]), strict=True))


def rewrite_stores(stores: Sequence[Store], rewriter: Rewriter) -> list[Store]:
    return [Store(store.buffer, rewriter.index(store.position), rewriter.scalar(store.value)) for store in stores]


def values_of(stores: Sequence[Store]) -> list[Scalar]:
    return [store.value for store in stores]
