#include "step/batch.h"
#include "threads/tasks.h"

typedef struct {
    const fo_batch *batch;
    ptrdiff_t task_size;
    fo_part_handler *handler;
    void *context;
} pass;

static const fo_item *item_at(const fo_batch *batch, ptrdiff_t element)
{
    const fo_item *item = batch->items;
    for (ptrdiff_t count = batch->item_count; count > 1; count -= count / 2)
        item += item[count / 2].start <= element ? count / 2 : 0;
    return item;
}

static void run_task(void *context, ptrdiff_t task, int seat)
{
    const pass *p = context;
    const fo_batch *batch = p->batch;
    char *scratch = batch->scratch ? batch->scratch + (ptrdiff_t)seat * FO_SCRATCH_BYTES : NULL;
    const ptrdiff_t first = task * p->task_size, last = first + p->task_size;
    const fo_item *const stop = batch->items + batch->item_count;
    for (const fo_item *item = item_at(batch, first); item < stop && item->start < last; item++) {
        const ptrdiff_t begin = first > item->start ? first - item->start : 0;
        const ptrdiff_t end = last - item->start < item->size ? last - item->start : item->size;
        if (begin < end)
            p->handler(p->context, item, begin, end, task, scratch);
    }
}

void fo_for_each_part(const fo_batch *batch, ptrdiff_t task_size, fo_part_handler *handler,
                      void *context)
{
    pass p = {batch, task_size, handler, context};
    fo_run_tasks(&batch->options->executor, batch->seats, (batch->size + task_size - 1) / task_size,
                 run_task, &p);
}

void fo_blame(fo_batch *batch, const fo_item *item)
{
    const ptrdiff_t number = item - batch->items;
    ptrdiff_t first = batch->culprit;
    while (number < first && !atomic_compare_exchange_weak(&batch->culprit, &first, number))
        continue;
}
