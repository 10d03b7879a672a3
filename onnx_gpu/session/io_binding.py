"""`IOBinding`: onnxruntime's way to say where a run's inputs and outputs lie. It is a feed and an `out` for `run`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.device import foreign
from onnx_gpu.device.device import get_device
from onnx_gpu.device.host_arrays import array_over
from onnx_gpu.device.stream import Stream, default_stream
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.device.tensor_checks import checked_shape
from onnx_gpu.errors import InvalidArgument
from onnx_gpu.ir.types import STRING
from onnx_gpu.model.signature import NodeArg
from onnx_gpu.session.ort_value import ElementType, OrtDevice, OrtValue, is_writable, memory_dtype

if TYPE_CHECKING:
    from onnx_gpu.session.inference_session import InferenceSession
    from onnx_gpu.session.options import RunOptions


class IOBinding:
    """Inputs and outputs for `run_with_iobinding`. Bound memory is read when the run starts, not when it is bound.

    A run follows the work queued on CUDA's default stream, or on the session's own stream if it was given one, and has
    finished when it returns. One thread at a time may use a binding.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._outputs = {argument.name: argument for argument in session.get_outputs()}
        self._input_names = dict.fromkeys(
            argument.name for argument in (*session.get_inputs(), *session.get_overridable_initializers())
        )
        self._feed: dict[str, Any] = {}
        self._destinations: dict[str, OrtValue | OrtDevice] = {}  # a buffer, or where a fresh result is wanted
        self._results: dict[str, OrtValue] = {}
        self._stream: Stream | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._bind_input(name, arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Contiguous memory by its address. The caller keeps it alive for as long as it is bound."""
        device = OrtDevice.make(device_type, device_id)
        self._bind_input(name, self._tensor_at(f"input {name!r}", device, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_input(name, _checked_value(ortvalue)._value)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Memory that each run writes in place, or with no `buffer_ptr`, the device for its fresh result."""
        device = OrtDevice.make(device_type, device_id)
        if buffer_ptr is None:
            self._bind_output(name, device, device._gpu)
        elif element_type is None or shape is None:
            raise ValueError(f"output {name!r} has a buffer_ptr, so it needs an element_type and a shape too")
        else:
            tensor = self._tensor_at(f"output {name!r}", device, element_type, shape, buffer_ptr)
            self._bind_output(name, OrtValue._wrap(tensor), device._gpu)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        tensor = _checked_value(ortvalue)._tensor
        if not is_writable(tensor):
            raise InvalidArgument(f"output {name!r} is bound to read-only memory")
        self._bind_output(name, ortvalue, tensor.device_id if isinstance(tensor, DeviceTensor) else None)

    def get_outputs(self) -> list[OrtValue]:
        """The bound outputs, in the order in which they were first bound. One that no run has made has no value."""
        return [
            destination if isinstance(destination, OrtValue) else self._results.get(name) or OrtValue._wrap(None)
            for name, destination in self._destinations.items()
        ]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [_copied_to_host(output._value) for output in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._feed.clear()

    def clear_binding_outputs(self) -> None:
        self._destinations.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Wait for every stream of the GPUs that hold inputs. Work on the default stream needs no such wait."""
        for device_id in {value.device_id for value in self._feed.values() if isinstance(value, DeviceTensor)}:
            get_device(device_id).synchronize()

    def synchronize_outputs(self) -> None:
        """Needed only after a run on the session's own stream that its options told not to wait."""
        if stream := self._session._user_stream:
            stream.synchronize()

    def _bind_input(self, name: str, value: Any) -> None:
        if name not in self._input_names:
            raise InvalidArgument(f"the model has no input {name!r}; its inputs are {list(self._input_names)}")
        self._feed[name] = value

    def _bind_output(self, name: str, destination: OrtValue | OrtDevice, gpu: int | None) -> None:
        if name not in self._outputs:
            raise InvalidArgument(f"the model has no output {name!r}; its outputs are {list(self._outputs)}")
        if gpu is not None:
            if self._session._device_id is None:
                raise InvalidArgument(f"output {name!r} is bound to GPU {gpu}, but the session is on the CPU")
            foreign.check_gpu(gpu, f"output {name!r}", self._session._device_id)
        if isinstance(destination, OrtValue):
            _check_buffer(self._outputs[name], destination._tensor)
        self._destinations[name] = destination
        self._results.pop(name, None)

    def _tensor_at(
        self, what: str, device: OrtDevice, element_type: ElementType, shape: Sequence[int], address: int
    ) -> NDArray[Any] | DeviceTensor:
        dtype, sizes, address = memory_dtype(element_type), checked_shape(shape), operator.index(address)
        is_empty = 0 in sizes
        if address <= 0 and not is_empty:
            raise InvalidArgument(f"{what} has shape {list(sizes)}, but its buffer_ptr is {address}")
        if device._gpu is None:
            return array_over(address, sizes, dtype)
        foreign.check_gpu(device._gpu, what, self._session._device_id)
        if is_empty:  # callers pass any address for it
            return DeviceTensor.from_pointer(0, sizes, dtype, device._gpu)
        return DeviceTensor.from_pointer(address, sizes, dtype, foreign.gpu_holding(address, what, device._gpu))

    def _run(self, run_options: RunOptions | None) -> None:
        destinations = self._destinations
        if not destinations:
            raise InvalidArgument(f"no output is bound; the model's outputs are {list(self._outputs)}")
        buffers = {
            name: _buffer_for(self._outputs[name], each._tensor)
            for name, each in destinations.items()
            if isinstance(each, OrtValue)
        }
        # A host buffer gets a twin on the GPU, so that its shape too is checked before anything is launched.
        gpu = self._session._device_id
        out = {
            name: each if isinstance(each, DeviceTensor) else DeviceTensor.empty(each.shape, each.dtype, gpu)
            for name, each in buffers.items()
            if gpu is not None and each.dtype != STRING
        }
        fresh = {name: each._gpu is not None for name, each in destinations.items() if isinstance(each, OrtDevice)}

        self._results = {}
        stream = self._stream_after_producers()
        try:
            results = self._session._open_or_raise().run(  # not the session's `run`, which a subclass may override
                list(destinations),
                self._feed,
                run_options,
                self._session._profiler,
                device_outputs=any(fresh.values()),
                stream=stream,
                out=out or None,
                waits=stream is not None,
            )
        finally:  # even after an error, since the caller may free bound memory next
            if stream is not None:
                stream.synchronize()
        named = dict(zip(destinations, results, strict=True))
        _fill_host_buffers(
            {name: (named[name], each) for name, each in buffers.items() if isinstance(each, np.ndarray)}
        )
        self._results = {
            name: OrtValue._wrap(named[name] if on_gpu else _on_host(named[name])) for name, on_gpu in fresh.items()
        }

    def _stream_after_producers(self) -> Stream | None:
        """None where the session's own choice is right: it is on the CPU, or has the stream that producers use."""
        device_id = self._session._device_id
        if device_id is None:
            self.synchronize_inputs()
            return None
        if self._session._user_stream is not None:
            return None
        if self._stream is None or self._stream.device_id != device_id:
            self._stream = Stream(device_id)
        self._stream.wait(default_stream(device_id).record())
        return self._stream


def _checked_value(value: object) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise TypeError(f"an onnx_gpu.OrtValue is wanted, not a {type(value).__module__}.{type(value).__name__}")
    return value


def _check_buffer(output: NodeArg, buffer: NDArray[Any] | DeviceTensor) -> None:
    made, declared, shape = output._type, output._shape, _buffer_for(output, buffer).shape
    if made is None or made.kind != "tensor" or made.leaf_dtype != buffer.dtype:
        raise InvalidArgument(f"output {output.name!r} is bound to memory of {buffer.dtype}, but it is {made}")
    if declared is not None and (
        len(declared) != len(shape)
        or any(isinstance(wanted, int) and wanted != size for wanted, size in zip(declared, shape, strict=True))
    ):
        raise InvalidArgument(f"output {output.name!r} is bound with shape {list(shape)}, but has shape {output.shape}")


def _buffer_for(output: NodeArg, buffer: NDArray[Any] | DeviceTensor) -> NDArray[Any] | DeviceTensor:
    """onnxruntime lets a scalar be bound with shape [1]."""
    if output._shape != () or buffer.shape != (1,):
        return buffer
    return buffer.view(()) if isinstance(buffer, DeviceTensor) else buffer.reshape(())


def _fill_host_buffers(pairs: dict[str, tuple[Any, NDArray[Any]]]) -> None:
    """If a shape is wrong, none is filled."""
    for name, (result, buffer) in pairs.items():
        if result.shape != buffer.shape:
            raise InvalidArgument(
                f"output {name!r} is bound with shape {list(buffer.shape)}, but has shape {list(result.shape)}"
            )
    for result, buffer in pairs.values():
        if isinstance(result, DeviceTensor):
            result.numpy(out=buffer)
        else:
            buffer[...] = result


def _on_host(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_host(item) for item in value]
    return value.numpy() if isinstance(value, DeviceTensor) else value


def _copied_to_host(value: Any) -> Any:
    if isinstance(value, list):
        return [_copied_to_host(item) for item in value]
    if isinstance(value, DeviceTensor):
        return OrtValue._wrap(value).numpy()
    return value.copy() if isinstance(value, np.ndarray | dict) else value
