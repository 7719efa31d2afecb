/* The phase that writes: each item's elements go through its plan, and then the counts advance. */
#include "step/step.h"

/* Short tasks even out the threads; long ones keep the hardware's prefetchers running. */
enum { SHORTEST_TASK = 8192, LONGEST_TASK = 262144, TASKS_PER_THREAD = 16 };

static void update_run(void *context, const fo_run *run)
{
    const fo_item *item = context;
    item->plan->update(item->plan, run);
}

static void catch_up_row(const fo_walker *walker, const fo_view *row, int64_t id)
{
    const fo_item *item = walker->context;
    fo_catch_up_row(item->tensor, row, id, walker->scratch);
}

static void update_part(void *context, const fo_part *part)
{
    (void)context;
    fo_item *item = part->item;
    const fo_view *view = &item->tensor->view;
    const fo_walker walker = {.visit = update_run,
                              .context = item,
                              .written = ~(1u << FO_GRADIENT),
                              .scratch = part->scratch,
                              .key = item->rounding_key};
    item->source.type->walk(&item->source, view, &walker,
                            view->arrays[FO_AVERAGE].data ? catch_up_row : NULL, part->begin,
                            part->end);
}

static ptrdiff_t task_size(const fo_step *step)
{
    const int threads = step->threads.count;
    ptrdiff_t size = threads == 1 ? LONGEST_TASK : SHORTEST_TASK;
    while (size < LONGEST_TASK && 2 * size * TASKS_PER_THREAD * threads <= step->size)
        size *= 2;
    return size;
}

static void advance_counts(fo_step *step)
{
    for (ptrdiff_t i = 0; i < step->tensor_count; i++)
        if (step->tensors[i].view.arrays[FO_AVERAGE].data)
            step->tensors[i].average.steps++;
    FO_FOR_EACH_ITEM (item, step) {
        item->tensor->updates++;
        item->tensor->average.until = item->tensor->average.steps;
        fo_store_scalars(item);
    }
}

void fo_update_items(fo_step *step, fo_norm norm)
{
    fo_plan_items(step, fo_gradient_scale(step->options, norm));
    FO_FOR_EACH_ITEM (item, step)
        if (fo_rounds_stochastically(&item->tensor->view))
            item->rounding_key = fo_rounding_key(item->tensor, step->options->seed);
    fo_catch_up_averages(step);
    fo_for_each_part(step, task_size(step), false, update_part, NULL);
    advance_counts(step);
}
