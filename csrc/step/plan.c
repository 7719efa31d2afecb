/* Gives each item its coefficients. Tensors mostly share a few plans, one for each group. */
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

void fo_plan_items(fo_step *step, fo_scale scale)
{
    fo_shared_plan *unused = step->plans;
    FO_FOR_EACH_ITEM (item, step) {
        if (item->method)
            continue;
        unused->request = fo_request_plan(item->tensor, scale);
        fo_shared_plan *found = unused;
        for (int age = 1; found == unused && age <= PLANS_SEARCHED && age <= unused - step->plans;
             age++)
            if (!memcmp(&unused[-age].request, &unused->request, sizeof unused->request))
                found = unused - age;
        if (found == unused) {
            fo_make_plan(step, &found->plan, &found->request);
            unused++;
        }
        item->plan = &found->plan;
    }
}
