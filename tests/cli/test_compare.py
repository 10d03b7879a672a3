import dataclasses
import json
import sys

import numpy as np
import onnx
import pytest

from onnx_gpu.cli.compare.differences import Tolerances, difference
from onnx_gpu.providers.cpu.registry import operators
from tests.cli.faults import drop_fused_activations
from tests.support import CPU, CUDA, parse_model, random_array

MODEL = parse_model(
    """g (float[6, 8] x) => (float[6, 8] y, float[6, 8] other) {
        [negate] other = Neg(x)
        [product] p = MatMul(x, w) [bias] q = Add(p, b) [rectify] r = Relu(q)
        [squash] t = Tanh(r) [again] u = MatMul(t, w) [last] y = Sin(u) }""",
    w=random_array((8, 8)),
    b=random_array((8,)),
)


@pytest.fixture
def compare(command):
    def compare(*arguments, model=MODEL):
        finished = command("compare", "model.onnx", "--json", *arguments, model=model)
        report = json.loads(finished.out, parse_constant=pytest.fail)
        assert finished.status == (0 if report["agrees"] else 1)
        return report

    return compare


@pytest.fixture
def faulty_cpu_tanh(monkeypatch):
    def bind(node, bind=operators.bind):
        bound = bind(node)
        if node.op_type != "Tanh":
            return bound
        return dataclasses.replace(bound, function=lambda x: np.tanh(x) * 1.01, keywords={}, needs=frozenset())

    monkeypatch.setattr(operators, "bind", bind)


def test_without_a_gpu_the_cpu_is_compared_with_onnxruntime(compare, no_gpu):
    report = compare()
    assert (report["agrees"], report["provider"], report["reference"]) == (True, CPU, "onnxruntime")
    assert report["first_node"] is None and report["unavailable_providers"] == {CUDA: "it is unplugged"}


@pytest.mark.cuda
def test_cuda_is_compared_with_the_cpu_in_strict_float32(compare):
    report = compare()
    assert (report["agrees"], report["provider"], report["reference"]) == (True, CUDA, CPU)
    assert report["options"] == {"use_tf32": "0"} and report["outputs"][0]["rtol"] == 1e-3
    assert compare("--option", "use_tf32=1")["outputs"][0]["rtol"] == 1e-2


def test_a_faulty_operator_is_named(command, compare, no_gpu, faulty_cpu_tanh):
    report = compare()
    assert [output["agrees"] for output in report["outputs"]] == [False, True]
    node = report["first_node"]
    assert (node["name"], node["vanishes_when_exposed"], node["differs_alone"]) == ("squash", False, True)
    assert node["difference"]["worst"]["got"] == pytest.approx(node["difference"]["worst"]["expected"] * 1.01)
    assert "node 'squash' (Tanh)" in command("compare", "model.onnx").out
    assert compare("--atol", "0.5")["agrees"]


def test_the_search_finds_external_data(compare, no_gpu, faulty_cpu_tanh):
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    onnx.save(model, "model.onnx", save_as_external_data=True, size_threshold=0, location="weights")
    assert compare(model=None)["first_node"]["name"] == "squash"


@pytest.mark.cuda
def test_a_faulty_fusion_is_named_though_exposing_it_hides_it(command, compare, monkeypatch):
    drop_fused_activations(monkeypatch)
    node = compare()["first_node"]
    assert (node["name"], node["vanishes_when_exposed"], node["differs_alone"]) == ("rectify", True, False)
    assert node["fused_with"] == ["product", "bias"]
    assert "vanishes when every inner value is an output" in command("compare", "model.onnx").out


def overflowing(mask):
    """In float16, the second product passes 65,504. The infinities of the mask, which comes first, are meant."""
    return parse_model(
        f"""g (float16[4, 4] x) => (float16[4, 4] y) {{
            {mask}
            [harmless] a = Add(x, m) [weigh] b = Softmax(a) [grow] c = MatMul(b, w) [overflow] d = MatMul(c, w)
            [hide] y = Add(d, m) }}""",
        keep=np.tri(4, dtype=bool),
        zero=np.float16(0),
        never=np.float16(-np.inf),
        size=np.int64([4, 4]),
        w=np.full((4, 4), 300, np.float16),
    )


@pytest.mark.parametrize("provider", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    "mask",
    [
        "[mask] m = Where(keep, zero, never)",
        "[fill] f = ConstantOfShape <value = float16[1] {64512}> (size) [mask] m = Where(keep, zero, f)",  # -inf
    ],
    ids=["constant", "attribute"],
)
def test_a_float16_overflow_is_named_and_a_mask_is_not(command, compare, provider, mask):
    arguments = "--provider", provider, "--against", "cpu"
    report = compare(*arguments, model=overflowing(mask))
    assert report["outputs"][0]["not_finite"] == 16 and report["search_failure"] is None
    source = {"name": "overflow", "op_type": "MatMul", "output": "d", "values": 16, "in_reference": 16}
    assert report["first_not_finite"] == source | {"is_inherited": False}
    assert "first node that is not finite is 'overflow' (MatMul)" in command("compare", "model.onnx", *arguments).out


def test_a_nan_on_both_sides_is_named_though_they_agree(compare, no_gpu):
    report = compare(model="g (float[4] x) => (float[4] y) { n = Neg(x) [root] r = Sqrt(n) y = Sin(r) }")
    assert report["agrees"] and report["first_not_finite"]["name"] == "root"


