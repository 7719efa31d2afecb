/* Weights without a gradient stand still, while their average moves towards them. This file takes
 * any number of those steps of the average at once. */
#include "rules/powers.h"
#include "step/row_clock.h"
#include "step/step.h"

enum { TASK_SIZE = 65536 };

typedef struct {
    double share; /* the fraction of the distance to the weights that the average moves */
    int64_t t;    /* the number of steps that the average then covers */
    int target;   /* the operand that gets the result */
} catch_up;

static void catch_up_run(void *context, const fo_run *run)
{
    const catch_up *c = context;
    fo_in_precision(fo_current_kernels(), run->formats[FO_AVERAGE])
        ->catch_up(run, c->share, c->t, c->target);
}

/* Finds the current average of a range of `view`, which was last stored at step `since`, and writes
 * it to the operand `target`. */
static void catch_up_view(const fo_tensor *tensor, const fo_view *view, int64_t since, int target,
                          char *scratch, ptrdiff_t begin, ptrdiff_t end)
{
    const double beta = tensor->settings->ema;
    const int64_t now = tensor->average.steps;
    if (since == now && target == FO_AVERAGE)
        return;
    catch_up c = {one_minus_power(beta, now - since) / one_minus_power(beta, now), now, target};
    const fo_view selected = fo_select_operands(view, 1 << FO_WEIGHT | 1 << FO_AVERAGE);
    const fo_walker walker = {catch_up_run, &c, .written = 1 << target, .scratch = scratch};
    fo_walk(&walker, &selected, begin, end);
}

static fo_view weights_and_average(const fo_tensor *tensor)
{
    return fo_select_operands(&tensor->view, 1 << FO_WEIGHT | 1 << FO_AVERAGE);
}

static void catch_up_row_into(int target, const fo_tensor *tensor, int64_t id, int64_t since,
                              char *scratch)
{
    const fo_view whole = weights_and_average(tensor);
    const fo_view row = fo_row_view(&whole, id, whole.size / whole.shape[0]);
    catch_up_view(tensor, &row, since, target, scratch, 0, row.size);
}

static void catch_up_row(const void *tensor, int64_t id, int64_t since, char *scratch)
{
    catch_up_row_into(FO_AVERAGE, tensor, id, since, scratch);
}

/* Catches up the averages of some rows, or of all if `ids` is NULL. Their clocks are set one step
 * ahead, because the step that is under way goes on to advance these averages. */
static void catch_up_rows(const fo_tensor *tensor, const fo_threads *threads, const int64_t *ids,
                          ptrdiff_t count)
{
    const fo_view view = weights_and_average(tensor);
    const fo_catch_up_job job = {tensor->average.row_until, tensor->average.steps + 1, &view,
                                 catch_up_row, tensor};
    fo_catch_up_late_rows(threads, &job, ids, count);
}

static bool is_late_as_a_whole(const fo_tensor *tensor)
{
    const fo_average_clock *clock = &tensor->average;
    return tensor->view.arrays[FO_AVERAGE].data && !clock->row_until && clock->until < clock->steps;
}

static void catch_up_part(void *context, const fo_part *part)
{
    (void)context;
    const fo_tensor *tensor = part->item->tensor;
    if (is_late_as_a_whole(tensor))
        catch_up_view(tensor, &tensor->view, tensor->average.until, FO_AVERAGE, part->scratch,
                      part->begin, part->end);
}

void fo_catch_up_averages(fo_step *step)
{
    bool any_late = false;
    FO_FOR_EACH_ITEM (item, step) {
        const fo_tensor *tensor = item->tensor;
        any_late |= is_late_as_a_whole(tensor);
        if (!tensor->average.row_until || !tensor->view.arrays[FO_AVERAGE].data)
            continue;
        if (item->source.covers_all_rows)
            catch_up_rows(tensor, &step->threads, NULL, tensor->view.shape[0]);
        else
            catch_up_rows(tensor, &step->threads, tensor->gradient.row_ids,
                          tensor->gradient.row_count);
    }
    if (any_late)
        fo_run_pass(step, (fo_pass){catch_up_part, .task_size = TASK_SIZE});
}

void fo_catch_up_whole_average(fo_tensor *tensor, const fo_threads *threads)
{
    fo_average_clock *clock = &tensor->average;
    if (clock->row_until)
        catch_up_rows(tensor, threads, NULL, tensor->view.shape[0]);
    else if (tensor->view.size)
        catch_up_view(tensor, &tensor->view, clock->until, FO_AVERAGE, fo_scratch_of(threads, 0), 0,
                      tensor->view.size);
    clock->until = clock->steps;
}

void fo_copy_average(const fo_tensor *tensor, char *scratch)
{
    if (!tensor->settings || !tensor->view.size)
        return;
    const fo_average_clock *clock = &tensor->average;
    const bool has_ema = tensor->view.arrays[FO_AVERAGE].data && clock->steps;
    if (has_ema && clock->row_until)
        for (ptrdiff_t id = 0; id < tensor->view.shape[0]; id++)
            catch_up_row_into(FO_WEIGHT, tensor, id, clock->row_until[id], scratch);
    else if (has_ema)
        catch_up_view(tensor, &tensor->view, clock->until, FO_WEIGHT, scratch, 0,
                      tensor->view.size);
}
