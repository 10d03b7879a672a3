"""A mistake raises the class that onnxruntime raises, or simply works. onnxruntime is asked, not remembered."""

import collections
import io
import pickle
import warnings

import numpy as np
import onnx
import pytest

import onnx_gpu
from tests.support import CPU, assert_same, on_both_providers, parse_model

onnxruntime = pytest.importorskip("onnxruntime")

X, AT = np.float32([[1, 2, 3], [4, 5, 6]]), np.int64([1, -1])
FEED = {"x": X, "other": X, "at": AT}
GRAPH = """g (float[n, 3] x, float[n, 3] other, int64[k] at) => (float[n, 3] y, float[k, 3] z) {
    inner = Add (x, other)  y = Mul (inner, weight)  z = Gather (x, at) }"""


def model(text=GRAPH, opset=21):
    return parse_model(text, opset=opset, weight=np.float32([2, 2, 2]))


def open_in(runtime, source, provider=CPU):
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    return runtime.InferenceSession(source, options, providers=[provider])


def raised_by(action):
    try:
        action()
    except Exception as error:
        return error
    return None


def assert_same_class(ours, theirs):
    assert theirs is not None, "onnxruntime accepts this"
    name = type(theirs).__name__
    expected = type(theirs) if type(theirs).__module__ == "builtins" else getattr(onnx_gpu.capi._pybind_state, name)
    assert isinstance(ours, expected), f"{ours!r} is no {name}"


def terminated(runtime):
    options = runtime.RunOptions()
    options.terminate = True
    return options


# Output names, the feed, and what our message must name.
WRONG_RUNS = {
    "missing input": (["z"], {"x": X, "at": AT}, "'other'"),
    "misspelt input": (None, {"x": X, "at": AT, "othre": X}, "'other'"),
    "extra input": (None, FEED | {"more": X}, r"'more'.*\['x', 'other', 'at'\]"),
    "unknown output": (["q"], FEED, r"'q'.*\['y', 'z'\]"),
    "inner output": (["inner"], FEED, "'inner'"),
    "a bare name": ("y", FEED, "list of names"),
    "float64": (None, FEED | {"x": X.astype(np.float64)}, "'x'.*float64.*float32"),
    "float16": (None, FEED | {"x": X.astype(np.float16)}, "'x'.*float16"),
    "int32": (None, FEED | {"at": AT.astype(np.int32)}, "'at'.*int32.*int64"),
    "rank": (None, FEED | {"x": X[0]}, "'x' has rank 1"),
    "fixed size": (None, FEED | {"x": X[:, :2]}, "size 2 on axis 1"),
    "ragged list": (None, FEED | {"x": [[1, 2, 3], [4]]}, "'x'"),
    "no tensor": (None, FEED | {"x": {1, 2}}, "'x' is a set"),
    "None": (None, FEED | {"x": None}, "'x' is None"),
    "no broadcast": (None, FEED | {"x": np.ones((5, 3), np.float32)}, "Add"),
    "index": (None, FEED | {"at": np.int64([2])}, "Gather.*2"),
    "a weight": (None, FEED | {"weight": X[0]}, "'weight'"),
}


@on_both_providers
@pytest.mark.parametrize("case", WRONG_RUNS)
def test_a_wrong_run(case, provider):
    names, feed, message = WRONG_RUNS[case]
    theirs = raised_by(lambda: open_in(onnxruntime, model().SerializeToString()).run(names, feed))
    with pytest.raises(Exception, match=message) as ours:
        open_in(onnx_gpu, model(), provider).run(names, feed)
    assert_same_class(ours.value, theirs)


@on_both_providers
def test_a_terminated_run(provider):
    ours, theirs = (
        raised_by(lambda: open_in(runtime, model().SerializeToString(), where).run(None, FEED, terminated(runtime)))  # noqa: B023
        for runtime, where in ((onnx_gpu, provider), (onnxruntime, CPU))
    )
    assert_same_class(ours, theirs)


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@on_both_providers
@pytest.mark.parametrize(
    "feed",
    [
        FEED | {"x": X.tolist(), "at": AT.tolist()},
        FEED | {"x": list(X)},
        FEED | {"x": tuple(map(tuple, X.tolist()))},
        FEED | {"x": np.repeat(X, 2, axis=1)[:, ::2], "other": np.asfortranarray(X)},
        FEED | {"x": read_only(X)},
        FEED | {"x": X.astype(">f4"), "at": AT.astype(">i8")},
        FEED | {"x": onnx_gpu.OrtValue.ortvalue_from_numpy(X)},
        collections.UserDict(FEED),
    ],
    ids=["lists", "list of arrays", "tuples", "strided", "read-only", "big-endian", "OrtValue", "UserDict"],
)
@pytest.mark.parametrize("names", [None, []])
def test_what_simply_works(provider, feed, names):
    assert_same(open_in(onnx_gpu, model(), provider).run(names, feed), [4 * X, X[[1, 1]]])


