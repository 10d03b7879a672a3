"""Copies between numpy arrays and device memory, through pinned blocks."""

import ctypes
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.device import driver
from onnx_gpu.device.arena import Block
from onnx_gpu.device.device import get_device
from onnx_gpu.device.pinned import pinned_block
from onnx_gpu.device.stream import Stream, Work, drained_on_failure, work_on
from onnx_gpu.ir.arrays import copy_into, row_major

# Large arrays go piece by piece, so that pinned memory stays small and the host's copy overlaps the device's.
_PIECE_BYTES = 8 << 20
_PIECES_IN_FLIGHT = 4


def host_bytes(block: Block) -> NDArray[np.uint8]:
    """A pinned block as an array, which must not outlive it."""
    return np.frombuffer(memoryview((ctypes.c_char * block.nbytes).from_address(block.address)), np.uint8)


def upload(address: int, array: NDArray[Any], stream: Stream) -> Work:
    """Queue a copy of `array`, in row-major order. The caller may change the array as soon as this returns."""
    return upload_all([(address, [array])], stream)


def upload_and_wait(address: int, array: NDArray[Any], stream: Stream) -> Work:
    """Since the caller cannot change the array meanwhile, a pinned one is copied from where it lies."""
    if block := pinned_block(array):
        with get_device(stream.device_id).current():
            driver.copy_to_device(address, array.ctypes.data, array.nbytes, stream.ptr)
        work = work_on(stream, [block])
    else:
        work = upload(address, array, stream)
    with drained_on_failure(stream):
        work.wait()
    return work


def upload_all(copies: Iterable[tuple[int, Sequence[NDArray[Any]]]], stream: Stream) -> Work:
    """Each address takes some arrays of one type, which are joined along axis 1 on their way to pinned memory."""
    device = get_device(stream.device_id)
    in_flight: deque[Work] = deque()
    with device.current(), drained_on_failure(stream):
        for address, arrays in copies:
            for piece in _pieces(arrays):
                if len(in_flight) == _PIECES_IN_FLIGHT:
                    in_flight.popleft().finish()
                nbytes = sum(matrix.nbytes for matrix in piece)
                pinned = device.allocate_pinned(nbytes)
                room = host_bytes(pinned)[:nbytes].view(piece[0].dtype).reshape(len(piece[0]), -1)
                for matrix in piece:
                    copy_into(room[:, : matrix.shape[1]], matrix)
                    room = room[:, matrix.shape[1] :]
                driver.copy_to_device(address, pinned.address, nbytes, stream.ptr)
                in_flight.append(work_on(stream, [pinned]))
                address += nbytes
    return in_flight[-1] if in_flight else work_on(stream)


def _pieces(arrays: Sequence[NDArray[Any]]) -> Iterator[list[NDArray[Any]]]:
    """Of whole rows, or else of bytes."""
    first, nbytes = arrays[0], sum(array.nbytes for array in arrays)
    goes_by_rows = first.ndim == 2 and (len(arrays) > 1 or not first.flags.c_contiguous)
    if nbytes and goes_by_rows and (rows := _PIECE_BYTES // (nbytes // len(first))):
        for start in range(0, len(first), rows):
            yield [array[start : start + rows] for array in arrays]
    else:
        flat = row_major(first if len(arrays) == 1 else np.concatenate(arrays, 1)).reshape(-1).view(np.uint8)
        for start in range(0, nbytes, _PIECE_BYTES):
            yield [flat[None, start : start + _PIECE_BYTES]]


def download(array: NDArray[Any], address: int, stream: Stream) -> None:
    """Fill a contiguous array, after the work queued on `stream`."""
    device = get_device(stream.device_id)
    if block := pinned_block(array):
        with device.current():
            driver.copy_to_host(array.ctypes.data, address, array.nbytes, stream.ptr)
        work = work_on(stream, [block])
        with drained_on_failure(stream):
            work.finish()
        return
    target = array.reshape(-1).view(np.uint8)
    pinned = device.allocate_pinned(min(target.size, _PIECE_BYTES))
    with device.current(), drained_on_failure(stream):
        for start in range(0, target.size, _PIECE_BYTES):
            piece = target[start : start + _PIECE_BYTES]
            driver.copy_to_host(pinned.address, address + start, piece.size, stream.ptr)
            work = work_on(stream, [pinned])
            work.finish()
            piece[:] = host_bytes(pinned)[: piece.size]
