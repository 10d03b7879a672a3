import pytest

from onnx_gpu import InvalidArgument
from onnx_gpu.serve.model_config import ModelConfig, read_config

TRITONS = """
# As it was written for Triton { with a brace in a comment.
name: "m"
platform: "onnxruntime_onnx"
default_model_filename: "bért.onnx"
max_batch_size : 8
input [ { name: "x" data_type: TYPE_FP32 dims: [ -1, 3 ] reshape: { shape: [ ] } }, { name: "}" optional: true } ]
output { name: "y", data_type: TYPE_FP32, dims: 4 }
instance_group [ { count: 2, kind: KIND_GPU, gpus: [ 0, 1 ] rate_limiter { resources [ { name: "a" } ] } } ]
optimization { execution_accelerators {
  gpu_execution_accelerator : [ { name : "tensorrt" parameters { key: "precision_mode" value: "FP16" } } ]
} }
parameters: [ { key: "intra_op_thread_count" value: { string_value: "1" } } ]
model_warmup [ { name: "a" batch_size: 1 inputs: { key: "x" value: { dims: [ 3 ] zero_data: true } } } ]
dynamic_batching {
  preferred_batch_size: [ 4, 8 ]
  max_queue_delay_microseconds: 100
  default_queue_policy { max_queue_size: 5 }
}
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "config.pbtxt").write_bytes(text.encode(encoding))
    return read_config(tmp_path / "config.pbtxt", "m")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_config_for_triton_is_read_and_what_is_ignored_is_listed(tmp_path, encoding, newline):
    ignored = "output optimization instance_group parameters"
    ignored += " dynamic_batching.preferred_batch_size dynamic_batching.default_queue_policy"
    shapes = (("x", (-1, 3)), ("}", ())), (("x", (3,)), ("}", ()))
    expected = ModelConfig(8, True, 100, "bért.onnx", ignored_fields=tuple(ignored.split()), shapes=shapes)
    assert read(tmp_path, TRITONS.replace("\n", newline), encoding) == expected


def test_an_empty_config_changes_nothing(tmp_path):
    assert read(tmp_path, "") == ModelConfig()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_batchsize: 8", "did you mean max_batch_size"),
        ("max_batch_size: 8 dynamicBatching {}", "did you mean dynamic_batching"),
        ("max_batch_size: 8 dynamic_batching { max_queue_delay: 1 }", "did you mean max_queue_delay_microseconds"),
        ("max_queue_delay_microseconds: 1", "the top level has no field"),
        ("\nmax_batch_size: eight", "2:17"),
        ("max_batch_size = 8", "config.pbtxt: 1:"),
        ("max_batch_size: 8 max_batch_size: 9", "multiple"),
        ("max_batch_size: -1", "0 or more"),
        ("dynamic_batching {}", "needs a max_batch_size"),
        ("input [ { name: 'x' ", "config.pbtxt: 1:"),
        ("name: 'other'", "differs from the folder's"),
        ("backend: 'python'", "only ONNX"),
        ("sequence_batching {}", "not supported"),
        ("default_model_filename: '../a.onnx'", "without a folder"),
        ("version_policy { latest {} }", "chooses no version"),
        ("version_policy { all {} latest { num_versions: 1 } }", "only one of"),
    ],
)
def test_a_mistake_is_explained(tmp_path, text, cause):
    with pytest.raises(InvalidArgument, match=cause):
        read(tmp_path, text)


def test_another_encoding_is_explained(tmp_path):
    with pytest.raises(InvalidArgument, match="not UTF-8"):
        read(tmp_path, "max_batch_size: 8", "utf-16")
