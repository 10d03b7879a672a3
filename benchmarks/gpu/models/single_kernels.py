"""Models that should each be one map or row kernel, on tensors several times the size of any GPU's cache."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.special
from numpy.typing import NDArray

from benchmarks.gpu.exports import Export, Script
from benchmarks.gpu.models.graph_writer import GraphWriter
from benchmarks.gpu.rows import Row

_Array: TypeAlias = NDArray[Any]

_COLUMNS, _SMALL_COLUMNS = 4096, 64
_DISTINCT_ROWS = 251  # the others repeat them, which is quick. A prime, so that a row in the wrong place still shows.
_EPSILON = 1e-5


class _Kernel(NamedTuple):
    """Both functions take the inputs, and then the constant vectors."""

    inputs: int
    vectors: int
    write: Callable[..., str]
    compute: Callable[..., _Array]


def _gelu(x: _Array) -> _Array:
    return np.asarray(x * (1 + scipy.special.erf(x / np.sqrt(2))) / 2)


def _layer_norm(x: _Array, scale: _Array, bias: _Array) -> _Array:
    return np.asarray((x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + _EPSILON) * scale + bias)


_KERNELS = {
    "map-add": _Kernel(2, 0, lambda node, a, b: node("Add", a, b), np.add),
    "map-gelu": _Kernel(
        1, 1, lambda node, x, bias: node("Gelu", node("Add", x, bias)), lambda x, bias: _gelu(x + bias)
    ),
    "row-softmax": _Kernel(1, 0, lambda node, x: node("Softmax", x), lambda x: scipy.special.softmax(x, axis=1)),
    "row-layernorm": _Kernel(
        1, 2, lambda node, *each: node("LayerNormalization", *each, epsilon=_EPSILON), _layer_norm
    ),
}


def write(export: Export, row: Row, batch: int, small: bool) -> None:
    kernel, dtype, generator = _KERNELS[row.model], row.precision.dtype, np.random.default_rng(0)
    shape = batch, _SMALL_COLUMNS if small else _COLUMNS
    blocks = generator.standard_normal((kernel.inputs, _DISTINCT_ROWS, shape[1])).astype(dtype)
    vectors = generator.standard_normal((kernel.vectors, shape[1])).astype(dtype)
    feed = {f"x{position}": np.resize(block, shape) for position, block in enumerate(blocks)}

    graph = GraphWriter()
    output = kernel.write(graph, *feed, *vectors)
    graph.save(export.model, dict.fromkeys(feed, (dtype, shape)), {output: (dtype, shape)})
    expected = kernel.compute(*blocks.astype(np.float64), *vectors.astype(np.float64))
    export.write_call(0, feed, {output: np.resize(expected.astype(np.float32), shape)})
    export.write_script(Script([output], least_bytes=(kernel.inputs + 1) * feed["x0"].nbytes))
