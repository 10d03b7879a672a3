// How far a tensor of floats reaches below and above 0, found by the kernel that stores it; and DynamicQuantizeLinear.
//
// A table of ranges starts with the number of blocks that filled it, and then has a pair for each. They are the bits of
// floats that are not negative, which compare as integers do, with NaN the greatest.
#include "warp.cuh"

INLINE uint32_t warp_maximum(uint32_t bits) {
  return warp_reduce<32>(bits, [](uint32_t a, uint32_t b) { return max(a, b); });
}

// Fills its block's pair as its thread ends, which all threads of the block must do together.
struct RangeWatch {
  uint32_t* table;
  float below = 0.0f, above = 0.0f;

  INLINE void see(float x) { below = maximum(below, -x), above = maximum(above, x); }

  INLINE ~RangeWatch() {
    const uint32_t lowest = warp_maximum(__float_as_uint(fabsf(below)));
    const uint32_t highest = warp_maximum(__float_as_uint(fabsf(above)));
    uint32_t* pair = table + 2 * blockIdx.x + 2;
    if (threadIdx.x == 0) pair[0] = lowest, pair[1] = highest;
    if (threadIdx.x == 0 && blockIdx.x == 0) table[0] = gridDim.x;
    __syncthreads();
    if (threadIdx.x % 32 == 0 && threadIdx.x > 0) atomicMax(pair, lowest), atomicMax(pair + 1, highest);
  }
};

// For a tensor that no kernel of ours has stored.
template <int Lanes> INLINE void find_range(uint32_t* table, const float* x, index_t count) {
  RangeWatch range{table};
  for (index_t run = first_thread(); run < count / Lanes; run += threads()) {
    for (const float value : load_pack<Lanes>(x + run * Lanes).lane) range.see(value);
  }
}

// Ties go to even before the zero point is added. NaN becomes 0.
INLINE uint8_t nearest_code(float value, float zero_point) { return convert<uint8_t>(add(rintf(value), zero_point)); }

// Each block merges the table for itself, so only `MostBlocks` take part.
template <int Threads, int MostBlocks, int Lanes, class Results>
INLINE void quantize_by_range(Results results, float* scale, uint8_t* zero_point, const uint32_t* table, const float* x,
                              index_t count) {
  if (blockIdx.x >= MostBlocks) return;
  __shared__ Pack<uint32_t, 2> of_warps[Threads / 32];
  uint32_t lowest = 0, highest = 0;
#pragma unroll 4
  for (uint32_t block = threadIdx.x; block < table[0]; block += Threads) {
    const auto pair = load_pack<2>(table + 2 * block + 2);
    lowest = max(lowest, pair.lane[0]), highest = max(highest, pair.lane[1]);
  }
  lowest = warp_maximum(lowest), highest = warp_maximum(highest);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = {{lowest, highest}};
  __syncthreads();
  for (const auto& pair : of_warps) lowest = max(lowest, pair.lane[0]), highest = max(highest, pair.lane[1]);

  const float below = __uint_as_float(lowest), width = add(below, __uint_as_float(highest));
  const float step = width == 0 ? 1 : divide(width, 255.0f);
  const uint8_t shift = nearest_code(divide(below, step), 0);
  if (first_thread() == 0) *scale = step, *zero_point = shift;
  for (index_t run = first_thread(); run < count / Lanes; run += index_t(min(gridDim.x, MostBlocks)) * Threads) {
    const auto values = load_pack<Lanes>(x + run * Lanes);
    uint8_t codes[Lanes];
#pragma unroll
    for (int i = 0; i < Lanes; ++i) codes[i] = nearest_code(divide(values.lane[i], step), shift);
    if constexpr (Lanes == 1) results(run)(codes[0]);
    else results(run)(codes);
  }
}
