// Copies between a matrix and any number of narrower ones that, side by side, make it up.
#include "generated.cuh"

// `table` has the first column of each of the `count` pieces, then the whole's width, then each piece's address.
// Columns are counted in units of `Bytes`. No piece is empty.
template <int Bytes, bool Joining>
INLINE void copy_pieces(int64_t whole_address, const int64_t* __restrict__ table, index_t count, index_t rows) {
  using Unit = typename BitsOf<Bytes>::type;
  Unit* whole = at_address<Unit>(whole_address);
  const index_t width = table[count];
  for (index_t at = first_thread(); at < rows * width; at += threads()) {
    const index_t row = rows == 1 ? 0 : unsigned_div(at, width), column = at - row * width;
    int piece = 0;
    for (int end = int(count); end - piece > 1;) {
      const int middle = (piece + end) >> 1;
      if (table[middle] <= column) piece = middle;
      else end = middle;
    }
    const index_t start = table[piece];
    Unit* in_piece = at_address<Unit>(table[count + 1 + piece]) + row * (table[piece + 1] - start) + (column - start);
    if constexpr (Joining) whole[at] = *in_piece;
    else *in_piece = whole[at];
  }
}
