"""Activation functions. All pass NaN on."""

import numpy as np

from onnx_gpu.operators import shapes
from onnx_gpu.operators.inputs import only_element
from onnx_gpu.providers.cpu import special
from onnx_gpu.providers.cpu.arrays import Array, widened
from onnx_gpu.providers.cpu.conversion import convert
from onnx_gpu.providers.cpu.registry import fresh, operators, widens


@operators.register("Relu")
@widens
@fresh
def relu(x: Array, *, spare: tuple[int, ...] = ()) -> Array:
    return _limited(x, 0, None, spare)


@operators.register("Clip")
@widens
@fresh
def clip(x: Array, lowest: Array | None = None, highest: Array | None = None, *, spare: tuple[int, ...]) -> Array:
    return _limited(x, only_element(lowest, "min"), only_element(highest, "max"), spare)


def _limited(x: Array, lowest: float | None, highest: float | None, spare: tuple[int, ...]) -> Array:
    """With both bounds given, `clip` is several times quicker than `maximum` with a scalar."""
    least, most = (-np.inf, np.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    bounds = (x.dtype.type(least if lowest is None else lowest), x.dtype.type(most if highest is None else highest))
    return np.asarray(x.clip(*bounds, out=x if 0 in spare else None))


@operators.register("LeakyRelu")
@widens
@fresh
def leaky_relu(x: Array, *, alpha: float) -> Array:
    if 0 < alpha <= 1:  # `where` is slow on a mask that it cannot predict
        return np.asarray(np.maximum(x, x * alpha))
    return np.where(x < 0, x * alpha, x)


@operators.register("PRelu")
@widens
@fresh
def prelu(x: Array, slope: Array, *, version: int) -> Array:
    if version < 7 and slope.ndim == 1 and x.ndim > 1 and slope.size == x.shape[1]:  # one slope for each channel
        slope = slope.reshape(shapes.aligned_at_axis(slope.shape, x.ndim, 1))
    return np.where(x < 0, x * slope, x)


@operators.register("ThresholdedRelu", since=10)
def thresholded_relu(x: Array, *, alpha: float) -> Array:
    x = widened(x)
    return np.where(x <= alpha, 0, x)


@operators.register("Shrink")
def shrink(x: Array, *, bias: float, lambd: float) -> Array:
    wide = widened(x)
    result = np.where(wide < -lambd, wide + bias, np.where(wide > lambd, wide - bias, 0))
    return convert(np.where(np.isnan(wide), wide, result), x.dtype)


@operators.register("Elu")
@widens
def elu(x: Array, *, alpha: float) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@operators.register("Selu")
@widens
def selu(x: Array, *, alpha: float, gamma: float) -> Array:
    return gamma * elu(x, alpha=alpha)


@operators.register("Celu")
@widens
def celu(x: Array, *, alpha: float) -> Array:
    return np.where(x < 0, alpha * np.expm1(x / alpha), x)


@operators.register("HardSigmoid")
@widens
@fresh
def hard_sigmoid(x: Array, *, alpha: float, beta: float) -> Array:
    result = np.asarray(x * alpha)
    result += beta
    return result.clip(0, 1, out=result)


@operators.register("HardSwish")
@widens
@fresh
def hard_swish(x: Array) -> Array:
    result = hard_sigmoid(x, alpha=1 / 6, beta=0.5)
    result *= x
    return result


@operators.register("Softplus")
@widens
def softplus(x: Array) -> Array:
    return np.asarray(relu(x) + np.log1p(np.exp(-np.abs(x))))


@operators.register("Softsign")
@widens
def softsign(x: Array) -> Array:
    return np.asarray(x / (1 + np.abs(x)))


@operators.register("Mish")
@widens
def mish(x: Array) -> Array:
    return np.asarray(x * np.tanh(softplus(x)))


@operators.register("Swish")
@widens
@fresh
def swish(x: Array, *, alpha: float) -> Array:
    result = special.sigmoid(x if alpha == 1 else x * alpha)
    result *= x
    return result


@operators.register("Gelu")
@widens
@fresh
def gelu(x: Array, *, approximate: str, spare: tuple[int, ...] = ()) -> Array:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return (special.tanh_gelu if approximate == "tanh" else special.gelu)(x, x if spare else None)


@operators.register("SwiGLU")
@widens
def swiglu(gate: Array, value: Array, *, alpha: float) -> Array:
    return _gated(swish(gate, alpha=alpha), value)


@operators.register("GeGLU")
@widens
def geglu(gate: Array, value: Array, *, approximate: str) -> Array:
    return _gated(gelu(gate, approximate=approximate), value)


def _gated(activated: Array, value: Array) -> Array:
    if activated.shape != value.shape:
        raise ValueError("the gate and the value must have one shape")
    activated *= value
    return activated
