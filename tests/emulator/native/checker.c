// Checks each access against the launch's regions and the kernel's own arrays. Every byte of shared memory remembers
// its last writer and readers, so a race shows in a single run, whichever thread happened to go first.
#include <string.h>

#include "runtime.h"

typedef struct {
  u64 written_at, read_at;
  u16 writer, reader;
  u8 has_other_readers, has_readers_in_other_warps;  // besides `reader`, and not yet ordered by a barrier
} History;

u8 emu_shared[SHARED_BYTES] __attribute__((aligned(1024)));
static History histories[SHARED_BYTES];

// The clock ticks at each block and barrier. It is never reset, so histories need no clearing.
static u64 now, block_started_at, barrier_at, warp_barrier_at[MOST_THREADS / WARP];

void checker_start_launch(void) { memset(launch->kernel->sites, 0, launch->kernel->site_count * sizeof(Site)); }

void checker_start_block(void) {
  block_started_at = barrier_at = ++now;
  for (Slot *array = launch->kernel->shared_arrays; array->size; array++)
    memset(emu_shared + array->offset, POISON, array->size);
  memset(emu_shared + DYNAMIC_SHARED_OFFSET, POISON, launch->dynamic_shared_bytes);
}

void checker_pass_barrier(void) { barrier_at = ++now; }

void checker_pass_warp_barrier(void) { warp_barrier_at[running / WARP] = ++now; }

void forget_shared_writes(const void *at, u32 size) {
  memset(histories + ((const u8 *)at - emu_shared), 0, size * sizeof(History));
}

static const char *describe(int kind) { return kind == READ ? "read" : kind == WRITE ? "write" : "atomic update"; }

static int holds(u64 start, u64 length, u64 at, u32 size) { return at - start < length && at - start + size <= length; }

static int is_in_an_array(const Slot *arrays, u64 offset, u32 size) {
  for (; arrays->size; arrays++)
    if (holds(arrays->offset, arrays->size, offset, size)) return 1;
  return 0;
}

static int is_in_another_warp(int thread) { return thread / WARP != running / WARP; }

// Whether no barrier lies between now and an access at `when`.
static int is_unordered(u64 when, int by_another_warp) {
  return when >= barrier_at && (by_another_warp || when >= warp_barrier_at[running / WARP]);
}

static void check_initialised(int line) {
  for (u32 *excused = launch->excused_lines; *excused; excused++)
    if (*excused == line) return;
  emu_fault.read_uninitialised = 1;
  emu_fail(line, "read of uninitialised shared memory");
}

static void check_shared_byte(int line, History *byte, int kind) {
  if (byte->writer != running && is_unordered(byte->written_at, is_in_another_warp(byte->writer)))
    emu_fail(line, "race in shared memory: %s after a write by thread %d", describe(kind), byte->writer);
  if (kind & READ && byte->written_at < block_started_at) check_initialised(line);
  if (kind == (READ | WRITE)) return;  // atomics do not race with each other

  int other_warps = byte->has_readers_in_other_warps || is_in_another_warp(byte->reader);
  int others = (byte->has_other_readers || byte->reader != running) && is_unordered(byte->read_at, other_warps);
  if (kind == WRITE) {
    if (others) emu_fail(line, "race in shared memory: write after a read by another thread");
    byte->writer = running;
    byte->written_at = now;
  } else {
    byte->has_other_readers = others;
    byte->has_readers_in_other_warps = others && other_warps;
    byte->reader = running;
    byte->read_at = now;
  }
}

static void check_shared(int line, u64 offset, u32 size, int kind) {
  if (!is_in_an_array(launch->kernel->shared_arrays, offset, size) &&
      !holds(DYNAMIC_SHARED_OFFSET, launch->dynamic_shared_bytes, offset, size))
    emu_fail(line, "out-of-bounds %s of shared memory", describe(kind));
  for (u32 byte = 0; byte < size; byte++) check_shared_byte(line, histories + offset + byte, kind);
}

static void allow(Site *site, u64 start, u64 length, u32 size) {
  if (site) *site = (Site){start, length - size + 1};
}

void check_range(int line, Site *site, const void *pointer, u32 size, int kind) {
  u64 at = (u64)pointer;
  if (at - (u64)emu_shared < SHARED_BYTES) return check_shared(line, at - (u64)emu_shared, size, kind);
  if (is_in_an_array(launch->kernel->local_arrays, at - (u64)emu_position.local_memory, size)) return;

  int allowed = 0, is_in_a_region = 0;
  for (Region *region = launch->regions; region < launch->regions + launch->region_count; region++) {
    if (!holds(region->address, region->size, at, size)) continue;
    if ((region->kind & kind) == kind) return allow(site, region->address, region->size, size);
    allowed |= region->kind;
    is_in_a_region = 1;
  }
  if ((allowed & kind) == kind) return;  // an atomic, on bytes listed once as read and once as written
  for (Table *table = launch->kernel->tables; table->size; table++)
    if (kind == READ && holds((u64)table->start, table->size, at, size))
      return allow(site, (u64)table->start, table->size, size);
  if (is_on_a_thread_stack(pointer)) return;  // a device function's parameter, whose address was taken

  emu_fault.address = at;
  if (is_in_a_region) emu_fail(line, "%d-byte %s of a region not declared for it", size, describe(kind));
  emu_fail(line, "out-of-bounds %d-byte %s", size, describe(kind));
}

void emu_check(int line, Site *site, const void *at, u32 size, int kind) {
  if ((u64)at & (size - 1)) emu_fail(line, "misaligned %d-byte %s", size, describe(kind));
  check_range(line, site, at, size, kind);
}
