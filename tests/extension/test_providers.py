"""Third-party providers, each installed as a dist-info folder on `sys.path`."""

import itertools
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_gpu
from tests.support import CPU, CUDA, assert_same, on_both_providers, open_session, parse_model
from tests.support import random_array as rand

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/reference_provider"
REFERENCE = "ReferenceExecutionProvider"
FEED = {"x": rand((2, 3))}

NEGATING = """
class Provider:
    def __init__(self, options): pass
    def supports(self, model): return model.graph.node[0].op_type == "Neg"
    def compile(self, model): return lambda x: [-x]
"""

_module_numbers = itertools.count()


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(entry_points, package="plug"):
        folder = tmp_path / f"{package}-1.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (folder / "entry_points.txt").write_text(f"[onnx_gpu.providers]\n{entry_points}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.fixture
def install_source(tmp_path, install):
    def install_source(source, name="Plug"):
        module = f"plug{next(_module_numbers)}"
        (tmp_path / f"{module}.py").write_text(source)
        install(f"{name} = {module}:Provider", module)

    return install_source


@pytest.fixture
def example(install, monkeypatch):
    declared = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]["onnx_gpu.providers"]
    install("\n".join(f"{name} = {target}" for name, target in declared.items()))
    monkeypatch.syspath_prepend(EXAMPLE)


def negation():
    return parse_model("g (float[2, 3] x) => (float[2, 3] y) { y = Neg (x) }")


def placements(session):
    return [(node["op_type"], node["provider"]) for node in session.explain()["nodes"]]


@pytest.mark.usefixtures("example")
@pytest.mark.filterwarnings("ignore:.*nodes run on the CPU")
@on_both_providers
def test_the_example_shares_a_model_with_our_providers(provider, tmp_path):
    model = parse_model(
        "g (float[2, 3] x) => (float[2, 4] y) { a = Neg (x)  b = MatMul (a, w)  c = Tanh (b)  y = Add (b, c) }",
        w=rand((3, 4)),
    )
    options = onnx_gpu.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = onnx_gpu.InferenceSession(model, options, [(REFERENCE, {"op_types": "MatMul,Tanh"}), provider])
    assert_same(session.run(None, FEED), open_session(model, CPU).run(None, FEED))
    assert placements(session) == [("Neg", provider), ("MatMul", REFERENCE), ("Tanh", REFERENCE), ("Add", provider)]
    assert session.get_provider_options()[REFERENCE] == {"op_types": "MatMul,Tanh"}
    events = json.loads(Path(session.end_profiling()).read_text())
    assert [each["args"]["op_names"] for each in events if each["args"].get("provider") == REFERENCE] == [
        ["MatMul", "Tanh"]
    ]


