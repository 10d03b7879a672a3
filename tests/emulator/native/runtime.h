// What the runtime's files share. The state is global: one launch runs at a time, on one host thread.
#pragma once
#include "kernel.h"

enum { WARP = 32, MOST_THREADS = 1024, POISON = 0xff };

// The next three are mirrored in execution.py.
typedef struct { u64 address, size, kind; } Region;

typedef struct {
  Kernel *kernel;
  void **parameters;
  Dim3 grid_size, block_size;
  u64 first_block, end_block;
  Region *regions;
  u32 region_count;
  u32 dynamic_shared_bytes;
  u32 *excused_lines;  // reads of uninitialised shared memory that are known to be harmless; ends with 0
} Launch;

typedef struct {
  char message[200];
  u64 address;  // of a refused access to global memory, or 0
  u64 block;
  u32 thread, line;
  u32 read_uninitialised;
} Fault;

extern Fault emu_fault;
int emu_run(const Launch *launch);  // returns whether there was a fault

#pragma GCC visibility push(hidden)

extern const Launch *launch;
extern int running;  // the thread's number in its block

// scheduler.c

// Computes a warp operation for all its lanes. `requests` has each lane's argument.
typedef void WarpOperation(int line, u32 mask, void **requests);
void join_warp(int line, u32 mask, WarpOperation *operation, void *request);
int is_on_a_thread_stack(const void *at);

// checker.c

void checker_start_launch(void);
void checker_start_block(void);
void checker_pass_barrier(void);
void checker_pass_warp_barrier(void);
void check_range(int line, Site *site, const void *at, u32 size, int kind);  // `emu_check` without the alignment
void forget_shared_writes(const void *at, u32 size);

// async_copy.c

void forget_copies(void);

#pragma GCC visibility pop
