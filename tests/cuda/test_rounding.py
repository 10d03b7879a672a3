"""One value has one rounding, in whichever kernels it is computed."""

import numpy as np
import pytest

from onnx_gpu.device import nvrtc
from onnx_gpu.providers.cuda.codegen.kernel_text import KernelText
from onnx_gpu.providers.cuda.kernel_cache import compile_options
from tests.support import BFLOAT16, CUDA, assert_same, on_both_providers, open_session, parse_model, random_array

TYPES = {"float": np.dtype(np.float32), "double": np.dtype(np.float64), "float16": np.dtype(np.float16)}
TYPES["bfloat16"] = BFLOAT16

SCALINGS = {
    "product": "s = Mul(x, k)",
    "square": "s = Pow(x, two)",
    "multiply_add": "p = Mul(x, k)  s = Add(p, third)",
    "two_products": "p = Mul(x, k)  q = Mul(x, x)  s = Add(p, q)",
    "activation": "p = Mul(x, k)  s = Gelu(p)",
    "less_a_mean": "m = ReduceMean(x, last)  s = Sub(x, m)",
    "norm": "s = LayerNormalization(x, k)",
}


def model_of(lines, type_name="float", outputs="y"):
    numbers = {"k": [1 / 255], "third": 1 / 3, "two": 2, "tenth": 0.1}
    declared = ", ".join(f"{type_name}[?, ?, ?] {name}" for name in outputs.split())
    return parse_model(
        f"g ({type_name}[b, h, w] x) => ({declared}) {{ {lines} }}",
        opset=22,
        **{name: np.asarray(number).astype(TYPES[type_name]) for name, number in numbers.items()},
        image=np.int64([1, 2]),
        last=np.int64([2]),
    )


def images(shape, type_name="float"):
    return np.random.default_rng(0).uniform(10, 255, shape).astype(TYPES[type_name])


@on_both_providers
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("type_name", ["float", "float16"])
@pytest.mark.parametrize("shape", [(16, 4, 8), (8, 130, 300)], ids=["in_registers", "in_several_kernels"])
def test_the_least_element_less_the_minimum_is_zero(provider, scaling, type_name, shape):
    model = model_of(f"{SCALINGS[scaling]}  n = Neg(s)  top = ReduceMax(n, image)  y = Add(s, top)", type_name)
    (got,) = open_session(model, provider).run(None, {"x": images(shape, type_name)})
    assert got.min(axis=(1, 2)).tolist() == [0] * shape[0]


@on_both_providers
@pytest.mark.parametrize("type_name", TYPES)
def test_a_minimum_that_is_also_an_output(provider, type_name):
    model = model_of("s = Mul(x, k)  least = ReduceMin(s, image)  y = Sub(s, least)", type_name, "least y")
    _, got = open_session(model, provider).run(None, {"x": images((16, 64, 100), type_name)})
    assert got.astype(np.float64).min(axis=(1, 2)).tolist() == [0] * 16


