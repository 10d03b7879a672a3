import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from onnx_gpu import errors
from onnx_gpu.operators.gguf import FORMATS
from tests.operators.onnxruntime_oracle import arrays, assert_like_onnxruntime, random_codes
from tests.support import assert_same, node_model, on_both_providers, open_session, random_array, run_node

pytestmark = on_both_providers

needs_opset_29 = pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="this onnx has no opset 29")

GRAINS = [((), {}), ((5,), {"axis": -2}), ((2, 3, 3), {"axis": 1, "block_size": 2})]


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
@pytest.mark.parametrize(("shape", "attributes"), GRAINS)
def test_quantize_and_dequantize(provider, dtype, shape, attributes):
    parameters = [np.abs(random_array(shape)) / 100, random_codes(shape, dtype)]
    assert_like_onnxruntime(provider, "QuantizeLinear", [random_array((2, 5, 3)), *parameters], **attributes)
    assert_like_onnxruntime(provider, "DequantizeLinear", [random_codes((2, 5, 3), dtype), *parameters], **attributes)


@pytest.mark.parametrize(
    ("dtype", "want"),
    [
        (np.int8, [1, 3, 3, -1, 127, -128]),
        (ml_dtypes.int4, [1, 3, 3, -1, 7, -8]),
        (ml_dtypes.uint2, [1, 3, 3, 0, 3, 0]),
        (ml_dtypes.float4_e2m1fn, [1.5, 2, 4, -0.5, 6, -6]),
        (ml_dtypes.float8_e4m3fn, [1.5, 2.5, 3.5, -0.5, 448, -448]),
    ],
)
def test_ties_go_to_even_before_the_zero_point_and_large_values_saturate(provider, dtype, want):
    inputs = [*arrays(np.float32, [1, 3, 5, -3, 1e12, -np.inf], 2), np.array(1, dtype)]
    assert_same(run_node(provider, "QuantizeLinear", inputs, opset=25), [np.array(want, dtype)])


@pytest.mark.parametrize(("precision", "want"), [(0, 10000), (1, 10002)])
def test_the_division_has_the_scales_precision_unless_told_otherwise(provider, precision, want):
    inputs = [*arrays(np.float16, [1000], 0.1), np.int16(0)]
    assert_same(run_node(provider, "QuantizeLinear", inputs, opset=23, precision=precision), arrays(np.int16, [want]))


def test_a_scale_of_the_wrong_length(provider):
    with pytest.raises(errors.Fail, match=r"one element or shape \[3\]"):
        run_node(provider, "QuantizeLinear", [random_array((2, 3)), np.ones(2, np.float32)])


@pytest.mark.parametrize("x", [random_array((3, 7)), np.abs(random_array((5,))), np.zeros(3, np.float32)])
def test_dynamic_quantize_linear(provider, x):
    assert_like_onnxruntime(provider, "DynamicQuantizeLinear", [x], outputs=3)


@pytest.mark.parametrize(
    ("left", "right"), [((2, 3, 700), (700, 4)), ((2, 1, 3, 5), (3, 5, 4)), ((5,), (5, 4)), ((3, 0), (0, 4))]
)
def test_integer_products_are_exact(provider, left, right):
    a, b, b_zero = random_codes(left, np.uint8) | 192, random_codes(right, np.int8) | 96, random_codes((4,), np.int8)
    want = (a.astype(np.int32) - 3) @ (b.astype(np.int32) - b_zero)
    assert_same(run_node(provider, "MatMulInteger", [a, b, np.uint8(3), b_zero]), [want])


def test_sums_beyond_float32s_integers(provider):
    a, b = np.full((1, 1001), 255, np.uint8), np.full((1001, 1), 255, np.uint8)
    assert_same(run_node(provider, "MatMulInteger", [a, b]), arrays(np.int32, [[255 * 255 * 1001]]))
    assert_same(run_node(provider, "ConvInteger", [a[..., None], b[None]]), arrays(np.int32, [[[255 * 255 * 1001]]]))


def test_a_zero_point_for_each_row(provider):
    a, b, a_zero = random_codes((3, 3), np.int8), random_codes((3, 2), np.int8), random_codes((3,), np.int8)
    assert_same(run_node(provider, "MatMulInteger", [a, b, a_zero]), [(a.astype(np.int32) - a_zero[:, None]) @ b])


def test_weights_that_are_fed_are_not_remembered(provider):
    a, b = random_codes((2, 3), np.uint8), random_codes((3, 2), np.uint8)
    model, feed = node_model("MatMulInteger", [a, b])
    session = open_session(model, provider)
    session.run(None, feed)
    assert_same(session.run(None, feed | {"in1": ~b}), [a.astype(np.int32) @ ~b])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_qlinear_matmul_with_a_scale_for_each_column(provider, dtype):
    a = [random_codes((2, 3, 6), dtype), np.float32(0.03), dtype(7)]
    b = [random_codes((6, 4), dtype), np.abs(random_array((4,))) / 50, random_codes((4,), dtype)]
    assert_like_onnxruntime(provider, "QLinearMatMul", [*a, *b, np.float32(0.2), dtype(100)])


def test_quantised_convolutions_pad_with_the_zero_point(provider):
    x, w = random_codes((2, 4, 5, 5), np.uint8), random_codes((6, 2, 3, 3), np.uint8)
    window = {"group": 2, "pads": [1, 2, 0, 1], "strides": [2, 1]}
    assert_like_onnxruntime(provider, "ConvInteger", [x, w, np.uint8(90), np.uint8(130)], **window)
    inputs = [x, np.float32(0.02), np.uint8(90), w, np.abs(random_array((6,))) / 50, np.full(6, 130, np.uint8)]
    bias = random_codes((6,), np.int16).astype(np.int32)
    assert_like_onnxruntime(provider, "QLinearConv", [*inputs, np.float32(0.3), np.uint8(120), bias], **window)


@needs_opset_29
@pytest.mark.parametrize("word", [np.uint8, np.uint32])
@pytest.mark.parametrize(("radix", "group_size", "width"), [(8, 1, 3), (3, 5, 8), (11, 18, 63)])
def test_pack_and_unpack(provider, word, radix, group_size, width):
    codes, word_bits = random_codes((23, 2), np.uint8) % radix, np.iinfo(word).bits
    streams = [
        sum(code * radix ** (at % group_size) << (at // group_size * width) for at, code in enumerate(column))
        for column in codes.T.tolist()
    ]
    starts = range(0, -(-23 // group_size) * width, word_bits)
    packed = np.array([[(stream >> start) % 2**word_bits for stream in streams] for start in starts], word)
    layout = {"opset": 29, "axis": 0} | ({"bits": 3} if group_size == 1 else {"radix": radix, "group_size": group_size})
    output_type = onnx.helper.np_dtype_to_tensor_dtype(packed.dtype)
    assert_same(run_node(provider, "Pack", [codes], output_type=output_type, **layout), [packed])
    assert_same(run_node(provider, "Unpack", [packed, 23], **layout), [codes])


@needs_opset_29
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random bytes make some scales NaN, which the reference reports
@pytest.mark.parametrize("name", FORMATS)
def test_every_gguf_format(provider, name):
    _, elements, size = FORMATS[name]
    payload = random_codes((8 * size,), np.uint8)
    model, feed = node_model("DequantizePacked", [payload], opset=29, format=name, shape=[4, 2 * elements])
    assert_same(
        open_session(model, provider).run(None, feed), ReferenceEvaluator(model).run(None, feed), rtol=0, atol=0
    )
