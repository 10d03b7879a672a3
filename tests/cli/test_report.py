import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onnx_gpu
from onnx_gpu.providers.cuda.provider import CudaProvider
from tests.support import CPU, CUDA, parse_model

INVERT = "g (float[n] x) => (float[n] y) { y = Reciprocal(x) }"
HOSTILE_NAME = "[/bold][red]:smile:\x1b[2J\x9b1m\n\u202e"
HOSTILE_NAME_SHOWN = r"[/bold][red]:smile:\x1b[2J\x9b1m\n\u202e"


def renamed(name):
    model = parse_model(INVERT)
    model.graph.input[0].name = model.graph.node[0].input[0] = f"{name} in"
    model.graph.output[0].name = model.graph.node[0].output[0] = name
    return model


@pytest.mark.parametrize(
    ("choice", "provider"),
    [("cpu", CPU), *(pytest.param(choice, CUDA, marks=pytest.mark.cuda) for choice in ("cuda", "auto"))],
)
def test_the_summary_names_the_provider_and_is_strict_json(run, choice, provider):
    Path("in.json").write_text("[0, 2, -1, 0.25, 1]")
    finished = run(INVERT, "-i", "in.json", "--json", provider=choice)
    summary = json.loads(finished.out, parse_constant=pytest.fail)
    assert (summary["provider"], summary["nodes"]) == (provider, {provider: 1})
    described = {"name": "y", "type": "tensor(float)", "shape": [5], "length": None, "first": ["Infinity", 0.5, -1, 4]}
    assert summary["outputs"] == [described | {"min": -1, "max": 4, "mean": 1.125, "not_finite": 1}]
    assert run(INVERT, provider=choice).out.startswith(f"Ran on {provider}.\n")


def test_without_cuda_auto_says_why_and_cuda_fails(run, monkeypatch):
    monkeypatch.setattr(CudaProvider, "why_unavailable", lambda: "it is unplugged")
    automatic, insistent = run(INVERT, provider="auto"), run(INVERT, provider="cuda")
    assert automatic.out.startswith(f"Ran on {CPU}.\n{CUDA} is not available: it is unplugged.")
    assert (insistent.status, insistent.out) == (1, "") and "it is unplugged" in insistent.err


@pytest.mark.cuda
@pytest.mark.filterwarnings("always::onnx_gpu.errors.FallbackWarning")
def test_nodes_on_the_cpu_are_counted_and_warned_of(run):
    finished = run("g (float[n] x) => (string[n] y) { t = Neg(x) y = Cast<to = 8>(t) }", provider="cuda")
    assert finished.out.startswith(f"Ran on {CUDA}, with 1 of 2 nodes on {CPU}.")
    assert finished.err.startswith("warning: 1 of 2 nodes run on the CPU")


def test_names_are_printed_as_text(run):
    good, bad = run(renamed(HOSTILE_NAME)), run(renamed(HOSTILE_NAME), "--shape", "x=1")
    assert good.out.count(HOSTILE_NAME_SHOWN) == 2 and HOSTILE_NAME_SHOWN in bad.err
    assert (good.out + bad.err).replace("\n", "").isprintable()
    assert json.loads(run(renamed(HOSTILE_NAME), "--json").out)["outputs"][0]["name"] == HOSTILE_NAME


@pytest.mark.parametrize("name", ["file", "a/b:0"])
def test_outputs_are_saved_under_any_name(run, name):
    Path("in.json").write_text("[2, 4]")
    run(renamed(name), "-i", "in.json", "-o", "out.npz")
    with np.load("out.npz") as saved:
        assert saved[name].dtype == np.float32 and saved[name].tolist() == [0.5, 0.25]


def test_types_that_numpy_lacks_are_saved_without_pickles(run):
    Path("in.json").write_text("[3]")
    model = "g (int32[n] x) => (bfloat16[n] b, string[n] s) { b = Cast<to = 16>(x) s = Cast<to = 8>(x) }"
    assert run(model, "-i", "in.json", "-o", "out.npz").status == 0
    with np.load("out.npz") as saved:
        assert (saved["b"].tolist(), saved["s"].tolist()) == ([3], ["3"])


def test_a_sequence_is_saved_as_json_only(run):
    Path("in.json").write_text("[3]")
    model = "g (float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x, x) }"
    assert "2 items" in run(model, "-i", "in.json", "-o", "out.json").out
    assert json.loads(Path("out.json").read_text()) == {"y": [[3], [3]]}
    assert "use .json" in run(model, "-o", "out.npz").err and not Path("out.npz").exists()


def test_an_empty_output_has_no_statistics(run):
    (output,) = json.loads(run(INVERT, "--shape", "x=0", "--json").out)["outputs"]
    assert (output["shape"], output["mean"], output["first"]) == ([0], None, [])


def test_the_package_runs_as_a_module(request):
    command = [sys.executable, "-m", "onnx_gpu", "--version"]
    assert subprocess.check_output(command, cwd=request.config.rootpath, text=True).split()[1] == onnx_gpu.__version__
