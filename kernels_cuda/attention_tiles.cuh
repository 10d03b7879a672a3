// Tiles of attention's queries, keys and values in shared memory, and how a block fills them.
#include "shared_tiles.cuh"

struct AttentionRow { index_t batch, head, position; };

// Q, K or V. `elements` is either a pointer, with each row whole, aligned and at `row_start`; or a function.
template <class Elements, class RowStart> struct AttentionInput {
  Elements elements;
  RowStart row_start;
  index_t size;  // of a row, which may be less than that of a tile
  int first_column = 0;  // of the row, at which the tile starts

  // Fills a tile from the rows that `locate` gives for 0 to count - 1. The rest is zeros, and is not read.
  template <int Rows, int Threads, class T, int Size, class Locate>
  INLINE void copy_to(SharedRows<T, Size> tile, index_t count, Locate locate) const {
    constexpr int Width = chunk_size<T>;
    constexpr bool is_pointer = is_same<Elements, const T*>;
    tile.template for_own_chunks<Rows, Threads, is_pointer>([&](int row, int tile_column) {
      const int column = first_column + tile_column;
      const bool is_read = row < count && column < size;
      const AttentionRow source = locate(row);
      if constexpr (is_pointer) {
        const T* chunk = elements + column + row_start(source.batch, source.head, source.position);
        cp_async(tile.address(0, tile_column) + tile.offset(row, 0), chunk, is_read);
      } else {
        Pack<T, Width> chunk{};
        if (is_read) {
#pragma unroll
          for (int at = 0; at < Width; ++at) {
            if (size % Width == 0 || column + at < size)
              chunk.lane[at] = convert<T>(elements(source.batch, source.head, source.position, column + at));
          }
        }
        store_pack(tile.at(row, tile_column), chunk);
      }
    });
  }
};
