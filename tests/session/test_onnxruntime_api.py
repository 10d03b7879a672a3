"""The rest of onnxruntime's API, beside onnxruntime wherever it has the answer."""

import gc
import logging
import queue

import numpy as np
import onnx
import pytest

import onnx_gpu
from onnx_gpu import DeviceTensor, InferenceSession, InvalidArgument, OrtValue, SessionOptions, Stream
from onnx_gpu.model import saving
from onnx_gpu.transformers.io_binding_helper import TypeHelper
from tests.cuda.small_models import encoder, encoder_feed, image_feed, residual_network
from tests.support import (
    BFLOAT16,
    CPU,
    CUDA,
    assert_same,
    on_both_providers,
    open_session,
    parse_model,
    run_onnxruntime,
)

X = np.float32([[1, 2, 3], [4, 5, 6]])


def doubling():
    model = parse_model("g (float[batch, width] x) => (float[batch, width] y) { y = Add (x, x) }")
    model.graph.input[0].type.denotation = "TEXT"
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    return model


def both_sessions(model, configure=lambda options: None):
    for runtime in (onnx_gpu, pytest.importorskip("onnxruntime")):
        options = runtime.SessionOptions()
        configure(options)
        yield runtime.InferenceSession(model.SerializeToString(), options, providers=[CPU])


def signature(session):
    return [(each.name, each.type, each.shape) for each in (*session.get_inputs(), *session.get_outputs())]


@pytest.mark.parametrize("version", [None, 7])
def test_model_metadata(version):
    model = doubling()
    model.producer_name, model.domain, model.doc_string, model.graph.doc_string = "maker", "org.example", "é", "graph"
    if version:
        model.model_version = version
    onnx.helper.set_model_props(model, {"character": "a\nb", "empty": ""})
    ours, theirs = (session.get_modelmeta() for session in both_sessions(model))
    assert vars(ours) == {name: getattr(theirs, name) for name in dir(theirs) if not name.startswith("_")}


@pytest.mark.parametrize(
    "graph",
    [
        "g (float[n, 3] x) => (float[?, ?] y) { y = Relu (x) }",
        "g (float[2, 3] x) => (float[a, b] y) { y = Transpose (x) }",
        "g (float[n, 3] x) => (float[] y) { y = Concat <axis = 1> (x, x) }",
        "g (float[-1, 3] x) => (float[-1, 3] y) { y = Relu (x) }",
        "g (float[] x) => (float[] y) { y = Relu (x) }",
        "g (seq(float[2]) x) => (seq(float[2]) y) { y = Identity (x) }",
        "g (optional(float[]) x) => (bool y) { y = OptionalHasElement (x) }",
    ],
)
def test_types_and_shapes_are_reported_alike(graph):
    ours, theirs = both_sessions(parse_model(graph))
    assert signature(ours) == signature(theirs)


def test_the_whole_type_has_denotations_and_inner_shapes():
    (x,) = open_session(doubling(), CPU).get_inputs()
    assert x.type_proto == doubling().graph.input[0].type
    model = parse_model("g (seq(float[n, 2]) x, map(int64, float) m) => (y) { y = SequenceLength (x) }")
    session = open_session(model, CPU)
    assert [each.type_proto for each in session.get_inputs()] == [each.type for each in model.graph.input]
    assert session.get_inputs()[1].type == "map(int64,tensor(float))"
    assert session.get_outputs()[0].type_proto.tensor_type.elem_type == onnx.TensorProto.INT64


def test_free_dimension_overrides_fix_axes():
    def configure(options):
        options.add_free_dimension_override_by_denotation("data_batch", 2)
        options.add_free_dimension_override_by_name("width", 3)

    ours, theirs = both_sessions(doubling(), configure)
    assert signature(ours) == signature(theirs) == [("x", "tensor(float)", [2, 3]), ("y", "tensor(float)", [2, 3])]
    assert_same(ours.run(None, {"x": X}), [2 * X])
    with pytest.raises(InvalidArgument, match="size 1 on axis 0"):
        ours.run(None, {"x": X[:1]})


def test_overrides_that_disagree_are_refused():
    options = SessionOptions()
    options.add_free_dimension_override_by_denotation("DATA_BATCH", 2)
    options.add_free_dimension_override_by_name("batch", 3)
    with pytest.raises(InvalidArgument, match="axis 'batch' of input 'x'"):
        InferenceSession(doubling(), options)


BRANCHING = """g (float[3] x, bool flag, float[3] shift) => (float[3] y, float[3] same, float[3] x, float[3] known) {
    three = Add (one, two)  known = Mul (three, shifts)
    y = If <then_branch = t () => (float[3] r) { five = Add (three, two)  r = Mul (x, five) },
            else_branch = e () => (float[3] r) { r = Identity (shift) }> (flag)
    same = Identity (y) }"""


def branching():
    numbers = {"one": np.float32(1), "two": np.float32(2), "shift": X[1], "shifts": X[0]}
    return parse_model(BRANCHING, **numbers)


