// The operations that the lanes of a warp do together. Fragment layouts follow the PTX manual.
#include "runtime.h"

#define FOR_EACH_LANE(lane, mask) for (int lane = 0; lane < WARP; lane++) if (mask >> lane & 1)

static const u32 ALL_LANES = ~0u;

static void sync_lanes(int line, u32 mask, void **requests) { checker_pass_warp_barrier(); }

void emu_sync_warp(int line, u32 mask) { join_warp(line, mask, sync_lanes, 0); }

typedef struct { u32 offered, source, received; } Shuffle;

static void shuffle_lanes(int line, u32 mask, void **requests) {
  FOR_EACH_LANE(lane, mask) {
    Shuffle *shuffle = requests[lane];
    if (!(mask >> shuffle->source & 1))
      emu_fail(line, "shuffle from lane %d, which is outside the mask", shuffle->source);
    shuffle->received = ((Shuffle *)requests[shuffle->source])->offered;
  }
}

u64 emu_shuffle(int line, u32 mask, int mode, u32 value, u32 operand, u32 clamp) {
  int lane = running % WARP, step = operand & 31, segment_bits = clamp >> 8 & 31;
  int segment = lane & segment_bits, bound = segment | (clamp & 31 & ~segment_bits);
  int source = mode == SHUFFLE_UP     ? lane - step
               : mode == SHUFFLE_DOWN ? lane + step
               : mode == SHUFFLE_BFLY ? lane ^ step
                                      : segment | (step & ~segment_bits);
  int in_range = mode == SHUFFLE_UP ? source >= bound : source <= bound;
  Shuffle shuffle = {value, in_range ? source : lane};
  join_warp(line, mask, shuffle_lanes, &shuffle);
  return shuffle.received | (u64)in_range << 32;
}

static void count_ballot(int line, u32 mask, void **requests) {
  u32 votes = 0;
  FOR_EACH_LANE(lane, mask) votes |= (u32)(*(u32 *)requests[lane] != 0) << lane;
  FOR_EACH_LANE(lane, mask) *(u32 *)requests[lane] = votes;
}

u32 emu_ballot(int line, u32 mask, u32 vote) {
  join_warp(line, mask, count_ballot, &vote);
  return vote;
}

typedef struct { int input_type; f32 *sums; const u32 *a, *b; } Mma;

static f32 fragment_element(const u32 *fragment, int index, int type) {
  if (type == MMA_TF32) return (Register32){fragment[index] & ~0x1fffu}.f32;  // assumed: the low 13 bits are dropped
  u16 bits = fragment[index / 2] >> index % 2 * 16;
  return type == MMA_F16 ? emu_from_f16(bits) : emu_from_bf16(bits);
}

// row.col with f32 sums: m16n8k16, or m16n8k8 for TF32.
static void multiply_fragments(int line, u32 mask, void **requests) {
  f32 a[16][16] = {0}, b[16][8] = {0}, product[16][8] = {0};
  FOR_EACH_LANE(lane, mask) {
    Mma *mma = requests[lane];
    int type = mma->input_type, group = lane / 4, member = lane % 4;
    if (type == MMA_TF32) {
      for (int i = 0; i < 4; i++) a[group + (i & 1) * 8][member + (i & 2) * 2] = fragment_element(mma->a, i, type);
      for (int i = 0; i < 2; i++) b[member + i * 4][group] = fragment_element(mma->b, i, type);
    } else {
      for (int i = 0; i < 8; i++)
        a[group + (i & 2) * 4][member * 2 + (i & 1) + (i & 4) * 2] = fragment_element(mma->a, i, type);
      for (int i = 0; i < 4; i++) b[member * 2 + (i & 1) + (i & 2) * 4][group] = fragment_element(mma->b, i, type);
    }
  }
  for (int row = 0; row < 16; row++)
    for (int k = 0; k < 16; k++)
      for (int column = 0; column < 8; column++) product[row][column] += a[row][k] * b[k][column];
  FOR_EACH_LANE(lane, mask) {
    Mma *mma = requests[lane];
    for (int i = 0; i < 4; i++) mma->sums[i] += product[lane / 4 + (i & 2) * 4][lane % 4 * 2 + (i & 1)];
  }
}

void emu_mma(int line, int input_type, f32 *sums, const u32 *a, const u32 *b) {
  Mma mma = {input_type, sums, a, b};
  join_warp(line, ALL_LANES, multiply_fragments, &mma);
}

typedef struct { int a_is_signed, b_is_signed; u32 *sums; const u8 *a, *b; } CodeMma;

// row.col with s32 sums that wrap: m16n8k32.
static void multiply_codes(int line, u32 mask, void **requests) {
  s16 a[16][32], b[8][32];
  FOR_EACH_LANE(lane, mask) {
    CodeMma *mma = requests[lane];
    int line_of_lane = lane / 4, first = lane % 4 * 4;
    for (int i = 0; i < 16; i++)
      a[line_of_lane + (i & 4) * 2][first + (i & 3) + (i & 8) * 2] = mma->a_is_signed ? (s8)mma->a[i] : mma->a[i];
    for (int i = 0; i < 8; i++) b[line_of_lane][first + (i & 3) + (i & 4) * 4] = mma->b_is_signed ? (s8)mma->b[i] : mma->b[i];
  }
  FOR_EACH_LANE(lane, mask) {
    for (int i = 0; i < 4; i++) {
      const s16 *row = a[lane / 4 + i / 2 * 8], *column = b[lane % 4 * 2 + i % 2];
      s32 sum = 0;
      for (int k = 0; k < 32; k++) sum += row[k] * column[k];
      ((CodeMma *)requests[lane])->sums[i] += sum;
    }
  }
}

void emu_mma_of_codes(int line, int a_is_signed, int b_is_signed, s32 *sums, const u32 *a, const u32 *b) {
  CodeMma mma = {a_is_signed, b_is_signed, (u32 *)sums, (const u8 *)a, (const u8 *)b};
  join_warp(line, ALL_LANES, multiply_codes, &mma);
}

typedef struct { u32 *fragments; const u16 *row; int count, transposed; } MatrixLoad;

// Each run of eight lanes gives the rows of one 8x8 matrix.
static u32 matrix_element(void **requests, int matrix, int row, int column, int transposed) {
  MatrixLoad *owner = requests[matrix * 8 + (transposed ? column : row)];
  return owner->row[transposed ? row : column];
}

static void distribute_matrices(int line, u32 mask, void **requests) {
  FOR_EACH_LANE(lane, mask) {
    MatrixLoad *load = requests[lane];
    int row = lane / 4, column = lane % 4 * 2;
    for (int matrix = 0; matrix < load->count; matrix++)
      load->fragments[matrix] = matrix_element(requests, matrix, row, column, load->transposed) |
                                matrix_element(requests, matrix, row, column + 1, load->transposed) << 16;
  }
}

void emu_load_matrices(int line, u32 *fragments, const void *row, int count, int transposed) {
  if (running % WARP < 8 * count) emu_check(line, 0, row, 16, READ);
  MatrixLoad load = {fragments, row, count, transposed};
  join_warp(line, ALL_LANES, distribute_matrices, &load);
}
