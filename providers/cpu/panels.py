"""Constant weights, rearranged once for products with few rows.

BLAS copies both matrices into its own layout in every call, and with few rows, copying the weights takes about as long
as multiplying by them. On AVX-512, OpenBLAS has kernels for small products that copy nothing. So the weights are kept
as narrow contiguous panels, and a product is cut into pieces that those kernels accept.
"""

import numpy as np
import onnx_ir as ir

from onnx_gpu._util import lock_that_forks_wait_for
from onnx_gpu.ir.structure import constant_of
from onnx_gpu.model.external_data import drop_mapped_pages
from onnx_gpu.providers.cpu.arrays import Array, even_blocks
from onnx_gpu.providers.cpu.slabs import lasting_copy
from onnx_gpu.providers.cpu.threads import blas_libraries, blas_threads

_ARCHITECTURES = ("SkylakeX", "Cooperlake", "SapphireRapids")
_MAX_SMALL_MULTIPLICATIONS = 1_000_000  # OpenBLAS's limit for those kernels
_WIDTH = 32
_MAX_ROWS_AT_ONCE = 64
_MAX_ROWS = 256  # from about here, an ordinary call is as fast

_building = lock_that_forks_wait_for()


def panels_for(rows: int, weights: Array, source: ir.Value | None) -> "Panels | None":
    """None where they would not help. `weights` is the array of `source`, or its transpose.

    They are kept with the constant, so layers that share weights share their panels too.
    """
    if source is None or constant_of(source) is None or not _suits_panels(rows, weights):
        return None
    with _building:
        kept: dict[tuple[int, ...], Panels] = source.meta.setdefault("cpu_panels", {})
        if weights.strides not in kept:
            kept[weights.strides] = Panels(weights)
        return kept[weights.strides]


def _suits_panels(rows: int, weights: Array) -> bool:
    """The small kernels use one thread. A single row is a matrix-vector product, which copies nothing anyway."""
    return (
        weights.dtype == np.float32
        and 1 < rows <= _MAX_ROWS
        and weights.shape[1] >= _WIDTH
        and rows * weights.size > _MAX_SMALL_MULTIPLICATIONS
        and set(blas_threads()) == {1}
        and _has_small_kernels()
    )


def _has_small_kernels() -> bool:
    return any(getattr(library, "architecture", None) in _ARCHITECTURES for library in blas_libraries())


class Panels:
    """The weights are copied at their second use, so that the first result does not wait for it.

    Until then the panels are a view. It goes through the same kernels, so every run rounds alike.
    """

    def __init__(self, weights: Array) -> None:
        self._columns = weights.shape[1]
        self._covered = self._columns - self._columns % _WIDTH
        self._panels = _as_panels(weights[:, : self._covered])
        self._rest = weights[:, self._covered :].copy()
        self._is_view = True
        self._copies_next = not weights.flags.c_contiguous  # a view of transposed weights would take other kernels

    def multiply(self, x: Array) -> Array:
        """`x @ weights` as a new array, for a contiguous matrix `x`."""
        if self._is_view and self._copies_next:
            self._copy_weights()
        self._copies_next = True
        result = np.empty((len(x), self._columns), x.dtype)
        for rows in even_blocks(len(x), _MAX_ROWS_AT_ONCE):
            self._multiply_rows(x[rows], result[rows, : self._covered])
        if self._rest.size:
            np.matmul(x, self._rest, out=result[:, self._covered :])
        return result

    def _copy_weights(self) -> None:
        with _building:
            if self._is_view:
                view = self._panels
                self._panels, self._is_view = lasting_copy(view), False
                drop_mapped_pages(view)

    def _multiply_rows(self, x: Array, out: Array) -> None:
        first, *others = even_blocks(x.shape[1], _MAX_SMALL_MULTIPLICATIONS // (len(x) * _WIDTH))
        np.matmul(x[:, first], self._panels[:, first], out=_as_panels(out))
        for depths in others:
            term = np.empty_like(out)
            np.matmul(x[:, depths], self._panels[:, depths], out=_as_panels(term))
            out += term


def _as_panels(matrix: Array) -> Array:
    """A view with shape (panels, rows, width)."""
    return matrix.reshape(len(matrix), -1, _WIDTH).swapaxes(0, 1)
