/* LAMB: AdamW's move, scaled to `lr` times the norm of the weights. */
#include "methods/method.h"

FO_METHOD_OPTIONS(lamb, beta1, beta2, eps)

static void apply(fo_step *step, fo_item *item, fo_scale scale)
{
    const fo_tensor *tensor = item->tensor;
    const lamb_options o = lamb_options_of(tensor);
    fo_settings adamw =
        FO_SETTINGS_FOR(tensor, adam, o.beta1, o.beta2, o.eps, .bias_correction = 1);
    adamw.decoupled = true;
    adamw.lr = 1;
    fo_plan plan;
    fo_plan_with(step, &plan, tensor, &adamw, scale);
    fo_measure_move(step, item, &plan, RULE_adam);

    const double weights = item->sums[0], move = item->sums[1];
    adamw.lr = tensor->settings->lr * (weights && move ? sqrt(weights) / sqrt(move) : 1);
    fo_plan_with(step, &plan, tensor, &adamw, scale);
    fo_update_with(step, item, &plan);
}

const fo_method fo_lamb = {"lamb", lamb_option_names, .apply = apply};
