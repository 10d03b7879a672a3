"""A small GPU array library, as seen from outside: memory and streams of its own, and work that it only queues.

On the emulator nothing runs until something waits for it, so a missing wait reads poison or stale data.
"""

import ctypes
import weakref

import numpy as np

from onnx_gpu.device import dlpack, driver
from onnx_gpu.device.device import get_device
from onnx_gpu.device.raw_memory import array_over

DEFAULT_STREAM = 1


class Memory:
    """Freed as soon as it is dropped, whatever is still queued on any stream but its library's."""

    def __init__(self, nbytes, device_id=0, library=None):
        with get_device(device_id).current():
            self.address = driver.allocate_device_memory(nbytes)
        weakref.finalize(self, _free, self.address, library).atexit = False


def _free(address, library):
    if library and library.is_open:
        driver.wait_for_stream(library.stream)
    driver.free_device_memory(address)


class Library:
    def __init__(self, *, on_default_stream=False):
        self.stream = DEFAULT_STREAM if on_default_stream else driver.create_stream()
        self._staging, self.is_open = [], True

    def close(self):
        self.is_open = False
        driver.wait_for_stream(self.stream)
        for address in self._staging:
            driver.free_pinned_memory(address)
        if self.stream != DEFAULT_STREAM:
            driver.destroy_stream(self.stream)

    def array(self, values, kind=None, view=lambda whole: whole, **details):
        """Queues the copy. `view` chooses shape, strides and offset, by doing so to the numpy array."""
        values = np.array(values, order="C")
        memory, seen = Memory(values.nbytes, library=self), view(values)
        self.queue_write(memory.address, values)
        offset = seen.ctypes.data - values.ctypes.data if values.size else 0
        return (kind or DlpackArray)(self, memory, memory.address + offset, seen, **details)

    def queue_write(self, address, values):
        staging = self._stage(values.nbytes)
        ctypes.memmove(staging, values.tobytes(), values.nbytes)
        driver.copy_to_device(address, staging, values.nbytes, self.stream)

    def queue_read(self, address, shape, dtype):
        """A function that waits for the read, and returns what it saw."""
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        staging = self._stage(nbytes)
        driver.copy_to_host(staging, address, nbytes, self.stream)

        def finish():
            driver.wait_for_stream(self.stream)
            return np.frombuffer(ctypes.string_at(staging, nbytes), dtype).reshape(shape)

        return finish

    def queue_read_of(self, exporter):
        """Takes an array through DLPack, and lets go of it before the read has run."""
        capsule = exporter.__dlpack__(stream=self.stream, max_version=(1, 0))
        found = dlpack.read_capsule(capsule)
        return self.queue_read(found.address, found.shape, found.dtype)

    def hand_over(self, stream):
        event = driver.create_event(timing=False)
        driver.record_event(event, self.stream)
        driver.order_stream_after(stream, event)
        driver.destroy_event(event)

    def _stage(self, nbytes):
        self._staging.append(driver.allocate_pinned_memory(max(nbytes, 1)))
        return self._staging[-1]


class Array:
    def __init__(self, library, memory, address, like, *, read_only=False, device=(dlpack.CUDA, 0)):
        self.library, self.memory, self.address, self.read_only = library, memory, address, read_only
        self.shape, self.strides, self.dtype, self.device = like.shape, like.strides, like.dtype, device

    def read(self):
        return self.library.queue_read(self.address, self.shape, self.dtype)()


class DlpackArray(Array):
    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream not in (0, 2), "PyTorch refuses both"
        if stream != -1:
            self.library.hand_over(stream or DEFAULT_STREAM)
        never_read = array_over(
            self.address, self.shape, self.dtype, self.memory, strides=self.strides, read_only=self.read_only
        )
        return dlpack.make_capsule(never_read, self.device, max_version)


class OldDlpackArray(DlpackArray):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


class InterfaceArray(Array):
    @property
    def __cuda_array_interface__(self):
        stream = self.library.stream
        named = {"version": 2} if stream == DEFAULT_STREAM else {"version": 3, "stream": stream}
        data = self.address, self.read_only
        return {"shape": self.shape, "strides": self.strides, "typestr": self.dtype.str, "data": data, **named}
