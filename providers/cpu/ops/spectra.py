"""Fourier transforms, their windows, and the mel filter bank."""

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from onnx_gpu.operators.inputs import only_element
from onnx_gpu.operators.spectra import CosineWindow, dft_transform, mel_band_edges, stft_frames
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.registry import operators, widens


@operators.register("DFT", host=["length", "axis"])
@widens
def dft(x: Array, length: Array | None = None, axis: Array | None = None, *, inverse: int, onesided: int) -> Array:
    transform = dft_transform(x.shape, length, axis, inverse, onesided)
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
    stated_length = only_element(frame_length, "frame_length")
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
@operators.register("BlackmanWindow", host=["size"])
@operators.register("HammingWindow", host=["size"])
def cosine_window(size: Array, *, window: CosineWindow, node: ir.Node) -> Array:
    length, coefficients = only_element(size, "size"), window.coefficients(node.op_type)
    angles = 2 * np.pi * np.arange(length) / window.period(length)
    return np.asarray(sum(coefficient * np.cos(order * angles) for order, coefficient in enumerate(coefficients)))


@operators.register("MelWeightMatrix")
@widens
def mel_weight_matrix(*inputs: Array) -> Array:
    edges, count = mel_band_edges(inputs)
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(count)[:, None]
    slope = np.where(bins < peak, (bins - low) / np.maximum(peak - low, 1), (high - bins) / np.maximum(high - peak, 1))
    return np.where(bins == peak, 1, np.maximum(slope, 0))
