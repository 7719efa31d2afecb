/* The public functions that compute. Each sets the kernels' floating-point mode, and restores the
 * caller's afterwards. The work is done in other files, so that the compiler cannot move arithmetic
 * across a change of mode. */
#include "api/rules.h"
#include "fastoptim_waiting.h"

fo_step *fo_begin(fo_tensor *tensors, ptrdiff_t tensor_count, const fo_step_options *options,
                  fo_result *result)
{
    const fp_mode user_mode = enter_kernel_mode();
    fo_step *step = fo_open_step(tensors, tensor_count, options, fo_whole_rules, user_mode, result);
    set_fp_mode(user_mode);
    return step;
}

void fo_measure(fo_step *step, fo_result *result)
{
    step->threads.user_mode = enter_kernel_mode();
    fo_measure_items(step, result);
    set_fp_mode(step->threads.user_mode);
}

void fo_apply(fo_step *step, fo_norm norm)
{
    step->threads.user_mode = enter_kernel_mode();
    fo_update_items(step, norm);
    set_fp_mode(step->threads.user_mode);
}

/* Sets the mode once for all phases, since that costs as much as updating a hundred elements. */
fo_result fo_run_step(fo_tensor *tensors, ptrdiff_t tensor_count, const fo_step_options *options)
{
    const fp_mode user_mode = enter_kernel_mode();
    fo_result result;
    fo_step *step =
        fo_open_step(tensors, tensor_count, options, fo_whole_rules, user_mode, &result);
    if (step) {
        fo_measure_items(step, &result);
        if (result.outcome == FO_OK)
            fo_update_items(step, result.norm);
        fo_end(step);
    }
    set_fp_mode(user_mode);
    return result;
}

void fo_catch_up_rows(fo_history *history, const int64_t *ids, ptrdiff_t count,
                      const fo_executor *executor)
{
    const fo_threads threads = {executor, executor->size, enter_kernel_mode(), .scratch = NULL};
    fo_catch_up_waiting_rows(history, ids, count, &threads);
    set_fp_mode(threads.user_mode);
}

/* Enters the kernels' mode, with scratch space for the calling thread alone. */
static bool enter_alone(fo_threads *threads)
{
    *threads = (fo_threads){.count = 1};
    if (!fo_borrow_scratch(threads, FO_SCRATCH_BYTES))
        return false;
    threads->user_mode = enter_kernel_mode();
    return true;
}

static void leave(const fo_threads *threads)
{
    set_fp_mode(threads->user_mode);
    fo_give_back(FO_THREAD_SCRATCH, threads->scratch);
}

bool fo_copy_averages_to_weights(const fo_tensor *tensors, ptrdiff_t tensor_count)
{
    fo_threads threads;
    if (!enter_alone(&threads))
        return false;
    for (ptrdiff_t i = 0; i < tensor_count; i++)
        fo_copy_average(&tensors[i], fo_scratch_of(&threads, 0));
    leave(&threads);
    return true;
}

bool fo_catch_up_average(fo_tensor *tensor)
{
    fo_threads threads;
    if (!enter_alone(&threads))
        return false;
    fo_catch_up_whole_average(tensor, &threads);
    leave(&threads);
    return true;
}