@on_both_providers
def test_what_onnxruntime_lets_pass(provider):
    session = open_in(onnx_gpu, model(), provider)
    assert_same(session.run(["y"], FEED | {"other": X[:1]}), [2 * (X + X[:1])])  # one name, two sizes
    assert session.run(["z"], FEED | {"at": AT[:0]})[0].shape == (0, 3)
    unsorted = model(
        "g (int64 x) => (int64[7] y) { y = Div (minus, two)  minus = Neg (x)  two = Constant <value_int = 2> () }"
    )
    for x in (np.int64(7), 7, np.int64([7])):
        assert open_in(onnx_gpu, unsorted, provider).run(None, {"x": x})[0].item() == -3


def test_a_fraction_is_never_silently_cut_to_an_integer():
    with pytest.raises(onnx_gpu.InvalidArgument, match="'at' has values that int64 cannot hold"):
        open_in(onnx_gpu, model()).run(None, FEED | {"at": [1.7]})


def with_external_data(folder, location="weights.bin"):
    proto = model()
    (weight,) = proto.graph.initializer
    onnx.external_data_helper.set_external_data(weight, location, 0, 12)
    weight.ClearField("raw_data")
    (folder / "inner").mkdir()
    (folder / "inner" / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "inner" / "model.onnx"


def written(path, content):
    path.write_bytes(content)
    return path


def with_ir_version(version):
    proto = model()
    proto.ir_version = version
    return proto.SerializeToString()


def one_node(line, element="float"):
    proto = parse_model(f"g ({element}[2] x) => ({element}[2] y) {{ {line} }}")
    proto.opset_import.append(onnx.helper.make_opsetid("my.own", 1))
    return proto.SerializeToString()


WRONG_MODELS = {
    "no file": lambda folder: folder / "none.onnx",
    "empty": lambda folder: written(folder / "m.onnx", b""),
    "git-LFS": lambda folder: written(folder / "m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    "HTML": lambda folder: written(folder / "m.onnx", b"<!DOCTYPE html><html><body>Sign in</body></html>"),
    "truncated": lambda folder: written(folder / "m.onnx", model().SerializeToString()[:60]),
    "folder": lambda folder: folder,
    "data missing": with_external_data,
    "data short": lambda folder: written(with_external_data(folder).with_name("weights.bin"), b"1").with_name(
        "model.onnx"
    ),
    "data outside": lambda folder: with_external_data(written(folder / "w.bin", bytes(12)).parent, "../w.bin"),
    "opset": lambda folder: model(opset=99).SerializeToString(),
    "IR": lambda folder: with_ir_version(99),
    "unknown operator": lambda folder: one_node("y = Frobnicate (x)"),
    "unknown custom operator": lambda folder: one_node("y = my.own.Frobnicate (x)"),
    "no source at all": lambda folder: 7,
}


@pytest.mark.parametrize("case", WRONG_MODELS)
def test_a_wrong_model(case, tmp_path):
    source = WRONG_MODELS[case](tmp_path)
    assert_same_class(*(raised_by(lambda: open_in(runtime, source)) for runtime in (onnx_gpu, onnxruntime)))  # noqa: B023


@pytest.mark.parametrize("form", [lambda proto: proto, bytearray, io.BytesIO], ids=["ModelProto", "bytearray", "file"])
def test_a_model_in_a_form_that_onnxruntime_refuses(form):
    source = model() if form not in (bytearray, io.BytesIO) else form(model().SerializeToString())
    assert_same(open_in(onnx_gpu, source).run(["y"], FEED), [4 * X])


def test_a_session_cannot_be_pickled():
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(open_in(onnx_gpu, model()))


@pytest.mark.parametrize("providers", [["TensorrtExecutionProvider"], ["DmlExecutionProvider", CPU], ["Typo"]])
def test_a_provider_that_we_lack_is_a_user_warning(providers):
    with pytest.warns(UserWarning, match=providers[0]):
        assert onnx_gpu.InferenceSession(model(), providers=providers).get_providers() == [CPU]


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: onnx_gpu.InferenceSession(model(), providers=[CPU], provider=CPU), "did you mean 'providers'"),
        (lambda: onnx_gpu.InferenceSession(model(), providers=[(CPU, {"threads": 2})]), "'threads' is no option"),
        (lambda: onnx_gpu.SessionOptions().add_session_config_entry("session.disable_cpu_fallback", "1"), "_ep_"),
        (lambda: onnx_gpu.RunOptions().add_run_config_entry("shrink", "1"), "'shrink' is no run config entry"),
    ],
)
def test_an_unknown_option_warns_once_at_the_callers_line(mistake, advice, monkeypatch):
    monkeypatch.setattr(onnx_gpu.session.options, "_reported", set())
    with pytest.warns(onnx_gpu.UnknownOptionWarning, match=advice) as caught:
        mistake()
    assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        mistake()
