"""Decides which products fuse with a sum into one multiply-add, which rounds once.

A formula may be computed in several kernels, and must have the same bits in each, or `x - min(x)` can be negative. So
the compiler contracts nothing (`scalar_math.cuh`). We do, once for each formula, where nothing else reads the product.
"""

import dataclasses
from collections import Counter
from typing import NamedTuple

from onnx_gpu.providers.cuda.sizes.interning import interned
from onnx_gpu.providers.cuda.values.rewrite import Rewriter
from onnx_gpu.providers.cuda.values.scalars import Apply, Number, Read, Reduction, Scalar, apply, is_computed, walk
from onnx_gpu.providers.cuda.values.tensor import Formula, Tensor, lazy_ancestry, sources_and_cost
from onnx_gpu.providers.cuda.values.tracing import expanded, known_value


def contracted(tensor: Tensor) -> Formula:
    """The tensor's formula, with its multiply-adds. They stay as they are, whatever is stored later."""
    formula = tensor.formula
    assert formula is not None
    if formula.absorbed is None:
        body = formula.body
        absorbed: tuple[Tensor, ...] = ()
        if not isinstance(body, Read) and any(map(_is_sum, walk([body]))):
            contraction = _Contraction(body)
            body, absorbed = contraction.scalar(body), tuple(contraction.absorbed)
        sources, cost = sources_and_cost(body) if absorbed else (formula.sources, formula.cost)
        formula = tensor.formula = Formula(formula.variables, body, sources, cost, absorbed)
    return formula


def rounded_product(first: Number, second: Number) -> Scalar:
    return apply("rounded_multiply", first, second)


def round_every_product(tensor: Tensor) -> None:
    """Contract nothing more of what is computed along with the tensor, so that it has the CPU provider's bits."""
    for ancestor in lazy_ancestry(tensor):
        assert ancestor.formula is not None
        body = _RoundProducts({}).scalar(ancestor.formula.body)
        ancestor.formula = dataclasses.replace(ancestor.formula, body=body)


def _is_sum(node: Scalar) -> bool:
    name = node.name if isinstance(node, Apply) else node.combine if isinstance(node, Reduction) else None
    return name in ("add", "subtract") and node.dtype.kind == "f"


class _Product(NamedTuple):
    factors: tuple[Scalar, ...]
    tensors: tuple[Tensor, ...]  # whose formulas it was read through


def _as_product(node: Scalar) -> _Product | None:
    tensors: list[Tensor] = []
    while isinstance(node, Read) and node.tensor.is_lazy and not any(map(is_computed, node.indices)):
        assert node.tensor.formula is not None
        body = node.tensor.formula.body
        if not (isinstance(body, Read) or _factors(body)):
            return None
        tensors += [node.tensor, *(contracted(node.tensor).absorbed or ())]
        node = expanded(node, [node.tensor])
    return _Product(factors, tuple(tensors)) if (factors := _factors(node)) else None


def _is_negated_product(node: Scalar) -> bool:
    if isinstance(node, Read) and node.tensor.is_lazy and node.tensor.formula:
        body = node.tensor.formula.body
        return (isinstance(body, Read) or _is_negation(body)) and _is_negated_product(body)
    return _is_negation(node) and _as_product(node.operands[0]) is not None


def _is_negation(node: Scalar) -> bool:
    return isinstance(node, Apply) and node.name == "negate"


def _factors(node: Scalar) -> tuple[Scalar, ...] | None:
    if isinstance(node, Apply) and node.name == "power" and not node.operands[1].variables:
        return (node.operands[0],) * 2 if known_value(node.operands[1]) == 2 else None
    return node.operands if isinstance(node, Apply) and node.name == "multiply" else None


class _Contraction(Rewriter):
    def __init__(self, body: Scalar) -> None:
        super().__init__({})
        self._uses = Counter(operand for node in walk([body]) for operand in node.operands)
        self.absorbed: list[Tensor] = []

    def visit(self, node: Scalar) -> Scalar:
        if not _is_sum(node):
            return super().visit(node)
        products = list(map(_as_product, node.operands))
        if isinstance(node, Reduction):
            if factors := self._take(node.body, products[0]):
                return interned(Reduction, "add", apply("dot_term", *factors), node.over, node.origin)
            return super().visit(node)
        subtracts = isinstance(node, Apply) and node.name == "subtract"
        # Or two equal products would differ by the rounding error of one.
        if all(products) if subtracts else any(map(_is_negated_product, node.operands)):
            return super().visit(node)
        for side, (operand, product) in enumerate(zip(node.operands, products, strict=True)):
            is_broadcast = isinstance(operand, Read) and operand.variables != node.variables  # so better computed once
            if not is_broadcast and (factors := self._take(operand, product)):
                (first, second), other = factors, self.scalar(node.operands[1 - side])
                if subtracts:
                    first, other = (-first, other) if side else (first, -other)
                return apply("multiply_add", first, second, other)
        return super().visit(node)

    def _take(self, operand: Scalar, product: _Product | None) -> list[Scalar] | None:
        """The factors, if the sum is the only reader of their product."""
        if product is None or self._uses[operand] > 1:
            return None
        if any(each.readers > 1 or each.uses_in_formulas > 1 or each.prefers_memory for each in product.tensors):
            return None
        self.absorbed += product.tensors
        return list(product.factors if product.tensors else map(self.scalar, product.factors))


class _RoundProducts(Rewriter):
    def visit(self, node: Scalar) -> Scalar:
        if node.dtype.kind == "f" and (factors := _factors(node)):
            return rounded_product(*map(self.scalar, factors))
        return super().visit(node)
