"""Random small graphs. Each node is run as it is added, so the next can be drawn to fit its shape."""

import itertools

import numpy as np
import onnx
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from tests.support import CPU, run_node

SIZES = (1, 2, 3, 4, 5, 8, 12, 33)
MOST_ELEMENTS = 6000


def int64s(*values):
    return np.array(values, np.int64)


class GraphDrawing:
    """Every value that a step picks from is float32. Steps keep values of moderate size, and never jump."""

    def __init__(self, random):
        self.random = random
        self.nodes, self.initializers, self.values, self.choices = [], [], {}, []
        self.inputs = {}  # the shape of each: sizes, or the names of dynamic axes
        self.axis_sizes = {}
        self._numbers = itertools.count()
        self._generator = np.random.default_rng(random.getrandbits(32))

    def pick(self, options):
        return self.random.choice(options)

    def integer(self, least, most):
        return self.random.randint(least, most)

    def axis(self, name):
        rank = self.values[name].ndim
        return self.integer(-rank, rank - 1)

    def permutation(self, name):
        return self.random.sample(range(self.values[name].ndim), self.values[name].ndim)

    def new_name(self):
        return f"v{next(self._numbers)}"

    def constant(self, array):
        name = self.new_name()
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name))
        self.values[name] = np.asarray(array)
        return name

    def weights(self, *shape, scale=1.0):
        return self.constant(np.asarray(self._generator.standard_normal(shape) * scale, np.float32))

    def add_input(self):
        name, declared = f"x{len(self.inputs)}", []
        for _ in range(self.integer(1, 4)):
            axis = self.pick(["a", "b", "c", None, None])
            size = self.pick(SIZES[:5] if len(declared) > 1 else SIZES)
            declared.append(axis or size)
            self.axis_sizes.setdefault(axis, size)
        self.inputs[name] = declared
        self.values[name] = self.feed(self.axis_sizes)[name]
        self.choices.append(name)

    def feed(self, axis_sizes):
        shapes = {name: [axis_sizes.get(axis, axis) for axis in declared] for name, declared in self.inputs.items()}
        return {name: self._generator.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}

    def node(self, op_type, *inputs, outputs=1, **attributes):
        inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        arrays = [self.values[name] if name else None for name in inputs]
        results = run_node(CPU, op_type, arrays, outputs=outputs, **attributes)
        names = [self.new_name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        self.values.update(zip(names, results, strict=True))
        return names[0] if outputs == 1 else names

    def model(self, outputs):
        graph = helper.make_graph(
            self.nodes,
            "drawn",
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in self.inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            self.initializers,
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def unary(g, x):
    return g.node(g.pick(["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Erf", "Gelu", "Identity", "HardSigmoid"]), x)


def binary(g, x):
    shape = g.values[x].shape
    partners = [name for name in g.choices if _broadcasts(shape, g.values[name].shape)]
    if g.integer(0, 1):
        other = g.pick(partners)
    else:
        other = g.weights(*[g.pick([size, 1]) for size in shape[g.integer(0, len(shape)) :]])
    return g.node(g.pick(["Add", "Add", "Sub", "Mul", "Max"]), *g.pick([(x, other), (other, x)]))


def _broadcasts(first, second):
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))


def transpose(g, x):
    return g.node("Transpose", x, perm=g.permutation(x))


def reshape(g, x):
    size = g.values[x].size
    factor = g.pick([factor for factor in (1, 2, 3, 4, 6) if size % factor == 0])
    match g.integer(0, 3):
        case 0:
            return g.node("Flatten", x, axis=g.axis(x))
        case 1:
            return g.node("Unsqueeze", x, int64s(g.axis(x)))
        case 2:
            return g.node("Reshape", x, int64s(*g.pick([(-1, factor), (factor, -1), (0, -1), (-1,)])))
    alike = g.pick([name for name in g.choices if g.values[name].size == size])
    sizes = g.node("Shape", alike)
    order = g.permutation(alike)
    return g.node("Reshape", x, g.node("Gather", sizes, int64s(*order)))


def slice_(g, x):
    bounds = [-(2**62), -3, -1, 0, 1, 2, 5, 2**62]
    step = g.pick([1, 1, 2, 3, -1, -2])
    start, end = sorted([g.pick(bounds), g.pick(bounds)], reverse=step < 0)
    end = end if g.integer(0, 1) else 2**62 * np.sign(step)
    return g.node("Slice", x, int64s(start), int64s(end), int64s(g.axis(x)), int64s(step))


def halve(g, x):
    axis = g.axis(x)
    half = g.node("Div", g.node("Gather", g.node("Shape", x), int64s(axis)), int64s(2))
    front, back = (
        g.node("Slice", x, start, end, int64s(axis)) for start, end in ((int64s(0), half), (half, int64s(2**62)))
    )
    return g.node("Concat", g.node("Neg", back), front, axis=axis)


