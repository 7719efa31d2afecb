/* The phases of a step. Each public function sets the kernels' floating-point mode, and restores
 * the caller's. The work is in other files, so that no arithmetic can move across the change. */
#include <stdlib.h>

#include "step/step.h"

/* A thread must have more work than it costs to wake. */
enum { ELEMENTS_PER_THREAD = 49152 };

static bool open_sources(fo_step *step, fo_result *result)
{
    for (ptrdiff_t i = 0; i < step->tensor_count; i++) {
        fo_tensor *tensor = &step->tensors[i];
        if (!tensor->settings)
            continue;
        fo_item *item = &step->items[step->item_count];
        *item = (fo_item){
            .tensor = tensor,
            .source = {.type = fo_source_type_of(tensor->gradient.kind), .tensor = tensor},
            .start = step->size};
        if (!item->source.type->open(&item->source, result)) {
            result->tensor = i;
            return false;
        }
        step->item_count++;
        step->size += item->source.size;
    }
    return true;
}

static bool prepare_threads(fo_step *step, fo_result *result)
{
    const ptrdiff_t useful = step->size / ELEMENTS_PER_THREAD, most = step->options->executor.size;
    step->threads.executor = &step->options->executor;
    step->threads.count = (int)(useful < 1 ? 1 : useful < most ? useful : most);

    bool needs_scratch = false;
    FO_FOR_EACH_ITEM (item, step)
        needs_scratch |= item->source.needs_scratch;
    if (needs_scratch && !(step->scratch = fo_borrow_scratch(step->threads.count))) {
        result->outcome = FO_NO_MEMORY;
        return false;
    }
    return true;
}

static fo_step *begin(fo_tensor *tensors, ptrdiff_t tensor_count, const fo_step_options *options,
                      fp_mode user_mode, fo_result *result)
{
    fo_step *step =
        malloc(sizeof *step + tensor_count * (sizeof(fo_item) + sizeof(fo_shared_plan)));
    *result = (fo_result){.outcome = step ? FO_OK : FO_NO_MEMORY};
    if (!step)
        return NULL;
    *step = (fo_step){.tensors = tensors,
                      .tensor_count = tensor_count,
                      .options = options,
                      .kernels = fo_current_kernels(),
                      .threads.user_mode = user_mode,
                      .plans = (fo_shared_plan *)(step->items + tensor_count)};
    if (open_sources(step, result) && prepare_threads(step, result))
        return step;
    fo_end(step);
    return NULL;
}

static void measure(fo_step *step, fo_result *result)
{
    const fo_step_options *options = step->options;
    result->has_norm = options->clip_norm || options->nonfinite == FO_SKIP;
    if (result->has_norm)
        result->norm = fo_measure_norm(step);
    if (options->nonfinite == FO_PROPAGATE)
        return;
    const fo_item *bad = fo_find_nonfinite(step, result->has_norm ? &result->norm : NULL);
    if (bad) {
        result->outcome = FO_NONFINITE;
        result->tensor = bad->tensor - step->tensors;
    }
}

fo_step *fo_begin(fo_tensor *tensors, ptrdiff_t tensor_count, const fo_step_options *options,
                  fo_result *result)
{
    const fp_mode user_mode = enter_kernel_mode();
    fo_step *step = begin(tensors, tensor_count, options, user_mode, result);
    set_fp_mode(user_mode);
    return step;
}

void fo_measure(fo_step *step, fo_result *result)
{
    step->threads.user_mode = enter_kernel_mode();
    measure(step, result);
    set_fp_mode(step->threads.user_mode);
}

void fo_apply(fo_step *step, fo_norm norm)
{
    step->threads.user_mode = enter_kernel_mode();
    fo_update_items(step, norm);
    set_fp_mode(step->threads.user_mode);
}

void fo_end(fo_step *step)
{
    FO_FOR_EACH_ITEM (item, step)
        if (item->source.type->close)
            item->source.type->close(&item->source);
    if (step->scratch)
        fo_return_scratch(step->scratch);
    free(step);
}

/* Changes the mode once, since a change costs as much as a hundred elements. */
fo_result fo_run_step(fo_tensor *tensors, ptrdiff_t tensor_count, const fo_step_options *options)
{
    const fp_mode user_mode = enter_kernel_mode();
    fo_result result;
    fo_step *step = begin(tensors, tensor_count, options, user_mode, &result);
    if (step) {
        measure(step, &result);
        if (result.outcome == FO_OK)
            fo_update_items(step, result.norm);
        fo_end(step);
    }
    set_fp_mode(user_mode);
    return result;
}
