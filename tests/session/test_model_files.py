"""Files as people have them, files that are no models, and files that reach for what lies outside their folder."""

import gzip
import io
import os
import pickle
import resource
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import onnx_gpu
from onnx_gpu import Fail, InferenceSession, InvalidGraph, InvalidProtobuf, NoSuchFile
from tests.session.test_loading import W, X, check_product, product, save_with_external_data
from tests.support import CPU, assert_same, on_both_providers, open_session, parse_model


def external(name, location, shape, data_type=TensorProto.FLOAT, offset=0):
    tensor = TensorProto(name=name, data_type=data_type, dims=shape, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=str(location))
    tensor.external_data.add(key="offset", value=str(offset))
    return tensor


def saved(model, path):
    path.write_bytes(model.SerializeToString())
    return path


def sparse_file(path, nbytes, start=b"", end=b""):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(nbytes)
        file.seek(nbytes - len(end))
        file.write(end)
    return path


def test_hard_links_load(tmp_path):
    original = save_with_external_data(tmp_path / "store").parent
    for name in "model.onnx", "weights.bin":
        (tmp_path / name).hardlink_to(original / name)
    check_product(tmp_path / "model.onnx")


@pytest.mark.parametrize("name", ["模型 копия/ملف (1).onnx", "a/MODEL.ONNX", "a/model.Onnx", "a/model", "a/model.json"])
def test_any_name_will_do(tmp_path, name):
    path = tmp_path / name
    check_product(save_with_external_data(path.parent).rename(path))


@pytest.mark.parametrize("suffix", [".onnxtxt", ".ONNXTEXT", ".textproto", ".json"])
@pytest.mark.parametrize("saved_on_windows", [False, True])
def test_text_forms_load(tmp_path, suffix, saved_on_windows):
    path = tmp_path / f"model{suffix}"
    text = onnx.printer.to_text(product()) if "onnx" in suffix.lower() else None
    content = text.encode() if text else onnx.serialization.registry.get(suffix[1:]).serialize_proto(product())
    path.write_bytes(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n") if saved_on_windows else content)
    check_product(path)


def test_the_text_syntax_is_known_by_its_content():
    check_product(f"# a comment\n{onnx.printer.to_text(product())}".encode())


@on_both_providers
def test_a_model_over_2_gb_loads(provider, tmp_path):
    rows = 5 << 28  # 5 GiB, so that offsets need more than 32 bits
    model = parse_model("g (float[3, 20] x) => (y, last) { y = MatMul (x, w)  last = Gather (big, at) }", at=[-1])
    sparse_file(tmp_path / "data", 4 * rows + W.nbytes, end=np.float32(7).tobytes() + W.tobytes())
    model.graph.initializer.extend([external("big", "data", [rows]), external("w", "data", W.shape, offset=4 * rows)])
    session = open_session(saved(model, tmp_path / "model.onnx"), provider)
    assert_same(session.run(None, {"x": X}), [X @ W, np.float32([7])], atol=1e-5)


@pytest.mark.parametrize("file_bytes", [4, 1 << 20], ids=["small", "large"])
def test_more_data_files_than_may_be_open(tmp_path, file_bytes):
    count = 3000 if file_bytes == 4 else 400
    names = [f"w{at}" for at in range(count)]
    model = parse_model(f"g (float[1] x) => (y) {{ y = Concat <axis = 0> (x, {', '.join(names)}) }}")
    for at, name in enumerate(names):
        sparse_file(tmp_path / name, file_bytes, start=np.float32(at).tobytes())
        model.graph.initializer.append(external(name, name, [1]))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(len(os.listdir("/dev/fd")) + 300, hard), hard))
    try:
        (y,) = open_session(saved(model, tmp_path / "model.onnx"), CPU).run(None, {"x": np.float32([-1])})
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert y.tolist() == list(range(-1, count))


@on_both_providers
def test_unused_domains_and_wrong_declared_shapes_do_no_harm(provider):
    model = parse_model("g (float[batch, 20] x) => (float[7, 7, 7] y) { p = MatMul (x, w)  y = Identity (p) }", w=W)
    model.graph.value_info.append(helper.make_tensor_value_info("p", TensorProto.INT8, [1]))
    model.opset_import.extend([helper.make_opsetid("org.nobody", 9), helper.make_opsetid("ai.onnx.ml", 99)])
    check_product(model, provider)


def test_a_function_s_nodes_may_be_out_of_order():
    model = parse_model(
        """g (float[2] x) => (y) { y = local.F (x) }
        <domain: "local", opset_import: ["" : 21]> F (a) => (b) { b = Relu (n)  n = Neg (a) }"""
    )
    model.opset_import.add(domain="local", version=1)
    assert open_session(model, CPU).run(None, {"x": np.float32([1, -2])})[0].tolist() == [0, 2]


def test_a_node_s_name_may_be_in_another_encoding_but_not_its_operator():
    model = product()
    model.graph.node[0].name = "node"
    check_product(model.SerializeToString().replace(b"node", "节点".encode("gbk")))
    with pytest.raises(InvalidGraph, match="is not UTF-8"):
        open_session(model.SerializeToString().replace(b"MatMul", b"Mat\xfful"), CPU)


