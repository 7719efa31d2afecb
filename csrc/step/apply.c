/* The phase that writes: each item's elements go through its plan, and then the counts advance. */
#include "step/step.h"

/* Short tasks balance the threads' loads, and long ones keep the hardware's prefetchers running. */
enum { SHORTEST_TASK = 8192, LONGEST_TASK = 262144, TASKS_PER_THREAD = 16, REPORTED_TASK = 32768 };

/* Adds to a report's sum the partial sums that the loop found for `values`. If their squares were
 * out of range, or a value was infinite, the values are read again. */
static void add_to_report(double *sums, const void *partials, const char *values, fo_format format,
                          ptrdiff_t length, bool skips_infinities)
{
    const fo_format arithmetic = fo_arithmetic_format(format);
    double sum = 0;
    for (int i = 0; i < FO_PARTIALS; i++)
        sum +=
            arithmetic == FO_FLOAT64 ? ((const double *)partials)[i] : ((const float *)partials)[i];
    if (fo_rescaling(sum, arithmetic) == 1)
        sums[FO_ORDINARY_SQUARES] += sum;
    else
        fo_add_squares(sums, values, format, length, skips_infinities);
}

static void update_and_report(const fo_part *part, const fo_plan *plan, const fo_run *run)
{
    const fo_format weight = run->formats[FO_WEIGHT], arithmetic = fo_arithmetic_format(weight);
    FO_FOR_EACH_SLICE (slice, run, FO_REPORTED_RUN) {
        union {
            /* A vector that is stored across two cache lines is slow to load again. */
            _Alignas(64) float narrow[2 * FO_PARTIALS];
            double wide[2 * FO_PARTIALS];
        } partials = {.wide = {0}};
        slice.sums = &partials;
        slice.changes = part->scratch + FO_REPORT_SCRATCH;
        plan->update(plan, &slice);
        add_to_report(part->sums, &partials, slice.changes, arithmetic, slice.length, false);
        add_to_report(part->sums + FO_SQUARE_SUMS,
                      (char *)&partials + FO_PARTIALS * fo_format_size(arithmetic),
                      slice.data[FO_WEIGHT], weight, slice.length, true);
    }
}

void fo_update_run(const fo_part *part, const fo_plan *plan, const fo_run *run)
{
    if (part->sums)
        update_and_report(part, plan, run);
    else
        plan->update(plan, run);
}

void fo_write_part(const fo_part **context, const fo_view *view,
                   void (*visit)(void *context, const fo_run *run))
{
    const fo_walker walker = {.visit = visit,
                              .context = context,
                              .written = ~(1u << FO_GRADIENT),
                              .in_c_order = (*context)->item->source.in_c_order};
    fo_walk_part(*context, walker, view);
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
    if (!part->item->whole_rule)
        fo_update_part(part);
}

static void report(const fo_step *step, const fo_item *item)
{
    fo_report *r = &step->options->reports[item->tensor - step->tensors];
    r->update = fo_root_of_squares(item->sums);
    r->weight = fo_root_of_squares(item->sums + FO_SQUARE_SUMS);
}

static ptrdiff_t task_size(const fo_step *step)
{
    if (step->options->reports)
        return REPORTED_TASK;
    const int threads = step->threads.count;
    ptrdiff_t size = threads == 1 ? LONGEST_TASK : SHORTEST_TASK;
    while (size < LONGEST_TASK && 2 * size * TASKS_PER_THREAD * threads <= step->size)
        size *= 2;
    /* If the gradient is costly to form, as a product is, shorter tasks keep the loads balanced. */
    const bool costly = threads > 1 && step->work > 4.0 * step->size;
    return costly ? size / 4 : size;
}

static void advance_counts(fo_step *step, fo_scale scale)
{
    for (ptrdiff_t i = 0; i < step->tensor_count; i++)
        if (step->tensors[i].view.arrays[FO_AVERAGE].data)
            step->tensors[i].average.steps++;
    FO_FOR_EACH_ITEM (item, step) {
        item->tensor->updates++;
        item->tensor->average.until = item->tensor->average.steps;
        if (!item->whole_rule)
            fo_store_scalars(item);
        if (item->rows_wait)
            fo_note_waiting_step(item, scale);
    }
}

void fo_update_items(fo_step *step, fo_norm norm)
{
    const fo_scale scale = fo_gradient_scale(step->options, norm);
    const bool reports = step->options->reports;
    bool any_elementwise = false;
    fo_plan_items(step, scale);
    FO_FOR_EACH_ITEM (item, step) {
        any_elementwise |= !item->whole_rule;
        if (fo_rounds_stochastically(&item->tensor->view))
            item->rounding_key = fo_rounding_key(item->tensor, step->options->seed);
    }
    fo_catch_up_averages(step);
    if (any_elementwise)
        fo_run_pass(step, (fo_pass){update_elementwise_part, .task_size = task_size(step),
                                    .sums = reports});
    FO_FOR_EACH_ITEM (item, step) {
        if (item->whole_rule && item->source.size)
            item->whole_rule->apply(step, item, scale);
        if (reports)
            report(step, item);
    }
    advance_counts(step, scale);
}
