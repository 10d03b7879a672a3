// cp.async. A copy lands as late as it legally can, at its wait, and its target counts as uninitialised until then.
#include <string.h>

#include "runtime.h"

enum { MOST_COPIES = 256 };

typedef struct { void *target; const void *source; u32 size, source_size, group; } Copy;

static Copy copies[MOST_THREADS][MOST_COPIES];
static u32 copy_counts[MOST_THREADS], open_groups[MOST_THREADS];

void forget_copies(void) { copy_counts[running] = open_groups[running] = 0; }

void emu_start_copy(int line, void *target, const void *source, u32 size, u32 source_size) {
  if (source_size > size) emu_fail(line, "cp.async of %d bytes into %d", source_size, size);
  if ((u64)source & (size - 1)) emu_fail(line, "misaligned %d-byte read", size);
  if (copy_counts[running] == MOST_COPIES) emu_fail(line, "more than %d copies in flight", MOST_COPIES);
  emu_check(line, 0, target, size, WRITE);
  if (source_size) check_range(line, 0, source, source_size, READ);
  memset(target, POISON, size);
  forget_shared_writes(target, size);
  copies[running][copy_counts[running]++] = (Copy){target, source, size, source_size, open_groups[running]};
}

void emu_commit_copies(void) { open_groups[running]++; }

void emu_await_copies(int line, u32 groups_left) {
  u32 kept = 0;
  for (u32 number = 0; number < copy_counts[running]; number++) {
    Copy copy = copies[running][number];
    if (copy.group + groups_left >= open_groups[running]) {
      copies[running][kept++] = copy;
      continue;
    }
    check_range(line, 0, copy.target, copy.size, WRITE);
    memset(copy.target, 0, copy.size);
    memcpy(copy.target, copy.source, copy.source_size);
  }
  copy_counts[running] = kept;
}
