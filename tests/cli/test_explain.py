import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_gpu.cli.explain.slab_picture import slots_of
from onnx_gpu.cli.explain.summary import Stretch, like_layers
from onnx_gpu.providers.cpu.provider import CpuProvider
from tests.support import CPU, CUDA, parse_model, random_array

WEIGHTS = {"w": random_array((8, 8)), "v": random_array((8, 8), seed=1), "b": random_array((8,))}
LAYERS = "g (float[n, 8] x) => (float[n, 8] y) { p = MatMul(x, w) q = Add(p, b) r = Softmax(q) y = MatMul(r, v) }"
COUNTED = """g (float[n, 8] x) => (float[m, 8] y) {
    zero = Constant<value = float {0.5}>() axis = Constant<value = int64[1] {1}>()
    means = ReduceMean<keepdims = 0>(x, axis) keep = Greater(means, zero) rows = Compress<axis = 0>(x, keep)
    y = MatMul(rows, w) }"""
LOOPED = """g (float[n, 8] x) => (float[n, 8] y) {
    trips = Constant<value = int64 {3}>()
    y = Loop<body = body (int64 i, bool go, float[n, 8] h) => (bool on, float[n, 8] next) {
        on = Identity(go) p = MatMul(h, w) next = Tanh(p) }>(trips, "", x) }"""
VIA_CPU = """g (float[n, 8] x) => (float[n, 8] y) {
    p = MatMul(x, w) text = Cast<to = 8>(p) back = Cast<to = 1>(text) y = Add(back, p) }"""
ATTENTION = """g (float[2, 6, {size}] q, float[2, {size}, 6] k, float[2, 6, {size}] u, float[6, 6] mask) => (y{more}) {{
    [scores] s = MatMul(q, k) [masked] m = Add(s, mask) p = Softmax<axis = {axis}>(m) [mix] y = MatMul(p, u) }}"""


@pytest.fixture
def explain(command):
    def explain(text, *arguments, **weights):
        finished = command("explain", "model.onnx", "--json", *arguments, model=parse_model(text, **WEIGHTS | weights))
        assert (finished.status, finished.err) == (0, "")
        return json.loads(finished.out, parse_constant=pytest.fail)

    return explain


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("text", "options"),
    [(LAYERS, []), (LAYERS, ["--option", "precision=fp16"]), (COUNTED, []), (LOOPED, []), (VIA_CPU, [])],
    ids=["one segment", "fp16", "sizes from data", "loop", "three parts"],
)
def test_a_forecast_is_what_a_run_then_does(explain, text, options):
    ran = explain(text, "--shape", "x=12x8", *options)
    planned = explain(text, "--shape", "x=12x8", *options, "--architecture", f"sm_{ran['architecture']}")
    assert ran["gpu"] and not ran["unknown"] and planned["gpu"] is None and "workspace" in planned["unknown"][0]
    assert (planned["nodes"], planned["transfers"]) == (ran["nodes"], ran["transfers"])
    for forecast, real in zip(planned["parts"], ran["parts"], strict=True):
        assert forecast.keys() == real.keys()
        if real["provider"] == CUDA:
            assert real["launches"] and forecast["memory"] == real["memory"] | {"workspace_bytes": None}
            for key in "launches", "segments", "refused_fusions":
                assert forecast[key] == real[key]


@pytest.mark.slow
def test_a_forecast_needs_neither_cupy_nor_the_libraries(tmp_path):
    onnx.save(parse_model(COUNTED, **WEIGHTS), tmp_path / "model.onnx")
    program = "import sys; sys.modules.update(cupy=None, cuda=None); from onnx_gpu.cli.main import main; main()"
    arguments = [sys.executable, "-c", program, "explain", tmp_path / "model.onnx", "--shape", "x=12x8"]
    printed = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    assert printed.startswith("Planned for sm_90, without a GPU.") and "CuPy" in printed and "cublaslt_gemm" in printed


def test_transfers_have_directions_sizes_and_reasons(explain, no_gpu):
    report = explain(VIA_CPU, "--shape", "x=3x8")
    assert [part["provider"] for part in report["parts"]] == [CUDA, CPU, CUDA]
    assert sorted((each["part"], each["to"], each["name"], each["bytes"]) for each in report["transfers"]) == [
        (0, "device", "x", 96),
        (0, "host", "p", 96),
        (2, "device", "back", 96),
        (2, "device", "p", 96),
        (2, "host", "y", 96),
    ]
    (count,) = [each for each in explain(COUNTED)["transfers"] if "shape" in each["reason"]]
    assert (count["to"], count["bytes"]) == ("host", 8)


def test_what_cannot_be_planned_is_said(explain, no_gpu, monkeypatch):
    supports = CpuProvider.supports
    monkeypatch.setattr(
        CpuProvider, "supports", lambda self, node: "no" if node.op_type == "Compress" else supports(self, node)
    )
    report = explain(COUNTED)
    assert "incomplete" in report["unknown"][-1] and "Compress" in report["unknown"][-1]
    assert report["parts"][0]["launches"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"size": 300}, "heads of this size"),
        ({"axis": 1}, "does not run over the keys"),
        ({"more": ", p"}, "already stored"),
    ],
)
def test_unfused_attention_has_its_reason(explain, no_gpu, changes, reason):
    refused = explain(ATTENTION.format(**{"size": 16, "axis": 2, "more": ""} | changes))["parts"][0]["refused_fusions"]
    if reason is None:
        assert refused == []  # not even the mask, which was no epilogue
    else:
        (attention,) = [each for each in refused if each["kind"] == "attention"]
        assert attention["nodes"] == ["mix"] and reason in attention["reason"]