def looping():
    body = "b (int64 i, bool go, float[3] v) => (bool on, float[3] w) { on = Identity (go)  w = Add (v, v) }"
    graph = f"g (float[3] x) => (float[3] y) {{ y = Loop <body = {body}> (trips, start, x) }}"
    return parse_model(graph, trips=np.int64(3), start=True)


def fused_gelu():
    return parse_model("g (float[2, 3] x) => (float[2, 3] y) { y = com.microsoft.BiasGelu (x, b) }", opset=11, b=X[0])


def save_optimized(model, path, provider=CPU, **config):
    options = SessionOptions()
    options.optimized_model_filepath = str(path)
    for key, value in config.items():
        options.add_session_config_entry(f"session.optimized_model_external_initializers_{key}", value)
    return InferenceSession(model, options, [(provider, {"use_tf32": 0} if provider == CUDA else {})])


@on_both_providers
@pytest.mark.parametrize(
    ("make", "feeds", "gone"),
    [
        (residual_network, [image_feed(2)], "BatchNormalization"),
        (encoder, [encoder_feed(2, 5)], None),
        (branching, [{"x": X[0], "flag": np.array(flag)} for flag in (True, False)], "Add"),
        (branching, [{"x": X[0], "flag": np.array(False), "shift": X[0]}], "Add"),
        (looping, [{"x": X[0]}], None),
        (fused_gelu, [{"x": X}], None),
    ],
)
def test_the_optimised_model_is_valid_and_gives_the_same_anywhere(provider, make, feeds, gone, tmp_path):
    session = save_optimized(make(), path := tmp_path / "optimised.onnx", provider)
    onnx.checker.check_model(path)
    assert gone not in [node.op_type for node in onnx.load(path).graph.node]
    assert signature(open_session(path, CPU)) == signature(session)
    for feed in feeds:
        assert_same(run_onnxruntime(path, feed), session.run(None, feed), atol=1e-5)


def test_weights_go_to_a_file_of_their_own_when_asked_or_too_large(tmp_path, monkeypatch):
    want = open_session(encoder(), CPU).run(None, encoder_feed(1, 4))
    save_optimized(encoder(), tmp_path / "asked.onnx", file_name="weights.bin", min_size_in_bytes="100")
    monkeypatch.setattr(saving, "_MAX_INLINE_BYTES", 50_000)
    save_optimized(encoder(), tmp_path / "large.onnx")
    save_optimized(tmp_path / "large.onnx", tmp_path / "large.onnx")  # over the very file that it maps
    assert {path.name for path in tmp_path.iterdir()} == {"asked.onnx", "weights.bin", "large.onnx", "large.onnx.data"}
    for name in ("asked.onnx", "large.onnx"):
        assert (tmp_path / name).stat().st_size < 10_000
        assert_same(run_onnxruntime(tmp_path / name, encoder_feed(1, 4)), want, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [("m.ort", {}, r"\.ort format"), ("none/m.onnx", {}, "cannot write"), ("m.onnx", {"file_name": "../w"}, "beside")],
)
def test_an_optimised_model_that_cannot_be_written(name, config, message, tmp_path):
    with pytest.raises(onnx_gpu.OnnxGpuError, match=message):
        save_optimized(doubling(), tmp_path / name, **config)
    assert not list(tmp_path.iterdir())


@on_both_providers
def test_ort_values_in_and_out(provider):
    (y,) = open_session(doubling(), provider).run_with_ort_values(["y"], {"x": OrtValue.ortvalue_from_numpy(X)})
    assert y.device_name() == "cpu"
    assert_same(y.numpy(), 2 * X)


@on_both_providers
def test_run_async_reports_results_and_errors_to_its_callback(provider):
    session = open_session(parse_model("g (int64[1] at) => (y) { y = Gather (x, at) }", x=X), provider)
    reports = queue.SimpleQueue()
    for at in (1, 5):
        session.run_async(None, {"at": np.int64([at])}, lambda *report: reports.put(report), at)
    by_index = {at: (results, error) for results, at, error in (reports.get(timeout=60) for _ in range(2))}
    assert_same(by_index[1][0], [X[1:]])
    assert by_index[1][1] == "" and by_index[5][0] == [] and "Gather" in by_index[5][1]
    with pytest.raises(ValueError, match="lacks 'at'"):
        session.run_async(None, {}, print, None)


@on_both_providers
def test_runs_that_were_started_finish_although_the_session_is_closed(provider):
    session, reports = open_session(doubling(), provider), queue.SimpleQueue()
    for number in range(20):
        session.run_async(None, {"x": X + number}, lambda *report: reports.put(report), number)
    session.close()
    for results, number, _ in (reports.get(timeout=60) for _ in range(20)):
        assert_same(results, [2 * (X + number)])


