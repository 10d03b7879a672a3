"""Joins tensors along an axis, and cuts one along an axis, in a single launch of `concat_split.cuh`.

The kernel finds the pieces in a table, so neither their number nor their shapes are compiled into it.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_gpu.device import driver
from onnx_gpu.device.arena import align
from onnx_gpu.device.tensor import DeviceTensor, block_of
from onnx_gpu.providers.cuda import launch
from onnx_gpu.providers.cuda.codegen.kernel_text import headers_text
from onnx_gpu.providers.cuda.kernel_cache import KernelSource, load_kernels
from onnx_gpu.providers.cuda.running.run import SMALL_BYTES, AnyTensor, Run, map_tensors
from onnx_gpu.providers.cuda.target import VECTOR_BYTES

_THREADS = 256


class DeviceStorage:
    """The `Storage` of sequences and control flow, in one run."""

    def __init__(self, run: Run) -> None:
        self._run, self.on_host = run, run.on_host

    def for_many_reads(self, value: Any) -> Any:
        """Large arrays are uploaded, since each segment that reads one would do that anew."""
        return map_tensors(lambda each: self._run.on_device(each) if each.nbytes > SMALL_BYTES else each, value)

    def split(self, x: AnyTensor, lengths: Sequence[int], axis: int) -> list[DeviceTensor]:
        return _cut(self._run, x, [(*x.shape[:axis], length, *x.shape[axis + 1 :]) for length in lengths], axis)

    def unstack(self, x: AnyTensor, positions: range, axis: int) -> list[DeviceTensor]:
        slices = _cut(self._run, x, [(*x.shape[:axis], *x.shape[axis + 1 :])] * x.shape[axis], axis)
        return [slices[position] for position in positions]

    def join(self, pieces: Sequence[AnyTensor], shape: tuple[int, ...], axis: int) -> DeviceTensor:
        whole = self._run.allocate(shape, pieces[0].dtype)
        if whole.nbytes:
            filled = _uploaded_together(self._run, [piece for piece in pieces if piece.nbytes])
            _copy(self._run, whole, filled, math.prod(shape[:axis]), joining=True)
        return whole


def _cut(run: Run, tensor: AnyTensor, shapes: Sequence[tuple[int, ...]], axis: int) -> list[DeviceTensor]:
    """The pieces that `join` would make the tensor from. All are aligned, so that one plan serves for all."""
    whole, rows = run.on_device(tensor), math.prod(tensor.shape[:axis])
    sizes = [math.prod(shape) * whole.dtype.itemsize for shape in shapes]
    *offsets, total = itertools.accumulate((align(size, VECTOR_BYTES) for size in sizes), initial=0)
    in_place = not total or (rows == 1 and total == whole.nbytes and whole.ptr % VECTOR_BYTES == 0)
    memory = whole if in_place else run.allocate((total,), np.dtype(np.uint8))
    pieces = [memory.view(shape, whole.dtype, byte_offset=at) for shape, at in zip(shapes, offsets, strict=True)]
    if not in_place:
        _copy(run, whole, [piece for piece in pieces if piece.nbytes], rows, joining=False)
    return pieces


def _uploaded_together(run: Run, pieces: Sequence[AnyTensor]) -> list[DeviceTensor]:
    arrays = [piece for piece in pieces if not isinstance(piece, DeviceTensor)]
    if not arrays:
        return list(map(run.on_device, pieces))
    packed = run.on_device(np.concatenate(arrays, axis=None))
    offsets = itertools.accumulate((array.nbytes for array in arrays), initial=0)
    return [
        piece if isinstance(piece, DeviceTensor) else packed.view(piece.shape, byte_offset=next(offsets))
        for piece in pieces
    ]


def _copy(run: Run, whole: DeviceTensor, pieces: Sequence[DeviceTensor], rows: int, *, joining: bool) -> None:
    device = run.resources.device
    widths, addresses = [piece.nbytes // rows for piece in pieces], [piece.ptr for piece in pieces]
    unit = math.gcd(VECTOR_BYTES, whole.ptr, *widths, *addresses)
    columns = itertools.accumulate((width // unit for width in widths), initial=0)
    table = run.on_device(np.array([*columns, *addresses], np.int64))

    source = _kernel_source(unit, joining)
    kernel = load_kernels([source], device)[source]
    run.statistics.kernels.add(source)
    blocks = min(-(-whole.nbytes // (unit * _THREADS)), run.resources.target.block_limit(_THREADS))
    arguments = np.int64(whole.ptr), np.uint64(table.ptr), np.int64(len(pieces)), np.int64(rows)
    read, written = ([table, *pieces], [whole]) if joining else ([table, whole], list(pieces))
    regions = (
        *(launch.Region(tensor.ptr, tensor.nbytes, read=True, written=False) for tensor in read),
        *(launch.Region(tensor.ptr, tensor.nbytes, read=False, written=True) for tensor in written),
    )
    issue = functools.partial(driver.launch_kernel, kernel, blocks, _THREADS, arguments)
    _submit(run, launch.Launch(source.name, regions, issue), read, written)
    moved: list[dict[str, Any]] = [{"kind": "external", "bytes": whole.nbytes}]
    costs = {
        "blocks": blocks,
        "leaves_card_idle": False,
        "tensor_cores": False,
        "candidates": [source.name],
        "reads": moved,
        "writes": moved,
    }
    run.activity[run.node_name, source.name] = {"name": source.name, "nodes": [run.node_name], **costs}


def _submit(run: Run, record: launch.Launch, read: Sequence[DeviceTensor], written: Sequence[DeviceTensor]) -> None:
    sources, results = dict.fromkeys(map(block_of, read)), dict.fromkeys(map(block_of, written))
    run.state.begin(run.stream, slab_bytes=0, staging_bytes=0)  # which keeps the host from running too far ahead
    earlier = run.order_after_writers(sources)
    launch.issue_all([record], run.stream)
    run.last_work = run.state.end(run.stream, [*sources, *results], earlier)
    for block in results:
        block.last_write = run.last_work


def all_copy_kernels() -> list[KernelSource]:
    units = (1 << power for power in range(VECTOR_BYTES.bit_length()))
    return [_kernel_source(unit, joining) for unit in units for joining in (False, True)]


@functools.cache
def _kernel_source(unit: int, joining: bool) -> KernelSource:
    name = "join_pieces" if joining else "cut_pieces"
    lines = [
        "using index_t = long long;",
        headers_text(("concat_split.cuh",)),
        f'extern "C" __global__ void __launch_bounds__({_THREADS})',
        f"{name}(int64_t whole, const int64_t* __restrict__ table, index_t count, index_t rows) {{",
        f"  copy_pieces<{unit}, {str(joining).lower()}>(whole, table, count, rows);",
        "}\n",
    ]
    return KernelSource(name, "\n".join(lines))
