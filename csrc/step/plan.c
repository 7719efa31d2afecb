/* Gives each item its coefficients. Tensors with the same settings, counts and formats share a
 * plan. */
#include <math.h>
#include <string.h>

#include "step/step.h"

enum { PLANS_SEARCHED = 8 };

static bool is_scalar(fo_reduced_slot slot) { return slot.data && slot.extent == FO_PER_TENSOR; }

static double load_scalar(fo_reduced_slot slot)
{
    return slot.format == FO_FLOAT64 ? *(const double *)slot.data : *(const float *)slot.data;
}

void fo_store_scalars(const fo_item *item)
{
    for (int k = 0; k < FO_MAX_SLOTS; k++) {
        const fo_reduced_slot slot = item->tensor->reduced[k];
        if (is_scalar(slot) && slot.format == FO_FLOAT64)
            *(double *)slot.data = item->plan->scalars[k];
        else if (is_scalar(slot))
            *(float *)slot.data = (float)item->plan->scalars[k];
    }
}

fo_plan_request fo_request_plan(const fo_tensor *tensor, fo_scale scale)
{
    const fo_array *arrays = tensor->view.arrays;
    const fo_format arithmetic = fo_arithmetic_format(arrays[FO_WEIGHT].format);
    fo_plan_request request = {.settings = tensor->settings,
                               .lr = tensor->settings->lr,
                               .t = tensor->updates + 1,
                               .average_t = tensor->average.steps + 1,
                               .scale = scale,
                               .weight_format = arrays[FO_WEIGHT].format,
                               .state_format =
                                   arrays[FO_STATE].data ? arrays[FO_STATE].format : arithmetic};
    for (int k = 0; k < FO_MAX_SLOTS; k++)
        request.scalars[k] = is_scalar(tensor->reduced[k]) ? load_scalar(tensor->reduced[k]) : NAN;
    return request;
}

void fo_make_plan(const fo_step *step, fo_plan *plan, const fo_plan_request *request)
{
    fo_in_precision(step->kernels, fo_arithmetic_format(request->weight_format))
        ->plan(plan, request);
}

/* Whether two tensors surely have the same plan. This is quicker than comparing their requests, and
 * finds most neighbours that do. */
static bool surely_share_a_plan(const fo_tensor *a, const fo_tensor *b)
{
    const fo_array *x = a->view.arrays, *y = b->view.arrays;
    bool alike = a->settings == b->settings && a->updates == b->updates &&
                 a->average.steps == b->average.steps &&
                 x[FO_WEIGHT].format == y[FO_WEIGHT].format &&
                 x[FO_STATE].format == y[FO_STATE].format;
    for (int k = 0; k < FO_MAX_SLOTS; k++)
        alike &= !a->reduced[k].data && !b->reduced[k].data;
    return alike;
}

/* Returns one of the last few plans if its request is the same, and otherwise makes a new one. */
static const fo_plan *find_plan(fo_step *step, fo_shared_plan **unused, const fo_tensor *tensor,
                                fo_scale scale)
{
    fo_shared_plan *fresh = *unused;
    fresh->request = fo_request_plan(tensor, scale);
    for (int age = 1; age <= PLANS_SEARCHED && age <= fresh - step->plans; age++)
        if (!memcmp(&fresh[-age].request, &fresh->request, sizeof fresh->request))
            return &fresh[-age].plan;
    fo_make_plan(step, &fresh->plan, &fresh->request);
    ++*unused;
    return &fresh->plan;
}

void fo_plan_items(fo_step *step, fo_scale scale)
{
    fo_shared_plan *unused = step->plans;
    FO_FOR_EACH_ITEM (item, step)
        if (!item->whole_rule)
            item->plan = item > step->items && surely_share_a_plan(item->tensor, item[-1].tensor)
                             ? item[-1].plan
                             : find_plan(step, &unused, item->tensor, scale);
}
