// Reductions among the lanes of a warp. Every lane must call them, and each gets its group's result.
#include "generated.cuh"

// A group is `Lanes` lanes that lie `Apart` from each other. Both are powers of two.
template <int Lanes, int Apart = 1, class T, class Combine> INLINE T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = Lanes / 2 * Apart; distance >= Apart; distance /= 2)
    value = combine(value, T(__shfl_xor_sync(0xffffffff, value, distance)));
  return value;
}

template <int Lanes, int Apart = 1, class T> INLINE T warp_sum(T value) {
  return warp_reduce<Lanes, Apart>(value, [](T a, T b) { return add(a, b); });
}
