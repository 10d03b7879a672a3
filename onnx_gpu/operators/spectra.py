"""The sizes of Fourier transforms, and the coefficients of window functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.operators.inputs import HostArray, only_element
from onnx_gpu.operators.shapes import normalize_axis, same_size
from onnx_gpu.operators.sizes import Shape, Size

_WINDOWS = {
    "HannWindow": (0.5, -0.5),
    "BlackmanWindow": (0.42, -0.5, 0.08),
    "HammingWindow": (25 / 46, -21 / 46),  # before opset 29, which gave it attributes
}


@dataclass(frozen=True, eq=False)
class Transform:
    """The signal is cut or padded with zeros to `length`; a one-sided inverse reads `length // 2 + 1` bins."""

    axis: int
    length: Size
    output_length: Size


def dft_transform(
    shape: Shape, dft_length: HostArray | None, given_axis: HostArray | None, inverse: int, onesided: int
) -> Transform:
    length, axis = only_element(dft_length, "dft_length"), only_element(given_axis, "axis", default=-2)
    _check_components(shape)
    axis = normalize_axis(axis, len(shape))
    if axis == len(shape) - 1:
        raise ValueError("the last axis holds real and imaginary parts, and cannot be transformed")
    if onesided and shape[-1] != (2 if inverse else 1):
        raise ValueError(f"a one-sided {'inverse needs complex' if inverse else 'transform needs real'} input")
    if length is None:
        length = 2 * (shape[axis] - 1) if onesided and inverse else shape[axis]
    if length < 1:
        raise ValueError(f"dft_length must be positive, not {length}")
    return Transform(axis, length, length // 2 + 1 if onesided and not inverse else length)


def stft_frames(
    signal: Sequence[Size], step: Size, window: Sequence[Size] | None, length: Size | None, onesided: int
) -> tuple[Size, Size]:
    """How many frames there are, and how long each is. A signal of rank 2 is real, as in onnxruntime."""
    if len(signal) not in (2, 3):
        raise ValueError("the signal must have rank 3")
    if len(signal) == 3:
        _check_components(signal)
        if onesided and signal[2] == 2:
            raise ValueError("a one-sided transform needs real input")
    if window is not None:
        if len(window) != 1:
            raise ValueError("the window must have rank 1")
        length = window[0] if length is None else same_size(length, window[0], "frame_length and the window's length")
    length = signal[1] if length is None else length
    if step < 1 or not 1 <= length <= signal[1]:
        raise ValueError(f"frames of {length} samples, {step} apart, do not fit a signal of {signal[1]}")
    return (signal[1] - length) // step + 1, length


def _check_components(shape: Sequence[Size]) -> None:
    if len(shape) < 2 or shape[-1] not in (1, 2):
        raise ValueError("the last axis must have size 1 for real values, or 2 for complex ones")


class CosineWindow(NamedTuple):
    """Element n is the sum over k of `coefficients[k] * cos(2 pi k n / period)`."""

    periodic: int
    alpha: float | None = None
    beta: float | None = None

    def coefficients(self, op_type: str) -> Sequence[float]:
        return _WINDOWS[op_type] if self.alpha is None or self.beta is None else (self.alpha, -self.beta)

    def period(self, length: Size) -> Size:
        if length < 0:
            raise ValueError(f"size cannot be {length}")
        return length if self.periodic else length - 1


def mel_band_edges(inputs: Sequence[HostArray]) -> tuple[NDArray[np.int64], int]:
    """The edges, and the number of bins. Band `i` rises from `edges[i]`, peaks at the next and ends at the third."""
    bands, dft_length, sample_rate = map(int, map(only_element, inputs, ("num_mel_bins", "dft_length", "sample_rate")))
    lower, upper = map(float, map(only_element, inputs[3:], ("lower_edge_hertz", "upper_edge_hertz")))
    if bands < 0 or dft_length < 1 or sample_rate < 1:
        raise ValueError("num_mel_bins cannot be negative, and dft_length and sample_rate must be positive")
    if not 0 <= lower <= upper or (dft_length + 1) * upper // sample_rate > dft_length // 2:
        raise ValueError(f"the range from {lower} to {upper} Hz is not within the spectrum")
    low, high = (2595 * np.log10(1 + hertz / 700) for hertz in (lower, upper))
    mels = low + np.arange(bands + 2) * ((high - low) / (bands + 2))  # ONNX stops one step short of the upper edge
    edges: NDArray[np.int64] = ((dft_length + 1) * (700 * (10 ** (mels / 2595) - 1)) // sample_rate).astype(np.int64)
    return edges, dft_length // 2 + 1
