"""The trace that `end_profiling` writes."""

import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_gpu
from onnx_gpu.device import timeline
from onnx_gpu.execution import profiling
from tests.cuda.small_models import encoder, encoder_feed
from tests.support import CPU, CUDA, assert_same, on_both_providers, open_session, parse_model

FEED = {"x": np.linspace(-1, 1, 8, dtype=np.float32)}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chain():
    return parse_model("g (float[8] x) => (float[8] y) { [first] a = Relu (x)  [second] y = Neg (a) }")


def profiled(model, provider, runtime=onnx_gpu):
    options = runtime.SessionOptions()
    options.enable_profiling = True
    return runtime.InferenceSession(model.SerializeToString(), options, providers=[provider])


def trace_of(session):
    events = json.loads(Path(session.end_profiling()).read_text())
    assert_nested(events)
    return events


def of_category(events, category):
    return [event for event in events if event["cat"] == category]


def assert_nested(events):
    """Perfetto drops an event that overlaps another of its track without lying inside it."""
    ordered = sorted(events, key=lambda event: (event["tid"], event["ts"], -event["dur"]))
    for _, track in itertools.groupby(ordered, lambda event: event["tid"]):
        ends = []
        for event in track:
            assert event["ts"] >= 0 and event["dur"] >= 0
            ends = [end for end in ends if end > event["ts"]] + [event["ts"] + event["dur"]]
            assert ends == sorted(ends, reverse=True)


def test_the_format_is_onnxruntimes():
    onnxruntime = pytest.importorskip("onnxruntime")

    traces = []
    for runtime in (onnx_gpu, onnxruntime):
        session = profiled(chain(), CPU, runtime)
        session.run(None, FEED)
        name = session.end_profiling()
        assert re.fullmatch(r"onnxruntime_profile__\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d(_\d{3})?\.json", name)
        assert session.end_profiling() == ""
        traces.append({event["name"]: event for event in json.loads(Path(name).read_text())})
    ours, theirs = traces
    assert ours.keys() == theirs.keys() - {"SequentialExecutor::Execute"}
    for name, event in ours.items():
        assert {key: type(value) for key, value in event.items()} == {k: type(v) for k, v in theirs[name].items()}
        assert (event["cat"], event["ph"]) == (theirs[name]["cat"], theirs[name]["ph"])
    for key in ("op_name", "provider", "input_type_shape", "output_type_shape"):
        assert ours["first_kernel_time"]["args"][key] == theirs["first_kernel_time"]["args"][key]


@pytest.mark.cuda
def test_every_launch_has_its_time_and_its_nodes():
    session, feed = profiled(encoder(), CUDA), encoder_feed(2, 5)
    for _ in range(3):
        got = session.run(None, feed)
    (part,) = session.explain()["parts"]
    assert part["captures"] == 0
    events = trace_of(session)
    kernels, nodes = of_category(events, "Kernel"), of_category(events, "Node")
    launches = [(launch["name"], launch["nodes"]) for launch in part["launches"]]
    assert [(event["name"], event["args"]["nodes"]) for event in kernels] == launches * 3
    assert any(len(event["args"]["op_names"]) > 1 for event in kernels)
    assert sum(event["dur"] for event in kernels) > 0
    assert [(each["name"], each["dur"]) for each in nodes] == [(k["args"]["parent_name"], k["dur"]) for k in kernels]
    assert {event["args"]["provider"] for event in nodes} == {CUDA}

    assert_same(session.run(None, feed), got, rtol=0, atol=0)
    assert session.explain()["parts"][0]["captures"] == 1


