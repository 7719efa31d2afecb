/* The pass that writes: each item's elements go through its plan, whole or row by row. */
#include "step/batch.h"

/* Short tasks even out the threads; long ones keep the hardware's prefetchers running. */
enum { SHORTEST_TASK = 8192, LONGEST_TASK = 262144, TASKS_PER_SEAT = 16 };

typedef struct {
    const fo_plan *plan;
    bool held_back;
} part;

static void update_run(void *context, const fo_run *run)
{
    part *p = context;
    p->held_back |= p->plan->update(p->plan, run);
}

/* SplitMix64's finalizer. */
static uint64_t scramble(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

static uint64_t rounding_key(uint64_t seed, const fo_tensor *tensor)
{
    const uint64_t golden = 0x9e3779b97f4a7c15u;
    return scramble(scramble(scramble(seed + golden) + tensor->key) + golden * tensor->count);
}

static void update_part(void *context, const fo_item *item, ptrdiff_t begin, ptrdiff_t end,
                        ptrdiff_t task, char *scratch)
{
    (void)task;
    fo_batch *batch = context;
    const fo_tensor *tensor = item->tensor;
    part p = {item->plan, false};
    fo_walker walker = {update_run,
                        &p,
                        scratch,
                        {.key = rounding_key(batch->options->seed, tensor), .average_lag = 1}};
    if (item->sparse || tensor->averaged_until)
        fo_walk_rows(&walker, tensor, item->sparse, begin, end);
    else
        fo_walk(&walker, &tensor->view, begin, end);
    if (p.held_back)
        fo_blame(batch, item);
}

void fo_update(fo_batch *batch)
{
    ptrdiff_t task_size = batch->seats == 1 ? LONGEST_TASK : SHORTEST_TASK;
    while (task_size < LONGEST_TASK && 2 * task_size * TASKS_PER_SEAT * batch->seats <= batch->size)
        task_size *= 2;
    batch->culprit = batch->item_count;
    fo_for_each_part(batch, task_size, update_part, batch);
}
