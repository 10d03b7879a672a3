"""Like layers make the same library call on other buffers, so a new shape plans each kind of call only once."""

from collections.abc import Callable, Hashable, Sequence

from onnx_gpu.device.device import Device
from onnx_gpu.providers.cuda.libraries.calls import BoundCall, GemmCall, LibraryCall
from onnx_gpu.providers.cuda.libraries.launch_failures import LaunchFailures
from onnx_gpu.providers.cuda.libraries.problems import LibraryRefusal
from onnx_gpu.providers.cuda.sizes.polynomial import Index, Polynomial
from onnx_gpu.providers.cuda.values.memory import Buffer


class CallsRefused(Exception):
    """The plan cannot run at these sizes, and must be lowered without these calls."""

    def __init__(self, refusals: list[tuple[LibraryCall, LibraryRefusal]]) -> None:
        self.refusals = refusals


class CallGroups:
    """Two calls that get one library plan at some sizes, from the same expressions, get one at all sizes."""

    def __init__(self, calls: Sequence[LibraryCall], symbols: Sequence[int], device: Device) -> None:
        self._device = device
        self.failures = LaunchFailures(device)
        self._members: list[list[LibraryCall]] = []
        self.group_of: dict[LibraryCall, int] = {}
        self.buffers_of: dict[LibraryCall, dict[str, Buffer]] = {}
        numbers: dict[Hashable, int] = {}
        asked: list[Index] = []
        exact: set[Index] = set()

        def evaluate(size: Index) -> int:
            asked.append(size)
            return size if isinstance(size, int) else size.evaluate(symbols)

        refusals = []
        for call in calls:
            start = len(asked)
            try:
                bound = call.bind(evaluate, device)
            except LibraryRefusal as refusal:
                refusals.append((call, refusal))
                continue
            roles = asked[start:]
            if isinstance(call, GemmCall) and call.batch == 1:
                roles.remove(call.m)
            exact.update(roles)
            offsets = tuple((name, offset) for name, (_, offset) in bound.operands.items())
            number = self.group_of[call] = numbers.setdefault((bound.plan, offsets, *asked[start:]), len(numbers))
            if number == len(self._members):
                self._members.append([])
            self._members[number].append(call)
            self.buffers_of[call] = {name: buffer for name, (buffer, _) in bound.operands.items()}
        if refusals:
            raise CallsRefused(refusals)
        self.sizes = list(dict.fromkeys(size for size in asked if isinstance(size, Polynomial)))
        # A size that only counts a product's rows may be overstated, since no row affects another.
        self.counts_rows = [size not in exact for size in self.sizes]

    def bind(self, values: Sequence[int]) -> list[BoundCall]:
        """The first call of each group, given the values of `sizes`."""
        evaluate = _look_up(dict(zip(self.sizes, values, strict=True)))
        bound, refusals = [], []
        for members in self._members:
            try:
                plan, operands = members[0].bind(evaluate, self._device)
                bound.append(BoundCall(self.failures.avoiding(plan), operands))
            except LibraryRefusal as refusal:
                refusals += [(call, refusal) for call in members]
        if refusals:
            raise CallsRefused(refusals)
        return bound


def _look_up(values: dict[Polynomial, int]) -> Callable[[Index], int]:
    return lambda size: size if isinstance(size, int) else values[size]