@on_both_providers
@pytest.mark.parametrize("type_name", TYPES)
@pytest.mark.parametrize("step", ["Floor", "Ceil", "Round"])
def test_a_fraction_is_that_of_the_rounded_value(provider, type_name, step):
    x = np.arange(256).reshape(1, 1, -1).astype(TYPES[type_name])
    model = model_of(f"s = Mul(x, tenth)  whole = {step}(s)  y = Sub(s, whole)", type_name)
    s = x * np.asarray(0.1).astype(x.dtype)
    want = s - {"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint}[step](s)
    assert_same(open_session(model, provider).run(None, {"x": x}), [want], rtol=0, atol=0)


@on_both_providers
@pytest.mark.parametrize(("shape", "axis"), [((1, 4, 32000), 2), ((2, 6, 64), 1)])
def test_a_softmax_of_scaled_logits_that_are_all_masked(provider, shape, axis):
    x = np.full(shape, np.finfo(np.float32).min)
    (got,) = open_session(model_of(f"s = Mul(x, tenth)  y = Softmax<axis = {axis}>(s)"), provider).run(None, {"x": x})
    assert_same(got, np.full(shape, 1 / shape[axis], np.float32))


@on_both_providers
def test_a_shared_float16_that_overflows_keeps_its_size(provider):
    model = model_of("e = Exp(x)  total = ReduceSum(e, last)  y = Div(e, total)", "float16")
    x = np.float16([[[1, 12, 13, 3]]])
    want = np.exp(x.astype(np.float64) - 13)
    assert_same(open_session(model, provider).run(None, {"x": x}), [np.float16(want / want.sum())], rtol=2e-3)


@on_both_providers
def test_a_size_in_floats_is_the_same_as_a_shape_and_as_data(provider):
    model = parse_model(
        """g (float[n] x) => (filled, whole) {
            size = Shape(x)  real = Cast<to = 1>(size)  p = Mul(real, share)  s = Sub(p, seven)  whole = Floor(s)
            count = Cast<to = 7>(whole)  length = Add(count, two)  filled = ConstantOfShape(length)
        }""",
        share=np.float32(0.7),
        seven=np.float32(7),
        two=np.int64(2),
    )
    filled, whole = open_session(model, provider).run(None, {"x": np.zeros(10, np.float32)})
    assert (len(filled), whole.tolist()) == (2, [0])


@on_both_providers
@pytest.mark.parametrize("difference", ["y = Sub(p, q)", "n = Neg(q)  y = Add(p, n)"])
def test_equal_products_have_no_difference(provider, difference):
    model = model_of(f"least = ReduceMin(x, image)  p = Mul(x, k)  q = Mul(least, k)  {difference}")
    (got,) = open_session(model, provider).run(None, {"x": images((16, 4, 8))})
    assert got.min(axis=(1, 2)).tolist() == [0] * 16


@pytest.mark.cuda
def test_a_sum_is_computed_by_one_kernel():
    """The kernel that also reads bytes gives each thread more elements, and would add them in another order."""
    model = parse_model(
        """g (float[8, 768] x, bool[8, 768] kept) => (float[8, 768] y, float[8, 768] z) {
            total = ReduceSum(x, last)  y = Sub(x, total)  s = Sub(total, x)  z = Where(kept, s, x)
        }""",
        last=np.int64([1]),
    )
    y, z = open_session(model, CUDA).run(None, {"x": random_array((8, 768)), "kept": np.ones((8, 768), bool)})
    assert_same(z, -y, rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize(("outputs", "launches"), [("y", 1), ("y, z", 2)])
def test_a_sum_whose_rows_are_gathered_is_stored_only_for_another_reader(outputs, launches):
    model = parse_model(
        f"""g (float[8, 768] x, int64[8] rows) => ({outputs}) {{
            total = ReduceSum(x, last)  s = Sub(x, total)  y = Gather(s, rows)  z = Neg(total)
        }}""",
        last=np.int64([1]),
    )
    feed = {"x": random_array((8, 768)), "rows": np.arange(8) // 2}
    assert len(open_session(model, CUDA).explain(feed)["parts"][0]["launches"]) == launches


@pytest.mark.cuda
def test_a_16_bit_value_keeps_its_extra_bits_when_it_is_stored_later():
    """The first kernel computes `gain` on its way, and the second broadcasts it widely enough to store it."""
    model = parse_model(
        """g (float16[64] x, float16[2, 1] shift, float16[4, 1, 1] ones) => (float16[1, 64] y, float16[4, 2, 64] z) {
            t = Tanh(x)  gain = Exp(t)  s = Sub(gain, shift)  y = ReduceMax(s, first)  z = Mul(s, ones)
        }""",
        first=np.int64([0]),
    )
    feed = {
        "x": random_array((64,), np.float16),
        "shift": np.float16([[1], [2]]),
        "ones": np.ones((4, 1, 1), np.float16),
    }
    y, z = open_session(model, CUDA).run(None, feed)
    assert_same(z[0, :1], y, rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("lines", "fuses"),
    [
        ("p = Mul(x, tenth)  y = Add(p, third)", True),
        ("p = Mul(x, tenth)  y = Sub(third, p)", True),
        ("p = Mul(x, tenth)  t = Transpose(p)  y = Sub(t, third)", True),
        ("p = Mul(x, tenth)  s = Add(p, third)  f = Floor(s)  y = Sub(s, f)", True),
        ("p = Pow(x, two)  y = ReduceSum(p, last)", True),
        ("y = HardSigmoid(x)", True),
        ("p = Mul(x, tenth)  s = Add(p, third)  y = Max(s, p)", False),
    ],
)
def test_a_product_with_one_reader_is_fused(monkeypatch, lines, fuses):
    kernels, finish = [], KernelText.finish
    monkeypatch.setattr(KernelText, "finish", lambda *arguments: kernels.append(finish(*arguments)) or kernels[-1])
    open_session(model_of(lines), CUDA).run(None, {"x": images((2, 4, 8))})
    variants = [nvrtc.compile_ptx(kernel.source.text, compile_options(90)) for kernel in kernels]
    assert {"fma.rn.f32" in ptx for ptx in variants} == {fuses}


@on_both_providers
def test_the_pieces_of_a_split_see_one_value(provider):
    model = parse_model(
        """g (float16[256] x) => (float16[256] y) {
            s = Mul(x, tenth)  t = Tile(s, twice)  a, b = Split<num_outputs = 2>(t)  whole = Floor(a)  y = Sub(b, whole)
        }""",
        tenth=np.float16(0.1),
        twice=np.int64([2]),
    )
    x = np.arange(256, dtype=np.float16)
    s = x * np.float16(0.1)
    assert_same(open_session(model, provider).run(None, {"x": x}), [s - np.floor(s)], rtol=0, atol=0)
