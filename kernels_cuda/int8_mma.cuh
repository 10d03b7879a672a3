// The exact product of 8-bit codes with constant ones, on tensor cores. It gathers its rows, so it also convolves.
#include "tensor_cores.cuh"

// A block's warps form a grid, and each computes 16 * RowTiles rows of 32 columns. A step takes 64 bytes of k, which
// are copied to shared memory `Stages - 1` steps ahead, in pieces of `Piece` bytes.
template <int WarpsDown, int WarpsAcross, int RowTilesOfWarp, int PieceBytes> struct Int8Tiling {
  static constexpr int Across = WarpsAcross, RowTiles = RowTilesOfWarp, Piece = PieceBytes;
  static constexpr int Threads = 32 * WarpsDown * Across, Height = 16 * RowTiles * WarpsDown, Width = 32 * Across;
  static constexpr int Depth = 64, Stages = 4, StageBytes = (Height + Width) * Depth;
  static_assert(Height * Width * sizeof(int32_t) <= Stages * StageBytes, "the sums pass through the same memory");

  // Where a byte of a tile lies. Its chunk is moved, so that the eight rows of an `ldmatrix` are in different banks.
  static INLINE uint32_t place(uint32_t row, uint32_t byte) { return row * Depth + (byte ^ (row & 6) << 3); }

  // A lane's sums are columns 2t and 2t + 1 of four fragments. This order of the weights makes those neighbours.
  static INLINE uint32_t column_in(uint32_t row) { return row & ~30 | (row & 6) << 2 | row >> 2 & 6; }
};

// Result (batch, row, column) is the sum over k of a * (b[batch][column][k] - b_zero(batch, column)), and wraps.
//
// A piece of a row lies in `a` at row_start(batch, row) + piece_offset(piece). But if row_gaps(row) and piece_taps(piece)
// have a bit in common, its codes are all `padding`. The lines of b are `k` long, which is a multiple of 64. `Lanes`
// neighbouring results are stored together.
template <class Tiling, bool HasZeros, int Lanes, class Results, class A, class Start, class Gaps, class Offset,
          class Taps, class BZero>