def zipped():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (zipped(), "zip archive or a PyTorch checkpoint"),
        (pickle.dumps({"weight": [1.0]}, protocol=2), "pickle, such as a PyTorch checkpoint"),
        (gzip.compress(product().SerializeToString(), mtime=0), "gzip"),
        (b"\x14\0\0\0ORTM" + bytes(64), r"\.ort format"),
        (b'\x10\0\0\0\0\0\0\0{"__metadata__":{}}', "safetensors"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (b"\xef\xbb\xbf\r\n<html><body>Sign in</body></html>", "HTML page"),
        (product().SerializeToString()[:2], "no graph, and may be truncated"),
        (b"<ir_version: 10> g (float x) => (y) { y = Relu (x", "text cannot be parsed"),
        (b"<ir_version: 10> g (" + b"seq(" * 100_000, "nests brackets"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_a_file_is_instead_is_named(content, cause):
    with pytest.raises(InvalidProtobuf, match=cause):
        open_session(content, CPU)


@pytest.mark.parametrize(("start", "cause"), [(b"PK\x03\x04", "zip archive"), (b"\x08\x0a", "limit of 2 GB")])
def test_a_huge_file_is_judged_by_its_start(tmp_path, start, cause):
    with pytest.raises(InvalidProtobuf, match=cause):
        open_session(sparse_file(tmp_path / "model.onnx", 1 << 40, start), CPU)


def test_a_link_to_a_blob_that_was_never_fetched(tmp_path):
    (tmp_path / "model.onnx").symlink_to("blobs/1a2b")
    with pytest.raises(NoSuchFile, match="link to a file that is missing"):
        open_session(tmp_path / "model.onnx", CPU)


def test_external_data_that_is_a_git_lfs_pointer(tmp_path):
    path = save_with_external_data(tmp_path)
    (tmp_path / "weights.bin").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1600\n")
    with pytest.raises(Fail, match=r"'weights\.bin', is a git-LFS pointer"):
        open_session(path, CPU)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dims": [20, 20], "raw_data": bytes(12)}, "does not fit"),
        ({"dims": [20, 20], "float_data": [1.0]}, "does not fit"),
        ({"dims": [20, 20], "int64_data": [1] * 400}, "does not fit"),
        ({"dims": [20, 20]}, "no data"),
        ({"dims": [-1, 20], "raw_data": W.tobytes()}, "which no tensor can have"),
    ],
)
def test_data_that_does_not_fit_its_shape(fields, cause):
    model = product()
    model.graph.initializer[0].CopyFrom(TensorProto(name="w", data_type=TensorProto.FLOAT, **fields))
    with pytest.raises(InvalidGraph, match=f"tensor 'w'.*{cause}"):
        open_session(model, CPU)


def holding(tensor, place):
    """A model that has the tensor in one of the places where ONNX allows one."""
    model = parse_model(
        """g (bool c) => (y) { y = If (c) <then_branch = t () => (a) { a = local.F () },
                                           else_branch = e () => (b) { b = Constant <value = float[1] {0}> () }> }
        <domain: "local", opset_import: ["" : 21]> F () => (r) { r = Constant <value = float[1] {0}> () }"""
    )
    model.opset_import.add(domain="local", version=1)
    then_branch, else_branch = (attribute.g for attribute in model.graph.node[0].attribute)
    match place:
        case "initializer":
            model.graph.initializer.append(tensor)
            model.graph.node.append(helper.make_node("Identity", [tensor.name], ["read"]))
        case "subgraph":
            else_branch.node[0].attribute[0].t.CopyFrom(tensor)
        case "function":
            model.functions[0].node[0].attribute[0].t.CopyFrom(tensor)
        case "list of tensors":
            then_branch.node[0].attribute.append(helper.make_attribute("tables", [tensor]))
    return model


@pytest.mark.parametrize("place", ["initializer", "subgraph", "function", "list of tensors"])
@pytest.mark.parametrize("location", ["../secret", "inner/../../secret", "{parent}/secret", "link", "folder/secret"])
def test_external_data_cannot_lie_outside_the_folder(tmp_path, monkeypatch, place, location):
    (tmp_path / "secret").write_bytes(bytes(4))
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to("../secret")
    (folder / "folder").symlink_to("..")
    path = saved(holding(external("w", location.format(parent=tmp_path), [1]), place), folder / "model.onnx")
    monkeypatch.chdir(folder)
    options = onnx_gpu.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    for source in path, path.name, path.read_bytes():
        with pytest.raises(Fail, match="outside the model's folder"):
            InferenceSession(source, options, [CPU])


@pytest.mark.parametrize("location", ["loop", "pipe", ".", "a\0b", "x" * 5000], ids=lambda text: repr(text[:5]))
def test_external_data_that_is_no_file_is_missing(tmp_path, location):
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Fail, match="is missing"):
        open_session(saved(holding(external("w", location, [1]), "initializer"), tmp_path / "model.onnx"), CPU)


def test_strings_cannot_be_external(tmp_path):
    (tmp_path / "data").write_bytes(bytes(8))
    model = holding(external("w", "data", [1], TensorProto.STRING), "initializer")
    with pytest.raises(Fail, match="holds strings"):
        open_session(saved(model, tmp_path / "model.onnx"), CPU)
