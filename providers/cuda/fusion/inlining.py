"""Expands a tensor's formula down to loads from memory, and notices what had better be stored than recomputed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from collections.abc import Set as AbstractSet

import onnx_ir as ir

from onnx_gpu.providers.cuda.sizes.polynomial import Index, Polynomial, Variable, example_of, multiply_all
from onnx_gpu.providers.cuda.values import scalars
from onnx_gpu.providers.cuda.values.contraction import contracted
from onnx_gpu.providers.cuda.values.element_types import FLOAT16, DType, is_float
from onnx_gpu.providers.cuda.values.rewrite import Rewriter
from onnx_gpu.providers.cuda.values.scalars import FALSE, TRUE, Reduction, Scalar
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, element_count, fused_cost, lazy_ancestry
from onnx_gpu.providers.cuda.values.tracing import tensors_between
from onnx_gpu.providers.cuda.values.views import has_shape

# A norm reads its input at three indices: for the mean, the variance and the result.
_MAX_DISTINCT_READS = 4
_COST_WORTH_REPEATING = 3

# A tensor that is broadcast this many times over is computed that often, unless it is stored.
_BROADCAST_FACTOR = 8
_COST_WORTH_BROADCASTING = 12


class StoreFirst(Exception):
    """The kernel being built should read `tensor` from memory. Store it, and start again."""

    def __init__(self, tensor: Tensor, reason: str) -> None:
        self.tensor, self.reason = tensor, reason


class ReduceFirst(StoreFirst):
    """`tensor` is a reduction that the kernel cannot compute. `best_stored_for` may know more to store with it."""


class Inliner:
    """Builds the expressions of one kernel, whose own results are `roots`."""

    def __init__(self, roots: Sequence[Tensor], make_call: Callable[[Tensor], object]) -> None:
        self.roots = roots
        self._make_call = make_call
        self._values: dict[tuple[Tensor, Coordinates, Scalar], Scalar] = {}
        self._work = max(example_of(element_count(root)) for root in roots)
        self.inlined: dict[Tensor, dict[Coordinates, None]] = defaultdict(dict)
        self.unrounded: list[Tensor] = []  # the 16-bit tensors that reach their reader in float32

    def read(self, tensor: Tensor, index: Coordinates, mask: Scalar = TRUE) -> Scalar:
        if tensor.view is None and tensor.call is not None:
            self._make_call(tensor)
        if tensor.view is not None and not tensor.is_read_unrounded:
            return scalars.load(tensor.view.buffer, tensor.view.position(index), mask)
        if (tensor, index, mask) not in self._values:
            self.inlined[tensor][index] = None
            if tensor not in self.roots and (reason := self._why_better_stored(tensor)):
                raise StoreFirst(tensor, reason)
            self._values[tensor, index, mask] = self._expand(tensor, index, mask)
        return self._values[tensor, index, mask]

    def _expand(self, tensor: Tensor, index: Coordinates, mask: Scalar) -> Scalar:
        formula = contracted(tensor)
        for product in formula.absorbed or ():
            self.inlined.setdefault(product, {})
        if isinstance(formula.body, Reduction):
            extents = (variable.extent for variable in formula.body.over)
            self._work = max(self._work, example_of(element_count(tensor) * multiply_all(extents)))
        value = _Expansion(self, formula.substitutions(index), mask).scalar(formula.body)
        if not is_float(tensor.dtype) or scalars.is_held_as(value, tensor.dtype):
            return value
        if tensor.readers > 1 and not tensor.is_read_unrounded:  # one of them may need it in memory
            return _with_precision_of(tensor.dtype, value)
        if tensor not in self.roots:
            self.unrounded.append(tensor)
        return value

    def commit(self) -> None:
        """The expressions will run, so every later kernel must compute the same."""
        for tensor in self.unrounded:
            tensor.is_read_unrounded = True

    def unmasked_value(self, tensor: Tensor, index: Coordinates) -> Scalar | None:
        return self._values.get((tensor, index, TRUE))

    def _why_better_stored(self, tensor: Tensor) -> str | None:
        if tensor.prefers_memory:
            return "its operator asks for a kernel of its own"
        if tensor.widens_codes:
            return None
        reads = len(self.inlined[tensor])
        if reads == _MAX_DISTINCT_READS + 1:
            is_costly = fused_cost(lazy_ancestry(tensor)) > _COST_WORTH_REPEATING
            return "it is costly, and its reader needs it at many places" if is_costly else None
        if reads > 1 or not 1 < example_of(element_count(tensor)) <= self._work // _BROADCAST_FACTOR:
            return None
        ancestry = lazy_ancestry(tensor)
        # What follows from a row's reduction is broadcast too, but a row kernel computes it only once for the row.
        is_costly = fused_cost(ancestry) > _COST_WORTH_BROADCASTING and not any(map(_is_row_reduction, ancestry))
        return "it is costly, and its reader would compute each element many times over" if is_costly else None


def best_stored_for(reduction: Tensor, inliner: Inliner) -> Tensor:
    """What to store of a kernel's formulas if it cannot compute `reduction`, so that one row kernel does the most.

    That is a norm's result if other kernels need it too, and otherwise the last of its statistics.
    """
    body = reduction.formula.body if reduction.formula else None
    assert isinstance(body, Reduction)
    elements = element_count(reduction) * multiply_all(variable.extent for variable in body.over)
    inside = {each.node for each in inliner.inlined}
    best = reduction
    for root in inliner.roots:
        for tensor in tensors_between(reduction, root):
            if tensor in inliner.roots or tensor not in inliner.inlined:
                continue
            is_statistic = has_shape(tensor, reduction.shape)
            is_result = is_float(reduction.dtype) and element_count(tensor) == elements
            if (is_statistic or (is_result and is_read_outside(tensor, inside))) and best in lazy_ancestry(tensor):
                best = tensor
    return best


def is_read_outside(tensor: Tensor, nodes: AbstractSet[ir.Node | None]) -> bool:
    values = tensor.node.outputs if tensor.node else ()
    return any(value.is_graph_output() or not all(each in nodes for each in value.consumers()) for value in values)


def _with_precision_of(dtype: DType, value: Scalar) -> Scalar:
    """A float16 that overflows keeps its size until it is stored, as `Exp(x)` must for a softmax that is spelt out."""
    if dtype != FLOAT16:
        return scalars.cast(value, dtype)
    is_rounded = isinstance(value, scalars.Apply) and value.name == "float16_precision"
    return value if is_rounded else scalars.apply("float16_precision", value)


def _is_row_reduction(tensor: Tensor) -> bool:
    return tensor.formula is not None and isinstance(body := tensor.formula.body, Reduction) and body.origin is not None


class _Expansion(Rewriter):
    """One formula at one index. The mask is handed down to the loads and the index checks."""

    def __init__(self, inliner: Inliner, substitutions: dict[Variable, Index], mask: Scalar) -> None:
        super().__init__(substitutions)
        self._inliner = inliner
        self._mask = mask

    def visit(self, node: Scalar) -> Scalar:
        if isinstance(node, scalars.Read):
            value = self._inliner.read(node.tensor, tuple(map(self.index, node.indices)), self._mask)
            return self._with_checks(value, node) if any(map(scalars.is_computed, node.indices)) else value
        if isinstance(node, scalars.Masked):
            mask = self._mask & self.scalar(node.operands[0])
            if mask is FALSE:
                return scalars.constant(0, node.dtype)
            return _Expansion(self._inliner, dict(self.substitutions), mask).scalar(node.operands[1])
        if isinstance(node, Reduction) and node.origin is None:
            # With new variables, since a tensor read at an index computed from itself puts its loop within itself.
            fresh = tuple(Variable(variable.extent) for variable in node.over)
            renamed = {old: new.as_index() for old, new in zip(node.over, fresh, strict=True)}
            body = _Expansion(self._inliner, {**self.substitutions, **renamed}, self._mask).scalar(node.body)
            return Reduction(node.combine, body, fresh, None)
        if isinstance(node, scalars.CheckedIndex):
            return node.rebuild((self.scalar(node.operands[0]), self._mask), node.indices)
        return super().visit(node)

    def _with_checks(self, value: Scalar, read: Scalar) -> Scalar:
        """An element that is the same all along an axis has lost its index there, and with it the index's check."""
        checks = [self.scalar(node) for node in _index_checks(read)]
        present = set(scalars.walk([value]))
        lost = [check for check in checks if isinstance(check, scalars.CheckedIndex) and check not in present]
        return scalars.select(scalars.all_of([check >= 0 for check in lost]), value, 0)


def _index_checks(read: Scalar) -> list[Scalar]:
    atoms = (atom for index in read.indices if isinstance(index, Polynomial) for atom in index.atoms)
    values = (atom.value for atom in atoms if isinstance(atom, scalars.Indirect))
    return [value for value in values if isinstance(value, scalars.CheckedIndex)]
