// Writes to computed places. Every place must be in range; where places may repeat, the writes are atomic.
#include "generated.cuh"

// For what has no atomic instruction. T has 4 or 8 bytes.
template <class T, class Combine> INLINE void combine_atomically(T* target, T update, Combine combine) {
  Bits<T>* const word = reinterpret_cast<Bits<T>*>(target);
  for (Bits<T> seen = *word;;) {
    const Bits<T> wanted = same_bits<Bits<T>>(combine(same_bits<T>(seen), update));
    if (wanted == seen) return;
    const Bits<T> found = atomicCAS(word, seen, wanted);
    if (found == seen) return;
    seen = found;
  }
}

struct ScatterAdd {
  template <class T> static INLINE void apply(T* target, T update) {
    if constexpr (is_same<T, double>) atomicAdd(target, update);
    else atomicAdd(reinterpret_cast<Bits<T>*>(target), Bits<T>(update));
  }

  // The instruction flushes denormals. Beside a large enough update one is lost anyway, and none can result.
  static INLINE void apply(float* target, float update) {
    if (fabsf(update) >= 0x1p-100f) atomicAdd(target, update);
    else combine_atomically(target, update, [](float a, float b) { return a + b; });
  }
};

struct ScatterMultiply {
  template <class T> static INLINE void apply(T* target, T update) {
    combine_atomically(target, update, [](T a, T b) { return multiply(a, b); });
  }
};

struct ScatterMaximum {
  template <class T> static INLINE void apply(T* target, T update) {
    if constexpr (is_float<T>) combine_atomically(target, update, [](T a, T b) { return maximum(a, b); });
    else atomicMax(target, update);
  }
};

struct ScatterMinimum {
  template <class T> static INLINE void apply(T* target, T update) {
    if constexpr (is_float<T>) combine_atomically(target, update, [](T a, T b) { return minimum(a, b); });
    else atomicMin(target, update);
  }
};

// Combines update(i, j) into out[place(i)][j].
template <class Operation, class T, class Place, class Update>
INLINE void scatter_rows(T* out, Place place, Update update, index_t count, index_t width) {
  for (index_t element = first_thread(); element < count * width; element += threads()) {
    const index_t i = unsigned_div(element, width), j = unsigned_mod(element, width);
    Operation::apply(out + index_t(place(i)) * width + j, update(i, j));
  }
}

// The same, in the order of the updates. `order` sorts them by place, and one thread takes all those of an element.
template <class Operation, class T, class Order, class Place, class Update>
INLINE void scatter_rows_in_order(T* out, Order order, Place place, Update update, index_t count, index_t width) {
  for (index_t element = first_thread(); element < count * width; element += threads()) {
    const index_t first = unsigned_div(element, width), j = unsigned_mod(element, width);
    const index_t row = place(index_t(order(first)));
    if (first > 0 && index_t(place(index_t(order(first - 1)))) == row) continue;
    for (index_t at = first; at < count; ++at) {
      const index_t i = order(at);
      if (index_t(place(i)) != row) break;
      Operation::apply(out + row * width + j, update(i, j));
    }
  }
}

template <class T, class Permutation> INLINE void invert_permutation(T* out, Permutation permutation, index_t count) {
  for (index_t i = first_thread(); i < count; i += threads()) out[permutation(i)] = i;
}
