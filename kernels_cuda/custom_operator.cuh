// What the source of a custom operator is promised: 16-bit floats that convert to and from `float`.
#include "element_types.cuh"

namespace custom {

template <class Stored> struct HalfFloat {
  Stored stored;
  HalfFloat() = default;
  INLINE HalfFloat(float x) : stored(Stored::nearest(x)) {}
  INLINE operator float() const { return widen(stored); }
};

using float16 = HalfFloat<Float16>;
using bfloat16 = HalfFloat<BFloat16>;

}  // namespace custom
