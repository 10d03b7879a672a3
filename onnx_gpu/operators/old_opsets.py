"""Restates nodes of old opsets in the newest form of their operator, so that providers implement only that one.

Mostly an attribute has since become an input. Where the arithmetic itself changed, as Softmax's did in opset 13,
a provider registers a function for each range of opsets instead.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu.ir.structure import new_constant
from onnx_gpu.ir.types import type_of
from onnx_gpu.operators.attributes import decode_attributes

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")

# The input that each former attribute became.
_MOVED_TO_INPUT: dict[str, dict[str, int]] = {
    "Clip": {"min": 1, "max": 2},
    "DFT": {"axis": 2},
    "Dropout": {"ratio": 1},
    "Pad": {"paddings": 1, "pads": 1, "value": 2},
    "Reshape": {"shape": 1},
    "Slice": {"starts": 1, "ends": 2, "axes": 3},
    "Split": {"split": 1},
    "Squeeze": {"axes": 1},
    "TopK": {"k": 1},
    "Unsqueeze": {"axes": 1},
    "Upsample": {"scales": 1},
    **{f"Reduce{kind}": {"axes": 1} for kind in _REDUCTIONS},
}

RENAMED = {"Upsample": "Resize", "Scatter": "ScatterElements"}

# Hints to old runtimes that never changed a result.
_OBSOLETE = ("consumed_inputs", "broadcast", "output_sequence")


@dataclass
class Call:
    op_type: str
    inputs: list[ir.Value | None]
    attributes: dict[str, Any]


def newest_form(node: ir.Node) -> Call:
    call = Call(node.op_type, list(node.inputs), decode_attributes(node))
    if node.domain != "":
        return call
    opset = node.version or 0
    if node.op_type == "Upsample" and opset < 7:
        call.attributes["scales"] = 1.0, 1.0, call.attributes.pop("height_scale"), call.attributes.pop("width_scale")
    _move_attributes_to_inputs(call)
    if opset < 7 and "broadcast" in call.attributes and not call.attributes["broadcast"]:
        call.attributes.pop("axis", None)
    for name in _OBSOLETE:
        call.attributes.pop(name, None)
    match node.op_type:
        case "Upsample" | "Resize" if opset < 11:
            _restate_early_resize(call)
        case "Resize" if not call.attributes["nearest_mode"]:
            call.attributes["nearest_mode"] = "simple"  # as in onnxruntime
        case "RoiAlign":
            call.attributes["mode"] = call.attributes["mode"].lower()  # as in onnxruntime
        case "Cast" if isinstance(call.attributes.get("to"), str):
            call.attributes["to"] = int(ir.DataType[call.attributes["to"]])
        case "Concat":
            call.attributes.setdefault("axis", 1)
        case "Dropout":
            call.attributes.pop("is_test", None)
        case "BatchNormalization" if opset < 14:
            call.attributes.pop("is_test", None)
            call.attributes["training_mode"] = int(sum(bool(value.name) for value in node.outputs) > 1)
    return call


def _move_attributes_to_inputs(call: Call) -> None:
    for name, position in _MOVED_TO_INPUT.get(call.op_type, {}).items():
        if name in call.attributes:
            call.inputs += [None] * (position + 1 - len(call.inputs))
            call.inputs[position] = new_constant(name, _as_input(call, name, call.attributes.pop(name)))


def _as_input(call: Call, name: str, value: Any) -> NDArray[Any]:
    if name in ("min", "max", "value") and call.inputs[0] is not None:
        with np.errstate(over="ignore"):  # Clip's default bounds are float32's, which become infinite in float16
            return np.array(value, np.float32).astype(type_of(call.inputs[0]).leaf_dtype)
    if name in ("ratio", "scales"):
        return np.array(value, np.float32)
    return np.array([value] if name == "k" else value, np.int64)


def _restate_early_resize(call: Call) -> None:
    call.inputs.insert(1, None)  # roi
    call.attributes["mode"] = call.attributes["mode"].replace("bilinear", "linear")
    # "simple" is no mode of ONNX's: it rounds down when enlarging and up when shrinking, as onnxruntime does here.
    call.attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "simple"}
