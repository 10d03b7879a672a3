// Runs a launch, one block at a time. A thread runs until it ends or must wait for others, and only one that waits
// keeps a stack of its own. The stack switch is x86-64 System V assembly.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "runtime.h"

// tcc gives every PTX register a stack slot. Untouched pages cost nothing.
enum { STACK_BYTES = 1 << 20, GUARD_BYTES = 64 << 10, SAVED_REGISTERS = 6 };

typedef struct {
  Dim3 index;
  void *stack_pointer;
  WarpOperation *awaited;
  u32 awaited_mask;
} Thread;

Position emu_position;
Fault emu_fault;
const Launch *launch;
int running;

static Thread threads[MOST_THREADS];
static void *warp_requests[MOST_THREADS];
static u32 waiting_lanes[MOST_THREADS / WARP];
static int ready[MOST_THREADS];  // a stack: the last is resumed first
static int thread_count, started, finished, ready_count, stacks_in_use;
static int at_barrier, barrier_line, barrier_votes, votes_at_last_barrier, last_wait_line;
static u8 *stacks, *local_memory;
static u64 local_stride, block_number;
static void *host_stack_pointer;

void switch_stack(void **save, void *resume);
__asm__(".text\n.hidden switch_stack\n.globl switch_stack\nswitch_stack:\n"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

// Abandons every thread, and returns from `emu_run`.
void emu_fail(int line, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(emu_fault.message, sizeof emu_fault.message, format, values);
  va_end(values);
  emu_fault.line = line;
  emu_fault.block = block_number;
  emu_fault.thread = running;
  void *abandoned;
  switch_stack(&abandoned, host_stack_pointer);
}

int is_on_a_thread_stack(const void *at) { return (u64)at - (u64)stacks < (u64)MOST_THREADS * STACK_BYTES; }

static void make_running(int thread) {
  running = thread;
  emu_position.thread = threads[thread].index;
  emu_position.lane = thread % WARP;
  emu_position.local_memory = local_memory + thread * local_stride;
}

static void run_new_threads(void);

static void *new_stack(void) {
  // Stacks a power of two apart would all compete for the same cache sets.
  int stagger = stacks_in_use % 256 * 320;
  void **top = (void **)(stacks + (u64)++stacks_in_use * STACK_BYTES - stagger);
  top[-2] = run_new_threads;  // where `switch_stack` returns to, with the alignment of a call
  return top - 2 - SAVED_REGISTERS;
}

static void let_another_run(void) {
  int waiter = running;
  void **save = &threads[waiter].stack_pointer;
  if (ready_count) {
    make_running(ready[--ready_count]);
    if (running != waiter) switch_stack(save, threads[running].stack_pointer);
  } else if (started < thread_count) {
    switch_stack(save, new_stack());
  } else if (finished < thread_count) {
    emu_fail(last_wait_line, "deadlock: %d threads wait at a barrier, %d in a warp operation, and %d have exited",
             at_barrier, thread_count - finished - at_barrier, finished);
  } else {
    switch_stack(save, host_stack_pointer);
  }
}

static void run_new_threads(void) {
  do {
    make_running(started++);
    if (local_stride) memset(emu_position.local_memory, POISON, local_stride);
    forget_copies();
    launch->kernel->entry(launch->parameters);
    finished++;
  } while (!ready_count && started < thread_count);
  let_another_run();  // never comes back, since a finished thread is never ready
}

u32 emu_barrier(int line, u32 vote) {
  if (at_barrier && line != barrier_line)
    emu_fail(line, "divergent barrier: other threads wait at the one on PTX line %d", barrier_line);
  barrier_line = last_wait_line = line;
  barrier_votes += vote != 0;
  if (++at_barrier == thread_count) {
    votes_at_last_barrier = barrier_votes;
    at_barrier = barrier_votes = 0;
    checker_pass_barrier();
    for (int thread = thread_count; thread--;) ready[ready_count++] = thread;
  }
  let_another_run();
  return votes_at_last_barrier;
}

static int all_lanes_wait_alike(const Thread *lanes, u32 mask, WarpOperation *operation) {
  for (int lane = 0; lane < WARP; lane++)
    if (mask >> lane & 1 && (lanes[lane].awaited != operation || lanes[lane].awaited_mask != mask)) return 0;
  return 1;
}

// The last lane to arrive computes for all. Its warp then runs on ahead of the others, which is the worst case for a
// missing barrier.
void join_warp(int line, u32 mask, WarpOperation *operation, void *request) {
  int lane = running % WARP, first = running - lane;
  u32 *waiting = &waiting_lanes[running / WARP];
  if (!(mask >> lane & 1)) emu_fail(line, "lane %d is not in its own mask %08x", lane, mask);
  threads[running].awaited = operation;
  threads[running].awaited_mask = mask;
  warp_requests[running] = request;
  last_wait_line = line;
  *waiting |= 1u << lane;
  if ((*waiting & mask) == mask && all_lanes_wait_alike(threads + first, mask, operation)) {
    *waiting &= ~mask;
    operation(line, mask, warp_requests + first);
    for (int other = WARP; other--;)
      if (mask >> other & 1) ready[ready_count++] = first + other;
  }
  let_another_run();
}

static Dim3 unflatten(u64 number, Dim3 size) {
  return (Dim3){number % size.x, number / size.x % size.y, number / size.x / size.y};
}

static int map_stacks(void) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  u8 *mapped = mmap(0, (u64)MOST_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapped == MAP_FAILED) return 0;
  for (u64 stack = 0; stack < MOST_THREADS; stack++) mprotect(mapped + stack * STACK_BYTES, GUARD_BYTES, PROT_NONE);
  stacks = mapped;
  return 1;
}

static void run_block(void) {
  emu_position.block = unflatten(block_number, launch->grid_size);
  started = finished = ready_count = stacks_in_use = at_barrier = barrier_votes = 0;
  memset(waiting_lanes, 0, sizeof waiting_lanes);
  checker_start_block();
  switch_stack(&host_stack_pointer, new_stack());
}

int emu_run(const Launch *requested) {
  launch = requested;
  memset(&emu_fault, 0, sizeof emu_fault);
  Dim3 size = emu_position.block_size = launch->block_size;
  emu_position.grid_size = launch->grid_size;
  thread_count = size.x * size.y * size.z;
  for (int thread = 0; thread < thread_count; thread++) threads[thread].index = unflatten(thread, size);
  local_stride = (launch->kernel->local_bytes + 63) / 64 * 64;
  local_memory = aligned_alloc(64, thread_count * local_stride + 64);
  if (!local_memory || !(stacks || map_stacks())) strcpy(emu_fault.message, "the host has no memory for the threads");
  checker_start_launch();
  for (block_number = launch->first_block; block_number < launch->end_block && !emu_fault.message[0]; block_number++)
    run_block();
  free(local_memory);
  return emu_fault.message[0] != 0;
}
