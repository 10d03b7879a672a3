"""Whatever is released must keep working, so the public surface changes only on purpose."""

import inspect

import onnx_gpu

RELEASED = {
    "InferenceSession": (
        "explain get_inputs get_outputs get_overridable_initializers get_provider_options get_providers run"
    ),
    "DeviceTensor": "copy device_id dtype empty from_numpy from_pointer nbytes ndim numpy ptr shape view",
    "Stream": "device_id from_pointer ptr record synchronize wait",
    "Event": "done elapsed_ms ptr synchronize",
    "Arena": "limit shrink stats",
}


def test_the_classes_have_exactly_their_released_members():
    for name, members in RELEASED.items():
        assert [member for member in dir(getattr(onnx_gpu, name)) if not member.startswith("_")] == members.split()


def test_a_session_takes_its_arguments_under_onnxruntimes_names():
    assert list(inspect.signature(onnx_gpu.InferenceSession).parameters) == [
        "path_or_bytes",
        "sess_options",
        "providers",
        "provider_options",
    ]
    assert list(inspect.signature(onnx_gpu.InferenceSession.run).parameters)[1:4] == [
        "output_names",
        "input_feed",
        "run_options",
    ]


def test_importing_everything_hides_no_builtin():
    names = {}
    exec("from onnx_gpu import *", names)
    assert "InferenceSession" in names and "NotImplemented" not in names
