import numpy as np
import pytest
from scipy import signal

from onnx_gpu import errors
from tests.operators.onnxruntime_oracle import arrays, assert_like_onnxruntime
from tests.support import assert_same, on_both_providers, random_array, run_node

pytestmark = on_both_providers


@pytest.mark.parametrize(
    ("parts", "length", "axis", "attributes"),
    [
        (1, None, None, {}),
        (2, 5, 0, {}),
        (2, 11, -3, {"inverse": 1}),
        (1, 9, 1, {"onesided": 1}),
        (1, 4, 2, {"onesided": 1}),
        (2, None, 2, {"onesided": 1, "inverse": 1}),
        (2, 13, 2, {"onesided": 1, "inverse": 1}),
    ],
)
def test_dft(provider, parts, length, axis, attributes):
    optional = [] if axis is None else [length, axis]  # onnxruntime crashes on an axis with an empty name
    assert_like_onnxruntime(provider, "DFT", [random_array((3, 6, 7, parts)), *optional], **attributes)


def test_dft_of_opset_17_takes_axis_1(provider):
    assert_like_onnxruntime(provider, "DFT", [random_array((2, 5, 3, 2))], opset=17)


@pytest.mark.parametrize(("shape", "axis", "reason"), [((4, 2), -1, "last axis"), ((4, 3), 0, "size 1 for real")])
def test_malformed_dft(provider, shape, axis, reason):
    with pytest.raises(errors.Fail, match=reason):
        run_node(provider, "DFT", [random_array(shape), None, axis])


@pytest.mark.parametrize(("parts", "onesided", "windowed"), [(1, 1, True), (1, 0, False), (2, 0, True)])
def test_stft(provider, parts, onesided, windowed):
    x, window = random_array((2, 23, parts)), random_array((6,))
    samples = x[..., 0] + (1j * x[..., 1] if parts == 2 else 0)
    frames = np.stack([samples[:, start : start + 6] for start in range(0, 18, 4)], axis=1) * (
        window if windowed else 1
    )
    spectrum = frames @ np.exp(-2j * np.pi * np.outer(range(6), range(4 if onesided else 6)) / 6)
    got = run_node(provider, "STFT", [x, 4, window, None] if windowed else [x, 4, None, 6], onesided=onesided)
    assert_same(got, [np.stack([spectrum.real, spectrum.imag], axis=-1).astype(np.float32)], atol=1e-5)


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize(
    ("op_type", "name"),
    [("HannWindow", "hann"), ("BlackmanWindow", "blackman"), ("HammingWindow", ("general_hamming", 25 / 46))],
)
def test_windows(provider, op_type, name, periodic):
    got = run_node(provider, op_type, [9], periodic=periodic, output_datatype=11)
    assert_same(got, [signal.get_window(name, 9, fftbins=bool(periodic))])


@pytest.mark.parametrize(("bands", "length"), [(6, 64), (20, 16)])
def test_mel_weight_matrix(provider, bands, length):
    assert_like_onnxruntime(provider, "MelWeightMatrix", [bands, length, 16000, *arrays(np.float32, 20, 7600)])


def test_no_bin_of_a_flat_frame_rounds_to_zero(provider):
    """Vocoders take the phase as Atan(imaginary / real)."""
    frames, window = np.repeat(random_array((500, 1)), 20, axis=1), signal.get_window("hann", 20).astype(np.float32)
    (spectrum,) = run_node(provider, "STFT", [frames[..., None], np.int64(5), window])
    exact = np.fft.rfft(frames.astype(np.float64) * window)
    assert (spectrum[:, 0] != 0).any(-1)[abs(exact) > 1e-12].all()
