"""Batch inference with Ray Data."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from onnx_gpu.errors import InvalidArgument
from onnx_gpu.execution.provider import CPU, CUDA
from onnx_gpu.ray.placement import check_choice, require_gpu
from onnx_gpu.session.inference_session import InferenceSession


class Predictor:
    """For `Dataset.map_batches`. It feeds each input the column of that name, and adds a column for each output."""

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes,
        *,
        provider: Literal["cuda", "cpu"] = "cuda",
        cuda_options: Mapping[str, Any] | None = None,
        output_names: Sequence[str] | None = None,
    ) -> None:
        check_choice(provider, cuda_options)
        if provider == "cuda":
            require_gpu()
        self._session = InferenceSession(
            model, providers=[(CUDA if provider == "cuda" else CPU, dict(cuda_options or {}))]
        )
        self._input_names = [each.name for each in self._session.get_inputs()]
        known = [each.name for each in self._session.get_outputs()]
        if output_names and (isinstance(output_names, str) or not set(output_names) <= set(known)):
            raise InvalidArgument(f"output_names must be a list of some of {known}, not {output_names!r}")
        self._output_names = list(output_names or known)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise InvalidArgument(f"a batch must be in Ray's format 'numpy', not a {type(batch).__name__}")
        if taken := [name for name in self._output_names if name in batch]:
            raise InvalidArgument(f"the outputs {taken} would overwrite columns; rename or drop those columns first")
        results = self._session.run(
            self._output_names, {name: batch[name] for name in self._input_names if name in batch}
        )
        outputs = dict(zip(self._output_names, results, strict=True))
        rows = len(next(iter(batch.values())))
        for name, value in outputs.items():
            _check_rows(name, value, rows)
        return {**batch, **outputs}


def _check_rows(name: str, value: Any, rows: int) -> None:
    shape = (len(value),) if isinstance(value, list) else np.shape(value)
    if shape[:1] != (rows,):
        raise InvalidArgument(
            f"output {name!r} has shape {list(shape)} for a batch of {rows} rows, so it cannot be a column; "
            "choose the outputs with output_names"
        )
