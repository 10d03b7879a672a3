"""Tables of one-node cases. A case gives its outputs, or its error, or else must agree with onnxruntime."""

import zlib
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnx_gpu.errors import OnnxGpuError
from tests.support import BFLOAT16, assert_same, node_model, on_both_providers, open_session, run_onnxruntime

NAN, INF = float("nan"), float("inf")
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
HALF_TYPES = (np.dtype(np.float16), BFLOAT16)


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def strings(*values):
    return np.array(values, object)


@dataclass(frozen=True)
class NodeCase:
    op_type: str
    inputs: list
    details: dict[str, Any]
    want: list | None
    error: str | None
    raises: type[Exception]
    atol: float

    def __str__(self):
        inputs = ["none" if each is None else f"{each.dtype}{list(each.shape)}" for each in self.inputs]
        details = [f"{name}={value}" for name, value in self.details.items()]
        return "-".join([self.op_type, *inputs, *details]).replace(" ", "")

    def check(self, provider):
        # Half of the cases declare no sizes, since a provider may compile those differently.
        is_dynamic = bool(zlib.crc32(str(self).encode()) % 2)
        model, feed = node_model(self.op_type, self.inputs, dynamic=is_dynamic, **self.details)
        for array in feed.values():
            array.flags.writeable = False
        if self.error:
            with pytest.raises(self.raises, match=self.error) as caught:
                open_session(model, provider, optimize=False).run(None, feed)
            assert f"node 'tested' ({self.op_type})" in str(caught.value)
            return
        results = open_session(model, provider, optimize=False).run(None, feed)
        for result, wanted in zip(results, self.want or self._by_onnxruntime(), strict=True):
            assert_same(result, wanted, rtol=_rtol(result), atol=self.atol)

    def _by_onnxruntime(self):
        """16-bit floats compute in float32 and round once, so that is how onnxruntime is asked."""
        half = next((each.dtype for each in self.inputs if each is not None and each.dtype in HALF_TYPES), None)
        inputs = [
            each.astype(np.float32) if each is not None and each.dtype in HALF_TYPES else each for each in self.inputs
        ]
        results = run_onnxruntime(*node_model(self.op_type, inputs, **self.details))
        return [each.astype(half) if half is not None and each.dtype == np.float32 else each for each in results]


def _rtol(result):
    """One unit in the last place for a 16-bit float, since float32 results on both sides of a tie are as good."""
    dtype = getattr(result, "dtype", np.dtype(object))
    return float(ml_dtypes.finfo(dtype).eps) if dtype in HALF_TYPES else 1e-12 if dtype == np.float64 else 1e-5


def case(op_type, *inputs, want=None, error=None, raises=OnnxGpuError, atol=1e-6, **details):
    """`want` is the output, or a tuple of them. `details` are attributes, and other keywords of `node_model`."""
    if want is not None:
        want = list(want) if isinstance(want, tuple) else [want]
        if len(want) > 1:
            details["outputs"] = len(want)
    arrays = [None if each is None else np.array(each) for each in inputs]
    return NodeCase(op_type, arrays, details, want, error, raises, atol)


def cases(*table):
    """Parametrises a test by `node`, one of the table's cases, and by `provider`."""
    too_new = pytest.mark.skip(reason="the installed onnx does not know this opset")
    parameters = [
        pytest.param(
            each, id=str(each), marks=[too_new] if each.details.get("opset", 0) > onnx.defs.onnx_opset_version() else []
        )
        for each in table
    ]
    return lambda test: on_both_providers(pytest.mark.parametrize("node", parameters)(test))
