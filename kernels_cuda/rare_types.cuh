// Element types that few kernels name, and that only those include: floats and integers of a byte or less, and complex
// numbers. A small one lies in the low bits of a byte of its own, as in ml_dtypes.
#include "element_types.cuh"

// What a small float has besides finite numbers.
enum class Specials {
  InfinityAndNan,      // the top exponent, as in IEEE 754
  NanAtTop,            // the largest magnitude
  NanAsNegativeZero,
  None,
};

template <int ExponentBits, int MantissaBits, int Bias, Specials Has> struct SmallFloat {
  uint8_t bits;

  static constexpr uint32_t sign_bit = 1 << (ExponentBits + MantissaBits), all_ones = sign_bit - 1;
  static constexpr uint32_t least_normal = 1 << MantissaBits, top_exponent = sign_bit - least_normal;
  static constexpr int dropped_bits = 23 - MantissaBits;
  static constexpr uint32_t rebias = (127 - Bias) << MantissaBits;
  // The last place of this float is worth one subnormal step, so adding it rounds, and leaves the code in the low bits.
  static constexpr float subnormal_ruler = 1 << (24 - Bias - MantissaBits);

  // Ties go to even. What is too large becomes infinite, or else NaN, or else the largest number.
  static INLINE SmallFloat nearest(float x) {
    const uint32_t wide = __float_as_uint(x) & 0x7fffffff, sign = __float_as_uint(x) >> 31 ? sign_bit : 0;
    const uint32_t rounded = (wide + (1 << (dropped_bits - 1)) - 1 + (wide >> dropped_bits & 1)) >> dropped_bits;
    const bool is_subnormal = wide >> dropped_bits < rebias + least_normal, is_nan = wide > 0x7f800000;
    const uint32_t code = is_subnormal ? __float_as_uint(fabs(x) + subnormal_ruler) & 0xff : rounded - rebias;
    if constexpr (Has == Specials::InfinityAndNan) {
      const uint32_t payload = wide >> dropped_bits & (least_normal - 1);  // kept, so that moving changes no bit
      const uint32_t nan = top_exponent | (payload ? payload : least_normal / 2);
      return {uint8_t(sign | (is_nan ? nan : min(code, top_exponent)))};
    } else if constexpr (Has == Specials::NanAsNegativeZero) {
      return {uint8_t(code > all_ones ? sign_bit : code ? sign | code : 0)};
    } else {
      return {uint8_t(is_nan && Has == Specials::None ? sign ^ sign_bit : sign | min(code, all_ones))};
    }
  }

  INLINE float value() const {
    const uint32_t code = bits & all_ones, sign = bits & sign_bit ? 0x80000000 : 0;
    // In a float's own fields, the code is the value times a power of two, even if it is subnormal.
    uint32_t wide = __float_as_uint(__uint_as_float(code << dropped_bits) * __uint_as_float((254 - Bias) << 23));
    if (Has == Specials::InfinityAndNan && code >= top_exponent) wide = 0x7f800000 | code << dropped_bits;
    if (Has == Specials::NanAtTop && code == all_ones) wide = 0x7fc00000;
    if (Has == Specials::NanAsNegativeZero && bits == sign_bit) wide = 0x7fc00000;
    return __uint_as_float(sign | wide);
  }
};

template <int E, int M, int Bias, Specials Has> INLINE float widen(SmallFloat<E, M, Bias, Has> x) { return x.value(); }

using Float8E4M3FN = SmallFloat<4, 3, 7, Specials::NanAtTop>;
using Float8E4M3FNUZ = SmallFloat<4, 3, 8, Specials::NanAsNegativeZero>;
using Float8E5M2 = SmallFloat<5, 2, 15, Specials::InfinityAndNan>;
using Float8E5M2FNUZ = SmallFloat<5, 2, 16, Specials::NanAsNegativeZero>;
using Float6E2M3 = SmallFloat<2, 3, 1, Specials::None>;
using Float6E3M2 = SmallFloat<3, 2, 3, Specials::None>;
using Float4E2M1 = SmallFloat<2, 1, 1, Specials::None>;

// The exponent of a float, and nothing else. Cast has several ways to round, so it has made a power of two already.
struct Float8E8M0 {
  uint8_t bits;
  static INLINE Float8E8M0 nearest(float x) { return {uint8_t(__float_as_uint(x) >> 23)}; }
};

INLINE float widen(Float8E8M0 x) {
  // The top bit of the mantissa makes the subnormal 2^-127 of a zero, and a NaN of an infinity.
  return __uint_as_float(uint32_t(x.bits) << 23 | (x.bits == 0 || x.bits == 255 ? 1 << 22 : 0));
}

template <class Wide, int Width> struct SmallInteger {
  uint8_t bits;

  static constexpr int lowest = is_signed<Wide> ? -(1 << (Width - 1)) : 0, highest = lowest + (1 << Width) - 1;

  template <class From> static INLINE SmallInteger nearest(From x) {
    if constexpr (is_float<From>) return nearest(min(max(saturate<int>(x), lowest), highest));
    else return {uint8_t(uint8_t(x) & ((1 << Width) - 1))};
  }
};

template <class Wide, int Width> INLINE Wide widen(SmallInteger<Wide, Width> x) {
  return Wide(x.bits << (8 - Width)) >> (8 - Width);
}

using Int4 = SmallInteger<int8_t, 4>;
using UInt4 = SmallInteger<uint8_t, 4>;
using Int2 = SmallInteger<int8_t, 2>;
using UInt2 = SmallInteger<uint8_t, 2>;

// These are only moved.
struct Complex64 { float real, imaginary; };
struct Complex128 { double real, imaginary; };
