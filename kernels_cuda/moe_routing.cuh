// MoE routing: puts items into buckets whose places are known. The order within a bucket differs from run to run.
#include "generated.cuh"

// `next_slot` starts as each bucket's first slot. Slots that stay empty keep what `item_in_slot` held.
template <class Bucket>
INLINE void fill_buckets(int32_t* slot_of_item, int32_t* item_in_slot, int32_t* next_slot, Bucket bucket_of,
                         index_t items) {
  for (index_t item = first_thread(); item < items; item += threads()) {
    const int32_t slot = atomicAdd(next_slot + bucket_of(item), 1);
    slot_of_item[item] = slot;
    item_in_slot[slot] = item;
  }
}
