// A matrix product for any element type and any layout: what runs when no library takes the problem.
//
// The operands are functions, so a convolution passes the gather that makes its patches, and never stores them.
#include "generated.cuh"

// Result (batch, m, n) is the sum over k of a(batch, m, k) * b(batch, k, n). A block of Side * Side threads computes a tile of
// Side * Span rows and columns, with Span * Span results in each thread's registers.
template <int Side, int Span, class Results, class A, class B>
INLINE void simt_gemm(Results results, A a, B b, index_t batches, index_t m, index_t n, index_t k) {
  using T = decltype(a(0, 0, 0));
  constexpr int Tile = Side * Span;
  __shared__ T a_tile[Side][Tile + 1];  // padded, since a warp writes down its columns
  __shared__ T b_tile[Side][Tile];
  const int across = threadIdx.x % Side, down = threadIdx.x / Side;
  const index_t row_tiles = (m + Tile - 1) / Tile, column_tiles = (n + Tile - 1) / Tile;

  for (index_t tile = blockIdx.x; tile < batches * row_tiles * column_tiles; tile += gridDim.x) {
    const index_t batch = tile / (row_tiles * column_tiles);
    const index_t first_row = tile / column_tiles % row_tiles * Tile, first_column = tile % column_tiles * Tile;
    T sums[Span][Span] = {};
    for (index_t first_k = 0; first_k < k; first_k += Side) {
#pragma unroll 1
      for (int part = 0; part < Tile; part += Side) {
        const index_t row = first_row + part + down, column = first_column + part + across;
        a_tile[across][part + down] = row < m && first_k + across < k ? a(batch, row, first_k + across) : T(0);
        b_tile[down][part + across] = column < n && first_k + down < k ? b(batch, first_k + down, column) : T(0);
      }
      __syncthreads();
#pragma unroll 4
      for (int step = 0; step < Side; ++step) {
#pragma unroll
        for (int i = 0; i < Span; ++i) {
#pragma unroll
          for (int j = 0; j < Span; ++j)
            sums[i][j] = multiply_add(a_tile[step][i * Side + down], b_tile[step][j * Side + across], sums[i][j]);
        }
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < Span; ++i) {
#pragma unroll
      for (int j = 0; j < Span; ++j) {
        const index_t row = first_row + i * Side + down, column = first_column + j * Side + across;
        if (row < m && column < n) results(batch, row, column)(sums[i][j]);
      }
    }
  }
}
