"""A model with inputs and their right outputs, and how a provider is held to it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support import BFLOAT16, assert_same

# ONNX's own runner allows bfloat16 results this much, whatever the case says: its default is below one unit.
_BFLOAT16_RTOL = 2**-6


class Mismatch(AssertionError):
    """Every output has the right kind, type and shape, but some numbers are wrong."""

    def __init__(self, count: int, largest_error: float):
        super().__init__(f"{count} values are wrong, by up to {largest_error:.3g}")
        self.count, self.largest_error = count, largest_error


@dataclass(frozen=True)
class Case:
    """`data_sets` holds (inputs, outputs) pairs, both by position."""

    model: bytes
    data_sets: list[tuple[list, list]]
    rtol: float
    atol: float

    def check(self, session, *, bfloat16_allowance=False):
        """The data sets run in order on one session, so state that a run leaves behind shows in the next."""
        assert self.data_sets
        names = [argument.name for argument in session.get_inputs()]
        errors, first_failure = [], None
        for inputs, outputs in self.data_sets:
            results = session.run(None, dict(zip(names, map(_read_only, inputs), strict=True)))
            for result, wanted in zip(results, outputs, strict=True):
                is_allowed_more = bfloat16_allowance and getattr(wanted, "dtype", object) == BFLOAT16
                rtol = max(self.rtol, _BFLOAT16_RTOL) if is_allowed_more else self.rtol
                try:
                    assert_same(result, wanted, rtol=rtol, atol=self.atol)
                except AssertionError as failure:
                    if not (wrong := _errors_of_wrong_values(result, wanted, rtol, self.atol)):
                        raise
                    errors, first_failure = errors + wrong, first_failure or failure
        if errors:
            raise Mismatch(len(errors), max(errors)) from first_failure


def read_case(folder: Path, rtol: float, atol: float) -> Case:
    """From ONNX's layout: model.onnx, and test_data_set_N/ with input_N.pb and output_N.pb."""
    model = onnx.load(folder / "model.onnx")
    data_sets = [
        (_read_values(each, "input", required_inputs(model)), _read_values(each, "output", model.graph.output))
        for each in sorted(folder.glob("test_data_set_*"), key=lambda path: int(path.name.rpartition("_")[2]))
    ]
    return Case(model.SerializeToString(), data_sets, rtol, atol)


def required_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    stored = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in stored]


def read_value(path: Path, value_type: onnx.TypeProto):
    content = path.read_bytes()
    if value_type.HasField("sequence_type"):
        return numpy_helper.to_list(onnx.SequenceProto.FromString(content))
    if value_type.HasField("optional_type"):
        return numpy_helper.to_optional(onnx.OptionalProto.FromString(content))
    return numpy_helper.to_array(onnx.TensorProto.FromString(content))


def _errors_of_wrong_values(got, want, rtol, atol) -> list[float]:
    """Empty unless both are tensors of real numbers, of one type and shape. A NaN is infinitely wrong."""
    if not (isinstance(got, np.ndarray) and isinstance(want, np.ndarray)):
        return []
    if (got.dtype, got.shape) != (want.dtype, want.shape) or want.dtype.kind in "OUc":
        return []
    mine, theirs = got.astype(np.float64), want.astype(np.float64)
    is_right = np.isclose(mine, theirs, rtol, atol, equal_nan=True) if "float" in want.dtype.name else got == want
    return np.nan_to_num(np.abs(mine[~is_right] - theirs[~is_right]), nan=np.inf, posinf=np.inf).tolist()


def _read_values(folder, role, declared):
    return [read_value(folder / f"{role}_{position}.pb", value.type) for position, value in enumerate(declared)]


def _read_only(value):
    """So that a provider that writes to an input fails, and spoils no later test."""
    if isinstance(value, list):
        return [_read_only(item) for item in value]
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value
