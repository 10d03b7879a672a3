import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.support import parse_model

NEGATE = "g (float[n] x) => (float[n] y) { y = Neg(x) }"
SUBTRACT = "g (float[n] a, float[n] b) => (float[n] y) { y = Sub(a, b) }"
A, B = np.float32([5, 7]), np.float32([1, 2])


def outputs_of(run, model, *arguments):
    finished = run(model, *arguments, "-o", "out.json")
    assert finished.status == 0, finished.err
    return json.loads(Path("out.json").read_text())


@pytest.fixture
def files(run):
    for name, array in {"a": A, "b": B, "first": A, "second": B, "k=v": B, "double": A.astype(float)}.items():
        np.save(f"{name}.npy", array)
    np.save("objects.npy", np.array([{}]))
    np.savez("both.npz", b=B, a=A)
    np.savez("unnamed.npz", A)
    for file, (array, name) in {"input_0": (A, ""), "input_1": (B, ""), "named": (B, "b")}.items():
        onnx.save_tensor(numpy_helper.from_array(array, name), f"{file}.pb")
    Path("both.json").write_text('{"a": [5, 7.0], "b": [1, 2]}')
    Path("bare.JSON").write_text("[5, 7]")
    Path("ragged.json").write_text('{"a": [[1], [2, 3]], "b": [1]}')
    Path("folder.npy").mkdir()
    for suffix in ".npy", ".npz", ".pb", ".json":
        Path(f"empty{suffix}").touch()
        Path(f"junk{suffix}").write_bytes(b"\xff\x00 junk")
    Path("cut.npy").write_bytes(Path("a.npy").read_bytes()[:-2])


@pytest.mark.parametrize(
    "requests",
    [
        "b.npy a.npy",
        "b=second.npy a=first.npy",
        "a.npy b=k=v.npy",
        "both.npz",
        "a=both.npz b.npy",
        "a=unnamed.npz b.npy",
        "input_1.pb input_0.pb",
        "named.pb a.npy",
        "both.json",
        "a=bare.JSON b=both.json",
    ],
)
def test_each_file_reaches_its_input(run, files, requests):
    assert outputs_of(run, SUBTRACT, *(f"--input={each}" for each in requests.split())) == {"y": [4, 5]}


@pytest.mark.parametrize("file", ["first.npy", "unnamed.npz", "bare.JSON"])
def test_the_only_input_needs_no_name(run, files, file):
    assert outputs_of(run, NEGATE, "-i", file) == {"y": [-5, -7]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(run, encoding):
    Path("in.json").write_bytes('{\r\n"x": [1,\r\n2]\r\n}\r\n'.encode(encoding))
    assert outputs_of(run, NEGATE, "-i", "in.json") == {"y": [-1, -2]}


def test_a_sequence_comes_from_json_or_protobuf(run):
    model = "g (seq(float[n]) x) => (float[m] y) { y = ConcatFromSequence<axis = 0>(x) }"
    Path("in.json").write_text("[[5, 7], [1, 2]]")
    Path("in.pb").write_bytes(numpy_helper.from_list([A, B]).SerializeToString())
    assert outputs_of(run, model, "-i", "in.json") == outputs_of(run, model, "-i", "in.pb") == {"y": [5, 7, 1, 2]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-i first.npy", "say which input first.npy is for"),
        ("-i a.npy", "the feed lacks 'b'"),
        ("-i c=a.npy", "no input 'c'"),
        ("-i both.npz -i a.npy", "'a' is given twice"),
        ("-i a=double.npy -i b.npy", "'a' has element type float64"),
        ("-i ragged.json", "form no tensor"),
        ("-i absent.npz", "cannot read absent.npz"),
        ("-i a=folder.npy", "cannot read folder.npy"),
        ("-i a.csv", "ends in .npy, .npz, .pb or .json"),
        ("-i a=objects.npy", "not a valid .npy file"),
        ("-i a=cut.npy", "not a valid .npy file"),
        *[
            (f"-i a={stem}.{kind}", f"not a valid .{kind} file")
            for stem in ("empty", "junk")
            for kind in ("npy", "npz", "pb", "json")
        ],
        ("-i both.npz --shape a=2", "cannot go with --input"),
        ("--shape a", "such as input_ids=2x16"),
        ("--shape a=-1", "such as input_ids=2x16"),
        ("--shape c=2", "no input 'c'"),
        ("--shape a=2x3", "has rank 2"),
        ("--shape a=2 --shape b=3", "The inputs were random: a [2], b [3]"),
        ("--shape a=99999999999999999999", "cannot be as large"),
        ("--shape a=99999999999999999", "out of memory"),
        ("-o out.txt", "ends in .npz or .json"),
        ("-o absent/out.npz", "there is no folder absent"),
    ],
)
def test_a_mistake_gets_a_message(run, files, arguments, message):
    finished = run(SUBTRACT, *arguments.split())
    assert (finished.status, finished.out) == (1, "")
    assert finished.err.startswith("error: ") and message in finished.err


