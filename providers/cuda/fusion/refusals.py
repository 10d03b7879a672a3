"""Fusions that lowering considered and did not make, for `explain`."""

from typing import Literal, NamedTuple, TypeAlias

import onnx_ir as ir

RefusalKind: TypeAlias = Literal["attention", "epilogue", "stored", "joined_products"]


class Refusal(NamedTuple):
    kind: RefusalKind
    nodes: tuple[ir.Node, ...]
    reason: str  # with no name or size in it, so that like layers can be counted together
