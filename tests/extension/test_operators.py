"""Custom operators: in numpy, as compositions, and as CUDA source."""

import itertools
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_gpu
from examples import custom_operators as example
from onnx_gpu import extension
from onnx_gpu.extension import CudaKernel, register_operator
from onnx_gpu.operators.attributes import _defaults
from onnx_gpu.operators.custom import CUSTOM_OPERATORS
from tests.support import BFLOAT16, CPU, CUDA, assert_same, node_model, on_both_providers, open_session, parse_model
from tests.support import random_array as rand

DOMAIN = "test"
X = rand((2, 3))
EACH_ELEMENT = "for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)"


@pytest.fixture(autouse=True)
def forget_operators():
    before = dict(CUSTOM_OPERATORS)
    yield
    CUSTOM_OPERATORS.clear()
    CUSTOM_OPERATORS.update(before)
    _defaults.cache_clear()


def register(function=np.negative, name="Op", domain=DOMAIN, **details):
    register_operator(domain, name, function, **{"inputs": [np.float32], "outputs": [np.float32]} | details)


def kernel(body="y[i] = -x[i];", parameters="const float* x, float* y, long long n", **details):
    source = f"__device__ void f({parameters}) {{\n  {EACH_ELEMENT} {{ {body} }}\n}}"
    return CudaKernel(source, **{"function": "f", "shapes": "[...] -> [...]"} | details)


def model_of(text, **constants):
    model = parse_model(text, **constants)
    model.opset_import.add(domain=DOMAIN, version=1)
    return model


def run(provider, inputs, name="Op", domain=DOMAIN, **details):
    model, feed = node_model(name, inputs, domain=domain, opset=1, **details)
    return open_session(model, provider, optimize=False).run(None, feed)


def test_the_public_names():
    assert extension.__all__ == [name for name in dir(extension) if not name.startswith("_")]


@pytest.mark.cuda
def test_the_example_runs(capsys):
    with pytest.warns(
        onnx_gpu.FallbackWarning, match="1 of .* nodes run on the CPU.*\n.*Median.*neither a composition"
    ):
        example.main()
    printed = capsys.readouterr().out
    got = np.array(re.findall(r"[\d.]+", printed.splitlines()[0]), float)
    x = np.arange(16).reshape(2, 8) ** 2 / 100
    np.testing.assert_allclose(got, np.median(5 * np.tanh((x[:, 2:] - x[:, :-2]) / 5), axis=1), rtol=1e-5)
    assert re.search(r"Difference_0 +CUDA", printed) and re.search(r"Median_2 +CPU", printed)


@pytest.mark.cuda
def test_the_manuals_examples_run():
    names = {}
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    with pytest.warns(onnx_gpu.FallbackWarning, match="Quantile"):
        for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            exec(code, names)


def test_a_model_loads_once_its_operator_is_registered():
    with pytest.raises(onnx_gpu.Fail, match="register_operator"):
        run(CPU, [X])
    register()
    assert_same(run(CPU, [X]), [-X])


def test_attributes_of_every_kind_and_any_name_arrive():
    seen = {}
    declared = {"node": int, "spare": 0.5, "s": "a", "ints": list[int], "fs": [1.5], "ss": list[str], "t": np.ndarray}
    register(lambda x, **attributes: seen.update(attributes) or x, attributes=declared)
    run(CPU, [X], node=3, ints=[1, 2], ss=["p"], t=onnx.numpy_helper.from_array(X))
    assert_same(seen.pop("t"), X)
    assert seen == {"node": 3, "spare": 0.5, "s": "a", "ints": (1, 2), "fs": (1.5,), "ss": ("p",)}


def test_strings_and_several_outputs():
    register(
        lambda x: (np.char.upper(x.astype(str)), np.int64(x.size)),
        inputs=[str],
        outputs=[str, "int64"],
        types={"T": [int]},
    )
    assert_same(run(CPU, [np.array(["a", "bé"], object)], outputs=2), [np.array(["A", "BÉ"]), np.int64(2)])


