// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3". It has no state to keep.
#include "element_types.cuh"

// The first two of the four words for a counter whose upper half is zero, the first in the low bits.
INLINE uint64_t philox(uint64_t key, uint64_t counter) {
  uint32_t word0 = uint32_t(counter), word1 = uint32_t(counter >> 32), word2 = 0, word3 = 0;
  uint32_t key0 = uint32_t(key), key1 = uint32_t(key >> 32);
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t(0xD2511F53u) * word0, second = uint64_t(0xCD9E8D57u) * word2;
    word0 = uint32_t(second >> 32) ^ word1 ^ key0;
    word1 = uint32_t(second);
    word2 = uint32_t(first >> 32) ^ word3 ^ key1;
    word3 = uint32_t(first);
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
  return uint64_t(word1) << 32 | word0;
}
