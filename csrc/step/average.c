/* While weights have no gradient they stand still, and their average closes in on them. Those steps
 * are not taken one by one, but caught up when the average is next needed. */
#include "rules/powers.h"
#include "step/step.h"

enum { TASK_SIZE = 65536 };

typedef struct {
    double share;
    int64_t t;
    int target;
} catch_up;

static void catch_up_run(void *context, const fo_run *run)
{
    const catch_up *c = context;
    fo_in_precision(fo_current_kernels(), run->formats[FO_AVERAGE])
        ->catch_up(run, c->share, c->t, c->target);
}

/* Stores in `target` the average of a part of the tensor that was last current at `since`. */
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

void fo_catch_up_row(const fo_tensor *tensor, const fo_view *row, int64_t id, char *scratch)
{
    int64_t *until = &tensor->average.row_until[id];
    catch_up_view(tensor, row, *until, FO_AVERAGE, scratch, 0, row->size);
    *until = tensor->average.steps + 1;
}

static void catch_up_range(const fo_tensor *tensor, int target, char *scratch, ptrdiff_t begin,
                           ptrdiff_t end)
{
    if (!tensor->average.row_until) {
        catch_up_view(tensor, &tensor->view, tensor->average.until, target, scratch, begin, end);
        return;
    }
    const fo_view whole = fo_select_operands(&tensor->view, 1 << FO_WEIGHT | 1 << FO_AVERAGE);
    const ptrdiff_t width = whole.size / whole.shape[0];
    for (ptrdiff_t id = (begin + width - 1) / width; id * width < end; id++) {
        const fo_view row = fo_row_view(&whole, id, width);
        if (target == FO_AVERAGE)
            fo_catch_up_row(tensor, &row, id, scratch);
        else
            catch_up_view(tensor, &row, tensor->average.row_until[id], target, scratch, 0, width);
    }
}

static bool needs_catch_up(const fo_item *item)
{
    const fo_average_clock *clock = &item->tensor->average;
    return item->tensor->view.arrays[FO_AVERAGE].data && item->source.type->covers_all_rows &&
           (clock->row_until || clock->until < clock->steps);
}

static void catch_up_part(void *context, const fo_part *part)
{
    (void)context;
    if (needs_catch_up(part->item))
        catch_up_range(part->item->tensor, FO_AVERAGE, part->scratch, part->begin, part->end);
}

void fo_catch_up_averages(fo_step *step)
{
    bool needed = false;
    FO_FOR_EACH_ITEM (item, step)
        needed |= needs_catch_up(item);
    if (needed)
        fo_run_pass(step, (fo_pass){catch_up_part, .task_size = TASK_SIZE});
}

/* Not inlined, or its arithmetic could move across the change of mode. */
__attribute__((noinline)) static void copy_average(const fo_tensor *tensor, char *scratch)
{
    if (!tensor->settings || !tensor->view.size)
        return;
    const fo_own_average own = fo_own_average_of(tensor->settings);
    if (own.slot >= 0 && tensor->updates) {
        fo_view view = fo_select_operands(&tensor->view, 1 << FO_WEIGHT);
        view.arrays[FO_AVERAGE] = tensor->view.arrays[FO_STATE + own.slot];
        catch_up c = {.share = own.share, .target = FO_WEIGHT};
        const fo_walker walker = {catch_up_run, &c, .written = 1 << FO_WEIGHT, .scratch = scratch};
        fo_walk(&walker, &view, 0, view.size);
    } else if (tensor->view.arrays[FO_AVERAGE].data && tensor->average.steps) {
        catch_up_range(tensor, FO_WEIGHT, scratch, 0, tensor->view.size);
    }
}

bool fo_copy_averages_to_weights(const fo_tensor *tensors, ptrdiff_t tensor_count)
{
    fo_memory *scratch = fo_borrow(FO_THREAD_SCRATCH, FO_THREAD_SCRATCH_BYTES);
    if (!scratch)
        return false;
    const fp_mode user_mode = enter_kernel_mode();
    for (ptrdiff_t i = 0; i < tensor_count; i++)
        copy_average(&tensors[i], fo_scratch_of(scratch, 0));
    set_fp_mode(user_mode);
    fo_give_back(FO_THREAD_SCRATCH, scratch);
    return true;
}

/* Not inlined, for the reason that copy_average is not. */
__attribute__((noinline)) static void catch_up_whole(fo_tensor *tensor, char *scratch)
{
    if (tensor->view.size)
        catch_up_range(tensor, FO_AVERAGE, scratch, 0, tensor->view.size);
    tensor->average.until = tensor->average.steps;
}

bool fo_catch_up_average(fo_tensor *tensor)
{
    fo_memory *scratch = fo_borrow(FO_THREAD_SCRATCH, FO_THREAD_SCRATCH_BYTES);
    if (!scratch)
        return false;
    const fp_mode user_mode = enter_kernel_mode();
    catch_up_whole(tensor, fo_scratch_of(scratch, 0));
    set_fp_mode(user_mode);
    fo_give_back(FO_THREAD_SCRATCH, scratch);
    return true;
}
