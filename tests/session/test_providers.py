"""Choosing providers, falling back, and explaining it."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import onnx_gpu
from onnx_gpu import DeviceTensor, EPFail, Fail, FallbackWarning, InferenceSession, InvalidArgument, SessionOptions
from onnx_gpu.providers.cuda.provider import CudaProvider
from tests.support import CPU, CUDA, assert_same, parse_model

RELU = parse_model("g (float[n] x) => (y) { y = Relu (x) }")

# Strings stay on the CPU, and the work on both sides of them does not have to.
MIXED = parse_model(
    """g (float[n] x) => (y, z) {
        [before] a = Neg (x)  [write] s = Cast <to = 8> (a)  [read] b = Cast <to = 1> (s)
        [beside] z = Abs (a)  [after] y = Add (b, z)
    }"""
)


def without_fallback():
    options = SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return options


@pytest.fixture
def no_driver(monkeypatch):
    monkeypatch.setattr(CudaProvider, "why_unavailable", staticmethod(lambda: "no NVIDIA driver was found"))


@pytest.mark.cuda
def test_cuda_is_the_default_where_it_works():
    session = InferenceSession(RELU)
    assert session.get_providers() == onnx_gpu.get_available_providers() == [CUDA, CPU]
    options = session.get_provider_options()[CUDA]
    assert (options["device_id"], options["use_tf32"], options["enable_cuda_graph"]) == ("0", "1", "1")
    assert InferenceSession(RELU, None, [CUDA], [options]).get_provider_options()[CUDA] == options


def test_without_cuda_the_default_is_the_cpu_and_explain_says_why(no_driver):
    session = InferenceSession(RELU)
    assert session.get_providers() == onnx_gpu.get_available_providers() == [CPU]
    assert session.explain()["unavailable_providers"] == {CUDA: "no NVIDIA driver was found"}


def test_asking_for_cuda_where_there_is_none_warns_at_the_callers_line(no_driver):
    with pytest.warns(FallbackWarning, match=r"no NVIDIA driver was found\. Using CPU") as warned:
        session = InferenceSession(RELU, providers=[CUDA])
    assert [each.filename for each in warned] == [__file__]
    assert session.run(None, {"x": np.float32([-1, 1])})[0].tolist() == [0, 1]
    with pytest.raises(EPFail, match=r"no NVIDIA driver was found; and session\.disable_cpu_ep_fallback"):
        InferenceSession(RELU, without_fallback(), [CUDA])


@pytest.mark.slow
def test_without_cupy_the_warning_says_what_to_install():
    script = """if True:
        import sys
        sys.modules["cupy"] = None
        from tests.session.test_providers import *
        print(InferenceSession(RELU, providers=[CUDA]).run(None, {"x": np.float32([-1, 1])})[0])
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout == "[0. 1.]\n"
    assert "CuPy is not installed; install onnx-gpu with its cuda12 or cuda13 extra" in done.stderr


def test_a_provider_that_we_lack_is_skipped_with_a_warning():
    with pytest.warns(FallbackWarning, match="TensorrtExecutionProvider is not available"):
        assert InferenceSession(RELU, providers=["TensorrtExecutionProvider", CPU]).get_providers() == [CPU]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_tf23": 0}, "did you mean 'use_tf32'"),
        ({"use_tf32": "maybe"}, "use_tf32 must be 0 or 1"),
        ({"device_id": -1}, "device_id must be a whole number"),
        ({"device_id": 99}, "there is no GPU 99"),
    ],
)
def test_wrong_cuda_options(options, message):
    with pytest.raises(InvalidArgument, match=message):
        InferenceSession(RELU, providers=[(CUDA, options)])


@pytest.mark.cuda
def test_fallback_warns_once_with_the_nodes_and_why_and_moves_tensors_both_ways():
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        session = InferenceSession(MIXED)
        x = np.float32([1.5, -2])
        assert_same(session.run(None, {"x": x}), [abs(x) - x, abs(x)])
        results = session.run(None, {"x": DeviceTensor.from_numpy(x)}, device_outputs=True, stream=onnx_gpu.Stream())
        assert_same([each.numpy() for each in results], [abs(x) - x, abs(x)])
    (warning,) = warned
    assert "2 of 5 nodes run on the CPU" in str(warning.message)
    assert "node 'write' (Cast), node 'read' (Cast)" in str(warning.message) and "string" in str(warning.message)

    explained = json.loads(json.dumps(session.explain()))
    assert [part["provider"] for part in explained["parts"]] == [CUDA, CPU, CUDA]
    assert {node["name"]: (node["part"], list(node["reasons"])) for node in explained["nodes"]} == {
        "before": (0, []),
        "beside": (0, []),
        "write": (1, [CUDA]),
        "read": (1, [CUDA]),
        "after": (2, []),
    }
    assert [launch["nodes"] for launch in explained["parts"][2]["launches"]] == [["after"]]


@pytest.mark.cuda
def test_with_fallback_disabled_a_cpu_node_is_an_error_but_a_folded_one_is_not():
    with pytest.raises(Fail, match=r"disable_cpu_ep_fallback(.|\n)*node 'write'"):
        InferenceSession(MIXED, without_fallback())
    folded = parse_model(
        "g (float[1] x) => (y) { c = Cast <to = 1> (digits)  y = Add (x, c) }", digits=np.array(["2"], object)
    )
    assert InferenceSession(folded, without_fallback()).run(None, {"x": np.float32([1])})[0] == 3


@pytest.mark.cuda
def test_the_users_order_decides_and_the_cpu_first_is_no_fallback():
    session = InferenceSession(MIXED, providers=[CPU, CUDA])
    assert {node["provider"] for node in session.explain()["nodes"]} == {CPU}


def test_session_options_have_onnxruntimes_defaults_and_no_misspelt_attributes():
    options = SessionOptions()
    assert options.graph_optimization_level == onnx_gpu.GraphOptimizationLevel.ORT_ENABLE_ALL == 99
    assert (options.intra_op_num_threads, options.enable_cpu_mem_arena) == (0, True)
    with pytest.raises(AttributeError):
        options.graph_optimisation_level = 0
