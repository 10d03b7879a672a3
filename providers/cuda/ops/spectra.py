"""DFT and STFT, their windows, and the mel filter bank."""

import math
from collections.abc import Sequence

from onnx_gpu.operators.inputs import HostArray, only_element, shapes_of
from onnx_gpu.operators.sizes import Size
from onnx_gpu.operators.spectra import (
    BLACKMAN,
    HANN,
    dft_transform,
    hamming_coefficients,
    mel_band_edges,
    stft_frames,
    window_period,
)
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.fft import conjugate_part, fourier_transform, with_length
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.division import unravel
from onnx_gpu.providers.cuda.values.element_types import FLOAT64, DType, compute_type
from onnx_gpu.providers.cuda.values.scalars import (
    Scalar,
    apply,
    cast,
    choose,
    combine_all,
    equal,
    maximum,
    select,
    value_of,
    within,
)
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define, from_array
from onnx_gpu.providers.cuda.values.views import convert, elementwise, narrow, reshape, transpose, widened

# Vocoders take `atan(imaginary / real)` of frames this short. In float32 the weak bins of a steady frame cancel to
# exactly 0 / 0, where the true values are not zero; and such a frame costs only a few products for each bin.
_LONGEST_FLOAT64_FRAME = 64


@operators.register("DFT", host=["length", "axis"])
def dft(
    x: Tensor,
    length: HostArray | None = None,
    axis: HostArray | None = None,
    *,
    inverse: int,
    onesided: int,
    builder: Builder,
) -> Tensor:
    transform = dft_transform(
        x.shape,
        None if length is None else only_element(length, "dft_length"),
        -2 if axis is None else int(only_element(axis, "axis")),
        inverse,
        onesided,
    )
    order = [each for each in range(x.rank - 1) if each != transform.axis] + [transform.axis, x.rank - 1]
    moved = transpose(widened(x), order)
    outer = moved.shape[:-2]
    signal = reshape(moved, (math.prod(outer), moved.shape[-2], int(x.shape[-1])))
    is_real = inverse and onesided
    signal = _whole_spectrum(signal, transform.length) if is_real else with_length(signal, transform.length)
    result = narrow(fourier_transform(signal, 1 if inverse else -1, builder), 1, 0, transform.output_length)
    if inverse:
        result = elementwise(lambda value: value / transform.length, narrow(result, 2, 0, 1 if is_real else 2))
    result = reshape(result, (*outer, *result.shape[1:]))
    return convert(transpose(result, [order.index(each) for each in range(x.rank)]), x.dtype)


def _whole_spectrum(half: Tensor, length: Size) -> Tensor:
    """A real signal's upper bins are the conjugates of its lower ones."""
    half = with_length(half, length // 2 + 1)

    def element(index: Coordinates) -> Scalar:
        row, frequency, part = index
        mirrored = conjugate_part(half[row, length - frequency, part], part)
        return choose(within(frequency, half.shape[1]), half[index], mirrored)

    return define((half.shape[0], length, 2), half.dtype, element)


@operators.register("STFT", host=["frame_step", "frame_length"])
def stft(
    signal: Tensor,
    frame_step: HostArray,
    window: Tensor | None = None,
    frame_length: HostArray | None = None,
    *,
    onesided: int,
    builder: Builder,
) -> Tensor:
    step = only_element(frame_step, "frame_step")
    stated_length = None if frame_length is None else only_element(frame_length, "frame_length")
    count, length = stft_frames(signal.shape, step, shapes_of(window)[0], stated_length, onesided)
    if window is not None or frame_length is not None:
        length = int(length)  # it belongs to the model rather than to the signal, and a known length is much quicker
    batch, parts = signal.shape[0], 1 if signal.rank == 2 else int(signal.shape[2])
    samples = reshape(signal, (*signal.shape[:2], parts))
    is_short = isinstance(length, int) and length <= _LONGEST_FLOAT64_FRAME
    working = FLOAT64 if is_short else compute_type(signal.dtype)

    def element(index: Coordinates) -> Scalar:
        row, frame = unravel(index[0], (batch, count))
        sample = cast(samples[row, frame * step + index[1], index[2]], working)
        return sample if window is None else sample * cast(window[index[1:2]], working)

    frames = define((batch * count, length, parts), working, element)
    bins = length // 2 + 1 if onesided else length
    spectra = narrow(fourier_transform(frames, -1, builder), 1, 0, bins)
    return convert(reshape(spectra, (batch, count, bins, 2)), signal.dtype)


@operators.register("HannWindow", host=["size"])
def hann_window(size: HostArray, *, periodic: int, output_datatype: int, output_dtypes: Sequence[DType]) -> Tensor:
    return _cosine_sum(HANN, size, periodic, output_dtypes[0])


@operators.register("BlackmanWindow", host=["size"])
def blackman_window(size: HostArray, *, periodic: int, output_datatype: int, output_dtypes: Sequence[DType]) -> Tensor:
    return _cosine_sum(BLACKMAN, size, periodic, output_dtypes[0])


@operators.register("HammingWindow", host=["size"])
def hamming_window(
    size: HostArray,
    *,
    periodic: int,
    output_datatype: int,
    alpha: float | None = None,
    beta: float | None = None,
    output_dtypes: Sequence[DType],
) -> Tensor:
    return _cosine_sum(hamming_coefficients(alpha, beta), size, periodic, output_dtypes[0])


def _cosine_sum(coefficients: Sequence[float], size: HostArray, periodic: int, dtype: DType) -> Tensor:
    length = only_element(size, "size")
    period = window_period(length, periodic)

    def element(index: Coordinates) -> Scalar:
        angle = 2 * math.pi * value_of(index[0], FLOAT64) / period
        terms = [coefficient * apply("cos", order * angle) for order, coefficient in enumerate(coefficients)]
        return cast(combine_all("add", terms), dtype)

    return define([length], dtype, element)


@operators.register("MelWeightMatrix", host=["num_mel_bins", "dft_length", "sample_rate", "lower_edge", "upper_edge"])
def mel_weight_matrix(
    num_mel_bins: HostArray,
    dft_length: HostArray,
    sample_rate: HostArray,
    lower_edge: HostArray,
    upper_edge: HostArray,
    *,
    output_datatype: int,
    output_dtypes: Sequence[DType],
) -> Tensor:
    bands, length = int(only_element(num_mel_bins, "num_mel_bins")), int(only_element(dft_length, "dft_length"))
    hertz = float(only_element(lower_edge, "lower_edge_hertz")), float(only_element(upper_edge, "upper_edge_hertz"))
    edges = from_array(mel_band_edges(bands, length, int(only_element(sample_rate, "sample_rate")), *hertz))

    def element(index: Coordinates) -> Scalar:
        at = value_of(index[0], FLOAT64)
        low, peak, high = (cast(edges[index[1] + step,], FLOAT64) for step in range(3))
        slope = select(at < peak, (at - low) / maximum(peak - low, 1), (high - at) / maximum(high - peak, 1))
        return cast(select(equal(at, peak), 1, maximum(slope, 0)), output_dtypes[0])

    return define((length // 2 + 1, bands), output_dtypes[0], element)
