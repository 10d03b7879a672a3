"""Makes a tree of a node with very many inputs. onnx-ir and a kernel's arguments both cope badly with those."""

from collections.abc import MutableSequence

import onnx

from onnx_gpu.errors import InvalidGraph
from onnx_gpu.ir.limits import MAX_NODE_INPUTS

_ASSOCIATIVE = frozenset(["Concat", "Max", "Min", "Sum"])
_MAX_INPUTS = 128


def split_wide_nodes(nodes: MutableSequence[onnx.NodeProto]) -> None:
    """The new nodes go at the end, so the caller must sort the graph."""
    for node in [node for node in nodes if len(node.input) > _MAX_INPUTS]:
        if node.op_type in _ASSOCIATIVE and node.domain in ("", "ai.onnx") and len(node.output) == 1:
            nodes.extend(_branches_of(node))
        elif len(node.input) > MAX_NODE_INPUTS:
            raise InvalidGraph(
                f"node {node.name!r} has {len(node.input):,} inputs, and the limit is {MAX_NODE_INPUTS:,}"
            )


def _branches_of(root: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The root is left to join them."""
    names, branches = list(root.input), list[onnx.NodeProto]()
    while len(names) > _MAX_INPUTS:
        groups, names = [names[at : at + _MAX_INPUTS] for at in range(0, len(names), _MAX_INPUTS)], []
        for group in groups:
            names.append(f"{root.output[0]}/inputs joined ({len(branches)})")
            branches.append(onnx.helper.make_node(root.op_type, group, names[-1:], names[-1], domain=root.domain))
            branches[-1].attribute.extend(root.attribute)
    root.input[:] = names
    return branches
