"""Grouped-query attention (GQA): finds keys and values that a model repeats, so that they are read only once."""

from onnx_gpu.providers.cuda.sizes.polynomial import plain, variables_of
from onnx_gpu.providers.cuda.values.tensor import Tensor, coordinates, define, new_variables
from onnx_gpu.providers.cuda.values.tracing import fully_expanded


def without_repeated_heads(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Both are [batch, heads, keys, size]. However they were made, equal neighbours along the heads become one."""
    heads = plain(k.shape[1])
    if not isinstance(heads, int) or not (k.is_lazy and v.is_lazy):
        return k, v
    for repeats in range(heads, 1, -1):
        if heads % repeats == 0 and _is_repeated(k, repeats) and _is_repeated(v, repeats):
            return _every(k, repeats), _every(v, repeats)
    return k, v


def is_same_for_the_batch(x: Tensor) -> bool:
    row, *rest = coordinates(new_variables(x.shape))
    return row != 0 and not fully_expanded(x[(row, *rest)]).variables & variables_of(row)


def _is_repeated(x: Tensor, repeats: int) -> bool:
    row, head, copy, *rest = coordinates(new_variables((x.shape[0], x.shape[1] // repeats, repeats, *x.shape[2:])))
    return not fully_expanded(x[(row, head * repeats + copy, *rest)]).variables & variables_of(copy)


def _every(x: Tensor, step: int) -> Tensor:
    shape = (x.shape[0], x.shape[1] // step, *x.shape[2:])
    return define(shape, x.dtype, lambda index: x[(index[0], index[1] * step, *index[2:])])
