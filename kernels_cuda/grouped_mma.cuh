// The grouped GEMM of a mixture of experts on tensor cores, once its choices are sorted into tiles of one group each.
#include "shared_tiles.cuh"

// Four warps compute 64 rows of 128 columns, a quarter each. A step takes 128 bytes of k, while the next is copied.
template <class T, bool ColumnMajor> struct GroupedTiling {
  static constexpr int Rows = 64, Columns = 128, Depth = 128 / sizeof(T), Threads = 128;
  static constexpr int Lines = ColumnMajor ? Columns : Depth;
  using X = SharedRows<T, Depth>;
  using Weights = SharedRows<T, ColumnMajor ? Depth : Columns>;
  static constexpr int StageElements = Rows * X::pitch + Lines * Weights::pitch;
};

// Result (choice, column) is the sum over k of x[choice / per_token][k] * weights[group][k][column].
//
// `choice_in_slot(tile, row)` is negative for an empty slot, and a tile fills from its first. A group's matrix has lines
// that are `stride` apart: a line holds one column if `ColumnMajor`, and otherwise one value of k. The lines, and the
// rows of x, are whole and aligned chunks. `results` takes two neighbouring columns at once if `Lanes` is 2.
template <bool ColumnMajor, int Lanes, int SharedBytes, class Results, class T, class Choice, class Group>
INLINE void grouped_mma(Results results, const T* x, Choice choice_in_slot, Group group_of_tile, index_t tiles,
                        index_t per_token, index_t n, index_t k, const T* weights, index_t offset, index_t stride,
                        index_t group_stride) {
  using Tiling = GroupedTiling<T, ColumnMajor>;
  constexpr int Rows = Tiling::Rows, Columns = Tiling::Columns, Depth = Tiling::Depth, Threads = Tiling::Threads;
  static_assert(2 * Tiling::StageElements * sizeof(T) <= SharedBytes);
  extern __shared__ uint4 grouped_memory[];
  __shared__ int32_t choices[Rows];
  const auto x_tile = [&](int stage) {
    return typename Tiling::X{reinterpret_cast<T*>(grouped_memory) + stage * Tiling::StageElements};
  };
  const auto weight_tile = [&](int stage) { return typename Tiling::Weights{x_tile(stage).at(Rows)}; };
  const int lane = threadIdx.x % 32, warp = threadIdx.x % Threads / 32;
  const int warp_row = warp / 2 * (Rows / 2), warp_column = warp % 2 * (Columns / 2);
  const index_t column_tiles = unsigned_div(n + Columns - 1, Columns);

  for (index_t task = blockIdx.x; task < tiles * column_tiles; task += gridDim.x) {
    const index_t tile = unsigned_div(task, column_tiles), first_column = unsigned_mod(task, column_tiles) * Columns;
    if (choice_in_slot(tile, 0) < 0) continue;
    if (threadIdx.x < Rows) choices[threadIdx.x] = choice_in_slot(tile, threadIdx.x);
    __syncthreads();
    const T* matrix = weights + (offset + group_of_tile(tile) * group_stride);
    const auto fetch = [&](index_t first_k, int stage) {
      Tiling::X::template for_own_chunks<Rows, Threads, true>([&](int row, int column) {
        const bool is_read = choices[row] >= 0 && first_k + column < k;
        const index_t at = is_read ? unsigned_div(choices[row], per_token) * k + first_k + column : 0;
        cp_async(x_tile(stage).address(row, column), x + at, is_read);
      });
      Tiling::Weights::template for_own_chunks<Tiling::Lines, Threads, true>([&](int row, int column) {
        const index_t line = (ColumnMajor ? first_column : first_k) + row;
        const index_t along = (ColumnMajor ? first_k : first_column) + column;
        const bool is_read = line < (ColumnMajor ? n : k) && along < (ColumnMajor ? k : n);
        cp_async(weight_tile(stage).address(row, column), matrix + (is_read ? line * stride + along : 0), is_read);
      });
    };

    float sums[Rows / 32][Columns / 16][4] = {};
    const bool has_rows = choices[warp_row] >= 0;
    fetch(0, 0);
    int stage = 0;
#pragma unroll 1
    for (index_t first_k = 0; first_k < k; first_k += Depth, stage ^= 1) {
      cp_async_wait();
      if constexpr (is_same<T, float>) {
        round_to_tf32<Rows, Threads>(x_tile(stage));
        round_to_tf32<Tiling::Lines, Threads>(weight_tile(stage));
      }
      __syncthreads();
      if (first_k + Depth < k) fetch(first_k + Depth, stage ^ 1);
      if (!has_rows) continue;
      const auto own_x = x_tile(stage).from(warp_row);
      if constexpr (ColumnMajor) multiply_by_transposed(sums, own_x, weight_tile(stage).from(warp_column));
      else multiply_tiles(sums, own_x, weight_tile(stage), warp_column);
    }

#pragma unroll
    for (int row = 0; row < Rows / 16; ++row) {
      const index_t choice = choices[warp_row + 8 * row + lane / 4];
#pragma unroll
      for (int j = 0; j < Columns / 16; ++j) {
        const index_t column = first_column + warp_column + 8 * j + lane % 4 * 2;
        const float pair[2] = {sums[row / 2][j][row % 2 * 2], sums[row / 2][j][row % 2 * 2 + 1]};
        if (choice < 0 || column >= n) continue;
        if constexpr (Lanes == 2) {
          results(choice, unsigned_div(column, 2))(pair);
        } else {
          results(choice, column)(pair[0]);
          if (column + 1 < n) results(choice, column + 1)(pair[1]);
        }
      }
    }
    __syncthreads();
  }
}
