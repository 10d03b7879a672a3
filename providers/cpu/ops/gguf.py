"""DequantizePacked. Each decoder takes [blocks, bytes], and returns each block's float32 values in order."""

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from onnx_gpu.operators.gguf import FP4_DOUBLED_LEVELS, IQ4_LEVELS, block_format, codebook
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.registry import operators


@operators.register("DequantizePacked")
def dequantize_packed(x: Array, *, format: str, shape: Sequence[int]) -> Array:
    scheme = block_format(format, x.shape, shape)
    if x.size == 0:
        return np.empty(shape, np.float32)
    return _DECODERS[scheme.name](x.reshape(-1, scheme.bytes)).reshape(shape)


def _read(data: Array, dtype: str) -> Array:
    return np.ascontiguousarray(data).view(dtype)


def _half(blocks: Array, offset: int = 0) -> Array:
    return _read(blocks[:, offset : offset + 2], "<f2").astype(np.float32)


def _fields(words: Array, bits: int, run: int = 1, count: int | None = None) -> Array:
    """Bit fields, lowest first. Each `run` of words gives its first fields, then its second, and so on."""
    shifts = bits * np.arange(count or words.itemsize * 8 // bits, dtype=words.dtype)[:, None]
    fields: Array = (words.reshape(len(words), -1, 1, run) >> shifts) & ((1 << bits) - 1)
    return fields.reshape(len(words), -1).astype(np.int16)


def _scaled(scales: Array, codes: Array, offsets: Array | None = None) -> Array:
    """A block's codes are divided evenly among its scales."""
    grouped = codes.reshape(*scales.shape, -1).astype(np.float32)
    values: Array = scales.astype(np.float32)[..., None] * grouped
    if offsets is not None:
        values += offsets[..., None]
    return values


def _levels(table: Sequence[int], codes: Array) -> Array:
    return np.asarray(np.array(table, np.int8)[codes])


def _five_bits(data: Array) -> Array:
    return np.asarray(_fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1) << 4)


def _q2_k(b: Array) -> Array:
    return _scaled(_half(b, 80) * (b[:, :16] & 15), _fields(b[:, 16:80], 2, 32), -_half(b, 82) * (b[:, :16] >> 4))


def _q3_k(b: Array) -> Array:
    scales = (_fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4) - 32
    return _scaled(_half(b, 108) * scales, (_fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2) - 4)


def _with_six_bit_scales(b: Array, codes: Array) -> Array:
    """Four scales fill the low bits of four bytes. The other four are in their high bits and in shared nibbles."""
    scales, minima = (
        np.hstack([own & 63, nibbles | (own >> 6) << 4])
        for own, nibbles in ((b[:, 4:8], b[:, 12:16] & 15), (b[:, 8:12], b[:, 12:16] >> 4))
    )
    return _scaled(_half(b) * scales, codes, -_half(b, 2) * minima)


def _q6_k(b: Array) -> Array:
    codes = (_fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4) - 32
    return _scaled(_half(b, 208) * _read(b[:, 192:208], "i1"), codes)


def _tq1_0(b: Array) -> Array:
    """A byte is a fraction in base 3: multiplying by 3 moves its next digit out at the top."""
    runs = (b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4)
    fractions = np.hstack([run * np.uint8(3**digit) for run, digits in runs for digit in range(digits)])
    return _scaled(_half(b, 52), (fractions.astype(np.int16) * 3 >> 8) - 1)


def _mxfp4(b: Array) -> Array:
    halved_scales = np.ldexp(np.float32(1), b[:, :1].astype(np.int32) - 128)
    return _scaled(halved_scales, _levels(FP4_DOUBLED_LEVELS, _fields(b[:, 1:], 4, 16)))


def _nvfp4(b: Array) -> Array:
    """The scales are unsigned float8. ggml reads the NaN as 0, and with the unused sign bit set, as 480."""
    scales = np.nan_to_num((b[:, :4] & 127).view(ml_dtypes.float8_e4m3fn).astype(np.float32))
    scales[b[:, :4] == 255] = 480
    return _scaled(scales / 2, _levels(FP4_DOUBLED_LEVELS, _fields(b[:, 4:], 4, 8)))


def _iq4_xs(b: Array) -> Array:
    scales = (_fields(b[:, 4:8], 4) | _fields(b[:, 2:4], 2) << 4) - 32
    return _scaled(_half(b) * scales, _levels(IQ4_LEVELS, _fields(b[:, 8:], 4, 16)))


def _signed_entries(name: str, indices: Array, sign_bytes: Array) -> Array:
    magnitudes = codebook(name)[indices].reshape(len(indices), -1)
    return np.where(_fields(sign_bytes, 1), -magnitudes, magnitudes)