@pytest.mark.cuda
@pytest.mark.parametrize("form", ["path", "bytes", "proto", "file"])
def test_set_providers_moves_a_session_and_takes_back_its_own_options(form, tmp_path, monkeypatch):
    onnx.save(model := doubling(), tmp_path / "m.onnx")
    monkeypatch.chdir(tmp_path)
    with open("m.onnx", "rb") as file:
        source = {"path": "m.onnx", "bytes": model.SerializeToString(), "proto": model, "file": file}[form]
        session = InferenceSession(source, providers=[CPU])
    monkeypatch.chdir("/")
    model.Clear()
    assert session._model_path == ("m.onnx" if form == "path" else None)
    session.set_providers([CUDA], provider_options=[{"device_id": "0", "cudnn_conv_algo_search": "HEURISTIC"}])
    options = session.get_provider_options()
    session.set_providers(list(options), list(options.values()))
    with pytest.raises(InvalidArgument, match="did you mean 'device_id'"):
        session.set_providers([(CUDA, {"device": 0})])
    assert session.get_providers() == [CUDA, CPU] and options[CUDA]["device_id"] == "0"
    assert_same(session.run(None, {"x": X}), [2 * X])


@pytest.mark.cuda
def test_the_users_compute_stream_orders_a_run_after_their_work():
    stream = Stream()
    session = open_session(doubling(), CUDA, has_user_compute_stream="1", user_compute_stream=str(stream.ptr))
    assert session.get_provider_options()[CUDA]["user_compute_stream"] == str(stream.ptr)
    for number in range(3):
        filled = DeviceTensor.from_numpy(X + number, stream=stream)
        raw = DeviceTensor.from_pointer(filled.ptr, X.shape, X.dtype)  # which knows nothing of that work
        (y,) = session.run(None, {"x": raw}, device_outputs=True)
        assert_same(DeviceTensor.from_pointer(y.ptr, X.shape, X.dtype).numpy(), 2 * (X + number))


@pytest.mark.cuda
def test_a_run_can_ask_for_cached_memory_to_be_given_back():
    session, options, arena = open_session(doubling(), CUDA), onnx_gpu.RunOptions(), onnx_gpu.get_arena()
    session.run(None, {"x": X})
    DeviceTensor.empty([32 << 20], np.uint8)
    held = arena.stats().reserved_bytes
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0;gpu:0")
    session.run(None, {"x": X}, options)
    assert arena.stats().reserved_bytes <= held - (32 << 20)


def test_a_closed_session_says_so_and_launches_nothing(emulator):
    gc.collect()
    with open_session(doubling(), CUDA) as session:
        (y,) = session.run(None, {"x": X}, device_outputs=True)
        binding = session.io_binding()
        binding.bind_cpu_input("x", X)
        binding.bind_output("y")
    submissions = emulator.submissions
    for use in (lambda: session.run(None, {"x": X}), lambda: session.run_with_iobinding(binding), session.explain):
        with pytest.raises(onnx_gpu.Fail, match="the session is closed"):
            use()
    session.close()
    assert emulator.submissions == submissions
    assert_same(y.numpy(), 2 * X)


def test_a_subclass_may_override_run_and_read_what_onnxruntime_keeps_private():
    class Wrapped(InferenceSession):
        def run(self, output_names, input_feed, run_options=None):
            return super().run(output_names, input_feed, run_options)

    session = Wrapped(doubling(), providers=[CPU], provider_options=[None])
    session._model = "the subclass's own"
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), session.run(None, {"x": X}))
    assert (session._providers, session._provider_options) == ([CPU], {CPU: {}})


def test_options_are_read_when_the_session_is_made():
    options = SessionOptions()
    options.intra_op_num_threads = 1
    session = InferenceSession(doubling(), options, [CPU])
    options.intra_op_num_threads = 2
    assert session.get_session_options().intra_op_num_threads == 1


def test_options_have_onnxruntimes_attributes_and_defaults():
    onnxruntime = pytest.importorskip("onnxruntime")
    for kind in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(onnx_gpu, kind)(), getattr(onnxruntime, kind)()
        for name in (name for name in dir(theirs) if name[0] != "_" and not callable(getattr(theirs, name))):
            assert getattr(ours, name) == getattr(getattr(theirs, name), "value", getattr(theirs, name))


def test_the_device_is_the_gpu_only_where_cuda_works(emulator):
    assert onnx_gpu.get_device() == "GPU"
    assert set(onnx_gpu.get_available_providers()) <= set(onnx_gpu.get_all_providers())


def test_the_logger_takes_onnxruntimes_severities(monkeypatch):
    monkeypatch.setattr(logger := logging.getLogger("onnx_gpu"), "level", logger.level)
    onnx_gpu.set_default_logger_severity(3)
    assert logger.level == logging.ERROR
    with pytest.raises(RuntimeError, match="from 0"):
        onnx_gpu.set_default_logger_severity(5)


def test_the_type_helper():
    assert TypeHelper.ort_type_to_numpy_type("tensor(float)") is np.float32
    assert TypeHelper.ort_type_to_numpy_type("tensor(bfloat16)") == BFLOAT16
    assert TypeHelper.get_io_numpy_type_map(open_session(doubling(), CPU)) == {"x": np.float32, "y": np.float32}
    with pytest.raises(ValueError, match="no tensor type"):
        TypeHelper.ort_type_to_numpy_type("seq(tensor(float))")
