"""Elementwise functions of one input."""

from collections.abc import Callable

import numpy as np

from onnx_gpu.providers.cpu import special
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.registry import fresh, operators, widens

_CONTINUOUS: dict[str, Callable[[Array, Array | None], Array]] = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Reciprocal": np.reciprocal,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
    "Abs": np.abs,
    "Neg": np.negative,
    "Erf": special.erf,
    "Sigmoid": special.sigmoid,
}

# These must see a 16-bit float as it was rounded: they jump, so a value that is nearly the same will not do.
_EXACT: dict[str, Callable[[Array], Array]] = {
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "IsNaN": np.isnan,
    "Not": np.logical_not,
    "Round": np.rint,
    "Sign": np.sign,
}


def _in_place_if_spare(function: Callable[[Array, Array | None], Array]) -> Callable[..., Array]:
    return lambda x, *, spare: function(x, x if spare else None)


def _as_operator(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The registry reads a signature, which a ufunc lacks."""
    return lambda x: function(x)


for _op_type, _function in _CONTINUOUS.items():
    operators.register(_op_type)(widens(fresh(_in_place_if_spare(_function))))
for _op_type, _exact in _EXACT.items():
    operators.register(_op_type)(fresh(_as_operator(_exact)))


@operators.register("IsInf")
def is_inf(x: Array, *, detect_negative: int, detect_positive: int) -> Array:
    x = x if x.dtype == np.float64 else x.astype(np.float32, copy=False)
    return np.asarray(((x == np.inf) & bool(detect_positive)) | ((x == -np.inf) & bool(detect_negative)))