@pytest.mark.parametrize(
    ("details", "message"),
    [
        *(({"domain": domain}, "is reserved") for domain in ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")),
        ({"name": None}, "are strings"),
        ({"function": 3}, "must be callable"),
        ({"function": lambda x, y: x}, "cannot take 1 inputs"),
        ({"function": lambda x: x, "attributes": {"k": 1}}, "unexpected keyword argument 'k'"),
        ({"inputs": ["T"]}, "'T' is neither an element type"),
        ({"inputs": [None]}, "None is neither"),
        ({"inputs": ["datetime64[s]"]}, "neither an element type"),
        ({"inputs": np.float32}, "must be a list"),
        ({"outputs": []}, "needs an output"),
        ({"outputs": ["T"], "types": {"T": [np.float32]}}, "no input settles"),
        ({"types": {"T": np.float32}}, "list of element types"),
        *(({"attributes": {"k": bad}}, "must be one of the types") for bad in (dict, [], None, {"a": 1})),
        ({"composition": "f (x) => y"}, "text syntax"),
        ({"composition": "f (x) => (y) { y = Neg (x) }"}, "must import an opset"),
        ({"composition": "f (x, w) => (y) { y = Neg (x) }"}, "2 inputs and 1 outputs, but it has 1 and 1"),
        ({"composition": '<opset_import: ["" : 21]> f <k> (x) => (y) { y = Neg (x) }'}, "attribute 'k'"),
        ({"composition": "", "cuda": kernel()}, "either a composition or"),
        ({"cuda": "source"}, "must be a CudaKernel"),
        ({"cuda": kernel(function="f<1>")}, "plain name"),
        ({"cuda": kernel(threads=100)}, "multiple of 32"),
        ({"cuda": kernel("\n#include <cmath>\n")}, "cannot #include"),
        ({"cuda": kernel(), "function": lambda x, s: x, "attributes": {"s": "a"}}, "only int and float"),
        ({"cuda": kernel(shapes="[n]")}, "needs '->'"),
        ({"cuda": kernel(shapes="n -> n")}, "in brackets"),
        ({"cuda": kernel(shapes="[n -> [n]")}, "no list of shapes"),
        ({"cuda": kernel(shapes="[n] -> [m]")}, "cannot have 'm'"),
        ({"cuda": kernel(shapes="[n] -> [n / 2]")}, "cannot have 'n / 2'"),
        ({"cuda": kernel(shapes="[...] -> [2 * ...]")}, r"cannot have '\.\.\.'"),
        ({"cuda": kernel(shapes="[2 * n] -> [n]")}, "an input's axis is"),
        ({"cuda": kernel(shapes="[..., ...] -> []")}, "only once"),
        ({"cuda": kernel(shapes="[n], [n] -> [n]")}, "2 inputs and 1 outputs"),
    ],
)
def test_a_malformed_registration_registers_nothing(details, message):
    before = dict(CUSTOM_OPERATORS)
    with pytest.raises(onnx_gpu.InvalidArgument, match=message):
        register(**details)
    assert before == CUSTOM_OPERATORS


def test_a_duplicate_is_refused_and_the_first_stays():
    register()
    with pytest.raises(onnx_gpu.InvalidArgument, match="registered already"):
        register(np.abs)
    assert_same(run(CPU, [X]), [-X])


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([X.astype(np.int32)], {"k": 1}, r"input 0 cannot be tensor\(int32\)"),
        ([X, X], {"k": 1}, "has 2 inputs"),
        ([X], {}, "lacks the attribute 'k'"),
        ([X], {"k": 1.0}, "must be INT"),
    ],
)
def test_a_node_is_held_to_the_declaration(inputs, attributes, message):
    register(lambda x, k: x, attributes={"k": int})
    with pytest.raises(onnx_gpu.InvalidGraph, match=message):
        run(CPU, inputs, **attributes)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.astype(np.float64), "returned float64 for output 0, which is float32"),
        (lambda x: (x, x), "returned 2 values for 1 outputs"),
        (lambda x: None, "returned NoneType for output 0"),
        (lambda x: {}["key"], "raised KeyError: 'key'"),
        (lambda x: x.fill(0), "read-only"),
        (lambda x: x[0], r"returned the shape \[3\] for output 0"),
    ],
)
def test_a_faulty_function_is_blamed_by_its_node(function, message):
    register(function, cuda=kernel())
    with pytest.raises(onnx_gpu.Fail, match=rf"node 'tested' \(test.Op\) with input shapes \[2, 3\]: .*{message}"):
        run(CPU, [X])


