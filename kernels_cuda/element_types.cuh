// Element types, and the conversions between them. NVRTC has no standard headers, so nothing here needs one.

using int8_t = signed char;  // plain char is unsigned on ARM
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;

#define INLINE __device__ __forceinline__

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;
template <class T> constexpr bool is_signed = T(-1) < T(0);

template <int Bytes> struct BitsOf;
template <> struct BitsOf<1> { using type = uint8_t; };
template <> struct BitsOf<2> { using type = uint16_t; };
template <> struct BitsOf<4> { using type = uint32_t; };
template <> struct BitsOf<8> { using type = uint64_t; };
template <> struct BitsOf<16> { using type = uint4; };
template <class T> using Bits = typename BitsOf<sizeof(T)>::type;

template <class To, class From> INLINE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Rounds to odd, so that rounding again to fewer bits gives what rounding once would have.
INLINE float round_to_odd(double x) {
  const float nearest = float(x);
  if (double(nearest) == x || x != x) return nearest;
  return __uint_as_float((__float_as_uint(nearest) - (fabs(double(nearest)) > fabs(x))) | 1);
}

// A narrow type is only stored: `widen` gives the type that it is computed in, and `nearest` rounds to it.

constexpr float largest_float16 = 65504.0f;

struct Float16 {
  uint16_t bits;
  static INLINE Float16 nearest(float x) {
    Float16 result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
    return result;
  }
};

INLINE float widen(Float16 x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}

struct BFloat16 {
  uint16_t bits;
  static INLINE BFloat16 nearest(float x) {
#if __CUDA_ARCH__ >= 800
    BFloat16 result;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
    return result;
#else
    const uint32_t bits = __float_as_uint(x);
    return {uint16_t(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
  }
};

INLINE float widen(BFloat16 x) { return __uint_as_float(uint32_t(x.bits) << 16); }

template <class T> INLINE T widen(T x) { return x; }

template <class To, class From> INLINE To saturate(From x) {
  constexpr int magnitude_bits = 8 * sizeof(To) - is_signed<To>;
  constexpr To highest = To(~0ull >> (64 - magnitude_bits));
  if constexpr (is_same<From, float> && sizeof(To) < 4)  // the instruction saturates too, and makes 0 of NaN
    return To(min(max(__float2int_rz(x), is_signed<To> ? ~int(highest) : 0), int(highest)));
  constexpr From beyond = From(1ull << (magnitude_bits - 1)) * 2;
  if (x != x) return 0;
  if (x >= beyond) return highest;
  return x <= (is_signed<To> ? -beyond : 0) ? To(~highest) : To(x);
}

// To an integer, a float truncates and saturates, and NaN gives 0. Between integers, the low bits are kept.
template <class To, class From> INLINE To convert(From x) {
  if constexpr (__is_class(To)) {
    if constexpr (!is_float<decltype(widen(To{}))>) return To::nearest(x);
    else if constexpr (is_same<From, float> || sizeof(From) < 4) return To::nearest(float(x));
    else return To::nearest(round_to_odd(double(x)));
  } else if constexpr (is_float<From> && !is_float<To> && !is_same<To, bool>) {
    return saturate<To>(x);
  } else {
    return To(x);
  }
}