@pytest.mark.cuda
def test_queued_runs_are_waited_for_and_hold_few_events(monkeypatch):
    monkeypatch.setattr(timeline, "_MAX_UNREAD_LAUNCHES", 4)
    session, stream = profiled(chain(), CUDA), onnx_gpu.Stream()
    unread, original = [], timeline.Timeline.issue_timed

    def counting(self, *arguments):
        original(self, *arguments)
        unread.append(self._unread_count)

    monkeypatch.setattr(timeline.Timeline, "issue_timed", counting)
    for _ in range(20):
        session.run(None, FEED, device_outputs=True, stream=stream)
    assert max(unread) <= 5
    assert [event["args"]["stream"] for event in of_category(trace_of(session), "Kernel")] == [str(stream.ptr)] * 20


@on_both_providers
def test_threads_record_at_once(provider):
    session = profiled(chain(), provider)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: session.run(None, FEED), range(24)))
    events = trace_of(session)
    assert sum(event["name"] == "model_run" for event in events) == 24
    behind = [name for event in of_category(events, "Node") for name in event["args"]["nodes"]]
    assert sorted(behind) == ["first"] * 24 + ["second"] * 24


@on_both_providers
def test_a_body_is_recorded_in_each_iteration(provider):
    model = parse_model(
        """g (float16[n, 4] x) => (float16[n, 4] y) {
            [outer] y = Scan <
                num_scan_inputs = 1, body = b (float16[4] row) => (float16[4] out) { [inner] out = Exp (row) }
            > (x)
        }"""
    )
    session = profiled(model, provider)
    session.run(None, {"x": np.ones((3, 4), np.float16)})
    names = sorted(event["name"] for event in of_category(trace_of(session), "Node"))
    assert names == ["inner_kernel_time"] * 3 + ["outer_kernel_time"]


@on_both_providers
def test_names_stay_text(provider):
    model, name = chain(), '"}],\n\\ </script> {0} %s \u2028é'
    model.graph.node[0].name = name
    session = profiled(model, provider)
    session.run(None, FEED)
    assert any(name in event["args"]["nodes"] for event in of_category(trace_of(session), "Node"))


@on_both_providers
def test_a_full_trace_says_so_and_runs_go_on(provider, monkeypatch, caplog):
    monkeypatch.setattr(profiling, "MAX_EVENTS", 10)
    session = profiled(chain(), provider)
    for _ in range(20):
        assert_same(session.run(None, FEED), open_session(chain(), CPU).run(None, FEED))
    events = [event for event in trace_of(session) if event["ph"] == "X"]
    assert len(events) <= 10 and events[-1]["name"] == "profile_full"
    assert caplog.text.count("The profile is full") == 1


def test_profiles_that_begin_together_get_their_own_files():
    first, second = profiling.Profiler("same"), profiling.Profiler("same")
    second.start_time_ns = first.start_time_ns
    assert first.end() != second.end()


def test_a_profile_that_cannot_be_written_is_kept():
    with pytest.raises(onnx_gpu.InvalidArgument, match="no folder 'traces'"):
        profiling.Profiler("traces/run")
    Path("traces").mkdir()
    profiler = profiling.Profiler("traces/run")
    with profiler.span("kept"):
        Path("traces").rmdir()
    with pytest.raises(onnx_gpu.Fail, match="could not be written"):
        profiler.end()
    Path("traces").mkdir()
    assert [event["name"] for event in json.loads(Path(profiler.end()).read_text())] == ["kept"]


@pytest.mark.cuda
def test_the_manuals_examples_run(capsys):
    onnx.save(encoder(), "model.onnx")
    names = {"feed": encoder_feed(2, 5)}
    page = (Path(__file__).parents[2] / "docs/profiling.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    file_name, error = capsys.readouterr().out.splitlines()
    assert Path(file_name).exists() and "terminate" in error


def test_a_session_that_is_collected_writes_its_trace(tmp_path):
    options = onnx_gpu.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    model = parse_model("g (float[2] x) => (y) { y = Neg (x) }")
    onnx_gpu.InferenceSession(model, options, [CPU]).run(None, {"x": np.ones(2, np.float32)})
    (path,) = tmp_path.iterdir()
    assert "model_run" in path.read_text()