def test_a_missing_or_damaged_model_gets_a_message(run):
    assert "model.onnx" in run(None).err
    Path("model.onnx").write_text("not a model")
    assert run(None).status == 1


def test_a_shape_holds_for_every_input_with_the_same_axes(run):
    model = "g (float[n, m] a, float[n, m] b, float[n, k, 3] c) => (float[n, m] y) { y = Sub(a, b) }"
    shapes = json.loads(run(model, "--shape", "b=4x5", "--json").out)["random_inputs"]
    assert shapes == {"a": [4, 5], "b": [4, 5], "c": [4, 32, 3]}


def test_random_integers_are_valid_indices_and_masks(run):
    text = """g (int64[n, m] input_ids, int64[n, m] token_type_ids, int64[n, m] position_ids, int32[n, m] mask)
        => (float[n, m] words, float[n, m] types, float[n, m] places, int32[n, m] kept) {
        words = Gather(two, input_ids)
        types = Gather(one, token_type_ids)
        places = Gather(many, position_ids)
        kept = Identity(mask)
    }"""
    model = parse_model(text, one=np.float32([9]), two=A, many=np.arange(32, dtype=np.float32))
    outputs = outputs_of(run, model)
    assert set(outputs["words"][0]) == {5, 7}
    assert (outputs["types"], outputs["places"], outputs["kept"]) == ([[9] * 32], [list(range(32))], [[1] * 32])
    assert outputs_of(run, model) == outputs


def identity(element):
    return f"g ({element}[] x) => ({element}[] y) {{ y = Identity(x) }}"


@pytest.mark.parametrize(
    ("element", "text", "want"),
    [
        ("uint64", "[18446744073709551615, 1]", [2**64 - 1, 1]),
        ("int64", "[9007199254740993, 1.0]", [2**53 + 1, 1]),
        ("int64", "[9007199254740993.0, -9.007199254740995E+15]", [2**53 + 1, -(2**53) - 3]),
        ("double", "[0.1, 100000000000000000000, -Infinity]", [0.1, 1e20, -np.inf]),
        ("float", "0.5", 0.5),
    ],
)
def test_numbers_in_json_are_read_and_written_exactly(run, element, text, want):
    Path("in.json").write_text(text)
    assert outputs_of(run, identity(element), "-i", "in.json") == {"y": want}


@pytest.mark.parametrize(
    ("element", "text", "message"),
    [
        ("string", '["a", null]', "None is no string"),
        ("string", '["a", 1.5]', "1.5 is no string"),
        ("float", "[1.5, null]", "None is no number"),
        ("int64", "[4503599627370497.5]", "int64 cannot hold, such as 4503599627370497.5"),
        ("int64", "[1e999999999]", "int64 cannot hold"),
        ("double", "[1e400]", "float64 cannot hold, such as 1E+400"),
        ("double", "[1e99999999999999999999]", "not a valid .json file"),
    ],
)
def test_json_that_the_input_cannot_hold_is_refused(run, element, text, message):
    Path("in.json").write_text(text)
    finished = run(identity(element), "-i", "in.json")
    assert finished.status == 1 and message in finished.err
