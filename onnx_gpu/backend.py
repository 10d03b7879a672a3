"""ONNX's standard backend interface (`onnx.backend.base`), for tools that drive any runtime through it."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx.backend import base

from onnx_gpu.device.device import get_device
from onnx_gpu.errors import InvalidArgument, NoTensor, OnnxGpuError
from onnx_gpu.execution.provider import CPU, CUDA
from onnx_gpu.ir.python_values import Unrepresentable, to_inferred_array
from onnx_gpu.model.loader import ModelSource
from onnx_gpu.model.validation import NEWEST_IR_VERSION
from onnx_gpu.operators.schemas import newest_opsets
from onnx_gpu.session.inference_session import InferenceSession
from onnx_gpu.session.options import SessionOptions

__all__ = ["Backend", "is_compatible", "prepare", "run", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self._session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a mapping by name, a list in the model's order, or one array. Results index by name too."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [argument.name for argument in self._session.get_inputs()]
            if len(values) != len(names):
                raise InvalidArgument(f"{len(values)} inputs came, but the model has {len(names)}: {names}")
            inputs = dict(zip(names, values, strict=True))
        outputs = base.namedtupledict("Outputs", [argument.name for argument in self._session.get_outputs()])
        results: tuple[Any, ...] = outputs(*self._session.run(None, inputs))
        return results


_Model: TypeAlias = ModelSource | InferenceSession | BackendRep


class Backend(base.Backend):
    """A device is "CPU", "CUDA" or "CUDA:<number>". "GPU", which `get_device` gives, is "CUDA"."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            provider, options = _provider_for(device)
            if provider == CUDA:
                get_device(options["device_id"])
        except OnnxGpuError:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            InferenceSession(model, providers=[CPU])
        except OnnxGpuError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: _Model, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """A keyword sets the attribute of `SessionOptions` that has its name. As in onnxruntime, others are ignored.

        A session, or a model that is already prepared, stays on its own device.
        """
        if isinstance(model, BackendRep):
            return model
        if isinstance(model, InferenceSession):
            return BackendRep(model)
        options = SessionOptions()
        for name in kwargs.keys() & set(dir(options)):
            setattr(options, name, kwargs[name])
        return BackendRep(InferenceSession(model, options, [_provider_for(device)]))

    @classmethod
    def run_model(cls, model: _Model, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`inputs` are tensors, one for each input that the node names. `opset_version` defaults to the newest."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise InvalidArgument(f"{len(inputs)} inputs came, but the node has {len(names)}: {names}")
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        feed = {name: _tensor_of(name, value) for name, value in given.items()}
        return cls.run_model(_model_of(node, feed, kwargs.get("opset_version")), feed, device, **kwargs)


def _tensor_of(name: str, value: Any) -> np.ndarray[Any, Any]:
    try:
        return to_inferred_array(value)
    except Unrepresentable as number:
        raise InvalidArgument(f"input {name!r} has integers that no one type can hold, such as {number}") from None
    except ValueError as error:
        raise NoTensor(f"input {name!r} has values that form no tensor ({error})") from error


def _provider_for(device: str) -> tuple[str, dict[str, int]]:
    match device.split(":"):
        case ["CPU"]:
            return CPU, {}
        case ["CUDA" | "GPU"]:
            return CUDA, {"device_id": 0}
        case ["CUDA", number] if number.isdecimal():
            return CUDA, {"device_id": int(number)}
    raise InvalidArgument(f'a device is "CPU", "CUDA" or "CUDA:<number>", not {device!r}')


def _model_of(node: onnx.NodeProto, feed: Mapping[str, np.ndarray[Any, Any]], opset: int | None) -> onnx.ModelProto:
    helper = onnx.helper
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    newest = newest_opsets()
    opsets = {"": newest[""]} | {node.domain: opset or newest.get(node.domain, 1)}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    graph = helper.make_graph([node], "node", inputs, outputs)
    return helper.make_model(graph, opset_imports=imports, ir_version=NEWEST_IR_VERSION)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run = run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
