// Tiles of attention's queries, keys and values in shared memory, and how a block fills them.
#include "tensor_cores.cuh"

// Rows of `Size` elements, padded with zeros to whole fragments. The extra chunk makes their distance an odd number of
// chunks, so any eight neighbouring rows lie in different banks.
template <class T, int Size> struct SharedRows {
  static constexpr int width = (Size + 15) / 16 * 16, pitch = width + chunk_size<T>;
  T* first;

  INLINE T* at(int row, int column = 0) const { return first + row * pitch + column; }
  INLINE uint32_t address(int row, int column) const { return shared_address(at(row, column)); }
  static INLINE uint32_t offset(int rows, int columns) { return (rows * pitch + columns) * sizeof(T); }
  INLINE SharedRows from(int row) const { return {at(row)}; }

  // Calls `visit(row, column)` for this thread's chunks of the first `Rows`. A thread keeps to its columns, so that its
  // addresses are a constant apart; any threads left over are idle.
  template <int Rows, int Threads, bool IsUnrolled, class Visit> static INLINE void for_own_chunks(Visit visit) {
    constexpr int Chunks = width / chunk_size<T>, Across = Chunks < Threads ? Chunks : Threads;
    constexpr int RowsAtOnce = Threads / Across;
    const int top = threadIdx.x % Threads / Across, left = threadIdx.x % Across;
    if (top >= RowsAtOnce) return;
#pragma unroll(IsUnrolled ? Rows : 1)
    for (int down = 0; down < Rows; down += RowsAtOnce) {
#pragma unroll
      for (int right = 0; right < Chunks; right += Across)
        if (top + down < Rows && left + right < Chunks) visit(top + down, (left + right) * chunk_size<T>);
    }
  }
};

struct AttentionRow { index_t batch, head, position; };

// Q, K or V. `elements` is either a pointer, with each row whole, aligned and at `row_start`; or a function.
template <class Elements, class RowStart> struct AttentionInput {
  Elements elements;
  RowStart row_start;
  index_t size;  // of a row, which may be less than that of a tile

  // Fills a tile from the rows that `locate` gives for 0 to count - 1. The rest is zeros, and is not read.
  template <int Rows, int Threads, class T, int Size, class Locate>
  INLINE void copy_to(SharedRows<T, Size> tile, index_t count, Locate locate) const {
    constexpr int Width = chunk_size<T>;
    constexpr bool is_pointer = is_same<Elements, const T*>;
    tile.template for_own_chunks<Rows, Threads, is_pointer>([&](int row, int column) {
      const bool is_read = row < count && column < size;
      const AttentionRow source = locate(row);
      if constexpr (is_pointer) {
        const T* chunk = elements + column + row_start(source.batch, source.head, source.position);
        cp_async(tile.address(0, column) + tile.offset(row, 0), chunk, is_read);
      } else {
        Pack<T, Width> chunk{};
        if (is_read) {
#pragma unroll
          for (int at = 0; at < Width; ++at) {
            if (size % Width == 0 || column + at < size)
              chunk.lane[at] = convert<T>(elements(source.batch, source.head, source.position, column + at));
          }
        }
        store_pack(tile.at(row, column), chunk);
      }
    });
  }
};

// Once for the block, and not in each warp that reads the tile. A thread rounds what it copied, so it needs no barrier.
template <int Rows, int Threads, int Size> INLINE void round_to_tf32(SharedRows<float, Size> tile) {
  tile.template for_own_chunks<Rows, Threads, true>([&](int row, int column) {
    Pack<float, 4> chunk = load_pack<4>(tile.at(row, column));
#pragma unroll
    for (int at = 0; at < 4; ++at) chunk.lane[at] = nearest_tf32(chunk.lane[at]);
    store_pack(tile.at(row, column), chunk);
  });
}
