/* A step: gather the tensors, measure the norm if it is needed, plan, update, and count. All that
 * can fail comes before the first write. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "step/batch.h"
#include "threads/fp_mode.h"

/* A thread must have more work than it costs to wake. */
enum { ELEMENTS_PER_SEAT = 49152 };

/* Tensors mostly share a few plans, one for each group. */
enum { PLANS_SEARCHED = 8 };

typedef struct {
    fo_plan plan;
    fo_plan_request request;
    fo_planner *planner;
} shared_plan;

static bool add_items(fo_batch *batch, fo_tensor *tensors, ptrdiff_t count, fo_result *result)
{
    for (fo_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        if (!tensor->settings)
            continue;
        fo_item item = {.tensor = tensor, .start = batch->size, .size = tensor->view.size};
        if (tensor->row_ids) {
            if (!(item.sparse = fo_merge_rows(tensor, batch->kernels, result))) {
                result->culprit = tensor - tensors;
                return false;
            }
            item.size = item.sparse->count * item.sparse->width;
        }
        batch->items[batch->item_count++] = item;
        batch->size += item.size;
    }
    return true;
}

static bool needs_scratch(const fo_batch *batch)
{
    for (ptrdiff_t i = 0; i < batch->item_count; i++)
        if (batch->items[i].sparse || !fo_is_flat(&batch->items[i].tensor->view))
            return true;
    return false;
}

typedef struct {
    int seats;
    char bytes[];
} scratch_space;

/* One is kept between steps, since fresh pages would fault each time. */
static scratch_space *_Atomic spare_scratch;

static scratch_space *borrow_scratch(int seats)
{
    scratch_space *scratch = atomic_exchange(&spare_scratch, NULL);
    if (scratch && scratch->seats >= seats)
        return scratch;
    free(scratch);
    if ((scratch = malloc(sizeof *scratch + (size_t)seats * FO_SCRATCH_BYTES + 64)))
        scratch->seats = seats;
    return scratch;
}

/* value * factor, which may be far outside the range of float32, or of double. */
static fo_scale scale_of(double value, double factor)
{
    const double size = fabs(value) * factor;
    if (value == 0 || !(size < 0x1p-100 || size > 0x1p100))
        return (fo_scale){value * factor, 1};
    const double half = sqrt(fabs(value)) * sqrt(factor);
    return (fo_scale){copysign(half, value), half};
}

/* Returns false when the step must be dropped. */
static bool choose_scale(fo_batch *batch, fo_scale *scale, fo_result *result)
{
    const fo_step_options *o = batch->options;
    *scale = scale_of(o->grad_scale, 1);
    if (!o->clip_norm && o->nonfinite != FO_SKIP)
        return true;
    /* A bound within float32's range brings every finite element into it. */
    const bool bounded = o->clip_norm && o->clip_norm < INFINITY;
    const fo_norm norm =
        fo_measure_norm(batch, bounded && o->clip_norm <= FLT_MAX ? 0 : o->grad_scale);
    result->has_norm = true;
    result->norm = norm.root * fabs(o->grad_scale) / norm.factor;
    if (bounded && !(result->norm <= o->clip_norm))
        *scale = scale_of(copysign(o->clip_norm, o->grad_scale) / norm.root, norm.factor);
    return batch->culprit == batch->item_count || o->nonfinite == FO_PROPAGATE;
}

static bool has_narrow_state(const fo_tensor *tensor)
{
    return tensor->view.arrays[FO_STATE].format == FO_BFLOAT16;
}

static bool serves(const shared_plan *shared, const fo_tensor *tensor, fo_planner *planner)
{
    const fo_plan_request *r = &shared->request;
    return r->settings == tensor->settings && r->t == tensor->count + 1 &&
           shared->planner == planner && r->narrow_state == has_narrow_state(tensor) &&
           (r->running == tensor->running || (isnan(r->running) && isnan(tensor->running)));
}

static void plan_items(fo_batch *batch, shared_plan *plans, fo_scale scale)
{
    ptrdiff_t made = 0;
    for (fo_item *item = batch->items; item < batch->items + batch->item_count; item++) {
        const fo_tensor *tensor = item->tensor;
        fo_planner *planner = tensor->view.arrays[FO_WEIGHT].format == FO_FLOAT64
                                  ? batch->kernels->plan_float64
                                  : batch->kernels->plan_float32;
        for (ptrdiff_t k = made - 1; !item->plan && k >= 0 && k >= made - PLANS_SEARCHED; k--)
            if (serves(&plans[k], tensor, planner))
                item->plan = &plans[k].plan;
        if (!item->plan) {
            shared_plan *fresh = &plans[made++];
            fresh->planner = planner;
            fresh->request = (fo_plan_request){tensor->settings,
                                               tensor->count + 1,
                                               tensor->running,
                                               scale,
                                               batch->options->nonfinite != FO_PROPAGATE,
                                               has_narrow_state(tensor)};
            planner(&fresh->plan, &fresh->request);
            item->plan = &fresh->plan;
        }
    }
}

static fo_outcome run_passes(fo_batch *batch, shared_plan *plans, fo_result *result)
{
    fo_scale scale;
    if (!choose_scale(batch, &scale, result))
        return FO_NONFINITE;
    plan_items(batch, plans, scale);
    fo_update(batch);
    for (fo_item *item = batch->items; item < batch->items + batch->item_count; item++) {
        item->tensor->count++;
        item->tensor->running = item->plan->running;
    }
    return batch->culprit < batch->item_count ? FO_DONE_EXCEPT_NONFINITE : FO_DONE;
}

static void run_batch(fo_batch *batch, shared_plan *plans, const fo_tensor *tensors,
                      fo_result *result)
{
    const ptrdiff_t useful = batch->size / ELEMENTS_PER_SEAT,
                    executor = batch->options->executor.size;
    batch->seats = (int)(useful < 1 ? 1 : useful < executor ? useful : executor);
    scratch_space *scratch = NULL;
    if (needs_scratch(batch)) {
        if (!(scratch = borrow_scratch(batch->seats))) {
            result->outcome = FO_NO_MEMORY;
            return;
        }
        batch->scratch = scratch->bytes + (-(uintptr_t)scratch->bytes & 63);
    }
    result->outcome = run_passes(batch, plans, result);
    if (result->outcome != FO_DONE)
        result->culprit = batch->items[batch->culprit].tensor - tensors;
    if (scratch)
        free(atomic_exchange(&spare_scratch, scratch));
}

__attribute__((noinline)) static fo_result step(fo_tensor *tensors, ptrdiff_t count,
                                                const fo_step_options *options)
{
    fo_result result = {.outcome = FO_NO_MEMORY};
    fo_batch batch = {.options = options, .kernels = fo_current_kernels()};
    if (!(batch.items = malloc((count + 1) * (sizeof(fo_item) + sizeof(shared_plan)))))
        return result;
    if (add_items(&batch, tensors, count, &result))
        run_batch(&batch, (shared_plan *)(batch.items + count), tensors, &result);
    for (ptrdiff_t i = 0; i < batch.item_count; i++)
        fo_free_rows(batch.items[i].sparse);
    free(batch.items);
    return result;
}

/* The step is not inlined here, or its arithmetic could move across the change of mode. */
fo_result fo_step(fo_tensor *tensors, ptrdiff_t count, const fo_step_options *options)
{
    const fp_mode previous = get_fp_mode();
    set_fp_mode(KERNEL_FP_MODE);
    const fo_result result = step(tensors, count, options);
    set_fp_mode(previous);
    return result;
}