INLINE void int8_mma(Results results, const A* a, Start row_start, Gaps row_gaps, Offset piece_offset, Taps piece_taps,
                     A padding, const int8_t* b, BZero b_zero, index_t batches, index_t m, index_t n, index_t k) {
  constexpr int Threads = Tiling::Threads, Height = Tiling::Height, Width = Tiling::Width, RowTiles = Tiling::RowTiles;
  constexpr int Depth = Tiling::Depth, Stages = Tiling::Stages, Piece = Tiling::Piece, Pieces = Depth / Piece;
  constexpr uint32_t ones = 0x01010101;
  extern __shared__ uint4 int8_tiles[];
  const uint32_t tiles = shared_address(int8_tiles), lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const uint32_t warp_row = warp / Tiling::Across * 16 * RowTiles, warp_column = warp % Tiling::Across * 32;
  const index_t row_tiles = unsigned_div(m + Height - 1, Height), column_tiles = unsigned_div(n + Width - 1, Width);
  const index_t steps = unsigned_div(k, Depth);
  Pack<uint32_t, Piece / 4> padded;
  for (uint32_t& word : padded.lane) word = uint8_t(padding) * ones;

  for (index_t tile = blockIdx.x; tile < batches * row_tiles * column_tiles; tile += gridDim.x) {
    const index_t line = unsigned_div(tile, column_tiles), batch = unsigned_div(line, row_tiles);
    const index_t first_row = (line - batch * row_tiles) * Height, first_column = (tile - line * column_tiles) * Width;

    // Past the last row or column it repeats that one, whose sums are then dropped.
    constexpr int OwnRows = Height * Pieces / Threads, OwnColumns = Width * 4 / Threads;
    const uint32_t own_row = threadIdx.x / Pieces, own_piece = threadIdx.x % Pieces;
    const uint32_t own_column = threadIdx.x / 4, own_byte = threadIdx.x % 4 * 16;
    index_t starts[OwnRows], lines[OwnColumns];
    uint32_t gaps[OwnRows];
#pragma unroll
    for (int i = 0; i < OwnRows; ++i) {
      const index_t row = min(first_row + index_t(i * (Threads / Pieces) + own_row), m - 1);
      starts[i] = row_start(batch, row), gaps[i] = row_gaps(row);
    }
#pragma unroll
    for (int i = 0; i < OwnColumns; ++i) {
      const index_t column = min(first_column + index_t(Tiling::column_in(i * (Threads / 4) + own_column)), n - 1);
      lines[i] = (batch * n + column) * k + own_byte;
    }
    // These may come from a table, so they are asked for a step before they are needed.
    index_t offset = piece_offset(own_piece);
    uint32_t taps = piece_taps(own_piece);
    const auto copy = [&](index_t step) {
      const uint32_t stage = uint32_t(step) % Stages * Tiling::StageBytes;
#pragma unroll
      for (int i = 0; i < OwnRows; ++i) {
        const uint32_t target = stage + Tiling::place(own_row, own_piece * Piece) + i * (Threads / Pieces) * Depth;
        if (gaps[i] & taps) store_pack(reinterpret_cast<uint32_t*>(int8_tiles) + target / 4, padded);
        else cp_async_piece<Piece>(tiles + target, a + (starts[i] + offset));
      }
#pragma unroll
      for (int i = 0; i < OwnColumns; ++i) {
        const uint32_t target = stage + Tiling::place(Height + own_column, own_byte) + i * (Threads / 4) * Depth;
        cp_async_piece<16>(tiles + target, b + (lines[i] + step * Depth));
      }
      const index_t next = min(step + 1, steps - 1) * Pieces + own_piece;
      offset = piece_offset(next), taps = piece_taps(next);
    };

    int32_t sums[RowTiles][4][4] = {}, row_sums[RowTiles][4] = {};
#pragma unroll 1
    for (index_t step = 1 - Stages; step < steps; ++step) {
      cp_async_wait_for_all_but<Stages - 2>();
      __syncthreads();  // this step's tiles have landed, and the last step's are no longer read
      if (step + Stages - 1 < steps) copy(step + Stages - 1);
      cp_async_commit();
      if (step < 0) continue;
      const uint32_t stage = tiles + uint32_t(step) % Stages * Tiling::StageBytes;
#pragma unroll
      for (int byte = 0; byte < Depth; byte += 32) {
        uint32_t weights[2][4];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const uint32_t row = Height + warp_column + lane / 16 * 8 + lane % 8;
          ldmatrix(weights[j], stage + Tiling::place(row, byte + (lane & 8) * 2) + 16 * j * Depth);
        }
#pragma unroll
        for (int i = 0; i < RowTiles; ++i) {
          uint32_t codes[4];
          ldmatrix(codes, stage + Tiling::place(warp_row + lane % 16, byte + (lane & 16)) + 16 * i * Depth);
#pragma unroll
          for (int j = 0; j < 4; ++j) mma<A>(sums[i][j], codes, weights[j / 2][j % 2 * 2], weights[j / 2][j % 2 * 2 + 1]);
          if constexpr (HasZeros) mma<A>(row_sums[i], codes, ones, ones);
        }
      }
    }

    // Registers cannot be indexed, so a thread parks its sums. The epilogue, which may be long, is then a loop.
    __syncthreads();
    const index_t column = first_column + warp_column + lane % 4 * 8;
    uint32_t zeros[8] = {};
#pragma unroll
    for (int j = 0; j < 8 * HasZeros; ++j) zeros[j] = b_zero(batch, min(column + j, n - 1));
#pragma unroll
    for (int i = 0; i < 4 * RowTiles; ++i) {
      const int own = i / 4, half = i & 2;
      Pack<uint32_t, 4> four;
#pragma unroll
      for (int j = i % 2 * 4; j < i % 2 * 4 + 4; ++j)
        four.lane[j % 4] = sums[own][j / 2][half + j % 2] - zeros[j] * row_sums[own][half];
      int8_tiles[i * Threads + threadIdx.x] = same_bits<uint4>(four);
    }
#pragma unroll 1
    for (int i = 0; i < 2 * RowTiles; ++i) {
      const index_t row = first_row + warp_row + 8 * i + lane / 4;
      if (row >= m) break;
      const uint4 parked[2] = {int8_tiles[2 * i * Threads + threadIdx.x], int8_tiles[(2 * i + 1) * Threads + threadIdx.x]};
      const auto runs = same_bits<Pack<Pack<int32_t, Lanes>, 8 / Lanes>>(parked);
#pragma unroll
      for (int run = 0; run < 8 / Lanes; ++run) {
        if (column + run * Lanes >= n) break;
        const auto store = results(batch, row, unsigned_div(column, Lanes) + run);
        if constexpr (Lanes == 1) store(runs.lane[run].lane[0]);
        else store(runs.lane[run].lane);
      }
    }
  }
}
