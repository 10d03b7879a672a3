// The functions behind `primitives.py`. Integers wrap around, which signed C++ arithmetic does not promise.
#include "element_types.cuh"

// An unsigned type that is at least as wide as T, and is not promoted to int.
template <class T> using Wrapping = typename BitsOf<sizeof(T) < 4 ? 4 : sizeof(T)>::type;

template <class T> INLINE T add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
template <class T> INLINE T subtract(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
template <class T> INLINE T multiply(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
template <class T> INLINE T multiply_add(T a, T b, T c) { return add(multiply(a, b), c); }

// The compiler never contracts these intrinsics, as it would `a * b + c` in one kernel and not in the next.
INLINE float add(float a, float b) { return __fadd_rn(a, b); }
INLINE float subtract(float a, float b) { return __fsub_rn(a, b); }
INLINE float multiply(float a, float b) { return __fmul_rn(a, b); }
INLINE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
INLINE double add(double a, double b) { return __dadd_rn(a, b); }
INLINE double subtract(double a, double b) { return __dsub_rn(a, b); }
INLINE double multiply(double a, double b) { return __dmul_rn(a, b); }
INLINE double multiply_add(double a, double b, double c) { return __fma_rn(a, b, c); }

template <class T> INLINE T negate(T a) {
  if constexpr (is_float<T>) return -a;
  else return subtract(T(0), a);
}

template <class T> INLINE T magnitude(T a) {
  if constexpr (is_float<T>) return fabs(a);
  else return is_signed<T> && a < T(1) ? negate(a) : a;
}

template <class T> INLINE T divide(T a, T b) {
  if constexpr (is_float<T>) return a / b;
  else return b == 0 ? T(0) : is_signed<T> && b == T(-1) ? negate(a) : T(a / b);
}

template <class T> INLINE T truncated_remainder(T a, T b) {
  if constexpr (is_float<T>) return fmod(a, b);
  else return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b);
}

template <class T> INLINE T power(T base, T exponent) {
  if constexpr (is_float<T>) {
    return pow(base, exponent);
  } else {
    if (is_signed<T> && exponent < T(1) && exponent != 0) return magnitude(base) != 1 ? T(0) : exponent & 1 ? base : T(1);
    T result = 1;
    for (Bits<T> rest = exponent; rest; rest >>= 1, base = multiply(base, base))
      if (rest & 1) result = multiply(result, base);
    return result;
  }
}

// Rounded as float16 would hold it, unless it is too large for that.
INLINE float with_float16_precision(float x) {
  const float rounded = widen(Float16::nearest(x));
  return fabsf(rounded) <= largest_float16 ? rounded : x;
}

// Unlike CUDA's min and max, these pass a NaN on.
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }

template <class T> INLINE T invert(T a) { return T(~a); }
INLINE bool invert(bool a) { return !a; }

template <class T> INLINE T shift_left(T a, T count) {
  return Bits<T>(count) >= 8 * sizeof(T) ? T(0) : T(Wrapping<T>(a) << count);
}

template <class T> INLINE T shift_right(T a, T count) {
  if (Bits<T>(count) < 8 * sizeof(T)) return T(a >> count);
  return is_signed<T> ? T(a >> (8 * sizeof(T) - 1)) : T(0);
}
