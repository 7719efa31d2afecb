/* The phase that writes: each item's elements go through its plan, and then the counts advance. */
#include <math.h>

#include "step/step.h"

/* Short tasks even out the threads; long ones keep the hardware's prefetchers running. */
enum { SHORTEST_TASK = 8192, LONGEST_TASK = 262144, TASKS_PER_THREAD = 16, REPORTED_TASK = 32768 };

/* A report's partial sums are moved to doubles after this many elements. */
enum { REPORTED_RUN = 8192 };

void fo_update_run(const fo_part *part, const fo_plan *plan, const fo_run *run)
{
    if (!part->sums) {
        plan->update(plan, run);
        return;
    }
    const bool wide = run->formats[FO_WEIGHT] == FO_FLOAT64;
    FO_FOR_EACH_SLICE (slice, run, REPORTED_RUN) {
        union {
            /* A vector that is stored across two cache lines is slow to load again. */
            _Alignas(64) float narrow[FO_SUMS * FO_PARTIALS];
            double wide[FO_SUMS * FO_PARTIALS];
        } partials = {.wide = {0}};
        slice.sums = &partials;
        plan->update(plan, &slice);
        for (int k = 0; k < FO_SUMS; k++) {
            double sum = 0;
            for (int i = k * FO_PARTIALS; i < (k + 1) * FO_PARTIALS; i++)
                sum += wide ? partials.wide[i] : partials.narrow[i];
            part->sums[k] += sum;
        }
    }
}

static void catch_up_row(const fo_walker *walker, const fo_view *row, int64_t id)
{
    const fo_part *part = *(const fo_part **)walker->context;
    fo_catch_up_row(part->item->tensor, row, id, walker->scratch);
}

void fo_write_part(const fo_part **context, const fo_view *view,
                   void (*visit)(void *context, const fo_run *run))
{
    const fo_walker walker = {.visit = visit,
                              .context = context,
                              .written = ~(1u << FO_GRADIENT),
                              .in_c_order = (*context)->item->source.in_c_order};
    fo_walk_part(*context, walker, view, view->arrays[FO_AVERAGE].data ? catch_up_row : NULL);
}

static void update_run(void *context, const fo_run *run)
{
    const fo_part *part = *(const fo_part **)context;
    fo_update_run(part, part->item->plan, run);
}

void fo_update_part(const fo_part *part)
{
    const fo_item *item = part->item;
    if (item->source.is_one_run) {
        fo_run run;
        fo_fill_flat_run(&run, &(fo_walker){.key = item->rounding_key}, &item->tensor->view,
                         part->begin, part->end);
        fo_update_run(part, item->plan, &run);
    } else {
        fo_write_part(&part, &item->tensor->view, update_run);
    }
}

static void update_elementwise_part(void *context, const fo_part *part)
{
    (void)context;
    if (!part->item->method)
        fo_update_part(part);
}

static void report(const fo_step *step, const fo_item *item)
{
    fo_report *r = &step->options->reports[item->tensor - step->tensors];
    r->update = sqrt(item->sums[0]);
    r->weight = sqrt(item->sums[1]);
}

static ptrdiff_t task_size(const fo_step *step)
{
    if (step->options->reports)
        return REPORTED_TASK;
    const int threads = step->threads.count;
    ptrdiff_t size = threads == 1 ? LONGEST_TASK : SHORTEST_TASK;
    while (size < LONGEST_TASK && 2 * size * TASKS_PER_THREAD * threads <= step->size)
        size *= 2;
    /* Elements that are costly to supply need shorter tasks to keep the threads even. */
    const bool costly = threads > 1 && step->work > 4.0 * step->size;
    return costly ? size / 4 : size;
}

static void advance_counts(fo_step *step)
{
    for (ptrdiff_t i = 0; i < step->tensor_count; i++)
        if (step->tensors[i].view.arrays[FO_AVERAGE].data)
            step->tensors[i].average.steps++;
    FO_FOR_EACH_ITEM (item, step) {
        item->tensor->updates++;
        item->tensor->average.until = item->tensor->average.steps;
        if (!item->method)
            fo_store_scalars(item);
    }
}

void fo_update_items(fo_step *step, fo_norm norm)
{
    const fo_scale scale = fo_gradient_scale(step->options, norm);
    const bool reports = step->options->reports;
    bool any_elementwise = false;
    fo_plan_items(step, scale);
    FO_FOR_EACH_ITEM (item, step) {
        any_elementwise |= !item->method;
        if (fo_rounds_stochastically(&item->tensor->view))
            item->rounding_key = fo_rounding_key(item->tensor, step->options->seed);
    }
    fo_catch_up_averages(step);
    if (any_elementwise)
        fo_run_pass(step, (fo_pass){update_elementwise_part, .task_size = task_size(step),
                                    .sums = reports});
    FO_FOR_EACH_ITEM (item, step) {
        if (item->method && item->source.size)
            item->method->apply(step, item, scale);
        if (reports)
            report(step, item);
    }
    advance_counts(step);
}