def _with_parity(seven_bits: Array) -> Array:
    """Of each eight signs, an even number are negative."""
    return np.asarray(seven_bits | (np.bitwise_count(seven_bits) & 1) << 7, np.uint8)


def _iq_xxs(name: str, b: Array, indices: Array, words: Array, step: float) -> Array:
    """Each word holds four groups of signs and a scale."""
    scales = _half(b) * ((words >> 28).astype(np.float32) + 0.5) * step
    return _scaled(scales, _signed_entries(name, indices, _with_parity(_fields(words, 7, count=4))))


def _iq2_xxs(b: Array) -> Array:
    groups = b[:, 2:].reshape(len(b), 8, 8)
    return _iq_xxs("iq2_xxs", b, groups[..., :4], _read(groups[..., 4:], "<u4")[..., 0], 0.25)


def _iq2(name: str, b: Array, indices: Array, sign_bytes: Array) -> Array:
    scales = _half(b) * (_fields(b[:, -8:], 4).astype(np.float32) + 0.5) * 0.25
    return _scaled(scales, _signed_entries(name, indices, sign_bytes))


def _iq2_xs(b: Array) -> Array:
    words = _read(b[:, 2:66], "<u2")
    return _iq2("iq2_xs", b, words & 511, _with_parity(words >> 9))


def _iq3_s(b: Array) -> Array:
    entries = _signed_entries("iq3_s", b[:, 2:66] | _fields(b[:, 66:74], 1) << 8, b[:, 74:106])
    return _scaled(_half(b) * (2 * _fields(b[:, 106:], 4) + 1), entries)


def _iq1(scale: Array, sub_scales: Array, indices: Array, is_shifted_down: Array) -> Array:
    entries = codebook("iq1_s")[indices].reshape(*is_shifted_down.shape, -1)
    return _scaled(
        scale * (2 * sub_scales + 1).astype(np.float32), entries + np.where(is_shifted_down, -0.125, 0.125)[..., None]
    )


def _iq1_s(b: Array) -> Array:
    words = _read(b[:, 34:], "<u2")
    return _iq1(_half(b), words >> 12 & 7, b[:, 2:34] | _fields(words, 3, count=4) << 8, words >> 15)


def _iq1_m(b: Array) -> Array:
    """The block's scale is spread over the top nibbles of the four words of sub-scales."""
    nibbles, words = _fields(b[:, 32:48], 4), _read(b[:, 48:], "<u2")
    scale_bits = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=1, keepdims=True)
    scale = scale_bits.view(np.float16).astype(np.float32)
    return _iq1(scale, _fields(words, 3, count=4), b[:, :32] | (nibbles & 7) << 8, nibbles & 8)


_DECODERS: dict[str, Callable[[Array], Array]] = {
    "q1_0": lambda b: _scaled(_half(b), 2 * _fields(b[:, 2:], 1) - 1),
    "q2_0": lambda b: _scaled(_half(b), _fields(b[:, 2:], 2) - 1),
    "q4_0": lambda b: _scaled(_half(b), _fields(b[:, 2:], 4, 16) - 8),
    "q4_1": lambda b: _scaled(_half(b), _fields(b[:, 4:], 4, 16), _half(b, 2)),
    "q5_0": lambda b: _scaled(_half(b), _five_bits(b[:, 2:]) - 16),
    "q5_1": lambda b: _scaled(_half(b), _five_bits(b[:, 4:]), _half(b, 2)),
    "q8_0": lambda b: _scaled(_half(b), _read(b[:, 2:], "i1")),
    "q8_1": lambda b: _scaled(_half(b), _read(b[:, 4:], "i1")),
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": lambda b: _with_six_bit_scales(b, _fields(b[:, 16:], 4, 32)),
    "q5_k": lambda b: _with_six_bit_scales(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4),
    "q6_k": _q6_k,
    "q8_k": lambda b: _scaled(_read(b[:, :4], "<f4"), _read(b[:, 4:260], "i1")),
    "tq1_0": _tq1_0,
    "tq2_0": lambda b: _scaled(_half(b, 64), _fields(b[:, :64], 2, 32) - 1),
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
    "iq1_s": _iq1_s,
    "iq1_m": _iq1_m,
    "iq2_xxs": _iq2_xxs,
    "iq2_xs": _iq2_xs,
    "iq2_s": lambda b: _iq2("iq2_s", b, b[:, 2:34] | _fields(b[:, 66:74], 2) << 8, b[:, 34:66]),
    "iq3_xxs": lambda b: _iq_xxs("iq3_xxs", b, b[:, 2:66], _read(b[:, 66:], "<u4"), 0.5),
    "iq3_s": _iq3_s,
    "iq4_nl": lambda b: _scaled(_half(b), _levels(IQ4_LEVELS, _fields(b[:, 2:], 4, 16))),
    "iq4_xs": _iq4_xs,
}
