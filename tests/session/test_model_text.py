"""A model's names stay text. The command line's tests do the same for the terminal and for HTML."""

import json
from pathlib import Path

import numpy as np
import pytest

import onnx_gpu
from onnx_gpu.providers.cuda.running import plan_cache
from tests.support import CPU, CUDA, assert_same, open_session, parse_model

MARK = "hostile"
NAME = f'../{MARK} */ }} "\n#error {{0}} %s \x1b[2J'


def named_badly():
    model = parse_model(
        "g (float[rows, 4] x, int64[2] at) => (y) { g = Gather (x, at)  s = Softmax (g)  y = Add (s, w) }",
        w=np.float32([1, 2, 3, 4]),
    )
    graph = model.graph
    for each in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        each.name += NAME
    for names in (side for node in graph.node for side in (node.input, node.output)):
        names[:] = [name + NAME for name in names]
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = NAME
    return model, {f"x{NAME}": np.zeros((3, 4), np.float32), f"at{NAME}": np.int64([0, 2])}


@pytest.mark.cuda
def test_no_name_enters_a_kernel_which_is_all_that_its_cache_entry_is_named_by(monkeypatch):
    sources, load_kernels = [], plan_cache.load_kernels

    def recording(wanted, *arguments):
        sources.extend(wanted := list(wanted))
        return load_kernels(wanted, *arguments)

    monkeypatch.setattr(plan_cache, "load_kernels", recording)
    model, feed = named_badly()
    assert_same(open_session(model, CUDA).run(None, feed), open_session(model, CPU).run(None, feed))
    assert sources
    assert not any(MARK in source.name + source.text for source in sources)


def test_a_trace_holds_names_as_json_strings(tmp_path):
    options = onnx_gpu.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    model, feed = named_badly()
    session = onnx_gpu.InferenceSession(model, options, [CPU])
    session.run(None, feed)
    trace = Path(session.end_profiling())
    assert list(tmp_path.iterdir()) == [trace]
    assert any(NAME in event["name"] for event in json.loads(trace.read_text()))


@pytest.mark.parametrize("damage", ["undefined input", "undefined output", "operator", "defined twice"])
def test_errors_quote_names_and_nothing_logs_them(damage, caplog):
    model, _ = named_badly()
    node = model.graph.node[-1]
    match damage:
        case "undefined input":
            node.input[0] += "?"
        case "undefined output":
            node.output[0] += "?"
        case "operator":
            node.op_type = NAME
        case "defined twice":
            node.output[0] = node.input[0]
    with pytest.raises(onnx_gpu.InvalidGraph, match=MARK) as caught:
        open_session(model, CPU)
    assert str(caught.value).isprintable()
    assert not caplog.records
