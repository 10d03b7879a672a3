// The recurrence of LinearAttention. A head's state is [KeySize][values], and its columns never mix, so `Lanes` threads
// of a warp keep one column in their registers through every step.
#include "warp.cuh"

// y is [batch][steps][heads][queries][values], and `last` is [batch][heads][KeySize][values]. `trajectory`, if it is
// given, gets the state after each step. Inputs are indexed by (row, step, head, ...), with heads of state.
template <int KeySize, int Lanes, bool IsDelta, class Out, class State, class Query, class Key, class Value,
          class Initial, class Retained, class Rate>
INLINE void linear_attention(Out* y, State* last, Query query, Key key, Value value, Initial initial, Retained retained,
                             Rate rate, index_t batch, index_t steps, index_t heads, index_t queries, index_t values,
                             State* trajectory = nullptr) {
  constexpr int Held = (KeySize + Lanes - 1) / Lanes;
  const int lane = threadIdx.x % Lanes, per_block = blockDim.x / Lanes;
  const index_t columns = batch * heads * values;

  for (index_t first = index_t(blockIdx.x) * per_block; first < columns; first += gridDim.x * per_block) {
    // Threads beyond the last column repeat it, since every thread must reach the shuffles.
    const index_t wanted = first + threadIdx.x / Lanes, taken = min(wanted, columns - 1);
    const index_t column = taken % values, head = taken / values % heads, row = taken / values / heads;
    const auto holds = [&](int i) { return i * Lanes + lane < KeySize; };
    float state[Held];
    const auto store_state = [&](State* out, index_t matrix) {
#pragma unroll
      for (int i = 0; i < Held; ++i)
        if (holds(i) && wanted == taken)
          out[(matrix * KeySize + i * Lanes + lane) * values + column] = convert<State>(state[i]);
    };
#pragma unroll
    for (int i = 0; i < Held; ++i) state[i] = holds(i) ? initial(row, head, i * Lanes + lane, column) : 0;

    for (index_t step = 0; step < steps; ++step) {
      const index_t matrix = (row * steps + step) * heads + head;
      float keys[Held], recalled = 0;
#pragma unroll
      for (int i = 0; i < Held; ++i) {
        if (!holds(i)) continue;
        keys[i] = key(row, step, head, i * Lanes + lane);
        state[i] *= retained(row, step, head, i * Lanes + lane);
        recalled += keys[i] * state[i];
      }
      float written = value(row, step, head, column);
      if constexpr (IsDelta) written = rate(row, step, head) * (written - warp_sum<Lanes>(recalled));
#pragma unroll
      for (int i = 0; i < Held; ++i)
        if (holds(i)) state[i] += keys[i] * written;

      for (index_t which = 0; which < queries; ++which) {
        float answer = 0;
#pragma unroll
        for (int i = 0; i < Held; ++i)
          if (holds(i)) answer += query(row, step, head, which, i * Lanes + lane) * state[i];
        answer = warp_sum<Lanes>(answer);
        if (lane == 0 && wanted == taken) y[(matrix * queries + which) * values + column] = convert<Out>(answer);
      }
      if (trajectory) store_state(trajectory, matrix);
    }
    store_state(last, row * heads + head);
  }
}
