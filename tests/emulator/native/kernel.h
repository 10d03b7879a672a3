// What a translated kernel may use. It includes no system header, since one would dominate the compile time.
// A `line` is a line of the PTX, for fault messages.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef float f32;
typedef double f64;

typedef union { u8 u8; s8 s8; } Register8;
typedef union { u16 u16; s16 s16; } Register16;
typedef union { u32 u32; s32 s32; f32 f32; } Register32;
typedef union { u64 u64; s64 s64; f64 f64; } Register64;

// Where one load or store last found itself allowed: it may start at `low` or any of the `span - 1` bytes after it.
typedef struct { u64 low, span; } Site;
typedef struct { u32 offset, size; } Slot;
typedef struct { void *start; u64 size; } Table;

// Each list ends with an entry of size 0.
typedef struct {
  void (*entry)(void **parameters);
  Site *sites;
  u32 site_count;
  Slot *shared_arrays, *local_arrays;
  u32 local_bytes;
  Table *tables;
} Kernel;

// scheduler.c

typedef struct { u32 x, y, z; } Dim3;
typedef struct { Dim3 thread, block, block_size, grid_size; u32 lane; u8 *local_memory; } Position;
extern Position emu_position;  // of the running thread

void emu_fail(int line, const char *format, ...);
u32 emu_barrier(int line, u32 vote);  // returns how many threads voted yes

// checker.c

enum { READ = 1, WRITE = 2 };  // an atomic is both
enum { DYNAMIC_SHARED_OFFSET = 200 << 10, SHARED_BYTES = 428 << 10 };  // static arrays lie below the dynamic one
extern u8 emu_shared[];

void emu_check(int line, Site *site, const void *at, u32 size, int kind);
#define CHECK(line, site, at, size, kind) \
  if ((u64)at - sites[site].low >= sites[site].span || (u64)at & (size - 1)) \
    emu_check(line, sites + site, at, size, kind)

// warp.c

enum { SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BFLY, SHUFFLE_IDX };
enum { MMA_F16, MMA_BF16, MMA_TF32 };

void emu_sync_warp(int line, u32 mask);
u64 emu_shuffle(int line, u32 mask, int mode, u32 value, u32 operand, u32 clamp);  // bit 32: the lane was in range
u32 emu_ballot(int line, u32 mask, u32 vote);
void emu_mma(int line, int input_type, f32 *sums, const u32 *a, const u32 *b);
void emu_mma_of_codes(int line, int a_is_signed, int b_is_signed, s32 *sums, const u32 *a, const u32 *b);
void emu_load_matrices(int line, u32 *fragments, const void *row, int count, int transposed);

// async_copy.c

void emu_start_copy(int line, void *target, const void *source, u32 size, u32 source_size);
void emu_commit_copies(void);
void emu_await_copies(int line, u32 groups_left);

// arithmetic.c

enum { ROUND_NEAREST, ROUND_DOWN, ROUND_UP, ROUND_TO_ZERO, ROUND_TO_ODD };  // the first four are x86's numbers

f32 emu_fma_f32(int rounding, f32 a, f32 b, f32 c);
f64 emu_fma_f64(int rounding, f64 a, f64 b, f64 c);
f32 emu_f32_from_f64(int rounding, f64 value);
f32 emu_f32_from_integer(int rounding, u64 value, int is_signed);
f64 emu_f64_from_integer(int rounding, u64 value, int is_signed);
f32 emu_from_f16(u16 bits), emu_from_bf16(u16 bits);
u16 emu_f16_from_f32(f32 value), emu_bf16_from_f32(f32 value);
u16 emu_f16_from_f64(f64 value), emu_bf16_from_f64(f64 value);
u64 emu_saturate_s(f64 value, int width, u64 if_nan), emu_saturate_u(f64 value, int width, u64 if_nan);
u64 emu_multiply_high_u64(u64 a, u64 b), emu_multiply_high_s64(s64 a, s64 b);
u64 emu_extract_field(u64 value, u32 start, u32 length, int is_signed);
u64 emu_insert_field(u64 field, u64 into, u32 start, u32 length);
u64 emu_reverse_bits(u64 value);
u32 emu_count_ones(u64 value), emu_bit_length(u64 value);
u32 emu_permute_bytes(u32 low, u32 high, u32 selectors), emu_look_up_bits(u32 a, u32 b, u32 c, u32 table);

#ifdef __TINYC__
#define MATH(name) name
#define UNARY(name) f32 name##f(f32); f64 name(f64);
UNARY(sqrt) UNARY(fabs) UNARY(rint) UNARY(trunc) UNARY(floor) UNARY(ceil)
UNARY(exp2) UNARY(log2) UNARY(sin) UNARY(cos) UNARY(tanh)
f32 fmaf(f32, f32, f32), copysignf(f32, f32);
f64 fma(f64, f64, f64), copysign(f64, f64);
#else
#define MATH(name) __builtin_##name
#endif

static inline f32 emu_flush_f32(f32 x) { return MATH(fabsf)(x) < 0x1p-126f ? x * 0 : x; }
static inline f64 emu_flush_f64(f64 x) { return MATH(fabs)(x) < 0x1p-1022 ? x * 0 : x; }
static inline f64 emu_clamp_to_unit(f64 x) { return x > 0 ? (x < 1 ? x : 1) : 0; }

// PTX drops a NaN, and puts -0 below +0.
static inline f64 emu_min(f64 a, f64 b) { return b != b || a < b || (a == b && 1 / a < 0) ? a : b; }
static inline f64 emu_max(f64 a, f64 b) { return b != b || a > b || (a == b && 1 / a > 0) ? a : b; }
