"""Random graphs of many nodes, with If and Loop, that are valid for a whole sequence of shapes.

Some steps use one value in two ways, so that a second rounding of it shows: as NaN, as a jump, or in a witness, which
is an output that is exactly zero in any arithmetic that gives each value one rounding.
"""

import random
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import helper

from onnx_gpu import OnnxGpuError
from tests.properties.graphs import MOST_ELEMENTS, STEPS, Drawn, GraphDrawing, int64s, normalize, unary
from tests.support import CPU, open_session

WITNESS = "witness"
_LARGEST = 30  # or errors would grow beyond any fair tolerance


class LongDrawing(GraphDrawing):
    def __init__(self, random):
        super().__init__(random)
        self.witnesses = []

    def feed(self, axis_sizes):
        """Tenths, whose products with ten lie on either side of whole numbers."""
        return {name: np.round(10 * array) * np.float32(0.1) for name, array in super().feed(axis_sizes).items()}

    def witness(self, value):
        self.witnesses.append(f"{WITNESS}_{value}")
        self.nodes.append(helper.make_node("Sign", [value], self.witnesses[-1:]))

    @contextmanager
    def subgraph(self):
        outer, self.nodes = self.nodes, []
        yield self.nodes
        self.nodes = outer

    def like(self, name):
        """A new value with the shape of another."""
        new = self.new_name()
        self.values[new] = self.values[name]
        return new


def scaled(g, x):
    product = g.node("Mul", x, g.values[x].dtype.type(g.pick([10, 0.1, 1 / 3])))
    return g.node("Add", product, g.values[x].dtype.type(0.7)) if g.integer(0, 1) else product


def square_of_root(g, x):
    root = g.node("Sqrt", x)
    return g.node("Mul", root, root)


def less_its_least(g, s):
    axes = int64s(*sorted({g.axis(s) % g.values[s].ndim for _ in range(2)}))
    if g.integer(0, 1):
        return g.node("Sub", s, g.node("ReduceMin", s, axes)), axes
    return g.node("Add", s, g.node("ReduceMax", g.node("Neg", s), axes)), axes


def root_above_the_least(g, x):
    return square_of_root(g, less_its_least(g, scaled(g, x))[0])


def whole_and_fraction(g, x):
    s = scaled(g, x)
    whole = g.node("Floor", s)
    return g.node("Add", whole, square_of_root(g, g.node("Sub", s, whole)))


def witnessed(g, x):
    s = g.node("Cast", x, to=onnx.TensorProto.FLOAT16) if g.integer(0, 1) else x
    s = g.pick([scaled, scaled, unary])(g, s)
    excess, axes = less_its_least(g, s)
    g.witness(g.node("ReduceMin", excess, axes))
    g.witness(g.node("Min", g.node("Sub", s, g.node("Floor", s)), g.values[s].dtype.type(0)))
    return unary(g, x)


def _same_shape(g, x):
    for _ in range(g.integer(1, 3)):
        x = g.pick([unary, normalize, root_above_the_least, whole_and_fraction])(g, x)
    return x


def _declared(name, element_type=onnx.TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, element_type, shape)


def branch(g, x):
    """On a size, which inlines the branch, or on an input's data, which the host must read."""
    if g.integer(0, 1):
        condition = g.node("Greater", g.node("Gather", g.node("Shape", x), np.int64(g.axis(x))), np.int64(3))
    else:
        condition = g.node("Greater", g.node("ReduceSum", g.pick(list(g.inputs)), keepdims=0), np.float32(0.05))
    branches = {}
    for name in ("then_branch", "else_branch"):
        with g.subgraph() as nodes:
            last = _same_shape(g, x)
        branches[name] = helper.make_graph(nodes, name, [], [_declared(last)])
    g.nodes.append(helper.make_node("If", [condition], [result := g.like(x)], **branches))
    return result


def loop(g, x):
    count = g.node("Min", g.node("Gather", g.node("Shape", x), np.int64(g.axis(x))), np.int64(3))
    number, going, goes_on, state = g.new_name(), g.new_name(), g.new_name(), g.like(x)
    with g.subgraph() as nodes:
        nodes.append(helper.make_node("Identity", [going], [goes_on]))
        inner = branch(g, state) if g.integer(0, 3) == 0 else _same_shape(g, state)
        following = g.node("Add", g.node("Tanh", g.node("Mul", inner, np.float32(0.1))), x)
    boolean = onnx.TensorProto.BOOL
    inputs = [_declared(number, onnx.TensorProto.INT64, []), _declared(going, boolean, []), _declared(state)]
    body = helper.make_graph(nodes, "body", inputs, [_declared(goes_on, boolean, []), _declared(following)])
    g.nodes.append(helper.make_node("Loop", [count, "", x], [result := g.like(x)], body=body))
    return result


_STEPS = (*STEPS, *[root_above_the_least, whole_and_fraction, witnessed] * 2, branch, branch, loop)


def long_graph(seed, steps=24):
    g = LongDrawing(random.Random(seed))
    while not any(isinstance(axis, str) for declared in g.inputs.values() for axis in declared):
        g.add_input()
    # More shapes than a plan lays out exactly, and each of the last met often enough to be captured and replayed.
    sizes = [g.axis_sizes, *({axis: g.pick([1, 2, 3, 4, 7, 9]) for axis in "abc"} for _ in range(4))]
    feeds = [g.feed(each) for each in (*sizes, *sizes[-2:] * 2, sizes[0])]
    results = []
    while len(results) < steps:
        nodes, witnesses = len(g.nodes), len(g.witnesses)
        result = g.pick(_STEPS)(g, g.pick([*g.choices, *g.choices[-1:] * 8]))
        if _is_tame(g.model([result]), feeds[: len(sizes)]):
            g.choices.append(result)
            results.append(result)
        else:
            del g.nodes[nodes:], g.witnesses[witnesses:]
    read = {name for node in g.nodes for name in node.input}
    return Drawn(
        g.model([*(name for name in results if name not in read or g.integer(0, 9) == 9), *g.witnesses]), feeds
    )


def _is_tame(model, feeds):
    try:
        session = open_session(model, CPU)
        results = [session.run(None, feed)[0] for feed in feeds]
    except OnnxGpuError:
        return False
    # NaN passes, since it is what the test looks for.
    return all(
        1 <= each.ndim <= 5 and 0 < each.size <= MOST_ELEMENTS and not abs(each).max() > _LARGEST for each in results
    )
