"""A run that stops by itself."""

import math
from time import monotonic

from onnx_gpu.session.options import RunOptions


class TimeLimit(RunOptions):
    """`terminate` turns true when the time is up. A run looks at it between steps, so no timer is needed."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._deadline = monotonic() + seconds

    @property
    def terminate(self) -> bool:
        return monotonic() > self._deadline

    @terminate.setter
    def terminate(self, is_stopped: bool) -> None:
        if is_stopped:
            self._deadline = -math.inf
