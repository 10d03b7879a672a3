"""Makes a map kernel the epilogue of the template or row kernel whose result it reads, whatever its formula is.

That saves a launch, and the store of the result unless something else reads it. The copy to an output is such a map
too. The result is still rounded to its type, so no bit changes.
"""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias, TypeGuard

from onnx_gpu.providers.cuda.fusion.kernels import FusedKernel, Store, TemplateKernel
from onnx_gpu.providers.cuda.fusion.loops import Splits, digits_of, iteration_count
from onnx_gpu.providers.cuda.libraries.calls import LibraryCall
from onnx_gpu.providers.cuda.sizes.division import unravel
from onnx_gpu.providers.cuda.values.element_types import INT8, UINT8
from onnx_gpu.providers.cuda.values.scalars import TRUE, Load, Reduction, cast, walk
from onnx_gpu.providers.cuda.values.tracing import Replacement

_Producer: TypeAlias = FusedKernel | TemplateKernel

_LONGEST_CHAIN = 3


def fuse_into_producer(
    kernel: FusedKernel, earlier: list[FusedKernel | TemplateKernel | LibraryCall], chain: int = _LONGEST_CHAIN
) -> bool:
    """Whether it was done, in `earlier`. Only the last step to write what the map reads has all of that at hand."""
    if kernel.stores_when != "always":
        return False
    nodes = list(walk([store.value for store in kernel.stores]))
    if any(isinstance(node, Reduction) for node in nodes):
        return False
    loads = [node for node in nodes if isinstance(node, Load)]
    read = {load.buffer for load in loads if load.buffer.kind != "weight"}
    for position in reversed(range(len(earlier) if read else 0)):
        producer = earlier[position]
        if not read.isdisjoint(producer.writes):
            if chain > 1 and _is_map_to_codes(producer):
                # Codes are stored for their small size, so a map that makes them may only be an epilogue's first part.
                if not fuse_into_producer(producer, before := earlier[:position], chain - 1):
                    return False
                earlier[: position + 1] = before
                return fuse_into_producer(kernel, earlier, chain)
            if not (_takes_epilogue(producer, kernel, loads) and (longer := _with_epilogue(producer, kernel, loads))):
                return False
            earlier[position] = longer
            return True
    return False


def _is_map_to_codes(step: _Producer | LibraryCall) -> TypeGuard[FusedKernel]:
    return isinstance(step, FusedKernel) and step.rows is None and step.writes[0].dtype in (INT8, UINT8)


def _takes_epilogue(
    producer: _Producer | LibraryCall, kernel: FusedKernel, loads: Sequence[Load]
) -> TypeGuard[_Producer]:
    """A row kernel takes only a map that keeps the layout, since it could not tile a transposition."""
    if not isinstance(producer, FusedKernel):
        return isinstance(producer, TemplateKernel)
    places = {load.position for load in loads if load.buffer in producer.writes}
    return producer.rows is not None and all({store.position} == places for store in kernel.stores)


def _with_epilogue(producer: _Producer, kernel: FusedKernel, loads: Sequence[Load]) -> _Producer | None:
    """If each of the map's elements reads one of the producer's, and no two the same."""
    load, *others = (each for each in loads if each.buffer in producer.writes)
    source = next((store for store in producer.stores if store.buffer is load.buffer), None)
    if others or source is None or load.mask is not TRUE or iteration_count(kernel.variables) != load.buffer.size:
        return None
    splits = Splits([load], kernel.variables)  # the map may see as one axis what the producer stores as two
    if (digits := digits_of(splits.index(load.position), load.buffer.size)) is None:
        return None
    places = unravel(source.position, [variable.extent for variable in digits])
    rounded = cast(source.value, load.buffer.dtype)
    moved = Replacement(dict(zip(digits, places, strict=True)), splits.scalar(load), rounded)
    stores = (
        Store(buffer, moved.index(at), moved.scalar(value)) for buffer, at, value in map(splits.store, kernel.stores)
    )
    nodes = tuple(dict.fromkeys((*producer.nodes, *kernel.nodes)))
    return dataclasses.replace(producer.with_stores((*producer.stores, *stores)), nodes=nodes)
