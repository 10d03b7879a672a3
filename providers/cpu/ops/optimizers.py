"""The optimisers of ai.onnx.preview.training. Each updates any number of tensors."""

from collections.abc import Callable, Sequence

import numpy as np

from onnx_gpu.operators.inputs import one_of, only_element
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.registry import operators

_DOMAIN = "ai.onnx.preview.training"


@operators.register("Adagrad", domain=_DOMAIN)
def adagrad(
    rate: Array, count: Array, *tensors: Array, decay_factor: float, epsilon: float, norm_coefficient: float
) -> tuple[Array, ...]:
    decayed_rate = only_element(rate, "R") / (1 + only_element(count, "T") * decay_factor)

    def update(x: Array, gradient: Array, squares: Array) -> tuple[Array, ...]:
        gradient = norm_coefficient * x + gradient
        squares = squares + gradient * gradient
        return x - decayed_rate * gradient / (np.sqrt(squares) + epsilon), squares

    return _update_each(update, tensors, kinds=3)


@operators.register("Adam", domain=_DOMAIN)
def adam(
    rate: Array,
    count: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> tuple[Array, ...]:
    steps = only_element(count, "T")
    corrected_rate = only_element(rate, "R") * ((1 - beta**steps) ** 0.5 / (1 - alpha**steps) if steps > 0 else 1)

    def update(x: Array, gradient: Array, velocity: Array, squares: Array) -> tuple[Array, ...]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        x = x - corrected_rate * velocity / (np.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * x, velocity, squares

    return _update_each(update, tensors, kinds=4)


@operators.register("Momentum", domain=_DOMAIN)
def momentum(
    rate: Array, count: Array, *tensors: Array, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Array, ...]:
    looks_ahead = one_of("mode", mode, "standard", "nesterov") == "nesterov"
    step_size, gradient_weight = only_element(rate, "R"), beta if only_element(count, "T") > 0 else 1

    def update(x: Array, gradient: Array, velocity: Array) -> tuple[Array, ...]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + gradient_weight * gradient
        return x - step_size * (gradient + alpha * velocity if looks_ahead else velocity), velocity

    return _update_each(update, tensors, kinds=3)


def _update_each(update: Callable[..., tuple[Array, ...]], tensors: Sequence[Array], kinds: int) -> tuple[Array, ...]:
    """Inputs and outputs both list all tensors of one kind, then all of the next."""
    count, extra = divmod(len(tensors), kinds)
    if extra:
        raise ValueError(f"each optimised tensor needs {kinds} inputs, and there are {len(tensors)}")
    updated = [update(*tensors[position::count]) for position in range(count)]
    return tuple(tensor for kind in zip(*updated, strict=True) for tensor in kind)
