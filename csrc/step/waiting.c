/* Decides whether a table's rows wait in this step, and keeps its history. */
#include <math.h>

#include "history/history.h"
#include "step/row_clock.h"
#include "step/step.h"

/* What letting rows wait costs for each step and for each id, counted in updates of one element. An
 * id also costs two trips over its row. */
enum { WORK_PER_STEP = 32768, WORK_PER_ID = 128 };

void fo_catch_up_waiting_rows(fo_history *history, const int64_t *ids, ptrdiff_t count,
                              const fo_threads *threads)
{
    if (!fo_has_waiting_rows(history))
        return;
    const fo_history_kernels *kernels =
        fo_history_kernels_in(history->view.arrays[FO_WEIGHT].format);
    const fo_catch_up_job job = {history->clock, fo_present(history), &history->view,
                                 kernels->catch_up, history};
    fo_catch_up_late_rows(threads, &job, ids, ids ? count : history->shape[0]);
    if (!ids)
        fo_empty_history(history);
}

static bool pays_to_wait(const fo_tensor *tensor)
{
    const double size = tensor->view.size;
    return size > WORK_PER_STEP &&
           WORK_PER_STEP +
                   tensor->gradient.row_count * (WORK_PER_ID + 2 * size / tensor->view.shape[0]) <
               size;
}

/* The history's kernels take contiguous weights and state at full precision, and no average. */
static bool has_plain_arrays(const fo_tensor *tensor)
{
    bool plain = !tensor->view.arrays[FO_AVERAGE].data;
    for (int operand = FO_WEIGHT; operand < FO_AVERAGE; operand++) {
        const fo_array *a = &tensor->view.arrays[operand];
        plain &= !a->data || (!a->strides && a->format == fo_arithmetic_of(tensor));
    }
    return plain;
}

/* The gradients' scale is not known yet, but it does not matter to a zero gradient. */
static bool describe_idle_step(const fo_step *step, const fo_item *item, fo_idle_step *idle)
{
    const fo_tensor *tensor = item->tensor;
    if (item->whole_rule) {
        const fo_settings *s = tensor->settings;
        *idle = (fo_idle_step){.rule.keep = {1, 1, 1}, .kept = 1};
        return item->whole_rule->takes_rows && !s->weight_decay && isinf(s->low) && isinf(s->high);
    }
    const fo_plan_request request = fo_request_plan(tensor, (fo_scale){1, 1});
    fo_plan plan;
    fo_make_plan(step, &plan, &request);
    if (!fo_history_kernels_in(fo_arithmetic_of(tensor))
             ->describe(&plan, tensor->settings->rule, idle))
        return false;
    const fo_array *slots = &tensor->view.arrays[FO_STATE];
    const fo_idle_rule *rule = &idle->rule;
    const bool needs_momentum = rule->rate != 0 || idle->fed != 0 || rule->divides;
    return (!needs_momentum || slots[rule->momentum].data) && (!rule->divides || slots[1].data) &&
           (!rule->has_peak || slots[2].data) && fo_can_record(idle);
}

bool fo_let_rows_wait(fo_step *step, const fo_item *item)
{
    const fo_tensor *tensor = item->tensor;
    fo_history *history = tensor->history;
    fo_idle_step idle;
    const bool waits = tensor->gradient.kind == FO_ROWS && tensor->gradient.as_dense &&
                       !step->options->reports && pays_to_wait(tensor) &&
                       has_plain_arrays(tensor) && describe_idle_step(step, item, &idle);
    if (waits && fo_can_extend(history, &tensor->view, &idle)) {
        if (tensor->gradient.row_count)
            fo_catch_up_waiting_rows(history, tensor->gradient.row_ids, tensor->gradient.row_count,
                                     &step->threads);
    } else {
        fo_catch_up_waiting_rows(history, NULL, 0, &step->threads);
        if (!waits || !fo_restart_history(history, &tensor->view))
            return false;
    }
    history->next = idle;
    return true;
}

void fo_note_waiting_step(const fo_item *item, fo_scale scale)
{
    const fo_tensor *tensor = item->tensor;
    fo_history *history = tensor->history;
    if (!isfinite(scale.first) || !isfinite(scale.second)) {
        /* A dense step would multiply the other rows' zero gradients by this scale, giving NaN. */
        history->next.kept = NAN;
        for (int k = 0; k < FO_MAX_ELEMENT_SLOTS; k++)
            history->next.rule.keep[k] = NAN;
    }
    fo_record_step(history);
    history->updates = tensor->updates;
    for (ptrdiff_t k = 0; k < tensor->gradient.row_count && history->count; k++) {
        const uint64_t id = tensor->gradient.row_ids[k];
        if (id < (uint64_t)history->shape[0])
            history->clock[id] = fo_present(history);
    }
}
