/* One pass over the items: it cuts them into tasks, and each task into parts. */
#include "integers.h"
#include "step/step.h"

typedef struct {
    fo_step *step;
    fo_pass pass;
    fo_item *items;
    ptrdiff_t item_count, start;
} job;

static fo_item *item_at(const job *j, ptrdiff_t element)
{
    fo_item *item = j->items;
    for (ptrdiff_t count = j->item_count; count > 1; count -= count / 2)
        item += item[count / 2].start <= element ? count / 2 : 0;
    return item;
}

static void run_task(void *context, ptrdiff_t task, int thread_index)
{
    const job *j = context;
    const ptrdiff_t first = j->start + task * j->pass.task_size, last = first + j->pass.task_size;
    fo_part part = {
        .step = j->step, .task = task, .scratch = fo_scratch_of(&j->step->threads, thread_index)};
    const fo_item *const stop = j->items + j->item_count;
    for (fo_item *item = item_at(j, first); item < stop && item->start < last; item++) {
        part.item = item;
        part.begin = larger(first - item->start, 0);
        part.end = smaller(last - item->start, item->source.size);
        if (part.begin >= part.end)
            continue;
        double sums[FO_SUMS] = {0};
        part.sums = j->pass.sums ? sums : NULL;
        j->pass.handler(j->pass.context, &part);
        for (int k = 0; k < FO_SUMS && j->pass.sums; k++)
            j->step->part_sums[task + (item - j->items)][k] = sums[k];
    }
}

static void add_up_parts(const job *j, fo_item *item)
{
    const ptrdiff_t start = item->start - j->start, task_size = j->pass.task_size;
    const ptrdiff_t end = item->source.size ? start + item->source.size : 0;
    for (int k = 0; k < FO_SUMS; k++)
        item->sums[k] = 0;
    for (ptrdiff_t task = start / task_size; task * task_size < end; task++)
        for (int k = 0; k < FO_SUMS; k++)
            item->sums[k] += j->step->part_sums[task + (item - j->items)][k];
}

void fo_run_pass(fo_step *step, fo_pass pass)
{
    const ptrdiff_t size = pass.only ? pass.only->source.size : step->size;
    if (pass.sums && size >= pass.task_size * FO_MOST_SUMMED_TASKS)
        pass.task_size *= size / (pass.task_size * FO_MOST_SUMMED_TASKS) + 1;
    job j = pass.only ? (job){step, pass, pass.only, 1, pass.only->start}
                      : (job){step, pass, step->items, step->item_count, 0};
    const ptrdiff_t tasks = size <= pass.task_size ? size > 0 : divide_up(size, pass.task_size);
    fo_threads threads = fo_threads_for_work(
        &step->threads, pass.only ? size + pass.only->source.extra_work : step->work);
    threads = fo_at_most(&threads, tasks);
    fo_run_tasks(&threads, tasks, pass.backwards, run_task, &j);
    for (ptrdiff_t i = 0; i < j.item_count && pass.sums; i++)
        add_up_parts(&j, &j.items[i]);
}

void fo_walk_part(const fo_part *part, fo_walker walker, const fo_view *view)
{
    const fo_source *source = &part->item->source;
    walker.scratch = part->scratch;
    walker.key = part->item->rounding_key;
    source->type->walk(source, view, &walker, part->begin, part->end);
}

void fo_read_part(const fo_part *part, unsigned operands,
                  void (*visit)(void *context, const fo_run *run), void *context)
{
    if (!operands && part->item->source.is_one_run) {
        const fo_array *g = &part->item->tensor->view.arrays[FO_GRADIENT];
        visit(context, &(fo_run){part->end - part->begin,
                                 {g->data + part->begin * fo_format_size(g->format)},
                                 .formats = {g->format}});
        return;
    }
    const fo_view view = fo_select_operands(&part->item->tensor->view, operands | 1 << FO_GRADIENT);
    const fo_walker walker = {.visit = visit, .context = context, .skips_zeros = !operands};
    fo_walk_part(part, walker, &view);
}