@pytest.mark.usefixtures("example")
def test_nodes_of_several_opsets_and_values_of_one_name_keep_their_meaning():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 17, "local" : 1]>
        g (float[2, 3] x) => (float[2, 1] y) { t = local.f (x)  u = local.f (t)  y = ReduceMax <axes = [1]> (u) }
        <domain: "local", opset_import: ["" : 21]>
        f (a) => (b) { t = Neg (a)  b = Exp (t) }"""
    )
    session = onnx_gpu.InferenceSession(model, providers=[(REFERENCE, {"op_types": "Neg,Exp,ReduceMax"})])
    assert_same(session.run(None, FEED), [np.exp(-np.exp(-FEED["x"])).max(1, keepdims=True)])


@pytest.mark.usefixtures("example")
def test_control_flow_and_sequences_are_not_offered():
    model = parse_model("g (float[2, 3] x) => (seq(float[2, 3]) y) { y = SequenceConstruct (x) }")
    with pytest.warns(onnx_gpu.FallbackWarning, match="given only tensors"):
        onnx_gpu.InferenceSession(model, providers=[(REFERENCE, {"op_types": "SequenceConstruct"})])


@pytest.mark.usefixtures("example")
def test_a_plugin_is_listed_last_and_is_no_default():
    assert onnx_gpu.get_available_providers()[-2:] == [CPU, REFERENCE]
    assert REFERENCE not in onnx_gpu.InferenceSession(negation()).get_providers()


@pytest.mark.usefixtures("example")
def test_a_wrong_option_is_an_error():
    with pytest.raises(onnx_gpu.InvalidArgument, match="no option 'op_type'"):
        onnx_gpu.InferenceSession(negation(), providers=[(REFERENCE, {"op_type": "Neg"})])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import a_missing_library", "ModuleNotFoundError: No module named 'a_missing_library'"),
        ("raise SystemExit('no licence')", "SystemExit: no licence"),
        ("", "has no attribute 'Provider'"),
        (NEGATING.replace("pass", "raise OSError('no such card')"), "OSError: no such card"),
        (NEGATING.replace("def compile", "def build"), "has no method compile"),
    ],
)
def test_a_broken_plugin_is_reported_and_breaks_nothing_else(install_source, caplog, source, cause):
    install_source(source, "Broken")
    install_source(NEGATING)
    assert onnx_gpu.get_available_providers()[-2:] == [CPU, "Plug"]
    assert cause in caplog.text
    with pytest.warns(onnx_gpu.FallbackWarning, match=f"Broken is not available: .*{cause}.*Using Plug"):
        session = onnx_gpu.InferenceSession(negation(), providers=["Broken", "Plug"])
    assert_same(session.run(None, FEED), [-FEED["x"]])
    assert cause in session.explain()["unavailable_providers"]["Broken"]


def test_a_malformed_list_of_entry_points_is_reported(install, caplog):
    install("no equals sign")
    assert onnx_gpu.get_available_providers()[-1] == CPU
    assert "entry points cannot be read" in caplog.text


def test_names_cannot_be_taken_twice(install_source):
    for name in (CPU, CUDA, "Plug", "Plug"):
        install_source(NEGATING, name)
    assert onnx_gpu.get_available_providers() in ([CPU], [CUDA, CPU])
    with pytest.warns(onnx_gpu.FallbackWarning, match="several plug-ins have that name"):
        onnx_gpu.InferenceSession(negation(), providers=["Plug"])


def test_a_failure_to_answer_leaves_the_node_to_the_next(install_source):
    install_source(NEGATING.replace("node[0]", "node[1]"))
    with pytest.warns(onnx_gpu.FallbackWarning, match="asking it raised IndexError"):
        assert placements(onnx_gpu.InferenceSession(negation(), providers=["Plug"])) == [("Neg", CPU)]


@pytest.mark.parametrize(
    ("compiled", "error", "message"),
    [
        ("1 / 0", onnx_gpu.EPFail, "could not compile node 'Neg_0'.*ZeroDivisionError"),
        ("None", onnx_gpu.EPFail, "not to a function"),
        ("lambda x: [x, x]", onnx_gpu.Fail, "failed to run node 'Neg_0'.*2 values for 1 outputs"),
        ("lambda x: [x > 0]", onnx_gpu.Fail, "returned bool for output 0"),
        ("lambda x: x.fill(0)", onnx_gpu.Fail, "read-only"),
    ],
)
def test_a_faulty_plugin_is_named(install_source, compiled, error, message):
    install_source(NEGATING.replace("lambda x: [-x]", compiled))
    with pytest.raises(error, match=f"Plug .*{message}"):
        onnx_gpu.InferenceSession(negation(), providers=["Plug"]).run(None, FEED)


def test_a_session_of_our_own_providers_reads_no_entry_point():
    script = """
import importlib.metadata, sys
import onnx_gpu
del importlib.metadata.entry_points
print(onnx_gpu.InferenceSession(sys.stdin.buffer.read(), providers=["CPUExecutionProvider"]).get_providers()[0])
"""
    command = [sys.executable, "-c", script]
    printed = subprocess.check_output(command, input=negation().SerializeToString(), cwd=ROOT, timeout=120)
    assert printed.decode().strip() == CPU
