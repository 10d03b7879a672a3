"""onnxruntime, which `compare` and `bench` set beside onnx_gpu. It is no dependency."""

import importlib.util
from pathlib import Path

ONNXRUNTIME = "onnxruntime"


def why_no_onnxruntime() -> str | None:
    """It is not imported to find out, which is slow."""
    spec = importlib.util.find_spec(ONNXRUNTIME)
    if spec is None:
        return "onnxruntime is not installed"
    if spec.origin is None or Path(__file__).resolve().parents[1] in Path(spec.origin).resolve().parents:
        return "`import onnxruntime` does not give the real one here"
    return None
