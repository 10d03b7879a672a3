"""`IOBinding`: onnxruntime's way to say where a run's inputs and outputs lie. It is a feed and an `out` for `run`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.device import foreign
from onnx_gpu.device.device import get_device
from onnx_gpu.device.raw_memory import array_over, checked_shape
from onnx_gpu.device.stream import Stream, default_stream
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.errors import InvalidArgument
from onnx_gpu.execution.profiling import Profiler
from onnx_gpu.ir.types import STRING
from onnx_gpu.model.signature import NodeArg
from onnx_gpu.session.executor import on_host
from onnx_gpu.session.ort_value import (
    ElementType,
    OrtValue,
    gpu_named,
    is_writable,
    memory_dtype,
    tensor_in,
    unwrapped,
    wrapped,
)

if TYPE_CHECKING:
    from onnx_gpu.session.inference_session import InferenceSession
    from onnx_gpu.session.options import RunOptions


class IOBinding:
    """Inputs and outputs for `run_with_iobinding`. Bound memory is read when the run starts, not when it is bound.

    A run follows the work queued on CUDA's default stream, or on the session's own stream if it was given one, and has
    finished when it returns. One thread at a time may use a binding.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._session, self._model = session, session._open_or_raise  # whose model may change, or go
        self._outputs = {argument.name: argument for argument in session.get_outputs()}
        self._input_names = dict.fromkeys(
            argument.name for argument in (*session.get_inputs(), *session.get_overridable_initializers())
        )
        self._feed: dict[str, Any] = {}
        self._destinations: dict[str, OrtValue | bool] = {}  # a buffer, or whether a fresh result stays on the GPU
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
        gpu = gpu_named(device_type, device_id)
        self._bind_input(name, self._tensor_at(f"input {name!r}", gpu, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_input(name, unwrapped(_checked_value(ortvalue)))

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
        gpu = gpu_named(device_type, device_id)
        if buffer_ptr is None:
            self._bind_output(name, gpu is not None, gpu)
        elif element_type is None or shape is None:
            raise ValueError(f"output {name!r} has a buffer_ptr, so it needs an element_type and a shape too")
        else:
            tensor = self._tensor_at(f"output {name!r}", gpu, element_type, shape, buffer_ptr)
            self._bind_output(name, wrapped(tensor), gpu)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        tensor = tensor_in(_checked_value(ortvalue))
        if not is_writable(tensor):
            raise InvalidArgument(f"output {name!r} is bound to read-only memory")
        self._bind_output(name, ortvalue, tensor.device_id if isinstance(tensor, DeviceTensor) else None)

    def get_outputs(self) -> list[OrtValue]:
        """The bound outputs, in the order in which they were first bound. One that no run has made has no value."""
        return [
            destination if isinstance(destination, OrtValue) else self._results.get(name) or wrapped(None)
            for name, destination in self._destinations.items()
        ]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [_copied_to_host(unwrapped(output)) for output in self.get_outputs()]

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
        if stream := self._model().user_stream:
            stream.synchronize()

    def _bind_input(self, name: str, value: Any) -> None:
        if name not in self._input_names:
            raise InvalidArgument(f"the model has no input {name!r}; its inputs are {list(self._input_names)}")
        self._feed[name] = value

    def _bind_output(self, name: str, destination: OrtValue | bool, gpu: int | None) -> None:
        if name not in self._outputs:
            raise InvalidArgument(f"the model has no output {name!r}; its outputs are {list(self._outputs)}")
        if gpu is not None and self._model().device_id is None:
            raise InvalidArgument(f"output {name!r} is bound to GPU {gpu}, but the session is on the CPU")
        if gpu is not None:
            foreign.check_gpu(gpu, f"output {name!r}", self._model().device_id)
        if isinstance(destination, OrtValue):
            _check_buffer(self._outputs[name], tensor_in(destination))
        self._destinations[name] = destination
        self._results.pop(name, None)

    def _tensor_at(
        self, what: str, gpu: int | None, element_type: ElementType, shape: Sequence[int], address: int
    ) -> NDArray[Any] | DeviceTensor:
        dtype, sizes, address = memory_dtype(element_type), checked_shape(shape), operator.index(address)
        is_empty = 0 in sizes
        if address <= 0 and not is_empty:
            raise InvalidArgument(f"{what} has shape {list(sizes)}, but its buffer_ptr is {address}")
        if gpu is None:
            return array_over(address, sizes, dtype)
        foreign.check_gpu(gpu, what, self._model().device_id)
        if is_empty:  # callers pass any address for it
            return DeviceTensor.from_pointer(0, sizes, dtype, gpu)
        return DeviceTensor.from_pointer(address, sizes, dtype, foreign.gpu_holding(address, what, gpu))

    def _run(self, run_options: RunOptions | None, profiler: Profiler | None) -> None:
        model, destinations = self._model(), self._destinations
        if not destinations:
            raise InvalidArgument(f"no output is bound; the model's outputs are {list(self._outputs)}")
        buffers = {
            name: _buffer_for(self._outputs[name], tensor_in(each))
            for name, each in destinations.items()
            if isinstance(each, OrtValue)
        }
        # A host buffer gets a twin on the GPU, so that its shape too is checked before anything is launched.
        gpu = model.device_id
        out = {
            name: each if isinstance(each, DeviceTensor) else DeviceTensor.empty(each.shape, each.dtype, gpu)
            for name, each in buffers.items()
            if gpu is not None and each.dtype != STRING
        }
        fresh = {name: each for name, each in destinations.items() if isinstance(each, bool)}

        self._results, stream = {}, None
        if gpu is None:
            self.synchronize_inputs()
        elif model.user_stream is None:  # with one, producers use that too
            stream = self._stream = self._stream if self._stream and self._stream.device_id == gpu else Stream(gpu)
            stream.wait(default_stream(gpu).record())
        try:  # not by the session's `run`, which a subclass may override
            names, stays, waits = list(destinations), any(fresh.values()), stream is not None
            results = model.run(names, self._feed, run_options, profiler, stays, stream, out or None, waits)
        finally:  # even after an error, since the caller may free bound memory next
            if stream is not None:
                stream.synchronize()
        named = dict(zip(destinations, results, strict=True))
        _fill_host_buffers(
            {name: (named[name], each) for name, each in buffers.items() if isinstance(each, np.ndarray)}
        )
        self._results = {
            name: wrapped(named[name] if on_gpu else on_host([named[name]], None)[0]) for name, on_gpu in fresh.items()
        }


def run_bound(
    binding: IOBinding, session: InferenceSession, run_options: RunOptions | None, profiler: Profiler | None
) -> None:
    if binding._session is not session:
        raise ValueError("this IOBinding was made for another session")
    binding._run(run_options, profiler)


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


def _copied_to_host(value: Any) -> Any:
    if isinstance(value, list):
        return [_copied_to_host(item) for item in value]
    if isinstance(value, DeviceTensor):
        return wrapped(value).numpy()
    return value.copy() if isinstance(value, np.ndarray | dict) else value
