// The instructions that feed tensor cores, and their products. Fragment layouts are those of the PTX manual.
//
// With g = lane / 4 and t = lane % 4, a lane holds these elements of a 16 x 8 tile of sums:
// (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
#include "generated.cuh"

// How many elements make a chunk: the 16 bytes that one copy moves, and that make one row of an `ldmatrix`.
template <class T> constexpr int chunk_size = 16 / sizeof(T);

// Addresses in shared memory are 32 bits. Offsets added to one, and not to a pointer, fold into the instructions.
INLINE uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

// Copies a chunk to shared memory, or fills it with zeros and reads nothing. It may land as late as `cp_async_wait`.
INLINE void cp_async(uint32_t target, const void* source, bool is_read) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(target), "l"(source), "r"(is_read ? 16 : 0) : "memory");
#else
  const uint4 chunk = is_read ? *static_cast<const uint4*>(source) : uint4{};
  *static_cast<uint4*>(__cvta_shared_to_generic(target)) = chunk;
#endif
}

// Waits for this thread's copies. Other threads see them after a barrier.
INLINE void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// The same for 4, 8 or 16 bytes, which are always read.
template <int Bytes> INLINE void cp_async_piece(uint32_t target, const void* source) {
#if __CUDA_ARCH__ >= 800
  if constexpr (Bytes == 16) cp_async(target, source, true);
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" :: "r"(target), "l"(source), "n"(Bytes) : "memory");
#else
  using Piece = typename BitsOf<Bytes>::type;
  *static_cast<Piece*>(__cvta_shared_to_generic(target)) = *static_cast<const Piece*>(source);
#endif
}

// Makes a group of this thread's copies since the last one.
INLINE void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int LatestGroups> INLINE void cp_async_wait_for_all_but() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" :: "n"(LatestGroups) : "memory");
#endif
}

// Loads four matrices of 8 chunks. Lane 8m + r names row r of matrix m, and receives word t of row g of each.
INLINE void ldmatrix(uint32_t (&words)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory");
}

// The same for 16-bit elements, but a lane receives column g of rows 2t and 2t + 1.
INLINE void ldmatrix_transposed(uint32_t (&words)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory");
}

// Tensor cores would truncate, which shrinks every product a little.
INLINE float nearest_tf32(float x) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

// Two neighbouring elements of a 16-bit fragment.
template <class T> INLINE uint32_t nearest_pair(float first, float second) {
#if __CUDA_ARCH__ >= 800
  uint32_t bits;
  if constexpr (is_same<T, Float16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  return bits;
#else
  return T::nearest(first).bits | uint32_t(T::nearest(second).bits) << 16;
#endif
}

// a * b + c, for both elements of such pairs.
template <class T> INLINE uint32_t pair_fma(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (is_same<T, Float16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

#define MMA(form)                                                                          \
  asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                         \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sums += a * b, over two chunks: 16 elements of 16 bits, or 8 of TF32. `a` has word t of rows g and g + 8 of the first
// chunk, and then of the second. `b0` and `b1` are word t of each chunk of column g.
template <class T> INLINE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<T, Float16>) MMA("m16n8k16.row.col.f32.f16.f16.f32");
  else if constexpr (is_same<T, BFloat16>) MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  else MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
#else
  static_assert(is_same<T, Float16>, "Turing's tensor cores have no other floats");
#pragma unroll
  for (int chunk = 0; chunk < 2; ++chunk)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * chunk]), "r"(a[2 * chunk + 1]), "r"(chunk ? b1 : b0));
#endif
}

#undef MMA

#if __CUDA_ARCH__ >= 800
#define MMA(form, turing_form)                                                                    \
  asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#else
#define MMA(form, turing_form)                                              \
  _Pragma("unroll") for (int i = 0; i < 4; ++i)                             \
    asm("mma.sync.aligned." turing_form " {%0, %1}, {%2}, {%3}, {%0, %1};"  \
        : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1]) : "r"(a[i]), "r"(i < 2 ? b0 : b1))
#endif

// The same for 32 codes of type A, and as many signed ones. The sums wrap.
template <class A> INLINE void mma(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (is_signed<A>) { MMA("m16n8k32.row.col.s32.s8.s8.s32", "m8n8k16.row.col.s32.s8.s8.s32"); }
  else { MMA("m16n8k32.row.col.s32.u8.s8.s32", "m8n8k16.row.col.s32.u8.s8.s32"); }
}

#undef MMA
