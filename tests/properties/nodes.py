"""Random single nodes, by operator family: awkward shapes, every attribute, and all the common element types.

Values are small whole numbers or halves. Sums and products of those are exact in any order and ties are frequent, so
that correct implementations agree closely.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx
from hypothesis import strategies as st

from tests.support import BFLOAT16

OPSET = 24
FLOATS = [np.dtype(np.float32)] * 3 + [np.dtype(np.float16), BFLOAT16, np.dtype(np.float64)]
WIDE_INTEGERS = [np.dtype(np.int32), np.dtype(np.int64)]
INTEGERS = WIDE_INTEGERS + [np.dtype(name) for name in ("int8", "uint8", "int16", "uint16", "uint32", "uint64")]
NUMBERS = FLOATS + INTEGERS
ANY = [*NUMBERS, np.dtype(np.bool_)]
BEYOND_A_GRID_AXIS = 66_001


@dataclass
class Node:
    op_type: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: int = 1

    def __repr__(self):
        inputs = [x if x is None else x.tolist() if x.size < 9 else f"{x.dtype}{list(x.shape)}" for x in self.inputs]
        return f"{self.op_type} of {self.inputs[0].dtype}: {inputs}, {self.attributes}"


class Drawing:
    def __init__(self, random):
        self.pick, self.integer, self.sample = random.choice, random.randint, random.sample
        self._generator = np.random.default_rng(random.getrandbits(32))

    def shape(self, least_rank=0, empty=True):
        if least_rank <= 2 and self.integer(0, 24) == 0:
            return self.pick([(BEYOND_A_GRID_AXIS, 1), (2, BEYOND_A_GRID_AXIS)])
        sizes = [self.pick([1, 1, 2, 3, 4, 5, 8]) for _ in range(self.integer(least_rank, 4))]
        if sizes:
            sizes[self.integer(0, len(sizes) - 1)] = self.pick([0] * empty + [1, 2, 7, 16, 31, 33, 130])
        return tuple(sizes)

    def array(self, shape, dtype, nan=False):
        values = np.asarray(
            self._generator.integers(0 if dtype.kind in "ub" else -6, 2 if dtype.kind == "b" else 7, shape)
        )
        if dtype not in FLOATS:
            return values.astype(dtype)
        values = np.asarray(values / 2)
        if nan and values.size and self.integer(0, 2) == 0:
            values.flat[self._generator.integers(0, values.size, 2)] = np.nan, self.pick([np.inf, -np.inf])
        return values.astype(dtype)

    def indices(self, shape, size):
        return np.asarray(self._generator.integers(-size, size, shape))

    def axis(self, shape):
        return self.integer(-len(shape), len(shape) - 1)

    def broadcastable(self, shape):
        return tuple(self.pick([size, size, 1]) for size in shape[self.integer(0, len(shape)) :])


def int64s(values):
    return np.array(list(values), np.int64)


def unary(d):
    shape = d.shape()
    if d.integer(0, 3) == 0:
        return Node(d.pick(["Abs", "Sign"]), [d.array(shape, d.pick(NUMBERS))])
    names = "Neg Relu Sigmoid Tanh Exp Log Sqrt Erf Sin Cos Floor Ceil Round Reciprocal Softplus Elu Gelu IsNaN IsInf"
    return Node(d.pick(names.split()), [d.array(shape, d.pick(FLOATS), nan=True)])


def binary(d):
    shape, dtype = d.shape(), d.pick(NUMBERS)
    a, b = d.sample([d.array(shape, dtype, nan=True), d.array(d.broadcastable(shape), dtype)], 2)
    op_type = d.pick(["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Equal", "Less", "GreaterOrEqual", "Where"])
    if op_type == "Where":
        return Node(op_type, [d.array(d.broadcastable(shape), np.dtype(np.bool_)), a, b])
    if op_type in ("Div", "Mod") and dtype in INTEGERS:
        b = np.where(b == 0, 3, b).astype(dtype)  # by zero, onnxruntime would crash
    return Node(op_type, [a, b], {"fmod": 1 if dtype in FLOATS else d.integer(0, 1)} if op_type == "Mod" else {})


def cast(d):
    x, target = d.array(d.shape(), d.pick(ANY)), d.pick(ANY)
    x = np.asarray(abs(x)) if target.kind == "u" and x.dtype in FLOATS else x  # out of range is left undefined
    return Node("Cast", [x], {"to": onnx.helper.np_dtype_to_tensor_dtype(target)})


def layout(d):
    shape, dtype = d.shape(1), d.pick(ANY)
    x, axis = d.array(shape, dtype), d.axis(shape)
    bounds = [int64s([d.integer(-shape[axis], shape[axis] + 2)]) for _ in range(2)]
    other = list(shape)
    other[axis] = d.integer(0, 3)
    mode = d.pick(["edge", "wrap", "constant"]) if x.size else "constant"
    pads = int64s(d.integer(0, min(shape[axis], 2)) for _ in range(2))
    return d.pick(
        [
            Node("Transpose", [x], {"perm": d.sample(range(x.ndim), x.ndim)}),
            Node("Slice", [x, *bounds, int64s([axis]), int64s([d.pick([1, 2, -1, -3])])]),
            Node("Concat", [x, d.array(other, dtype), x], {"axis": axis}),
            Node("Split", [x, int64s([shape[axis] // 3, shape[axis] - shape[axis] // 3])], {"axis": axis}, outputs=2),
            Node("Pad", [x, pads, None, int64s([axis])], {"mode": mode}),
            Node("Tile", [x, int64s(d.integer(1, 2) for _ in shape)]),
            Node("Expand", [d.array(d.broadcastable(shape), dtype), int64s(shape)]),
            Node("Trilu", [x[None], np.array(d.integer(-3, 3))], {"upper": d.integer(0, 1)}),
        ]
    )


def indexing(d):
    shape, dtype = d.shape(1, empty=False), d.pick([*FLOATS, *WIDE_INTEGERS, np.dtype(np.int8)])
    x, axis = d.array(shape, dtype), d.axis(shape)
    smaller = tuple(d.integer(1, min(size, 40)) for size in shape)
    along = d.indices(smaller, shape[axis])
    rows = np.stack([d.indices((3,), size) for size in shape[: d.integer(1, len(shape))]], -1)
    reduction = d.pick(["add", "max", "min"])
    return d.pick(
        [
            Node("Gather", [x, d.indices(d.pick([(), (0,), (3,), (2, 2)]), shape[axis])], {"axis": axis}),
            Node("GatherElements", [x, along], {"axis": axis}),
            Node("GatherND", [x, rows]),
            Node("ScatterElements", [x, along, d.array(smaller, dtype)], {"axis": axis, "reduction": reduction}),
            Node("ScatterND", [x, rows, d.array((3, *shape[rows.shape[1] :]), dtype)], {"reduction": reduction}),
        ]
    )


def selection(d):
    shape = d.shape(1, empty=False)
    x, axis = d.array(shape, d.pick(NUMBERS)), d.axis(shape)
    k = int64s([d.integer(1, min(shape[axis], 40))])
    older = x.astype(np.float16) if x.dtype == BFLOAT16 else x  # for the operators that lack bfloat16 in this opset
    return d.pick(
        [
            Node("TopK", [x, k], {"axis": axis, "largest": d.integer(0, 1)}, outputs=2),
            Node(d.pick(["ArgMax", "ArgMin"]), [x], {"axis": axis, "select_last_index": d.integer(0, 1)}),
            Node("NonZero", [x]),
            Node("Compress", [older, d.array((shape[axis],), np.dtype(np.bool_))], {"axis": axis}),
            Node("Unique", [older.reshape(-1)[:300]], {"sorted": d.integer(0, 1)}, outputs=4),
        ]
    )


def reduction(d):
    shape, dtype = d.shape(), d.pick(FLOATS + WIDE_INTEGERS)
    op_type = d.pick(["Sum", "Max", "Min", "L1", "SumSquare", *["Mean", "L2", "LogSumExp"] * (0 not in shape)])
    x = d.array(shape, d.pick(FLOATS) if op_type == "LogSumExp" else dtype, nan=op_type == "Sum")
    if shape and d.integer(0, 3) == 0:
        return Node("CumSum", [x, np.array(d.axis(shape))], {"exclusive": d.integer(0, 1), "reverse": d.integer(0, 1)})
    axes = int64s(d.sample(range(len(shape)), d.integer(0, len(shape))))
    return Node("Reduce" + op_type, [x, axes], {"keepdims": d.integer(0, 1)})


def normalization(d):
    shape, dtype = d.shape(2, empty=False), d.pick(FLOATS)
    x, axis = d.array(shape, dtype), d.axis(shape)
    scale, bias, mean, variance = (d.array(shape[1:2], dtype) for _ in range(4))
    return d.pick(
        [
            Node(d.pick(["Softmax", "LogSoftmax", "Hardmax"]), [x], {"axis": axis}),
            Node("LayerNormalization", [x, d.array(shape[axis:], dtype)], {"axis": axis, "epsilon": 0.5}),
            Node("BatchNormalization", [x, scale, bias, mean, abs(variance)], {"epsilon": 0.5}),
            Node("InstanceNormalization", [x[..., None], scale, bias], {"epsilon": 0.5}),
            Node("LpNormalization", [x], {"axis": axis, "p": d.integer(1, 2)}),
        ]
    )


def matrices(d):
    dtype = d.pick(FLOATS + WIDE_INTEGERS)
    m, n, k = (d.pick([0, 1, 1, 2, 3, 8, 17, 33, 70]) for _ in range(3))
    if d.integer(0, 1):
        batch = tuple(d.integer(1, 3) for _ in range(d.integer(0, 3)))
        a, b = (
            d.pick([(k,), *[(*d.broadcastable(batch), m, k)] * 4]),
            d.pick([(k,), *[(*d.broadcastable(batch), k, n)] * 4]),
        )
        return Node("MatMul", [d.array(a, dtype), d.array(b, dtype)])
    flags = {"transA": d.integer(0, 1), "transB": d.integer(0, 1)}
    a, b = (m, k)[:: 1 - 2 * flags["transA"]], (k, n)[:: 1 - 2 * flags["transB"]]
    inputs = [d.array(shape, dtype) for shape in (a, b, d.broadcastable((m, n)))]
    return Node("Gemm", inputs[: d.integer(2, 3)], flags | {"alpha": d.pick([1.0, 2.0]), "beta": d.pick([1.0, -1.0])})


def windows(d):
    rank, dtype, groups = d.integer(1, 3), d.pick(FLOATS), d.pick([1, 1, 2, 3])
    kernel, dilations = [d.integer(1, 3) for _ in range(rank)], [d.pick([1, 1, 2]) for _ in range(rank)]
    channels, filters = groups * d.integer(1, 3), groups * d.integer(1, 2)
    x = d.array((d.pick([1, 2]), channels, *[d.integer(5, 9) for _ in range(rank)]), dtype)
    geometry = {
        "strides": [d.integer(1, 3) for _ in range(rank)],
        "dilations": dilations,
        "pads": [d.integer(0, size - 1) for size in kernel * 2],
    }
    pool = geometry | {"kernel_shape": kernel, "ceil_mode": d.integer(0, 1)}
    bias = [d.array((filters,), dtype)] * d.integer(0, 1)
    geometry["group"] = groups
    return d.pick(
        [
            Node("Conv", [x, d.array((filters, channels // groups, *kernel), dtype), *bias], geometry),
            Node("ConvTranspose", [x, d.array((channels, filters // groups, *kernel), dtype)], geometry),
            Node("MaxPool", [x], pool, outputs=d.integer(1, 2)),
            Node("AveragePool", [x], pool | {"count_include_pad": d.integer(0, 1)}),
            Node(d.pick(["GlobalAveragePool", "GlobalMaxPool"]), [x]),
        ]
    )


def resampling(d):
    x = d.array((d.integer(1, 2), 2, d.integer(2, 7), d.integer(2, 7)), d.pick(FLOATS[:4]))
    if d.integer(0, 2) == 0:
        grid = d.array((len(x), 3, 4, 2), x.dtype) * x.dtype.type(0.375)
        padding = d.pick(["zeros", "border", "reflection"])
        return Node("GridSample", [x, grid], {"padding_mode": padding, "align_corners": d.integer(0, 1)})
    scales = np.float32([1, 1, d.pick([0.5, 1.5, 2, 4]), d.pick([0.75, 1, 2])])
    transformation = d.pick(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
    mode = d.pick(["linear", "cubic", *["nearest"] * (transformation == "asymmetric")])
    return Node("Resize", [x, None, scales], {"mode": mode, "coordinate_transformation_mode": transformation})


def recurrence(d):
    op_type, gates = d.pick([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    direction, count = d.pick([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
    steps, batch, width, hidden = d.integer(1, 4), d.integer(1, 3), d.integer(1, 5), d.pick([1, 3, 33])
    shapes = (steps, batch, width), (count, gates * hidden, width), (count, gates * hidden, hidden)
    inputs = [d.array(shape, FLOATS[0]) / 8 for shape in (*shapes, (count, 2 * gates * hidden))]
    lengths = np.int32([d.integer(1, steps) for _ in range(batch)])
    return Node(op_type, [*inputs, lengths][: d.integer(3, 5)], {"direction": direction, "hidden_size": hidden}, 2)


def quantization(d):
    shape, code = d.shape(1, empty=False), d.pick([np.dtype(np.int8), np.dtype(np.uint8)])
    axis = d.axis(shape)
    parameters = d.pick([(), (shape[axis],)])
    scale, zero = np.asarray(abs(d.array(parameters, FLOATS[0])) / 4 + np.float32(0.125)), d.array(parameters, code)
    a, b = d.array((3, d.pick([1, 5, 40])), np.dtype(np.uint8)), d.array((), code)
    return d.pick(
        [
            Node("QuantizeLinear", [d.array(shape, FLOATS[0]) * 9, scale, zero], {"axis": axis}),
            Node("DequantizeLinear", [d.array(shape, code), scale, zero], {"axis": axis}),
            Node("MatMulInteger", [a, d.array((a.shape[1], 19), code), d.array((), a.dtype), b]),
        ]
    )


FAMILIES = (unary, binary, cast, layout, indexing, selection, reduction, normalization, matrices, windows)
FAMILIES += (resampling, recurrence, quantization)


def nodes(family):
    return st.randoms(use_true_random=True).map(lambda random: family(Drawing(random)))
