// The exact product of two matrices of 8-bit codes, less their zero points, four codes to an instruction.
#include "warp.cuh"

// Adds the products of the four bytes of `a` with those of `b`. A word's type says whether its bytes are signed.
template <class A, class B> INLINE int32_t add_byte_products(int32_t sum, A a, B b) {
  if constexpr (is_signed<A> && is_signed<B>) asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  else if constexpr (is_signed<A>) asm("dp4a.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  else if constexpr (is_signed<B>) asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  else asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

// Result (batch, row, column) is the sum over k of (a - a_zero(batch, row)) * (b - b_zero(batch, column)).
//
// a(batch, row, word) and b(batch, column, word) give four codes along k, with zeros past its end. A code less its zero
// point does not fit a byte, so the codes themselves are multiplied, and the sums of A's rows and B's columns make up
// the difference. A block of Side * Side threads computes a tile, with Rows * Columns results in each thread.
template <int Side, int Rows, int Columns, class Results, class A, class B, class AZero, class BZero>
INLINE void int8_gemm(Results results, A a, B b, AZero a_zero, BZero b_zero, index_t batches, index_t m, index_t n,
                      index_t k) {
  using AWord = decltype(a(0, 0, 0));
  using BWord = decltype(b(0, 0, 0));
  constexpr int Height = Side * Rows, Width = Side * Columns;
  constexpr uint32_t ones = 0x01010101;
  __shared__ AWord a_tile[Height][Side + 1];  // padded, since a warp reads down the columns
  __shared__ BWord b_tile[Width][Side + 1];
  __shared__ int32_t column_sums[Width];
  const int across = threadIdx.x % Side, down = threadIdx.x / Side;
  const index_t row_tiles = (m + Height - 1) / Height, column_tiles = (n + Width - 1) / Width, words = (k + 3) / 4;

  for (index_t tile = blockIdx.x; tile < batches * row_tiles * column_tiles; tile += gridDim.x) {
    const index_t batch = tile / (row_tiles * column_tiles);
    const index_t first_row = tile / column_tiles % row_tiles * Height, first_column = tile % column_tiles * Width;
    int32_t sums[Rows][Columns] = {}, a_sums[Rows] = {}, b_sums[Columns] = {};
    for (index_t word = across; word - across < words; word += Side) {
#pragma unroll
      for (int i = 0; i < Rows; ++i) {
        const index_t row = first_row + i * Side + down;
        const AWord codes = a_tile[i * Side + down][across] = row < m && word < words ? a(batch, row, word) : 0;
        a_sums[i] = add_byte_products(a_sums[i], codes, ones);
      }
#pragma unroll
      for (int j = 0; j < Columns; ++j) {
        const index_t column = first_column + j * Side + down;
        const BWord codes = b_tile[j * Side + down][across] = column < n && word < words ? b(batch, column, word) : 0;
        b_sums[j] = add_byte_products(b_sums[j], codes, ones);
      }
      __syncthreads();
#pragma unroll 4
      for (int step = 0; step < Side; ++step) {
#pragma unroll
        for (int i = 0; i < Rows; ++i) {
#pragma unroll
          for (int j = 0; j < Columns; ++j)
            sums[i][j] = add_byte_products(sums[i][j], a_tile[i * Side + down][step], b_tile[j * Side + across][step]);
        }
      }
      __syncthreads();
    }
    // A thread's results lie in the rows that it loaded, but in columns that others did.
#pragma unroll
    for (int j = 0; j < Columns; ++j) {
      const int32_t column_sum = warp_sum<Side>(b_sums[j]);
      if (across == 0) column_sums[j * Side + down] = column_sum;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      const uint32_t row_sum = warp_sum<Side>(a_sums[i]);
#pragma unroll
      for (int j = 0; j < Columns; ++j) {
        const index_t row = first_row + i * Side + down, column = first_column + j * Side + across;
        if (row >= m || column >= n) continue;
        const uint32_t row_zero = a_zero(batch, row), column_zero = b_zero(batch, column);
        const uint32_t centered_column_sum = column_sums[j * Side + across] - uint32_t(k) * column_zero;
        results(batch, row, column)(sums[i][j] - column_zero * row_sum - row_zero * centered_column_sum);
      }
    }
  }
}
