// Attention's two matrix products for one warp, from tiles in shared memory: on tensor cores, or in strict float32.
//
// Both keep their results as 16 x 8 tiles in the layout of `tensor_cores.cuh`, so the kernel around them is the same.
//   score:      products += q * transpose(k)
//   accumulate: sums += weights * v, and every column of totals += the sum of its row's weights
#include "attention_tiles.cuh"

struct TensorCoreProducts {
  template <class T> static constexpr bool takes_tf32 = is_same<T, float>;

  template <class T, int Size, int RowTiles, int KeyTiles>
  static INLINE void score(float (&products)[RowTiles][KeyTiles][4], SharedRows<T, Size> q, SharedRows<T, Size> k) {
    multiply_by_transposed(products, q, k);
  }

  // The totals come from a column of ones. That is cheaper than adding, and counts the weights as they were rounded.
  template <class T, int Size, int RowTiles, int KeyTiles, int ValueTiles>
  static INLINE void accumulate(float (&sums)[RowTiles][ValueTiles][4], float (&totals)[RowTiles][4],
                                const float (&weights)[RowTiles][KeyTiles][4], SharedRows<T, Size> v) {
    constexpr uint32_t ones = is_same<T, Float16> ? 0x3c003c00 : is_same<T, BFloat16> ? 0x3f803f80 : 0x3f800000;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < KeyTiles; j += chunk_size<T> / 4) {
      uint32_t a[RowTiles][4], b[4];
#pragma unroll
      for (int i = 0; i < RowTiles; ++i) {
        as_operand<T>(a[i], weights[i] + j);
        mma<T>(totals[i], a[i], ones, ones);
      }
#pragma unroll
      for (int n = 0; n < ValueTiles; n += 2) {
        if constexpr (is_same<T, float>) {
#pragma unroll
          for (int word = 0; word < 4; ++word)
            b[word] = __float_as_uint(*v.at(8 * j + lane % 4 * 2 + word % 2, 8 * (n + word / 2) + lane / 4));
        } else {
          ldmatrix_transposed(b, v.address(lane % 16, lane / 16 * 8) + v.offset(8 * j, 8 * n));
        }
#pragma unroll
        for (int i = 0; i < RowTiles; ++i) {
          mma<T>(sums[i][n], a[i], b[0], b[1]);
          mma<T>(sums[i][n + 1], a[i], b[2], b[3]);
        }
      }
    }
  }

 private:
  // Tiles of sums as a left operand, with no traffic between lanes. For TF32 a lane should hold keys t and t + 4, but
  // has 2t and 2t + 1; a sum's order is free, so `accumulate` reads the values in that order too. TF32 weights
  // are left to be truncated, as their totals shrink with them.
  template <class T> static INLINE void as_operand(uint32_t (&words)[4], const float (*tiles)[4]) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int chunk = word / 2, row = word % 2;
      if constexpr (is_same<T, float>) words[word] = __float_as_uint(tiles[0][2 * row + chunk]);
      else words[word] = nearest_pair<T>(tiles[chunk][2 * row], tiles[chunk][2 * row + 1]);
    }
  }
};

struct StrictProducts {
  template <class T> static constexpr bool takes_tf32 = false;

  template <class T, int Size, int RowTiles, int KeyTiles>
  static INLINE void score(float (&products)[RowTiles][KeyTiles][4], SharedRows<T, Size> q, SharedRows<T, Size> k) {
    const int lane = threadIdx.x % 32;
#pragma unroll 2
    for (int column = 0; column < Size; column += 4) {
      Pack<T, 4> rows[2 * RowTiles];
#pragma unroll
      for (int row = 0; row < 2 * RowTiles; ++row) rows[row] = load_pack<4>(q.at(8 * row + lane / 4, column));
#pragma unroll
      for (int own = 0; own < 2 * KeyTiles; ++own) {
        const Pack<T, 4> key = load_pack<4>(k.at(own / 2 * 8 + lane % 4 * 2 + own % 2, column));
#pragma unroll
        for (int row = 0; row < 2 * RowTiles; ++row) {
#pragma unroll
          for (int at = 0; at < 4; ++at)
            products[row / 2][own / 2][row % 2 * 2 + own % 2] += widen(rows[row].lane[at]) * widen(key.lane[at]);
        }
      }
    }
  }

  // A row's weights are spread over four lanes, which take turns to hand them out.
  template <class T, int Size, int RowTiles, int KeyTiles, int ValueTiles>
  static INLINE void accumulate(float (&sums)[RowTiles][ValueTiles][4], float (&totals)[RowTiles][4],
                                const float (&weights)[RowTiles][KeyTiles][4], SharedRows<T, Size> v) {
#pragma unroll 1
    for (int owner = 0; owner < 4; ++owner) {
#pragma unroll
      for (int own = 0; own < 2 * KeyTiles; ++own) {
        float weight[2 * RowTiles];
#pragma unroll
        for (int row = 0; row < 2 * RowTiles; ++row) {
          weight[row] = __shfl_sync(0xffffffff, weights[row / 2][own / 2][row % 2 * 2 + own % 2], owner, 4);
          totals[row / 2][row % 2 * 2 + 1] = totals[row / 2][row % 2 * 2] += weight[row];
        }
#pragma unroll
        for (int n = 0; n < (Size + 7) / 8; ++n) {
          const Pack<T, 2> pair = load_pack<2>(v.at(own / 2 * 8 + owner * 2 + own % 2, 8 * n + threadIdx.x % 4 * 2));
#pragma unroll
          for (int at = 0; at < 4 * RowTiles; ++at)
            sums[at / 4][n][at % 4] += weight[at / 2] * widen(pair.lane[at % 2]);
        }
      }
    }
  }
};
