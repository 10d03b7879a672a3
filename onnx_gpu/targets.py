"""The caller's own device tensors as a run's outputs: the checks on them, and how a result gets there."""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from onnx_gpu.device import foreign
from onnx_gpu.device.stream import Stream
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.errors import InvalidArgument
from onnx_gpu.model.signature import NodeArg
from onnx_gpu.ort_value import OrtValue

_Key = TypeVar("_Key")


def adopt_targets(
    out: Mapping[str, Any], wanted: Sequence[NodeArg], device_id: int | None, stream: Stream | None
) -> dict[str, DeviceTensor]:
    """Each target as a `DeviceTensor`, checked in all but its shape, which only the run knows."""
    if not isinstance(out, Mapping):
        raise TypeError(f"out must map output names to GPU tensors, not be a {type(out).__name__}")
    types = {argument.name: argument._type for argument in wanted}
    targets = {}
    for name, given in out.items():
        if name not in types:
            raise InvalidArgument(f"out has {name!r}, which is not among this run's outputs: {list(types)}")
        target = targets[name] = given if type(given) is DeviceTensor else _adopted(name, given, device_id, stream)
        if target.device_id != device_id:
            raise InvalidArgument(f"out[{name!r}] is on GPU {target.device_id}, but the session is on GPU {device_id}")
        if (made := types[name]) is None or made.kind != "tensor" or made.leaf_dtype != target.dtype:
            raise InvalidArgument(f"out[{name!r}] has element type {target.dtype}, but the output is {made}")
        if target._block.read_only:
            raise InvalidArgument(f"out[{name!r}] is read-only")
    spans = sorted((each.ptr, each.ptr + nbytes, name) for name, each in targets.items() if (nbytes := each.nbytes))
    for (_, end, name), (start, _, other) in itertools.pairwise(spans):
        if start < end:
            raise InvalidArgument(f"out[{name!r}] and out[{other!r}] overlap")
    return targets


def _adopted(name: str, given: Any, device_id: int | None, stream: Stream | None) -> DeviceTensor:
    what, value = f"out[{name!r}]", given._value if isinstance(given, OrtValue) else given
    if isinstance(value, DeviceTensor):
        return value
    found = value if isinstance(value, np.ndarray) else foreign.borrow(value, what, device_id, stream)
    if not isinstance(found, foreign.GpuArray):
        where = "" if found is None else " on the host"
        raise InvalidArgument(f"{what} must be a tensor on a GPU, not a {type(given).__name__}{where}")
    return DeviceTensor._sharing(found, what)


def check_target_shape(name: str | None, target: DeviceTensor, shape: tuple[int, ...]) -> None:
    if target.shape != shape:
        raise InvalidArgument(f"out[{name!r}] has shape {list(target.shape)}, but the output has shape {list(shape)}")


def overlapping(tensors: Mapping[_Key, DeviceTensor], targets: Iterable[DeviceTensor]) -> list[_Key]:
    """Which of `tensors` share memory with any of the targets, which share none with each other."""
    spans = sorted((target.ptr, target.ptr + nbytes) for target in targets if (nbytes := target.nbytes))
    found = []
    for key, tensor in tensors.items():
        starting_before_its_end = bisect.bisect_left(spans, (tensor.ptr + tensor.nbytes,))
        if starting_before_its_end and spans[starting_before_its_end - 1][1] > tensor.ptr:
            found.append(key)
    return found


def lying_on(targets: Mapping[_Key, DeviceTensor], inputs: Iterable[Any]) -> list[_Key]:
    """Which of the targets share memory with an input. A run that fails must leave those as they were."""
    items = (item for each in inputs for item in (each if isinstance(each, list) else [each]))
    tensors = dict(enumerate(item for item in items if isinstance(item, DeviceTensor)))
    touched = [tensors[number] for number in overlapping(tensors, targets.values())]
    return list(dict.fromkeys(key for tensor in touched for key in overlapping(targets, [tensor])))


def clear_of(targets: Mapping[_Key, DeviceTensor], inputs: Iterable[Any]) -> dict[_Key, DeviceTensor]:
    """The targets to offer to a step that does not take these inputs, and so could not put them back."""
    withheld = lying_on(targets, inputs)
    return {key: target for key, target in targets.items() if key not in withheld}


def fill_targets(results: Sequence[tuple[str | None, DeviceTensor, DeviceTensor]], stream: Stream | None) -> None:
    """Copy each named result to its target, unless the run wrote it there. If a shape is wrong, none is copied."""
    for name, result, target in results:
        check_target_shape(name, target, result.shape)
    for _, result, target in results:
        if result is not target:
            result._copy_to(target, stream)
