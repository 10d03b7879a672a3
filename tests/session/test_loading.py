"""Models in each form that they come in, and what is said of those that cannot run."""

import io

import numpy as np
import onnx
import pytest

import onnx_gpu
from onnx_gpu import Fail, InferenceSession, InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile
from tests.support import CPU, assert_same, on_both_providers, open_session, parse_model, random_array

W, X = random_array((20, 20)), random_array((3, 20))


def product():
    return parse_model("g (float[batch, 20] x) => (float[?, 20] y) { y = MatMul (x, w) }", w=W)


def check_product(source, provider=CPU):
    assert_same(open_session(source, provider).run(None, {"x": X}), [X @ W], atol=1e-5)


def save_with_external_data(folder):
    folder.mkdir(exist_ok=True)
    onnx.save(product(), folder / "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    return folder / "model.onnx"


def test_a_model_is_a_path_bytes_a_file_or_a_proto(tmp_path):
    model, path = product(), tmp_path / "a model.onnx"
    path.write_bytes(content := model.SerializeToString())
    for source in path, str(path), content, bytearray(content), io.BytesIO(content), model:
        check_product(source)
    assert model == product()


def test_the_signature_is_reported_as_onnxruntime_does():
    session = open_session(product(), CPU)
    described = [(each.name, each.type, each.shape) for each in session.get_inputs() + session.get_outputs()]
    assert described == [("x", "tensor(float)", ["batch", 20]), ("y", "tensor(float)", ["batch", 20])]


@on_both_providers
def test_external_data_is_found_beside_a_bare_file_name(provider, tmp_path, monkeypatch):
    save_with_external_data(tmp_path)
    monkeypatch.chdir(tmp_path)
    check_product("model.onnx", provider)


def test_a_download_cache_of_links_into_one_folder_loads(tmp_path):
    save_with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name, blob in ("model.onnx", "1a2b"), ("weights.bin", "3c4d"):
        (tmp_path / "snapshot" / name).symlink_to((tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob))
    check_product(tmp_path / "snapshot" / "model.onnx")


def save_in_a_hub_cache(hub, shared):
    """Each file is a link to its repository's blobs. Those in `shared` lead on to the store of all repositories."""
    blobs, snapshot = hub / "models--a--b" / "blobs", hub / "models--a--b" / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    save_with_external_data(blobs)
    for name, blob in ("model.onnx", "1a2b"), ("weights.bin", "3c4d"):
        (stored := hub / "blobs" / blob[:2] / blob).parent.mkdir(parents=True)
        (blobs / name).rename(stored if name in shared else blobs / blob)
        if name in shared:
            (blobs / blob).symlink_to(f"../../blobs/{blob[:2]}/{blob}")
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    return snapshot / "model.onnx"


@pytest.mark.parametrize("shared", [["model.onnx"], ["weights.bin"], ["model.onnx", "weights.bin"]])
def test_a_cache_whose_repositories_share_blobs_loads(tmp_path, shared):
    path = save_in_a_hub_cache(tmp_path, shared)
    with pytest.raises(Fail, match="outside the model's folder"):  # without the mark, it is just another folder
        check_product(path)
    (tmp_path / "blobs" / ".huggingface-shared-blobs").write_text("1\n")
    check_product(path)


def test_a_link_cannot_pass_for_the_shared_store(tmp_path):
    path = save_in_a_hub_cache(tmp_path / "hub", ["weights.bin"])
    (tmp_path / "hub" / "blobs").symlink_to((tmp_path / "hub" / "blobs").rename(tmp_path / "private"))
    (tmp_path / "private" / ".huggingface-shared-blobs").write_text("1\n")
    with pytest.raises(Fail, match="outside the model's folder"):
        check_product(path)


def test_a_file_opened_as_text_is_explained(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(product().SerializeToString())
    with path.open() as file, pytest.raises(TypeError, match="binary mode"):
        InferenceSession(file, providers=[CPU])


def test_bytes_need_to_be_told_where_their_external_data_is(tmp_path):
    content = save_with_external_data(tmp_path).read_bytes()
    with pytest.raises(Fail, match="came without a path"):
        InferenceSession(content, providers=[CPU])
    options = onnx_gpu.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    assert_same(InferenceSession(content, options, [CPU]).run(None, {"x": X}), [X @ W], atol=1e-5)


@pytest.mark.parametrize("damage", ["missing", "too short", "outside"])
def test_bad_external_data_is_named(tmp_path, damage):
    path = save_with_external_data(tmp_path / "model")
    data = path.with_name("weights.bin")
    if damage == "too short":
        data.write_bytes(data.read_bytes()[:-1])
    else:
        moved = data.rename(tmp_path / "weights.bin")
        if damage == "outside":
            data.symlink_to(moved)
    with pytest.raises(Fail, match=f"tensor 'w', 'weights.bin', is {damage}"):
        open_session(path, CPU)


@pytest.mark.parametrize(
    ("content", "error", "cause"),
    [
        (b"", InvalidArgument, "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", InvalidProtobuf, "git-LFS pointer"),
        (b"<!DOCTYPE html><html></html>", InvalidProtobuf, "HTML page"),
        (product().SerializeToString()[:-99], InvalidProtobuf, "truncated"),
    ],
    ids=["empty", "lfs", "html", "truncated"],
)
def test_a_file_that_is_no_model(tmp_path, content, error, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(error, match=cause):
        open_session(tmp_path / "model.onnx", CPU)


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(NoSuchFile, match=r"^\[ONNXRuntimeError\] : 3 : NO_SUCHFILE : .*absent.onnx"):
        open_session(tmp_path / "absent.onnx", CPU)
    with pytest.raises(InvalidProtobuf, match="is a folder"):
        open_session(tmp_path, CPU)


def test_too_new_a_model_is_refused_with_the_limit():
    with pytest.raises(Fail, match=r"opset 99 of ai.onnx, and the newest supported is 2\d"):
        open_session(parse_model("g (float x) => (y) { y = Relu (x) }", opset=99), CPU)
    model = product()
    model.ir_version = 99
    with pytest.raises(Fail, match=r"IR version 99, and the newest supported is 1\d"):
        open_session(model, CPU)


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        ("[odd] y = Nothing (x)", InvalidGraph, r"node 'odd' \(Nothing\): no operator of opset 21"),
        ("y = relu (x)", InvalidGraph, "there is Relu"),
        ("y = Swish (x)", InvalidGraph, "from opset 24"),
        ("[odd] y = com.microsoft.Nothing (x)", Fail, "node 'odd'"),
        ("y = Relu (z)", InvalidGraph, "'z' is never defined"),
        ("z = Relu (x)", InvalidGraph, "'y' is never defined"),
        ("y = Add (x, z)  z = Relu (y)", InvalidGraph, "cycle"),
        ("y = Add (x)", InvalidGraph, "has 1 inputs, and takes at least 2"),
        ("y = Add (x, ids)", InvalidGraph, r"B is tensor\(int64\), but must be tensor\(float\)"),
        ("y = Sqrt (ids)", InvalidGraph, r"X cannot be tensor\(int64\)"),
        ("y = Relu <alpha = 1.0> (x)", InvalidGraph, "attribute 'alpha'"),
        ("y = Softmax <axis = 1.0> (x)", InvalidGraph, "'axis' is FLOAT, but must be INT"),
        ("y = Constant ()", InvalidGraph, "must have an attribute"),
        ("y = Softmax <axis: int = @outer> (x)", InvalidGraph, "from a function, but is in none"),
        ("y = Concat (x, x)", InvalidGraph, "lacks the attribute 'axis'"),
        ("y = Neg (ids)", Fail, r"'y' is declared as tensor\(float\), but is tensor\(int64\)"),
    ],
)
def test_a_malformed_graph_is_refused_at_load(nodes, error, message):
    with pytest.raises(error, match=message):
        open_session(parse_model(f"g (float[2] x, int64[2] ids) => (float[2] y) {{ {nodes} }}"), CPU)


def test_a_segment_of_a_tensor_is_refused():
    model = product()
    weight = model.graph.initializer[0]
    weight.segment.end, weight.raw_data = 10, weight.raw_data[:40]
    with pytest.raises(InvalidGraph, match="tensor 'w' does not fit its shape"):
        open_session(model, CPU)


def test_an_operator_that_no_provider_has_is_refused_with_the_reasons():
    model = parse_model("g (float[2] x) => (float[4] y) { [old] y = Tile (x, x, x) }", opset=5)
    with pytest.raises(onnx_gpu.NotImplemented, match=r"node 'old' \(Tile\).*it has no Tile for opset 5"):
        open_session(model, CPU)


@on_both_providers
def test_nodes_out_of_order_and_local_functions_run(provider):
    model = parse_model(
        """g (float[2] x) => (y, z) { y, z = local.Outer <slope = 0.5> (n)  n = Neg (x) }
        <domain: "local", opset_import: ["" : 21, "local" : 1]>
        Outer <slope> (a) => (b, a) { c = local.Inner <leak: float = @slope> (a)  b = local.Inner (c) }
        <domain: "local", opset_import: ["" : 21]>
        Inner <leak: float = 0.25> (a) => (b) { b = LeakyRelu <alpha: float = @leak> (a) }"""
    )
    model.opset_import.add(domain="local", version=1)
    results = open_session(model, provider).run(None, {"x": np.float32([8, -8])})
    assert [each.tolist() for each in results] == [[-1, 8], [-8, 8]]


def test_a_function_that_calls_itself_is_refused():
    model = parse_model(
        """g (float[2] x) => (y) { y = local.F (x) }
        <domain: "local", opset_import: ["local" : 1]> F (a) => (b) { b = local.F (a) }"""
    )
    model.opset_import.add(domain="local", version=1)
    with pytest.raises(InvalidGraph, match="recursively"):
        open_session(model, CPU)
