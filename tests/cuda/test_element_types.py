"""The types of a byte or less, and complex numbers, bit for bit against the CPU provider."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

from onnx_gpu.device import nvrtc
from onnx_gpu.errors import OnnxGpuError
from tests.support import BFLOAT16, CPU, CUDA, open_session, parse_model, random_array, run_node

pytestmark = pytest.mark.cuda

OPSET = min(onnx.defs.onnx_opset_version(), 28)
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
FLOAT6 = ["float6_e2m3fn", "float6_e3m2fn"] * all(
    hasattr(types, "FLOAT6E2M3") for types in (onnx.TensorProto, ir.DataType)
)
SMALL = [np.dtype(name) for name in (*FLOAT8, *FLOAT6, "float4_e2m1fn", "int4", "uint4", "int2", "uint2")]
COMPLEX = [np.dtype(np.complex64), np.dtype(np.complex128)]


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def every_pattern(dtype):
    width = (ml_dtypes.finfo if "float" in dtype.name else ml_dtypes.iinfo)(dtype).bits
    return np.arange(1 << width).astype(f"u{dtype.itemsize}").view(dtype)


def assert_same_bits(got, want, *, any_nan=False):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if any_nan and "float" in want.dtype.name:
        is_nan = np.isnan(want)
        np.testing.assert_array_equal(np.isnan(got), is_nan)
        got, want = got[~is_nan], want[~is_nan]
    np.testing.assert_array_equal(np.ravel(got).view(np.uint8), np.ravel(want).view(np.uint8))


def check_node(op_type, inputs, *, any_nan=False, **details):
    got, want = (run_node(provider, op_type, inputs, opset=OPSET, **details) for provider in (CUDA, CPU))
    assert_same_bits(got[0], want[0], any_nan=any_nan)


def around_every_tie(source):
    """Every bfloat16 has 8 significant bits, so the ties of all smaller floats are among them."""
    with np.errstate(invalid="ignore"):
        x = every_pattern(BFLOAT16).astype(source)
        return np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])


@pytest.mark.parametrize("dtype", SMALL, ids=str)
def test_every_pattern_widens(dtype):
    check_node("Cast", [every_pattern(dtype)], to=code_of(np.float32), any_nan=True)


@pytest.mark.parametrize("source", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        *((dtype, {}) for dtype in SMALL),
        *((name, {"saturate": 0}) for name in FLOAT8),
        *(("float8_e8m0fnu", {"round_mode": mode}) for mode in ("down", "nearest")),
    ],
    ids=str,
)
def test_rounding_at_and_beside_every_tie(dtype, attributes, source):
    check_node("Cast", [around_every_tie(source)], to=code_of(dtype), any_nan=True, **attributes)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", SMALL, ids=str)
@pytest.mark.parametrize("other", [np.bool_, np.int64, np.uint8, np.float16, ml_dtypes.int4, ml_dtypes.float8_e5m2])
def test_casts_to_and_from_other_types(dtype, other):
    check_node("Cast", [every_pattern(dtype)], to=code_of(other), any_nan=True)
    numbers = np.array([*range(-500, 500), 2**40 + 1, -(2**62), 57344, 61440])
    given = numbers.astype(other) if other in (np.bool_, np.int64) else every_pattern(np.dtype(other))
    check_node("Cast", [given], to=code_of(dtype), any_nan=True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(1.0625 + 1e-12, "float8_e4m3fn"), (1e-60, "float8_e8m0fnu"), (-300.5, "int4"), (np.int64(-7), "uint2")],
)
def test_a_constant_is_cast_as_the_device_would(value, dtype):
    check_node("Cast", [np.asarray(value)], to=code_of(dtype), constant=[0])


@pytest.mark.parametrize("dtype", [*(each for each in SMALL if each.name not in FLOAT6), *COMPLEX], ids=str)
def test_moving_elements_changes_no_bit(dtype):
    x = random_array((4, 16), f"f{dtype.itemsize // 2}").view(dtype) if dtype.kind == "c" else every_pattern(dtype)
    x = x.reshape(2, -1)
    check_node("Transpose", [x])
    check_node("Pad", [x, [1, 0, 0, 3], x[0, 1]], constant=[1, 2])


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("uint16", "float16"),
        ("bfloat16", "int16"),
        ("float8_e5m2", "float8_e4m3fnuz"),
        ("uint8", "float8_e8m0fnu"),
        ("float4_e2m1fn", "int4"),
        ("int2", "uint2"),
        ("int8", "bool"),
    ],
)
def test_bit_cast_keeps_every_pattern(source, target):
    check_node("BitCast", [every_pattern(np.dtype(source))], to=code_of(target))


def test_bit_cast_of_complex_numbers():
    check_node("BitCast", [random_array((3, 2)).view(np.complex64)], to=code_of(np.uint64))
    check_node("BitCast", [random_array((3,), np.float64)], to=code_of(np.complex64))


def test_complex_arithmetic_is_left_to_the_cpu():
    with pytest.raises(OnnxGpuError, match="only moves complex"):
        run_node(CUDA, "NonZero", [np.complex64([1j, 0])])


def test_a_cast_in_the_middle_of_a_kernel_rounds():
    model = parse_model("g (float[5] x) => (float[5] y) { small = Cast <to=17> (x)  y = Cast <to=1> (small) }")
    (y,) = open_session(model, CUDA).run(None, {"x": np.float32([1.06, 1.07, 1e4, -1e-4, 17])})
    assert y.tolist() == [1, 1.125, 448, 0, 16]


def test_only_kernels_that_name_a_rare_type_compile_its_header(monkeypatch, tmp_path):
    texts, compile_program = [], nvrtc._compile
    monkeypatch.setenv("ONNX_GPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(nvrtc, "_compile", lambda text, *rest: texts.append(text) or compile_program(text, *rest))
    for dtype in (np.float16, ml_dtypes.int4):
        run_node(CUDA, "Cast", [random_array((1237,))], to=code_of(dtype))
    assert ["struct SmallFloat" in text for text in texts] == [False, True]
