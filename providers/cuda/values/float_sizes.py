"""Sizes that are no polynomial, such as `int(ceil(height / 2))` in floats. Each run repeats the very same steps."""

from collections.abc import Callable, Sequence

from onnx_gpu.operators.sizes import Size
from onnx_gpu.providers.cuda.sizes.dim import Guards
from onnx_gpu.providers.cuda.sizes.interning import interned
from onnx_gpu.providers.cuda.sizes.polynomial import Atom, Index, Polynomial
from onnx_gpu.providers.cuda.values.rewrite import Rewriter
from onnx_gpu.providers.cuda.values.scalars import Constant, IndexValue, Scalar, constant, walk


def size_of(formula: Scalar, guards: Guards) -> Size:
    """The value of an integer or boolean expression over sizes and constants."""
    size = guards.wrap(interned(_Evaluated, formula, Atom.least).as_index())
    # Most proofs about indices need to know a size's sign.
    return guards.wrap(interned(_Evaluated, formula, 0).as_index()) if size >= 0 else size


def with_sizes(formula: Scalar, size_value: Callable[[Polynomial], int]) -> Constant:
    folded = _WithSizes(size_value).scalar(formula)
    assert isinstance(folded, Constant), "the host was asked for a value that only the device has"
    return folded


class _WithSizes(Rewriter):
    def __init__(self, size_value: Callable[[Polynomial], int]) -> None:
        super().__init__({})
        self._size_value = size_value

    def visit(self, node: Scalar) -> Scalar:
        if isinstance(node, IndexValue) and isinstance(size := node.indices[0], Polynomial):
            return constant(self._size_value(size), node.dtype)
        return super().visit(node)


class _Evaluated(Atom):
    is_size = True

    def __init__(self, formula: Scalar, least: float) -> None:
        super().__init__()
        self._formula, self.least = formula, least
        self._latest: tuple[tuple[int, ...] | None, int] | None = None

    @property
    def arguments(self) -> tuple[Index, ...]:
        return tuple(node.indices[0] for node in walk([self._formula]) if isinstance(node, IndexValue))

    def evaluate(self, symbols: Sequence[int] | None) -> int:
        # Remembered, since each layer's size is built on the one before, often more than once.
        key, latest = None if symbols is None else tuple(symbols), self._latest
        if latest is None or latest[0] != key:
            latest = self._latest = key, int(with_sizes(self._formula, lambda size: size.evaluate(symbols)).value)
        return latest[1]

    def __repr__(self) -> str:
        return f"f{self.serial}"
