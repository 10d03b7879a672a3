"""Builds small models, and runs them on one provider with no fallback."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnx_gpu

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

on_both_providers = pytest.mark.parametrize(
    "provider", [pytest.param(CPU, id="cpu"), pytest.param(CUDA, id="cuda", marks=pytest.mark.cuda)]
)


def open_session(model, provider, *, optimize=True, **provider_options):
    """A session in strict float32, which fails rather than fall back."""
    options = onnx_gpu.SessionOptions()
    if not optimize:
        options.graph_optimization_level = onnx_gpu.GraphOptimizationLevel.ORT_DISABLE_ALL
    if provider == CUDA:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        provider_options.setdefault("use_tf32", 0)
    return onnx_gpu.InferenceSession(model, options, [(provider, provider_options)])


def parse_model(text, *, opset=21, **constants):
    """A model from a graph in ONNX's text syntax, with arrays as its initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>\n{text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    return model


def node_model(op_type, inputs, *, opset=21, outputs=1, domain="", constant=(), dynamic=False, **attributes):
    """A model of one node, and its feed. An input may be None; those at the `constant` positions are initializers."""
    arrays = {f"in{position}": np.asarray(value) for position, value in enumerate(inputs) if value is not None}
    stored = {f"in{position}" for position in constant}
    feed = {name: array for name, array in arrays.items() if name not in stored}
    output_names = [f"out{position}" for position in range(outputs)]
    input_names = ["" if value is None else f"in{position}" for position, value in enumerate(inputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, input_names, output_names, name="tested", domain=domain, **attributes)],
        "one_node",
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim if dynamic else array.shape
            )
            for name, array in feed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in output_names],
        [numpy_helper.from_array(array, name) for name, array in arrays.items() if name in stored],
    )
    opsets = {"": 21} | {domain: opset}
    imports = [helper.make_opsetid(name, version) for name, version in opsets.items()]
    return helper.make_model(graph, ir_version=10, opset_imports=imports), feed


def run_node(provider, op_type, inputs, **details):
    """The outputs of `node_model`, with the passes off so that the provider does the work."""
    model, feed = node_model(op_type, inputs, **details)
    return open_session(model, provider, optimize=False).run(None, feed)


def run_onnxruntime(model, feed):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, providers=[CPU]).run(None, feed)


def assert_same(got, want, *, rtol=1e-5, atol=1e-6):
    """Kinds, shapes and types are equal, and so are all values but floats. NaN equals NaN."""
    if want is None:
        assert got is None
    elif isinstance(want, dict):
        assert list(got) == list(want)
        assert_same([np.array(list(got.values()))], [np.array(list(want.values()))], rtol=rtol, atol=atol)
    elif isinstance(want, list | tuple):
        assert isinstance(got, list) and len(got) == len(want)
        for one, other in zip(got, want, strict=True):
            assert_same(one, other, rtol=rtol, atol=atol)
    else:
        want = np.asarray(want)
        want = want.astype(object) if want.dtype.kind == "U" else want
        assert isinstance(got, np.ndarray)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if "float" in want.dtype.name:
            np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol=rtol, atol=atol)
        else:
            assert got.tolist() == want.tolist()


def random_array(shape, dtype=np.float32, seed=0):
    generator = np.random.default_rng([seed, *shape])
    if "float" in np.dtype(dtype).name:
        return np.asarray(generator.standard_normal(shape)).astype(dtype)
    if np.dtype(dtype) == np.bool_:
        return np.asarray(generator.random(shape) < 0.5)
    return np.asarray(generator.integers(0 if np.dtype(dtype).name[0] == "u" else -7, 8, shape)).astype(dtype)