def test_a_function_may_reuse_its_own_array():
    kept = np.empty_like(X)
    register(lambda x: np.add(x, 1, out=kept))
    model = model_of("g (float[2, 3] x) => (float[2, 3] a, float[2, 3] b) { a = test.Op (x)  b = test.Op (a) }")
    assert_same(open_session(model, CPU).run(None, {"x": X}), [X + 1, X + 2])


TWICE_ON_A_CONSTANT = "g () => (float[2, 3] a, float[2, 3] b) { a = test.Op (w)  b = test.Op (w) }"


@pytest.mark.parametrize(("pure", "calls_per_run"), [(False, 2), (True, 0)])
def test_only_a_pure_operator_is_folded(pure, calls_per_run):
    calls = []
    register(lambda x: calls.append(x) or x, pure=pure)
    session = open_session(model_of(TWICE_ON_A_CONSTANT, w=X), CPU)
    calls.clear()
    for _ in range(3):
        session.run(None, {})
    assert len(calls) == 3 * calls_per_run


@pytest.mark.cuda
@pytest.mark.parametrize(("pure", "launches"), [(False, 2), (True, 1)])
def test_only_a_pure_kernel_is_merged(pure, launches):
    register(cuda=kernel(), pure=pure)
    model = model_of("g (float[2, 3] x) => (float[2, 3] y) { a = test.Op (x)  b = test.Op (x)  y = Add (a, b) }")
    (part,) = open_session(model, CUDA).explain({"x": X})["parts"]
    assert sum(launch["name"] == "custom_f_kernel" for launch in part["launches"]) == launches


@pytest.mark.cuda
def test_a_composition_fuses_with_its_neighbours():
    example.register()
    model = parse_model(
        """g (float16[2, 3] x) => (float16[2, 3] y) {
            a = Neg (x)  b = com.example.signal.SoftCap <cap = 0.5> (a)  c = com.example.signal.SoftCap (b)  y = Abs (c)
        }"""
    )
    model.opset_import.add(domain="com.example.signal", version=3)
    session, feed = open_session(model, CUDA), {"x": X.astype(np.float16)}
    want = abs(30 * np.tanh(0.5 * np.tanh(-feed["x"].astype(np.float64) / 0.5) / 30))
    assert_same(session.run(None, feed), [want.astype(np.float16)], rtol=2e-3)
    assert len(session.explain()["parts"][0]["launches"]) == 1


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("body", "message"),
    [("y = Shape (x)", r"composition of node 'tested' .* gives tensor\(int64\)"), ("y = test.Op (x)", "recursively")],
)
def test_a_faulty_composition_is_found_at_load(body, message):
    register(composition=onnx.parser.parse_function(f'<opset_import: ["" : 21]> f (x) => (y) {{ {body} }}'))
    with pytest.raises(onnx_gpu.InvalidGraph, match=message):
        run(CUDA, [X])


@pytest.mark.cuda
def test_a_kernel_serves_all_sizes_from_inside_the_graph():
    example.register()
    model = parse_model(
        """g (float[n, 2, m] x) => (float[m, 2, k] y) {
            t = Transpose (x)  d = com.example.signal.Difference <lag = 2> (t)  y = Relu (d)
        }"""
    )
    model.opset_import.add(domain="com.example.signal", version=1)
    session = open_session(model, CUDA)
    for shape, _ in itertools.product([(5, 2, 3), (9, 2, 7), (300, 2, 4)], range(3)):
        x = rand(shape)
        assert_same(session.run(None, {"x": x}), [np.maximum(x.T[..., 2:] - x.T[..., :-2], 0)])
    (part,) = session.explain()["parts"]
    assert (part["segments"], part["lowerings"], part["captures"] > 0) == (1, 1, True)
    for shape in [(2, 2, 3), (5, 2, 0)]:
        assert session.run(None, {"x": rand(shape)})[0].shape == (shape[2], 2, shape[0] - 2)
    with pytest.raises(onnx_gpu.Fail, match=r"Difference.*negative size"):
        session.run(None, {"x": rand((1, 2, 3))})