def concat(g, x):
    axis, shape = g.axis(x), g.values[x].shape
    fitting = [
        name
        for name in g.choices
        if g.values[name].ndim == len(shape)
        and np.array_equal(np.delete(g.values[name].shape, axis), np.delete(shape, axis))
    ]
    return g.node("Concat", x, *[g.pick(fitting) for _ in range(g.pick([1, 1, 2, 9]))], axis=axis)


def gather(g, x):
    axis = g.axis(x)
    size = g.values[x].shape[axis]
    indices = int64s(*[g.integer(-size, size - 1) for _ in range(4)])
    return g.node("Gather", x, g.pick([indices, indices[0], indices.reshape(2, 2)]), axis=axis)


def pad(g, x):
    amounts = int64s(g.integer(0, 2), g.integer(0, 2))
    return g.node("Pad", x, amounts, "", int64s(g.axis(x)), mode=g.pick(["constant", "edge"]))


def expand(g, x):
    return g.node("Expand", x, int64s(2, *[3 if size == 1 else 1 for size in g.values[x].shape]))


def reduce(g, x):
    axes = sorted({g.axis(x) % g.values[x].ndim for _ in range(2)})
    return g.node(g.pick(["ReduceMean", "ReduceMax", "ReduceSum"]), x, int64s(*axes), keepdims=g.pick([1, 1, 0]))


def normalize(g, x):
    match g.integer(0, 2):
        case 0:
            return g.node("Softmax", x, axis=g.axis(x))
        case 1:
            return g.node("LayerNormalization", x, g.weights(1), axis=g.axis(x), epsilon=0.1)
    return g.node("Sub", x, g.node("ReduceMean", x, int64s(g.axis(x))))


def product(g, x):
    shape = g.values[x].shape
    if len(shape) > 1 and g.integer(0, 1):
        flipped = g.node("Transpose", x, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
        return g.node("MatMul", *g.pick([(x, flipped), (flipped, x)]))
    width = g.pick(SIZES[:6])
    result = g.node("MatMul", x, g.weights(shape[-1], width, scale=shape[-1] ** -0.5))
    return g.node("Add", result, g.weights(width)) if g.integer(0, 1) else result


def window(g, x):
    shape = g.values[x].shape
    if not 3 <= len(shape) <= 4:
        return unary(g, x)
    spatial, side = len(shape) - 2, g.pick([1, 3])
    geometry = {"strides": [g.pick([1, 1, 2])] * spatial, "pads": [side // 2] * 2 * spatial}
    if g.integer(0, 1):
        return g.node(g.pick(["MaxPool", "AveragePool"]), x, kernel_shape=[side] * spatial, **geometry)
    channels = g.pick([shape[1], 4])
    return g.node(
        "Conv", x, g.weights(channels, shape[1], *[side] * spatial, scale=0.3), g.weights(channels), **geometry
    )


STEPS = (unary, binary, binary, transpose, reshape, reshape, slice_, halve, concat, gather, pad, expand)
STEPS += (reduce, normalize, normalize, product, window, window)


@st.composite
def graphs(draw, most_steps=9):
    """A model, and feeds for it. It is valid for the first; the others change its dynamic sizes, which may not fit."""
    # From one seed, since choices drawn one by one give many nearly equal graphs.
    g = GraphDrawing(draw(st.randoms(use_true_random=True)))
    for _ in range(g.integer(1, 2)):
        g.add_input()
    results = []
    for _ in range(g.integer(2, most_steps)):
        results.append(g.pick(STEPS)(g, g.pick([*g.choices, *g.choices[-1:] * 4])))
        if g.values[results[-1]].ndim in range(1, 6) and 0 < g.values[results[-1]].size <= MOST_ELEMENTS:
            g.choices.append(results[-1])
    read = {name for node in g.nodes for name in node.input}
    outputs = [name for name in results if name not in read or g.integer(0, 5) == 5]
    feeds = [{name: g.values[name] for name in g.inputs}]
    for _ in range(3):
        feeds.append(g.feed({axis: g.pick([g.axis_sizes.get(axis, 1)] * 2 + [0, 1, 2, 3, 4, 7]) for axis in "abc"}))
    return Drawn(g.model(outputs), feeds)


class Drawn:
    def __init__(self, model, feeds):
        self.model, self.feeds = model, feeds

    def __repr__(self):
        shapes = [{name: array.shape for name, array in feed.items()} for feed in self.feeds]
        return f"{onnx.printer.to_text(self.model.graph)}\nfed {shapes}"