@pytest.mark.parametrize(
    ("nodes", "kind", "op_types", "reason"),
    [
        ("p = MatMul(x, w) y = Gelu(p)", "epilogue", ["MatMul", "Gelu"], "no exact GELU"),
        ("p = MatMul(x, w) r = Relu(p) y = Mul(r, p)", "epilogue", ["MatMul", "Relu"], "something else reads"),
        ("p = MatMul(x, w) q = Gemm<alpha = 2.0>(x, v) y = Mul(p, q)", "joined_products", ["Gemm", "MatMul"], "scale"),
        ("p = Softmax<axis = 0>(x) y = Softmax<axis = 1>(p)", "stored", ["Softmax"], "at many places"),
        ("p = Softmax(x) total = ReduceSum(x) y = Add(p, total)", "stored", ["ReduceSum"], "other rows"),
    ],
)
def test_other_refused_fusions_have_theirs(explain, no_gpu, nodes, kind, op_types, reason):
    refused = explain(f"g (float[6, 8] x) => (y) {{ {nodes} }}")["parts"][0]["refused_fusions"]
    first = next(each for each in refused if each["kind"] == kind)
    assert sorted(first["op_types"]) == sorted(op_types) and reason in first["reason"]


def test_like_layers_are_folded(command, no_gpu):
    assert like_layers([{"name": name} for name in "xaabaabaaby"]) == [
        Stretch(0, 1, 1),
        Stretch(1, 3, 3),
        Stretch(10, 1, 1),
    ]
    layers = " ".join(f"p{at} = MatMul(h{at}, w) h{at + 1} = Tanh(p{at})" for at in range(60))
    model = parse_model(f"g (float[6, 8] h0) => (h60) {{ {layers} }}", **WEIGHTS)
    folded, listed = (command("explain", "model.onnx", *more, model=model).out for more in ([], ["--all"]))
    assert "60 x" in folded and folded.count("cublaslt_gemm") == 1 and listed.count("cublaslt_gemm") == 60


def test_the_table_of_launches_has_their_costs(command, no_gpu):
    model = parse_model("g (float[4096, 8] x) => (y) { y = Slice(x, start, end) }", start=[0], end=[1024])
    *_, headings, row = command("explain", "model.onnx", model=model).out.splitlines()
    assert headings.split()[2:6] == ["launch", "blocks", "reads", "writes"]
    assert row.split()[1:7] == ["map", "8", "32.0", "KiB", "32.0", "KiB"]


@pytest.mark.parametrize(("rows", "card", "is_idle"), [(40, "h100", True), (40, "t4", False), (4, "h100", False)])
def test_a_large_launch_on_few_blocks_is_flagged(command, no_gpu, rows, card, is_idle):
    model = parse_model(f"g (float[{rows}, 8000] x) => (y) {{ y = Softmax(x) }}")
    out = command("explain", "model.onnx", "--architecture", card, model=model).out
    assert ("leave most of the card idle" in out) == is_idle


def test_boxes_of_the_slab_never_overlap(explain, no_gpu):
    slots = slots_of(explain(COUNTED, "--shape", "x=12x8")["parts"][0]["launches"])
    assert len(slots) > 2
    for position, one in enumerate(slots):
        for other in slots[:position]:
            is_apart = one.offset >= other.offset + other.nbytes or other.offset >= one.offset + one.nbytes
            assert is_apart or one.first > other.last or other.first > one.last


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_on_the_page_and_in_the_terminal(command, no_gpu):
    name = '</title></svg><script src="x">[bold]\x1b'
    model = parse_model(VIA_CPU, **WEIGHTS)
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    for node in model.graph.node:
        node.name = name
    finished = command("explain", "model.onnx", "--html", "page.html", "--all", model=model)
    page, shown = Page(Path("page.html").read_text()), name.replace("\x1b", r"\x1b")
    assert {"svg", "rect"} <= page.tags and "script" not in page.tags and not page.attributes & {"src", "href"}
    assert shown in page.text and shown in finished.out and "\x1b" not in finished.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--architecture", "fast"], "such as sm_90"),
        (["--architecture", "6.1"], "oldest supported"),
        (["--architecture", "t4", "--option", "precision=bf16"], "needs compute capability 8.0"),
        (["--option", "precison=fp16"], "did you mean 'precision'"),
        (["--option", "fp16"], "a name and a value"),
        (["--html", "model.onnx"], "ends in .html"),
        (["--html", "missing/page.html"], "no folder"),
        (["--shape", "x=2x9"], "The inputs were random"),
        (["-i", "wrong.npy"], "element type"),
    ],
)
def test_mistakes_get_a_message(command, no_gpu, arguments, message):
    np.save("wrong.npy", np.zeros((2, 8), np.int8))
    finished = command("explain", "model.onnx", *arguments, model=parse_model(LAYERS, **WEIGHTS))
    assert (finished.status, finished.out) == (1, "") and message in finished.err
