"""DequantizePacked. Each decoder gives the float32 value at one position of a block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from onnx_gpu.ir.types import numpy_dtype
from onnx_gpu.operators.gguf import FP4_DOUBLED_LEVELS, IQ4_LEVELS, block_format, codebook
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.division import divide, floor_divide, ravel, remainder
from onnx_gpu.providers.cuda.sizes.polynomial import Index
from onnx_gpu.providers.cuda.values.contraction import rounded_product
from onnx_gpu.providers.cuda.values.element_types import FLOAT16, FLOAT32, INT32, UINT8, UINT16, compute_type
from onnx_gpu.providers.cuda.values.scalars import (
    Scalar,
    apply,
    as_index,
    at_least,
    cast,
    choose,
    combine_all,
    constant,
    equal,
    reinterpret,
    select,
    value_of,
)
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define, from_array


@operators.register("DequantizePacked")
def dequantize_packed(x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int) -> Tensor:
    scheme, dtype = block_format(format, x.shape, shape), numpy_dtype(output_dtype)

    def element(index: Coordinates) -> Scalar:
        block, position = divide(ravel(index, shape), scheme.elements)
        return cast(_DECODERS[scheme.name](_Block(x, block * scheme.bytes), position), compute_type(dtype))

    return define(shape, dtype, element)


@dataclass(frozen=True)
class _Block:
    """Offsets count bytes from the block's start. Integers come as int32."""

    payload: Tensor
    start: Index

    def byte(self, offset: Index) -> Scalar:
        return cast(self.payload[[self.start + offset]], INT32)

    def signed_byte(self, offset: Index) -> Scalar:
        return cast(cast(self.byte(offset), np.dtype(np.int8)), INT32)

    def word(self, offset: Index, size: int) -> Scalar:
        """Byte by byte, since blocks are not aligned."""
        return combine_all("or", [_shifted(self.byte(offset + place), 8 * place) for place in range(size)])

    def half(self, offset: int = 0) -> Scalar:
        return _as_half(self.word(offset, 2))

    def field(self, offset: int, position: Index, bits: int, run: int = 1) -> Scalar:
        """Bit fields, lowest first. Each `run` of bytes gives its first fields, then its second, and so on."""
        runs, rest = divide(position, run * 8 // bits)
        place, byte = divide(rest, run)
        return _bits(self.byte(offset + runs * run + byte), place * bits, bits)


def _bits(word: Scalar, first: Index, count: int) -> Scalar:
    return apply("shift_right", word, value_of(first, INT32)) & ((1 << count) - 1)


def _shifted(value: Scalar, count: int) -> Scalar:
    return apply("shift_left", value, count) if count else value


def _as_half(bits: Scalar) -> Scalar:
    return reinterpret(cast(bits, UINT16), UINT16, FLOAT16)


def _scaled(scale: Scalar, *factors: Scalar | float) -> Scalar:
    """The formats define the order of the products, and that each is rounded."""
    for factor in factors:
        scale = rounded_product(scale, cast(factor, FLOAT32) if isinstance(factor, Scalar) else factor)
    return scale


def _level(table: Sequence[int], code: Scalar) -> Scalar:
    return from_array(np.array(table, np.int8), "levels")[[as_index(code, len(table))]]


def _entry(name: str, code: Scalar, position: Index) -> Scalar:
    entries = from_array(codebook(name), name)
    return cast(entries[as_index(code, entries.shape[0]), remainder(position, entries.shape[1])], INT32)


def _five_bits(b: _Block, offset: int, at: Index) -> Scalar:
    return b.field(offset + 4, at, 4, 16) | _shifted(b.field(offset, at, 1), 4)


def _q2_k(b: _Block, at: Index) -> Scalar:
    nibbles = b.byte(floor_divide(at, 16))
    return _scaled(b.half(80), nibbles & 15, b.field(16, at, 2, 32)) - _scaled(b.half(82), _bits(nibbles, 4, 4))


def _q3_k(b: _Block, at: Index) -> Scalar:
    group = floor_divide(at, 16)
    scale = (b.field(96, group, 4, 8) | _shifted(b.field(104, group, 2, 4), 4)) - 32
    return _scaled(b.half(108), scale, (b.field(32, at, 2, 32) | _shifted(b.field(0, at, 1, 32), 2)) - 4)


def _with_six_bit_scales(b: _Block, at: Index, code: Scalar) -> Scalar:
    """Four scales fill the low bits of four bytes. The other four are in their high bits and in shared nibbles."""
    is_later, place = at_least(at, 128), remainder(floor_divide(at, 32), 4)
    scale, least = (
        select(is_later, _bits(b.byte(12 + place), nibble, 4) | _shifted(_bits(own, 6, 2), 4), own & 63)
        for own, nibble in ((b.byte(4 + place), 0), (b.byte(8 + place), 4))
    )
    return _scaled(b.half(), scale, code) - _scaled(b.half(2), least)


def _q6_k(b: _Block, at: Index) -> Scalar:
    code = (b.field(0, at, 4, 64) | _shifted(b.field(128, at, 2, 32), 4)) - 32
    return _scaled(b.half(208), b.signed_byte(192 + floor_divide(at, 16)), code)


def _tq1_0(b: _Block, at: Index) -> Scalar:
    """A byte is a fraction in base 3: multiplying by 3 moves its next digit out at the top."""

    def fraction(offset: int, run: int) -> Scalar:
        digit, byte = divide(at - 5 * offset, run)
        return (b.byte(offset + byte) * apply("power", 3, value_of(digit, INT32))) & 255

    found = choose(at_least(at, 240), fraction(48, 4), choose(at_least(at, 160), fraction(32, 16), fraction(0, 32)))
    return _scaled(b.half(52), _bits(found * 3, 8, 2) - 1)


def _mxfp4(b: _Block, at: Index) -> Scalar:
    """The scale is 2 ** (exponent - 128), which is subnormal for the lowest two."""
    exponent = b.byte(0)
    bits = select(exponent < 2, apply("shift_left", 1 << 21, exponent), _shifted(exponent - 1, 23))
    return _scaled(reinterpret(bits, INT32, FLOAT32), _level(FP4_DOUBLED_LEVELS, b.field(1, at, 4, 16)))


def _nvfp4(b: _Block, at: Index) -> Scalar:
    """The scales are unsigned float8. ggml reads the NaN as 0, and with the unused sign bit set, as 480."""
    byte = b.byte(floor_divide(at, 16))
    scale = reinterpret(cast(byte & 127, UINT8), UINT8, np.dtype(ml_dtypes.float8_e4m3fn))
    scale = select(equal(byte, 255), 480, select(equal(byte, 127), 0, scale))
    return _scaled(scale, 0.5, _level(FP4_DOUBLED_LEVELS, b.field(4, at, 4, 8)))


def _iq4_xs(b: _Block, at: Index) -> Scalar:
    group = floor_divide(at, 32)
    scale = (b.field(4, group, 4) | _shifted(b.field(2, group, 2), 4)) - 32
    return _scaled(b.half(), scale, _level(IQ4_LEVELS, b.field(8, at, 4, 16)))


def _signed_entry(name: str, code: Scalar, signs: Scalar, at: Index) -> Scalar:
    return _entry(name, code, at) * (1 - 2 * _bits(signs, remainder(at, 8), 1))


def _with_parity(seven_bits: Scalar) -> Scalar:
    """Of each eight signs, an even number are negative."""
    parity = seven_bits
    for distance in (4, 2, 1):
        parity = parity ^ apply("shift_right", parity, distance)
    return seven_bits | _shifted(parity & 1, 7)


def _iq_xxs(name: str, b: _Block, at: Index, code: Scalar, word: Scalar, step: float) -> Scalar:
    """The word holds four groups of signs and a scale."""
    signs = _with_parity(_bits(word, 7 * remainder(floor_divide(at, 8), 4), 7))
    return _scaled(b.half(), cast(_bits(word, 28, 4), FLOAT32) + 0.5, step, _signed_entry(name, code, signs, at))


def _iq2_xxs(b: _Block, at: Index) -> Scalar:
    group, place = divide(floor_divide(at, 8), 4)
    return _iq_xxs("iq2_xxs", b, at, b.byte(2 + 8 * group + place), b.word(6 + 8 * group, 4), 0.25)


def _iq3_xxs(b: _Block, at: Index) -> Scalar:
    return _iq_xxs("iq3_xxs", b, at, b.byte(2 + floor_divide(at, 4)), b.word(66 + 4 * floor_divide(at, 32), 4), 0.5)


def _iq2(b: _Block, at: Index, scales: int, entry: Scalar) -> Scalar:
    return _scaled(b.half(), cast(b.field(scales, floor_divide(at, 16), 4), FLOAT32) + 0.5, 0.25, entry)


def _iq2_xs(b: _Block, at: Index) -> Scalar:
    word = b.word(2 + 2 * floor_divide(at, 8), 2)
    return _iq2(b, at, 66, _signed_entry("iq2_xs", word & 511, _with_parity(_bits(word, 9, 7)), at))


def _iq2_s(b: _Block, at: Index) -> Scalar:
    group = floor_divide(at, 8)
    code = b.byte(2 + group) | _shifted(b.field(66, group, 2), 8)
    return _iq2(b, at, 74, _signed_entry("iq2_s", code, b.byte(34 + group), at))


def _iq3_s(b: _Block, at: Index) -> Scalar:
    group = floor_divide(at, 4)
    code = b.byte(2 + group) | _shifted(b.field(66, group, 1), 8)
    entry = _signed_entry("iq3_s", code, b.byte(74 + floor_divide(at, 8)), at)
    return _scaled(b.half(), 2 * b.field(106, floor_divide(at, 32), 4) + 1, entry)


def _iq1(scale: Scalar, sub_scale: Scalar, code: Scalar, shifts_down: Scalar, at: Index) -> Scalar:
    shift = select(equal(shifts_down, 0), constant(0.125, FLOAT32), -0.125)
    return _scaled(scale, 2 * sub_scale + 1, cast(_entry("iq1_s", code, at), FLOAT32) + shift)


def _iq1_s(b: _Block, at: Index) -> Scalar:
    group, word = floor_divide(at, 8), b.word(34 + 2 * floor_divide(at, 32), 2)
    code = b.byte(2 + group) | _shifted(_bits(word, 3 * remainder(group, 4), 3), 8)
    return _iq1(b.half(), _bits(word, 12, 3), code, _bits(word, 15, 1), at)


def _iq1_m(b: _Block, at: Index) -> Scalar:
    """The block's scale is spread over the top nibbles of the four words of sub-scales."""
    scale = _as_half(combine_all("or", [_shifted(_bits(b.byte(49 + 2 * word), 4, 4), 4 * word) for word in range(4)]))
    word, place = divide(floor_divide(at, 16), 4)
    group = floor_divide(at, 8)
    nibble = b.field(32, group, 4)
    code = b.byte(group) | _shifted(nibble & 7, 8)
    return _iq1(scale, _bits(b.word(48 + 2 * word, 2), 3 * place, 3), code, nibble & 8, at)


_DECODERS: dict[str, Callable[[_Block, Index], Scalar]] = {
    "q1_0": lambda b, at: _scaled(b.half(), 2 * b.field(2, at, 1) - 1),
    "q2_0": lambda b, at: _scaled(b.half(), b.field(2, at, 2) - 1),
    "q4_0": lambda b, at: _scaled(b.half(), b.field(2, at, 4, 16) - 8),
    "q4_1": lambda b, at: _scaled(b.half(), b.field(4, at, 4, 16)) + b.half(2),
    "q5_0": lambda b, at: _scaled(b.half(), _five_bits(b, 2, at) - 16),
    "q5_1": lambda b, at: _scaled(b.half(), _five_bits(b, 4, at)) + b.half(2),
    "q8_0": lambda b, at: _scaled(b.half(), b.signed_byte(2 + at)),
    "q8_1": lambda b, at: _scaled(b.half(), b.signed_byte(4 + at)),
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": lambda b, at: _with_six_bit_scales(b, at, b.field(16, at, 4, 32)),
    "q5_k": lambda b, at: _with_six_bit_scales(b, at, b.field(48, at, 4, 32) | _shifted(b.field(16, at, 1, 32), 4)),
    "q6_k": _q6_k,
    "q8_k": lambda b, at: _scaled(reinterpret(b.word(0, 4), INT32, FLOAT32), b.signed_byte(4 + at)),
    "tq1_0": _tq1_0,
    "tq2_0": lambda b, at: _scaled(b.half(64), b.field(0, at, 2, 32) - 1),
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
    "iq1_s": _iq1_s,
    "iq1_m": _iq1_m,
    "iq2_xxs": _iq2_xxs,
    "iq2_xs": _iq2_xs,
    "iq2_s": _iq2_s,
    "iq3_xxs": _iq3_xxs,
    "iq3_s": _iq3_s,
    "iq4_nl": lambda b, at: _scaled(b.half(), _level(IQ4_LEVELS, b.field(2, at, 4, 16))),
    "iq4_xs": _iq4_xs,
}
