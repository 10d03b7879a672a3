"""A library may plan a call and then fail to queue it. The call then gets the library's next choice."""

from collections import Counter
from collections.abc import Hashable
from typing import TypeAlias

from onnx_gpu.device.device import Device
from onnx_gpu.providers.cuda.libraries.cublaslt import GemmPlan
from onnx_gpu.providers.cuda.libraries.cudnn import ConvPlan
from onnx_gpu.providers.cuda.libraries.native import StatusError, Unsupported
from onnx_gpu.providers.cuda.libraries.problems import LibraryRefusal

LibraryPlan: TypeAlias = GemmPlan | ConvPlan

_MAX_CHOICES_TRIED = 8  # each costs a run's launches up to that call


class LaunchFailures:
    """The choices that have failed. They are not kept for the process, since the cause may pass."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._counts: Counter[Hashable] = Counter()
        self._reasons: dict[Hashable, dict[Hashable, str]] = {}  # by problem, and then by choice

    def note(self, plan: LibraryPlan, error: StatusError) -> None:
        """A refusal counts at once. Any other status may mean a lack of memory, so it must come again with more free.

        Such a status can be lasting too: cuBLASLt 13.6.0 gives EXECUTION_FAILED for one algorithm at 2**31 elements.
        """
        self._device.raise_if_poisoned(error)
        self._counts[plan.problem, plan.choice] += 1
        if isinstance(error, Unsupported) or self._counts[plan.problem, plan.choice] > 1:
            self._reasons.setdefault(plan.problem, {})[plan.choice] = error.reason
        else:
            self._device.arena._relieve()

    def avoiding(self, plan: LibraryPlan) -> LibraryPlan:
        """`plan`, or another for its problem if its choice has failed. Raises LibraryRefusal if none is left."""
        if not self._reasons or plan.choice not in (reasons := self._reasons.get(plan.problem, {})):
            return plan
        failure = f"{reasons[plan.choice]}, and none of its other choices runs"
        if len(reasons) >= _MAX_CHOICES_TRIED:
            raise LibraryRefusal(failure)
        try:
            return plan.alternative(self._device, *reasons)
        except LibraryRefusal as refusal:
            raise LibraryRefusal(failure) from refusal