def test_a_nan_in_the_feed_is_told_from_one_that_a_node_makes(compare, no_gpu):
    np.save("x.npy", np.full((6, 8), np.nan, np.float32))
    source = compare("-i", "x.npy")["first_not_finite"]
    assert (source["name"], source["is_inherited"]) == ("negate", True)
    assert compare()["first_not_finite"] is None


@pytest.mark.parametrize(("last", "is_finite"), [("Sin", False), ("Reciprocal", True)])
def test_an_infinity_is_named_though_an_earlier_node_differs(compare, no_gpu, faulty_cpu_tanh, last, is_finite):
    """Exp overflows only for the faulty Tanh."""
    nodes = f"[squash] t = Tanh(x) [scale] s = Mul(t, k) [burst] e = Exp(s) [log] l = Log(e) y = {last}(l)"
    np.save("x.npy", np.float32([20]))
    report = compare(
        "-i", "x.npy", model=parse_model(f"g (float[1] x) => (float[1] y) {{ {nodes} }}", k=np.float32(88))
    )
    assert (report["outputs"][0]["not_finite"] == 0) == is_finite
    source = report["first_not_finite"]
    assert (report["first_node"]["name"], source["name"], source["in_reference"]) == ("squash", "burst", 0)


@pytest.mark.cuda
def test_a_nan_that_only_a_fusion_makes_is_named(compare, monkeypatch):
    drop_fused_activations(monkeypatch)
    text = "g (float[6, 8] x) => (float[6, 8] y) { p = MatMul(x, w) q = Add(p, b) [rectify] r = Relu(q) y = Sqrt(r) }"
    report = compare(model=parse_model(text, w=random_array((8, 8)), b=random_array((8,))))
    assert report["outputs"][0]["not_finite"] and report["first_node"]["name"] == "rectify"
    assert report["first_not_finite"]["op_type"] == "Sqrt"


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_rounding_of_large_16_bit_sums_is_no_difference(compare, precision):
    text = "g (float[32, 64] x) => (float[32, 64] y) { y = MatMul(x, w) }"
    arguments, model = ("--option", f"precision={precision}"), parse_model(text, w=300 * random_array((64, 64)))
    report = compare(*arguments, model=model)
    assert report["agrees"] and report["outputs"][0]["max_error"] > 0.5
    assert not compare(*arguments, "--atol", "0.05", model=model)["agrees"]


def test_16_bits_inside_a_branch_count(compare, no_gpu):
    branch = "b () => (float[2] z) { h = Cast<to = 10>(x) s = Sin(h) z = Cast<to = 1>(s) }"
    text = f"g (float[2] x, bool c) => (float[2] y) {{ y = If(c) <then_branch = {branch}, else_branch = {branch}> }}"
    assert compare(model=text)["outputs"][0]["rtol"] == 1e-2


def test_the_distance_of_large_integers_is_exact():
    assert difference("y", np.int64([2**60 + 1, -1]), np.int64([2**60, -1]), Tolerances()).max_error == 1


@pytest.mark.parametrize(
    ("got", "expected", "agrees"),
    [
        (np.array([np.nan, np.inf, 1.0]), np.array([np.nan, np.inf, 1.0]), True),
        (np.array([np.nan]), np.array([1.0]), False),
        (np.array([1.0]), np.array([np.nan]), False),
        (np.array([1.0]), np.array([np.inf]), False),
        (np.array(1.005, np.float16), np.array(1, np.float16), True),
        (np.array(1.005, np.float32), np.array(1, np.float32), False),
        (np.float16([1001, 2001, 0.5]), np.float16([1000, 2000, 0]), True),
        (np.float16([1001, 2001, 50]), np.float16([1000, 2000, 0]), False),
        (np.float16([1001, 1.001, 1.001, 0.5]), np.float16([1000, 1, 1, 0]), True),
        (np.float16([-6e4, -6e4, 0.5]), np.float16([-6e4, -6e4, 0]), False),
        (np.array([2**60 + 1]), np.array([2**60]), False),
        (np.array([True]), np.array([False]), False),
        (np.array([1j]), np.array([-1j]), False),
        (np.array(["a"], object), np.array(["a"]), True),
        (np.array(["a"], object), np.array(["b"], object), False),
        (np.zeros((2, 1)), np.zeros(2), False),
        (np.zeros(0), np.zeros(0), True),
        ([np.zeros(1), np.ones(1)], [np.zeros(1), np.zeros(1)], False),
        ([np.zeros(1)], [], False),
        ([{1: 0.5}], [{1: 0.500001}], True),
        ({1: 0.5}, {2: 0.5}, False),
        (None, np.zeros(1), False),
    ],
)
def test_what_counts_as_a_difference(got, expected, agrees):
    assert difference("y", got, expected, Tolerances()).agrees == agrees


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to compare with: onnxruntime is not installed"),
        (["--against", "cpu"], "it is unplugged"),
        (["--provider", "cuda"], "it is unplugged"),
        (["--option", "precision=fp16"], "--option is for the CUDA provider"),
        (["--rtol", "nan"], "finite numbers"),
    ],
)
def test_mistakes_get_a_message(command, no_gpu, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    finished = command("compare", "model.onnx", *arguments, model=MODEL)
    assert (finished.status, finished.out) == (1, "") and message in finished.err


def test_a_model_that_onnxruntime_refuses_gets_a_message(command, no_gpu):
    model = "g (float[2] x) => (float[2] y) { h = Cast<to = 16>(x) s = Sinh(h) y = Cast<to = 1>(s) }"
    finished = command("compare", "model.onnx", model=parse_model(model, opset=22))
    assert finished.status == 1 and "onnxruntime could not run the model" in finished.err
