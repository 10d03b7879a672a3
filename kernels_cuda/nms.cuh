// Greedy non-maximum suppression, a block for each class of each image. It needs no memory for pairs of boxes.
#include "generated.cuh"

struct Box { float low_y, low_x, high_y, high_x; };

// Each product is rounded, as on the CPU, so that a ratio equal to the threshold falls on the same side of it.
INLINE float area(float height, float width) { return __fmul_rn(height, width); }
INLINE float area(Box box) { return area(box.high_y - box.low_y, box.high_x - box.low_x); }

INLINE bool overlap_exceeds(Box a, Box b, float threshold) {
  const float height = fminf(a.high_y, b.high_y) - fmaxf(a.low_y, b.low_y);
  const float width = fminf(a.high_x, b.high_x) - fmaxf(a.low_x, b.low_x);
  if (!(height > 0 && width > 0)) return false;
  const float shared = area(height, width);
  return shared / (area(a) + area(b) - shared) > threshold;
}

template <bool Centered, class Boxes> INLINE Box read_box(Boxes boxes, index_t image, index_t box) {
  const float a = boxes(image, box, 0), b = boxes(image, box, 1), c = boxes(image, box, 2), d = boxes(image, box, 3);
  const Box given = Centered ? Box{a - c / 2, b - d / 2, a + c / 2, b + d / 2} : Box{a, b, c, d};
  return {minimum(given.low_y, given.high_y), minimum(given.low_x, given.high_x),
          maximum(given.low_y, given.high_y), maximum(given.low_x, given.high_x)};
}

// Which lanes of a warp keep their boxes, given which are alive and the earlier lanes that each one overlaps.
INLINE uint32_t surviving_lanes(bool is_alive, uint32_t overlapped) {
  // Each round settles at least the lowest lane that was still wrong, and most warps need one or two.
  for (uint32_t survivors = __ballot_sync(0xffffffff, is_alive);;) {
    const uint32_t next = __ballot_sync(0xffffffff, is_alive && !(overlapped & survivors));
    if (next == survivors) return survivors;
    survivors = next;
  }
}

// ranked(row, i) is the row's i-th best box, or -1 from where they are no candidates. Writes the boxes that stay to
// kept[row][limit], and their number to counts[row]. The block takes a candidate in each thread, and tests it against
// the boxes kept so far; then its warps settle their own candidates in turn.
template <bool Centered, int Threads, class Position, class Boxes, class Ranked>
INLINE void suppress_boxes(Position* kept, Position* counts, Boxes boxes, Ranked ranked, float threshold,
                           index_t rows, index_t classes, index_t length, index_t limit) {
  __shared__ Box staged[Threads];
  __shared__ uint32_t survivors[Threads / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;

  for (index_t row = blockIdx.x; row < rows; row += gridDim.x) {
    const index_t image = row / classes;
    index_t count = 0;
    for (index_t first = 0; first < length && count < limit; first += Threads) {
      const Position candidate = first + threadIdx.x < length ? ranked(row, first + threadIdx.x) : -1;
      bool is_alive = candidate >= 0;
      if (!__syncthreads_or(is_alive)) break;  // also orders the last round's writes to `kept` before these reads
      const Box box = is_alive ? read_box<Centered>(boxes, image, candidate) : Box{};

      for (index_t earlier = 0; earlier < count; earlier += Threads) {
        const int batch = int(minimum<index_t>(count - earlier, Threads));
        if (threadIdx.x < batch)
          staged[threadIdx.x] = read_box<Centered>(boxes, image, kept[row * limit + earlier + threadIdx.x]);
        __syncthreads();
        for (int i = 0; i < batch && is_alive; ++i) is_alive = !overlap_exceeds(staged[i], box, threshold);
        __syncthreads();
      }

      staged[threadIdx.x] = box;
      __syncthreads();
      uint32_t overlapped = 0;
      for (int i = 0; i < lane && is_alive; ++i)
        overlapped |= uint32_t(overlap_exceeds(staged[warp * 32 + i], box, threshold)) << i;
#pragma unroll 1
      for (int turn = 0; turn < Threads / 32; ++turn) {
        if (warp == turn) {
          const uint32_t lanes = surviving_lanes(is_alive, overlapped);
          const index_t place = count + __popc(lanes & ((1u << lane) - 1));
          if ((lanes >> lane & 1) && place < limit) kept[row * limit + place] = candidate;
          if (lane == 0) survivors[turn] = lanes;
        }
        __syncthreads();
        count += __popc(survivors[turn]);
        for (uint32_t rest = survivors[turn]; rest && warp > turn && is_alive; rest &= rest - 1)
          is_alive = !overlap_exceeds(staged[turn * 32 + __ffs(rest) - 1], box, threshold);
      }
    }
    if (threadIdx.x == 0) counts[row] = minimum(count, limit);
  }
}
