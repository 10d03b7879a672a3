// The arithmetic that PTX has and C lacks. It uses x86's FMA and F16C instructions.
#include <immintrin.h>
#include <math.h>

#include "runtime.h"

// The empty statements keep the compiler from moving the operation out from between the two changes of mode.
#define DIRECTED_FMA(type, operation)                          \
  type emu_fma_##type(int rounding, type a, type b, type c) {  \
    u32 usual_mode = _mm_getcsr();                             \
    _mm_setcsr(usual_mode | rounding << 13);                   \
    __asm__ volatile("" : "+x"(a));                            \
    a = operation(a, b, c);                                    \
    __asm__ volatile("" : "+x"(a));                            \
    _mm_setcsr(usual_mode);                                    \
    return a;                                                  \
  }
DIRECTED_FMA(f32, fmaf)
DIRECTED_FMA(f64, fma)

// A long double holds every f64 and 64-bit integer exactly. Rounding to odd keeps a second, narrower rounding correct.
#define ROUNDER(type, width)                                                                         \
  static type round_to_##type(int rounding, long double exact) {                                     \
    Register##width result = {.type = exact};                                                        \
    if (rounding == ROUND_NEAREST || result.type == exact || exact != exact) return result.type;     \
    if (fabsl(result.type) > fabsl(exact)) result.u##width--;                                        \
    if (rounding == (exact < 0 ? ROUND_DOWN : ROUND_UP)) result.u##width++;                          \
    if (rounding == ROUND_TO_ODD) result.u##width |= 1;                                              \
    return result.type;                                                                              \
  }                                                                                                  \
  type emu_##type##_from_integer(int rounding, u64 value, int is_signed) {                           \
    if (is_signed && rounding == ROUND_NEAREST) return (s64)value;                                   \
    return round_to_##type(rounding, is_signed ? (long double)(s64)value : (long double)value);      \
  }
ROUNDER(f32, 32)
ROUNDER(f64, 64)

f32 emu_f32_from_f64(int rounding, f64 value) { return round_to_f32(rounding, value); }

f32 emu_from_f16(u16 bits) { return _cvtsh_ss(bits); }

f32 emu_from_bf16(u16 bits) { return (Register32){(u32)bits << 16}.f32; }

u16 emu_f16_from_f32(f32 value) { return value != value ? 0x7fff : _cvtss_sh(value, ROUND_NEAREST); }

u16 emu_bf16_from_f32(f32 value) {
  u32 bits = (Register32){.f32 = value}.u32;
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

u16 emu_f16_from_f64(f64 value) { return emu_f16_from_f32(round_to_f32(ROUND_TO_ODD, value)); }

u16 emu_bf16_from_f64(f64 value) { return emu_bf16_from_f32(round_to_f32(ROUND_TO_ODD, value)); }

u64 emu_saturate_s(f64 value, int width, u64 if_nan) {
  u64 limit = 1ull << (width - 1);
  return value != value ? if_nan : value >= (f64)limit ? limit - 1 : value <= -(f64)limit ? -limit : (u64)(s64)value;
}

u64 emu_saturate_u(f64 value, int width, u64 if_nan) {
  u64 highest = ~0ull >> (64 - width);
  return value != value ? if_nan : value >= (f64)highest ? highest : value <= 0 ? 0 : (u64)value;
}

u64 emu_multiply_high_u64(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }

u64 emu_multiply_high_s64(s64 a, s64 b) { return (__int128)a * b >> 64; }

static u64 low_bits(u32 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

// A signed `value` arrives extended to 64 bits, so bits past its width read as its sign, as PTX asks.
u64 emu_extract_field(u64 value, u32 start, u32 length, int is_signed) {
  start &= 0xff, length &= 0xff;
  u64 shifted = is_signed ? (u64)((s64)value >> (start < 63 ? start : 63)) : start < 64 ? value >> start : 0;
  int is_negative = is_signed && length && shifted >> (length < 64 ? length - 1 : 63) & 1;
  return is_negative ? shifted | ~low_bits(length) : shifted & low_bits(length);
}

u64 emu_insert_field(u64 field, u64 into, u32 start, u32 length) {
  start &= 0xff, length &= 0xff;
  if (start >= 64) return into;
  u64 mask = low_bits(length) << start;
  return (into & ~mask) | (field << start & mask);
}

u64 emu_reverse_bits(u64 value) {
  u64 reversed = 0;
  for (int bit = 0; bit < 64; bit++) reversed |= (value >> bit & 1) << (63 - bit);
  return reversed;
}

u32 emu_count_ones(u64 value) { return __builtin_popcountll(value); }

u32 emu_bit_length(u64 value) { return value ? 64 - __builtin_clzll(value) : 0; }

u32 emu_permute_bytes(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int place = 0; place < 4; place++, selectors >>= 4) {
    u8 byte = ((u64)high << 32 | low) >> (selectors & 7) * 8;
    if (selectors & 8) byte = (s8)byte >> 7;
    result |= (u32)byte << place * 8;
  }
  return result;
}

u32 emu_look_up_bits(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; row++)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}
