/* One pass over all items: it cuts them into tasks, and each task into parts. */
#include "step/step.h"

typedef struct {
    fo_step *step;
    ptrdiff_t task_size;
    fo_part_handler *handler;
    void *context;
} pass;

static fo_item *item_at(fo_step *step, ptrdiff_t element)
{
    fo_item *item = step->items;
    for (ptrdiff_t count = step->item_count; count > 1; count -= count / 2)
        item += item[count / 2].start <= element ? count / 2 : 0;
    return item;
}

static void run_task(void *context, ptrdiff_t task, int thread_index)
{
    const pass *p = context;
    fo_step *step = p->step;
    const ptrdiff_t first = task * p->task_size, last = first + p->task_size;
    fo_part part = {.step = step,
                    .task = task,
                    .scratch = step->scratch ? fo_scratch_of(step->scratch, thread_index) : NULL};
    const fo_item *const stop = step->items + step->item_count;
    for (fo_item *item = item_at(step, first); item < stop && item->start < last; item++) {
        part.item = item;
        part.begin = first > item->start ? first - item->start : 0;
        part.end = last - item->start < item->source.size ? last - item->start : item->source.size;
        if (part.begin < part.end)
            p->handler(p->context, &part);
    }
}

void fo_for_each_part(fo_step *step, ptrdiff_t task_size, bool backwards, fo_part_handler *handler,
                      void *context)
{
    pass p = {step, task_size, handler, context};
    fo_run_tasks(&step->threads, (step->size + task_size - 1) / task_size, backwards, run_task, &p);
}

void fo_read_part(const fo_part *part, unsigned operands,
                  void (*visit)(void *context, const fo_run *run), void *context)
{
    const fo_source *source = &part->item->source;
    const fo_view view = fo_select_operands(&source->tensor->view, operands | 1 << FO_GRADIENT);
    const fo_walker walker = {.visit = visit, .context = context, .scratch = part->scratch};
    source->type->walk(source, &view, &walker, NULL, part->begin, part->end);
}
