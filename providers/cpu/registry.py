"""The CPU provider's operators. The registry imports the families in `ops` as it needs them.

Beyond what every registry offers, an operator may ask for these:

    generator   the node's own `numpy.random.Generator`, which lives as long as the session
    spare       the positions of the inputs that nothing reads afterwards, and that it may therefore write over
"""

import functools
import importlib
import pkgutil
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnx_gpu.operators import control_flow, sequences
from onnx_gpu.operators.custom import custom_operator
from onnx_gpu.operators.registry import Implementation, Operation, Registry, bind_custom
from onnx_gpu.providers.cpu import ops
from onnx_gpu.providers.cpu.arrays import ArrayStorage
from onnx_gpu.providers.cpu.custom import numpy_function

# Enough for most transformers. Leaving a family out costs only time.
_COMMON_FAMILIES = (
    "activations",
    "binary",
    "cast",
    "generators",
    "indexing",
    "layout",
    "matrices",
    "normalization",
    "reductions",
    "softmax",
    "unary",
)


class _LazyRegistry(Registry):
    def find(self, node: ir.Node) -> Implementation | None:
        _import_common_families()
        if found := super().find(node):
            return found
        _import_all_families()
        return super().find(node)

    def bind(self, node: ir.Node) -> Operation:
        custom = custom_operator(node)
        return bind_custom(node, functools.partial(numpy_function, custom)) if custom else super().bind(node)

    def __iter__(self) -> Iterator[Implementation]:
        _import_all_families()
        return super().__iter__()


@functools.cache
def _import_common_families() -> None:
    _import_families(_COMMON_FAMILIES)


@functools.cache
def _import_all_families() -> None:
    _import_families(module.name for module in pkgutil.iter_modules(ops.__path__))


def _import_families(names: Iterable[str]) -> None:
    for name in names:
        importlib.import_module(f"{ops.__name__}.{name}")


operators = _LazyRegistry(supplied=["generator", "spare"], fixed={"storage": ArrayStorage()})
operators.include(control_flow.operators, sequences.operators)
