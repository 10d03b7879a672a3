// What every kernel starts with, after it has defined `index_t`: indices, wide accesses and index checks.
#include "scalar_math.cuh"

INLINE index_t first_thread() { return index_t(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE index_t threads() { return index_t(gridDim.x) * blockDim.x; }

// The divisor is positive. Unsigned division is the cheaper, and is used where the dividend is proved not negative.
INLINE index_t unsigned_div(index_t a, index_t b) { return Bits<index_t>(a) / Bits<index_t>(b); }
INLINE index_t unsigned_mod(index_t a, index_t b) { return Bits<index_t>(a) % Bits<index_t>(b); }
INLINE index_t floor_div(index_t a, index_t b) { return a < 0 ? ~unsigned_div(~a, b) : unsigned_div(a, b); }
INLINE index_t floor_mod(index_t a, index_t b) { return a - floor_div(a, b) * b; }

// An address from the parameter block stays a generic pointer. Told that it is global, by `__cvta_global_to_generic`,
// NVRTC 12.9 never finishes compiling some kernels, such as a padding of float16.
template <class T> INLINE T* at_address(int64_t address) { return reinterpret_cast<T*>(address); }

template <class T, int Width> struct Pack { T lane[Width]; };

template <int Width, class T> INLINE Pack<T, Width> load_pack(const T* first) {
  const Bits<Pack<T, Width>> bits = *reinterpret_cast<const Bits<Pack<T, Width>>*>(first);
  return same_bits<Pack<T, Width>>(bits);
}

template <int Width, class T> INLINE void store_pack(T* first, const Pack<T, Width>& pack) {
  *reinterpret_cast<Bits<Pack<T, Width>>*>(first) = same_bits<Bits<Pack<T, Width>>>(pack);
}

// The run's error record is {node, index, size}, with node 0 for none. The first bad index fills it. Where a
// negative index does not count from the end, the size is recorded as ~size.
template <bool FromEnd = true>
INLINE int64_t checked_index(int64_t index, int64_t size, bool matters, int64_t node, int64_t* record) {
  if (index >= (FromEnd ? -size : 0) && index < size) return index < 0 ? index + size : index;
  if (matters && atomicCAS(reinterpret_cast<uint64_t*>(record), 0ull, uint64_t(node)) == 0) {
    record[1] = index;
    record[2] = FromEnd ? size : ~size;
  }
  return 0;
}

// Volatile, since another thread of this kernel may have been the one to fill the record.
INLINE bool has_failed(const int64_t* record) { return *static_cast<const volatile int64_t*>(record) != 0; }
