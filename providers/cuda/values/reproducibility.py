"""Makes a float the same to the last bit wherever it is computed, for operators that turn that bit into a whole step.

The compiler fuses a product with a sum in one kernel and not in another, and a reduction's order depends on its kernel.
"""

import dataclasses

from onnx_gpu.providers.cuda.values.primitives import SLOW
from onnx_gpu.providers.cuda.values.rewrite import Rewriter
from onnx_gpu.providers.cuda.values.scalars import Apply, Number, Scalar, apply, walk
from onnx_gpu.providers.cuda.values.tensor import Tensor, lazy_ancestry


def rounded_product(first: Number, second: Number) -> Scalar:
    return apply("rounded_multiply", first, second)


def round_every_product(tensor: Tensor) -> None:
    """From now on, all that is computed along with the tensor rounds each product, as the CPU provider does."""
    for ancestor in lazy_ancestry(tensor):
        assert ancestor.formula is not None
        body = _RoundProducts({}).scalar(ancestor.formula.body)
        ancestor.formula = dataclasses.replace(ancestor.formula, body=body)


def make_reproducible(tensor: Tensor) -> Tensor:
    """Plain arithmetic is then exact, and stays fused. With a reduction or library function, it is computed once."""
    round_every_product(tensor)
    bodies = [ancestor.formula.body for ancestor in lazy_ancestry(tensor) if ancestor.formula]
    tensor.prefers_memory |= any(node.cost >= SLOW for node in walk(bodies))
    return tensor


class _RoundProducts(Rewriter):
    def visit(self, node: Scalar) -> Scalar:
        if isinstance(node, Apply) and node.name == "multiply" and node.dtype.kind == "f":
            return rounded_product(*map(self.scalar, node.operands))
        return super().visit(node)
