"""Operators that work out their geometry once for each set of shapes, and not in every run."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

Kernel: TypeAlias = Callable[..., Any]
_Planner = TypeVar("_Planner", bound=Callable[..., Kernel])

# For each node. Beyond this its shapes churn, and planning costs little more than an operator that has no plan.
MAX_PLANS = 32

_planners: set[Callable[..., Any]] = set()


def plans(function: _Planner) -> _Planner:
    """Mark an operator that returns no result, but a kernel: a function from the same inputs to the result.

    The kernel is reused whenever the shapes recur, together with the values of the inputs that are registered as
    `host`. So it may depend on nothing else about an input that is not constant, neither values nor strides, and must
    not keep one alive. Several threads may call it at once.
    """
    _planners.add(function)
    return function


def is_planner(function: Callable[..., Any]) -> bool:
    return function in _planners


def with_kept_plans(planner: Callable[..., Kernel], varying: Sequence[int], host: Collection[int]) -> Kernel:
    """The planner as an ordinary operator. `varying` has the positions of the inputs that are not constant."""
    kernels: dict[Hashable, Kernel] = {}
    key_of = _key_reader(varying, [position for position in varying if position in host])

    def run(*inputs: Any) -> Any:
        key = key_of(inputs)
        kernel = kernels.get(key)
        if kernel is None:
            if len(kernels) >= MAX_PLANS:
                kernels.clear()  # unlike an order of use, this needs no lock
            kernel = kernels[key] = planner(*inputs)
        return kernel(*inputs)

    return run


def _key_reader(shaped: Sequence[int], valued: Sequence[int]) -> Callable[[Sequence[Any]], Hashable]:
    """The common cases are spelt out, since a comprehension costs as much as a small operator."""
    match shaped, valued:
        case [only], []:
            return lambda inputs: inputs[only].shape
        case [first, second], []:
            return lambda inputs: (inputs[first].shape, inputs[second].shape)
    return lambda inputs: (*[inputs[at].shape for at in shaped], *[inputs[at].tobytes() for at in valued])