ROW_SUMS = """
template <class T>
__device__ void widen(const T* x, const T* w, T* y, int32_t* signs, long long rows, long long n, float builder) {
  for (long long row = blockIdx.x * blockDim.x + threadIdx.x; row < rows; row += gridDim.x * blockDim.x) {
    float sum = builder;
    for (long long i = 0; i < n; ++i) sum += x[row * n + i] * w[i];
    y[row] = sum;
    signs[row] = sum > 0;
  }
}
"""


def row_sums(x, w, *, builder):
    sums = x.astype(np.float32) @ w.astype(np.float32) + np.float32(builder)
    return sums.astype(x.dtype), (sums > 0).astype(np.int32)


def register_row_sums():
    """Its names are also those of an ONNX operator, of a function in our headers, and of a keyword of ours."""
    cuda = CudaKernel(ROW_SUMS, function="widen", shapes="[..., n], [n] -> [...], [...]", threads=32)
    types = {"T": [np.float32, np.float16, BFLOAT16, np.complex64]}
    sides = {"inputs": ["T", "T"], "outputs": ["T", np.int32]}
    register(row_sums, "Add", types=types, attributes={"builder": 0.25}, cuda=cuda, **sides)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dtype", "shape"), [(np.float32, (3,)), (np.float32, (2, 0)), (np.float16, (2, 5, 3)), (BFLOAT16, (40, 3))]
)
def test_a_kernel_with_a_weight_and_two_outputs(dtype, shape):
    register_row_sums()
    x, w = rand(shape, np.int32).astype(dtype), rand(shape[-1:], np.int32).astype(dtype)
    assert_same(run(CUDA, [x, w], "Add", outputs=2, constant=[1]), list(row_sums(x, w, builder=0.25)))


@on_both_providers
@pytest.mark.parametrize(("shapes", "position"), [([(2, 3), (4,)], 1), ([(), (1,)], 0), ([(2, 3), (1, 3)], 1)])
def test_inputs_are_held_to_the_shapes(provider, shapes, position):
    register_row_sums()
    with pytest.raises(onnx_gpu.Fail, match=f"input {position} does not fit the shapes"):
        run(provider, list(map(rand, shapes)), "Add", outputs=2, dynamic=True)


@pytest.mark.cuda
def test_a_type_that_no_kernel_takes_is_left_to_the_cpu():
    register_row_sums()
    with pytest.raises(onnx_gpu.Fail, match="passes no complex64 to a custom kernel"):
        run(CUDA, [X.astype(np.complex64)] * 2, "Add", outputs=2)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_kernel_in_a_loop_after_a_product(precision):
    register(cuda=kernel())
    model = model_of(
        """g (float[2, 8] x) => (float[2, 8] y) {
            y = Loop <body = b (int64 i, bool go, float[2, 8] before) => (bool more, float[2, 8] after) {
                more = Identity (go)  product = MatMul (before, w)  after = test.Op (product)
            }> (trips, , x)
        }""",
        trips=3,
        w=2 * np.eye(8, dtype=np.float32),
    )
    x = rand((2, 8), np.int32).astype(np.float32)
    assert_same(open_session(model, CUDA, precision=precision).run(None, {"x": x}), [-8 * x])


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("cuda", "message"),
    [
        (kernel("y[i] = oops;"), r'test\.Op\(2\): error: identifier "oops" is undefined'),
        (kernel(function="g"), r'the call of test\.Op.*no member "g"'),
        (kernel(parameters="const int* x, float* y, long long n"), r"the call of test\.Op.*incompatible"),
    ],
)
def test_source_that_does_not_compile_stops_the_session_being_made(cuda, message):
    register(cuda=cuda)
    model, feed = node_model("Op", [X], domain=DOMAIN, opset=1)
    with pytest.raises(onnx_gpu.EPFail, match=f"(?s)CUDA source for node 'tested'.*{message}"):
        open_session(model, CUDA)
    assert_same(open_session(model, CPU).run(None, feed), [-X])
