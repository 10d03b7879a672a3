"""A detector with the structure of YOLOv8, and what onnxruntime's quantiser makes of a model."""

import itertools

import numpy as np
import onnx
import pytest

from tests.support import parse_model, random_array

_BINS, _CLASSES = 16, 20


class _Layers:
    """Each method adds nodes, and returns the name of their result."""

    def __init__(self):
        self.lines, self.constants, self.channels = [], {}, {"image": 3}
        self._numbers = itertools.count()

    def node(self, operator, *inputs, channels=None):
        name = f"v{next(self._numbers)}"
        self.lines.append(f"{name} = {operator} ({', '.join(inputs)})")
        self.channels[name] = channels or self.channels[inputs[0]]
        return name

    def constant(self, array):
        name = f"c{next(self._numbers)}"
        self.constants[name] = array
        return name

    def linear(self, x, channels, size=1, stride=1):
        shape, seed = (channels, self.channels[x], size, size), len(self.constants)
        w = self.constant(random_array(shape, seed=seed) * np.float32(1.6 / np.sqrt(np.prod(shape[1:]))))
        bias = self.constant(random_array((channels,), seed=seed) / 8)
        return self.node(f"Conv <pads = {[size // 2] * 4}, strides = {[stride] * 2}>", x, w, bias, channels=channels)

    def conv(self, *arguments):
        total = self.linear(*arguments)
        return self.node("Mul", total, self.node("Sigmoid", total))

    def concat(self, *parts, axis=1):
        return self.node(f"Concat <axis = {axis}>", *parts, channels=sum(self.channels[part] for part in parts))

    def halves(self, x):
        parts = [f"{x}_low", f"{x}_high"]
        self.lines.append(f"{', '.join(parts)} = Split <axis = 1, num_outputs = 2> ({x})")
        self.channels |= dict.fromkeys(parts, self.channels[x] // 2)
        return parts

    def stage(self, x, channels, depth=1, has_shortcuts=False):
        parts = self.halves(self.conv(x, channels))
        for _ in range(depth):
            inner = self.conv(self.conv(parts[-1], channels // 2, 3), channels // 2, 3)
            parts.append(self.node("Add", parts[-1], inner) if has_shortcuts else inner)
        return self.conv(self.concat(*parts), channels)

    def pyramid(self, x):
        parts = [self.conv(x, self.channels[x] // 2)]
        for _ in range(3):
            parts.append(self.node("MaxPool <kernel_shape = [5, 5], pads = [2, 2, 2, 2]>", parts[-1]))
        return self.conv(self.concat(*parts), self.channels[x])

    def doubled(self, x):
        resize = 'Resize <mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">'
        return self.node(resize, x, "", self.constant(np.float32([1, 1, 2, 2])))

    def head(self, x, width):
        branches = [self.linear(self.conv(self.conv(x, width, 3), width, 3), count) for count in (4 * _BINS, _CLASSES)]
        return self.node("Reshape", self.concat(*branches), self.constant([0, 4 * _BINS + _CLASSES, -1]))


def detector(width, shape):
    """With a `width` of 16, its layers are those of YOLOv8n. An axis of `shape` is a number or a name."""
    layers, levels = _Layers(), []
    x = layers.conv("image", width, 3, 2)
    for factor, depth in (2, 1), (4, 2), (8, 2), (16, 1):
        x = layers.stage(layers.conv(x, factor * width, 3, 2), factor * width, depth, has_shortcuts=True)
        levels.append(x)
    top = layers.pyramid(x)
    middle = layers.stage(layers.concat(layers.doubled(top), levels[2]), 8 * width)
    scales = [layers.stage(layers.concat(layers.doubled(middle), levels[1]), 4 * width)]
    for other in middle, top:
        smaller = layers.conv(scales[-1], layers.channels[scales[-1]], 3, 2)
        scales.append(layers.stage(layers.concat(smaller, other), layers.channels[other]))
    found = layers.concat(*(layers.head(each, 4 * width) for each in scales), axis=2)
    return parse_model(
        f"""detector (float[{", ".join(map(str, shape))}] image) => (float[?, 4, ?] boxes, float[?, ?, ?] scores) {{
            {"  ".join(layers.lines)}
            sides, classes = Split <axis = 1> ({found}, kinds)  scores = Sigmoid (classes)
            by_side = Reshape (sides, side_shape)  by_bin = Transpose <perm = [0, 2, 1, 3]> (by_side)
            shares = Softmax <axis = 1> (by_bin)  means = Conv (shares, bins)  boxes = Reshape (means, box_shape) }}""",
        opset=19,
        kinds=[4 * _BINS, _CLASSES],
        side_shape=[0, 4, _BINS, -1],
        box_shape=[0, 4, -1],
        bins=np.arange(_BINS, dtype=np.float32).reshape(1, _BINS, 1, 1),
        **layers.constants,
    )


def quantized(model, feed, folder, form, codes="QUInt8", per_channel=False):
    """`form` is QDQ or QOperator, and `codes` the type of the activations. It is calibrated on `feed`."""
    tools = pytest.importorskip("onnxruntime.quantization")

    class Reader(tools.CalibrationDataReader):
        feeds = iter([feed])

        def get_next(self):
            return next(self.feeds, None)

    onnx.save(model, folder / "float.onnx")
    tools.quantize_static(
        folder / "float.onnx",
        folder / "quantized.onnx",
        Reader(),
        tools.QuantFormat[form],
        per_channel=per_channel,
        activation_type=tools.QuantType[codes],
    )
    return onnx.load(folder / "quantized.onnx")
