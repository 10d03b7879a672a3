"""A provider that hands chosen operators to ONNX's reference evaluator, say to find which one is to blame for an error.

pip install examples/reference_provider

InferenceSession(model, providers=[("ReferenceExecutionProvider", {"op_types": "Erf,Gemm"}), "CUDAExecutionProvider"])
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator


class ReferenceProvider:
    def __init__(self, options: Mapping[str, str]) -> None:
        if unknown := options.keys() - {"op_types"}:
            raise ValueError(f"there is no option {min(unknown)!r}")
        self._op_types = options.get("op_types", "").split(",")

    def supports(self, model: onnx.ModelProto) -> bool:
        (node,) = model.graph.node
        return node.domain == "" and node.op_type in self._op_types

    def compile(self, model: onnx.ModelProto) -> Callable[..., list[NDArray[Any]]]:
        evaluator = ReferenceEvaluator(model)

        def run(*inputs: NDArray[Any]) -> list[NDArray[Any]]:
            feed = dict(zip(evaluator.input_names, inputs, strict=True))
            return [np.asarray(output) for output in evaluator.run(None, feed)]

        return run
