"""Copies between numpy arrays and device memory, through pinned blocks."""

import ctypes
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.device import driver
from onnx_gpu.device.arena import Block
from onnx_gpu.device.device import get_device
from onnx_gpu.device.pinned import pinned_block
from onnx_gpu.device.stream import Stream, Work, drained_on_failure, work_on

# Large arrays go piece by piece, so that pinned memory stays small and the host's copy overlaps the device's.
_PIECE_BYTES = 16 << 20
_PIECES_IN_FLIGHT = 4


def host_bytes(block: Block) -> NDArray[np.uint8]:
    """A pinned block as an array, which must not outlive it."""
    return np.frombuffer(memoryview((ctypes.c_char * block.nbytes).from_address(block.address)), np.uint8)


def upload(address: int, array: NDArray[Any], stream: Stream) -> Work:
    """Queue a copy of `array`, in row-major order. The caller may change the array as soon as this returns."""
    return upload_all([(address, array)], stream)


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


def upload_all(copies: Iterable[tuple[int, NDArray[Any]]], stream: Stream) -> Work:
    device = get_device(stream.device_id)
    in_flight: deque[Work] = deque()
    with device.current(), drained_on_failure(stream):
        for address, array in copies:
            source = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            for start in range(0, source.size, _PIECE_BYTES):
                if len(in_flight) == _PIECES_IN_FLIGHT:
                    in_flight.popleft().finish()
                piece = source[start : start + _PIECE_BYTES]
                pinned = device.allocate_pinned(piece.size)
                host_bytes(pinned)[:] = piece
                driver.copy_to_device(address + start, pinned.address, piece.size, stream.ptr)
                in_flight.append(work_on(stream, [pinned]))
    return in_flight[-1] if in_flight else work_on(stream)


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
