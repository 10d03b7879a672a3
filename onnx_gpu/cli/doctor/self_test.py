"""Runs a family's model on the GPU, and checks it against the CPU provider."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_gpu.cli.compare.differences import Tolerances, difference
from onnx_gpu.cli.doctor.families import Family
from onnx_gpu.errors import FallbackWarning, OnnxGpuError
from onnx_gpu.execution.provider import CPU, CUDA
from onnx_gpu.session.inference_session import InferenceSession


@dataclass
class Outcome:
    family: str
    status: str  # "passed", "failed", or "fell back" if the answer was right but came from another kernel
    detail: str


def check_family(family: Family, device_id: int) -> Outcome:
    try:
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # `explain` has them
            return _check(family, device_id)
    except OnnxGpuError as error:
        return Outcome(family.name, "failed", error.reason)


def _check(family: Family, device_id: int) -> Outcome:
    model = family.model()
    tested = InferenceSession(model, providers=[(CUDA, {"device_id": device_id, "use_tf32": 0})])
    reference = InferenceSession(model, providers=[CPU])
    for run in range(family.runs):
        feed = {name: np.roll(array, run) for name, array in family.feed.items()}
        (got,), (expected,) = tested.run(None, feed), reference.run(None, feed)
        found = difference("y", got, expected, Tolerances(atol=family.atol))
        if not found.agrees:
            wrong = f"{found.wrong_elements} of {found.elements} values are wrong, by up to {found.max_error or 0:.3g}"
            return Outcome(family.name, "failed", found.mismatch or wrong)
    if detour := _detour(family, tested.explain()["parts"]):
        return Outcome(family.name, "fell back", detour)
    return Outcome(family.name, "passed", f"largest error {found.max_error:.2g}")


def _detour(family: Family, parts: list[dict[str, Any]]) -> str | None:
    if [part["provider"] for part in parts] != [CUDA]:
        return "it ran on the CPU"
    (part,) = parts
    if part["fallbacks"]:
        return str(part["fallbacks"][0])
    launched = [launch["name"] for launch in part["launches"]]
    if family.launch not in launched:
        return f"it launched {', '.join(launched)}, and not {family.launch}"
    return "no graph was captured" if family.runs > 1 and not part["captures"] else None
