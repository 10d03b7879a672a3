"""Converts between element types as `NodeArg.type` spells them, numpy's and PyTorch's."""

from typing import Any, TypeVar

import numpy as np
import onnx

from onnx_gpu.ir.types import numpy_dtype
from onnx_gpu.session.inference_session import InferenceSession

_Value = TypeVar("_Value")


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _look_up({each.name: each.type for each in ort_session.get_inputs()}, name, "input")

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _look_up({each.name: each.type for each in ort_session.get_outputs()}, name, "output")

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        codes = {f"tensor({name.lower()})": code for name, code in onnx.TensorProto.DataType.items() if code}
        return int(_look_up(codes, ort_type, "tensor type"))

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return numpy_dtype(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        import torch

        found = getattr(torch, np.dtype(numpy_type).name, None)
        if not isinstance(found, torch.dtype):
            raise ValueError(f"PyTorch has no element type {np.dtype(numpy_type)}")
        return found

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        return np.dtype(str(torch_type).removeprefix("torch.")).type

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        arguments = [*ort_session.get_inputs(), *ort_session.get_outputs()]
        return {each.name: TypeHelper.ort_type_to_numpy_type(each.type) for each in arguments}

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        arguments = [*ort_session.get_inputs(), *ort_session.get_outputs()]
        return {each.name: TypeHelper.ort_type_to_onnx_type(each.type) for each in arguments}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        types = TypeHelper.get_io_numpy_type_map(ort_session)
        return {name: TypeHelper.numpy_type_to_torch_type(numpy_type) for name, numpy_type in types.items()}


def _look_up(table: dict[str, _Value], key: str, kind: str) -> _Value:
    if key not in table:
        raise ValueError(f"there is no {kind} {key!r}; there are {list(table)}")
    return table[key]
