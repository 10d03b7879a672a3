"""Graphs of about a given number of nodes, in the forms that make a careless algorithm quadratic or recursive."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH = 8  # every graph's input `x` has the shape [rows, WIDTH]


def chain(count: int) -> onnx.ModelProto:
    """Each node reads the one before. Every tenth is a product, so kernels and library calls alternate."""
    nodes = []
    for at in range(count):
        operator, operands = ("MatMul", ["w"]) if at % 10 == 9 else ("Add", ["b"]) if at % 2 else ("Tanh", [])
        nodes.append(helper.make_node(operator, [f"v{at - 1}" if at else "x", *operands], [f"v{at}"]))
    return _model(nodes, [f"v{count - 1}"])


def wide(count: int) -> onnx.ModelProto:
    """Branches that all read the input, and one Sum of them all."""
    nodes, ends = _branches(count)
    return _model([*nodes, helper.make_node("Sum", ends, ["y"])], ["y"])


def crowded(count: int) -> onnx.ModelProto:
    """Two chains, of which the second reads the first backwards. So all of the first's products are alive at once."""
    half = count // 2
    nodes = [helper.make_node("MatMul", [f"v{at - 1}" if at else "x", "w"], [f"v{at}"]) for at in range(half)]
    for at in range(half, count):
        nodes.append(helper.make_node("Add", [f"v{at - 1}", f"v{max(2 * half - 1 - at, 0)}"], [f"v{at}"]))
    return _model(nodes, [f"v{count - 1}"])


def many_outputs(count: int) -> onnx.ModelProto:
    return _model(*_branches(count))


def _branches(count: int) -> tuple[list[onnx.NodeProto], list[str]]:
    """Each has a Constant and an Identity, which loading removes, and a product, which stays pending."""
    nodes = []
    for at in range(count // 4):
        nodes += [
            helper.make_node("Constant", [], [f"c{at}"], value_floats=[float(at)] * WIDTH),
            helper.make_node("Mul", ["x", f"c{at}"], [f"m{at}"]),
            helper.make_node("MatMul", [f"m{at}", "w"], [f"t{at}"]),
            helper.make_node("Identity", [f"t{at}"], [f"end{at}"]),
        ]
    return nodes, [f"end{at}" for at in range(count // 4)]


def _model(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> onnx.ModelProto:
    x, *results = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", WIDTH]) for name in ("x", *outputs)
    )
    weights = {"w": np.eye(WIDTH, dtype=np.float32)[::-1], "b": np.linspace(0, 0.1, WIDTH, dtype=np.float32)}
    graph = helper.make_graph(
        nodes, "g", [x], results, [numpy_helper.from_array(*each[::-1]) for each in weights.items()]
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


GRAPHS: dict[str, Callable[[int], onnx.ModelProto]] = {
    each.__name__: each for each in (chain, wide, crowded, many_outputs)
}
