/* Opens a step, measures its gradients, and ends it. apply.c has the phase that writes. */
#include <stdlib.h>
#include <string.h>

#include "integers.h"
#include "rules/descriptions.h"
#include "step/step.h"

static bool measures_norm(const fo_step_options *options)
{
    return options->clip_norm || options->nonfinite == FO_SKIP || options->reports;
}

bool fo_covers_all_rows(const fo_tensor *tensor, const fo_whole_rule *whole_rule)
{
    return tensor->gradient.kind != FO_ROWS || tensor->gradient.as_dense ||
           (whole_rule ? !whole_rule->takes_rows
                       : fo_rule_descriptions[tensor->settings->rule].traits->averages);
}

static bool open_sources(fo_step *step, const fo_whole_rule *const *whole_rules, fo_result *result)
{
    for (ptrdiff_t i = 0; i < step->tensor_count; i++) {
        fo_tensor *tensor = &step->tensors[i];
        if (!tensor->settings)
            continue;
        fo_item *item = &step->items[step->item_count];
        memset(item, 0, sizeof *item);
        item->tensor = tensor;
        item->start = step->size;
        item->whole_rule = whole_rules[tensor->settings->rule];
        item->source.type = fo_source_type_of(tensor->gradient.kind);
        item->source.tensor = tensor;
        item->source.threads = &step->threads;
        item->source.exponent = FO_NO_EXPONENT;
        item->source.walked_again = item->whole_rule;
        item->source.wants_norm = measures_norm(step->options);
        item->source.in_c_order = item->whole_rule && item->whole_rule->in_c_order;
        item->rows_wait = tensor->history && fo_let_rows_wait(step, item);
        item->source.covers_all_rows =
            !item->rows_wait && fo_covers_all_rows(tensor, item->whole_rule);
        item->source.needs_whole_rows = item->whole_rule && item->whole_rule->takes_rows;
        item->source.wants_exponent =
            step->options->nonfinite != FO_PROPAGATE && !measures_norm(step->options);
        if (!item->source.type->open(&item->source, result)) {
            result->tensor = i;
            return false;
        }
        step->item_count++;
        step->size += item->source.size;
        step->work += item->source.size + item->source.extra_work;
    }
    return true;
}

static bool prepare_whole_rules(fo_step *step, fo_result *result)
{
    size_t most = 0;
    FO_FOR_EACH_ITEM (item, step) {
        const fo_whole_rule *rule = item->source.size ? item->whole_rule : NULL;
        if (rule && rule->extra_work)
            step->work += rule->extra_work(item->tensor);
        const size_t bytes =
            rule && rule->workspace_bytes ? rule->workspace_bytes(item->tensor) : 0;
        most = bytes > most ? bytes : most;
    }
    if (most && !(step->workspace = fo_borrow(FO_WORKSPACE, most))) {
        result->outcome = FO_NO_MEMORY;
        return false;
    }
    return true;
}

static bool prepare_threads(fo_step *step, fo_result *result)
{
    step->threads = fo_threads_for_work(&step->threads, step->work);
    bool needs_scratch = step->options->reports;
    FO_FOR_EACH_ITEM (item, step)
        needs_scratch |= item->source.needs_scratch || item->whole_rule;
    if (needs_scratch && !fo_borrow_scratch(&step->threads, FO_STEP_SCRATCH_BYTES)) {
        result->outcome = FO_NO_MEMORY;
        return false;
    }
    return true;
}

fo_step *fo_open_step(fo_tensor *tensors, ptrdiff_t tensor_count, const fo_step_options *options,
                      const fo_whole_rule *const *whole_rules, fp_mode user_mode, fo_result *result)
{
    ptrdiff_t elements = 0;
    for (ptrdiff_t i = 0; i < tensor_count; i++)
        elements += tensors[i].view.size;
    const ptrdiff_t parts =
        tensor_count + smaller(elements / FO_SHORTEST_SUMMED_TASK, FO_MOST_SUMMED_TASKS);
    fo_step *step =
        malloc(sizeof *step + tensor_count * (sizeof(fo_item) + sizeof(fo_shared_plan)) +
               parts * sizeof *step->part_sums);
    *result = (fo_result){.outcome = step ? FO_OK : FO_NO_MEMORY};
    if (!step)
        return NULL;
    *step = (fo_step){
        .tensors = tensors,
        .tensor_count = tensor_count,
        .options = options,
        .kernels = fo_current_kernels(),
        .threads = {&options->executor, options->executor.size, user_mode, .scratch = NULL},
        .plans = (fo_shared_plan *)(step->items + tensor_count)};
    step->part_sums = (void *)(step->plans + tensor_count);
    if (open_sources(step, whole_rules, result) && prepare_whole_rules(step, result) &&
        prepare_threads(step, result))
        return step;
    fo_end(step);
    return NULL;
}

void fo_measure_items(fo_step *step, fo_result *result)
{
    const fo_step_options *options = step->options;
    result->has_norm = measures_norm(options);
    if (result->has_norm)
        fo_measure_norm(step, result);
    if (options->nonfinite == FO_PROPAGATE || result->outcome != FO_OK)
        return;
    fo_item *bad = fo_find_nonfinite(step, result->has_norm ? &result->norm : NULL);
    if (bad) {
        result->outcome = FO_NONFINITE;
        result->tensor = bad->tensor - step->tensors;
        result->limit = fo_exceeded_limit(step, bad);
    }
}

void fo_end(fo_step *step)
{
    FO_FOR_EACH_ITEM (item, step)
        if (item->source.type->close)
            item->source.type->close(&item->source);
    fo_give_back(FO_THREAD_SCRATCH, step->threads.scratch);
    fo_give_back(FO_WORKSPACE, step->workspace);
    free(step);
}
