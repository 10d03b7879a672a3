"""Fourier transforms, their windows, and the mel filter bank."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnx_gpu.operators.inputs import only_element
from onnx_gpu.operators.spectra import (
    BLACKMAN,
    HANN,
    dft_transform,
    hamming_coefficients,
    mel_band_edges,
    stft_frames,
    window_period,
)
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.precision import widens
from onnx_gpu.providers.cpu.registry import operators


@operators.register("DFT", host=["length", "axis"])
@widens
def dft(x: Array, length: Array | None = None, axis: Array | None = None, *, inverse: int, onesided: int) -> Array:
    transform = dft_transform(
        x.shape,
        None if length is None else only_element(length, "dft_length"),
        -2 if axis is None else only_element(axis, "axis"),
        inverse,
        onesided,
    )
    if onesided and inverse:
        return np.fft.irfft(_numbers(x), transform.length, transform.axis)[..., None]
    function = np.fft.ifft if inverse else np.fft.rfft if onesided else np.fft.fft
    return _components(function(_numbers(x), transform.length, transform.axis))


@operators.register("STFT", host=["frame_step", "frame_length"])
@widens
def stft(
    signal: Array, frame_step: Array, window: Array | None = None, frame_length: Array | None = None, *, onesided: int
) -> Array:
    step = only_element(frame_step, "frame_step")
    stated_length = None if frame_length is None else only_element(frame_length, "frame_length")
    _, length = stft_frames(signal.shape, step, None if window is None else window.shape, stated_length, onesided)
    # In float32, a faint bin of a flat frame rounds to exactly 0, and models divide one part of it by the other.
    frames = sliding_window_view(_numbers(np.atleast_3d(signal).astype(np.float64)), length, axis=1)[:, ::step]
    frames = frames if window is None else frames * window
    return _components(np.fft.rfft(frames) if onesided else np.fft.fft(frames))


def _numbers(x: Array) -> Array:
    return (
        x[..., 0] if x.shape[-1] == 1 else np.ascontiguousarray(x).view(np.promote_types(x.dtype, np.complex64))[..., 0]
    )


def _components(spectrum: Array) -> Array:
    return np.stack([spectrum.real, spectrum.imag], axis=-1)


@operators.register("HannWindow", host=["size"])
def hann_window(size: Array, *, periodic: int, output_datatype: int) -> Array:
    return _cosine_sum(HANN, size, periodic)


@operators.register("BlackmanWindow", host=["size"])
def blackman_window(size: Array, *, periodic: int, output_datatype: int) -> Array:
    return _cosine_sum(BLACKMAN, size, periodic)


@operators.register("HammingWindow", host=["size"])
def hamming_window(
    size: Array, *, periodic: int, output_datatype: int, alpha: float | None = None, beta: float | None = None
) -> Array:
    return _cosine_sum(hamming_coefficients(alpha, beta), size, periodic)


def _cosine_sum(coefficients: Sequence[float], size: Array, periodic: int) -> Array:
    length = only_element(size, "size")
    angles = 2 * np.pi * np.arange(length) / window_period(length, periodic)
    return np.asarray(sum(coefficient * np.cos(order * angles) for order, coefficient in enumerate(coefficients)))


@operators.register("MelWeightMatrix", host=["num_mel_bins", "dft_length", "sample_rate", "lower_edge", "upper_edge"])
@widens
def mel_weight_matrix(
    num_mel_bins: Array,
    dft_length: Array,
    sample_rate: Array,
    lower_edge: Array,
    upper_edge: Array,
    *,
    output_datatype: int,
) -> Array:
    edges = mel_band_edges(
        only_element(num_mel_bins, "num_mel_bins"),
        only_element(dft_length, "dft_length"),
        only_element(sample_rate, "sample_rate"),
        only_element(lower_edge, "lower_edge_hertz"),
        only_element(upper_edge, "upper_edge_hertz"),
    )
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(dft_length.item() // 2 + 1)[:, None]
    slope = np.where(bins < peak, (bins - low) / np.maximum(peak - low, 1), (high - bins) / np.maximum(high - peak, 1))
    return np.where(bins == peak, 1, np.maximum(slope, 0))
