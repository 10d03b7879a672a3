"""The two sides of a comparison. The reference has its graph passes off, so that it shares none of their faults."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_gpu
from onnx_gpu.cli.arguments import ONNXRUNTIME
from onnx_gpu.errors import Fail, OnnxGpuError
from onnx_gpu.execution.provider import CPU

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_ONLY_FATAL_ERRORS = 4


@dataclass
class Runtime:
    name: str  # a provider of ours, or ONNXRUNTIME
    path: Path
    optimizes: bool
    options: Mapping[str, str] = field(default_factory=dict)
    launches: list[list[str]] = field(default_factory=list)  # the nodes of each, in the latest run

    def run(self, variant: bytes | None, feed: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
        """Runs a variant of the model, or else the file itself."""
        if self.name != ONNXRUNTIME:
            session = self._open(onnx_gpu, variant, (self.name, self.options))
            results = session.run(names, feed)
            parts = session.explain()["parts"]
            self.launches = [launch["nodes"] for part in parts for launch in part.get("launches", ())]
            return dict(zip(names, results, strict=True))
        try:
            session = self._open(importlib.import_module(ONNXRUNTIME), variant, CPU)
            return dict(zip(names, session.run(list(names), dict(feed)), strict=True))
        except (MemoryError, OnnxGpuError):
            raise
        except Exception as error:  # its exceptions have no base of their own
            raise Fail(f"onnxruntime could not run the model: {str(error).strip()}") from error

    def _open(self, module: Any, variant: bytes | None, provider: object) -> Any:
        options = module.SessionOptions()
        if self.name == ONNXRUNTIME:
            options.log_severity_level = _ONLY_FATAL_ERRORS
        if not self.optimizes:
            options.graph_optimization_level = module.GraphOptimizationLevel.ORT_DISABLE_ALL
        if variant is not None:
            options.add_session_config_entry(_DATA_FOLDER, str(self.path.absolute().parent))
        return module.InferenceSession(variant or str(self.path), options, providers=[provider])
