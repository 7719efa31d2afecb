/* LAMB: AdamW's move, scaled to `lr` times the norm of the weights. */
#include "whole_rules/lamb_kernels.h"
#include "whole_rules/whole_rule.h"

FO_WHOLE_RULE_OPTIONS(lamb, beta1, beta2, eps)

static void measure(fo_step *step, fo_item *item, const fo_settings *adamw, fo_scale scale)
{
    fo_plan plan;
    fo_plan_with(step, &plan, item->tensor, adamw, scale);
    fo_measure_move(step, item, &plan,
                    fo_lamb_kernels_in(fo_arithmetic_of(item->tensor))->measure_adam);
}

static void apply(fo_step *step, fo_item *item, fo_scale scale)
{
    const fo_tensor *tensor = item->tensor;
    const lamb_options o = lamb_options_of(tensor);
    fo_settings adamw =
        FO_SETTINGS_FOR(tensor, adam, o.beta1, o.beta2, o.eps, .bias_correction = 1);
    adamw.decoupled = true;
    adamw.lr = 1;
    measure(step, item, &adamw, scale);

    /* After many zero gradients, the move is so small that its squares underflow. It is
     * proportional to the rate, so measuring it at another rate brings them back into range. */
    adamw.lr = fo_rescaling(item->sums[1], fo_arithmetic_of(tensor));
    if (adamw.lr != 1)
        measure(step, item, &adamw, scale);
    const double move = sqrt(item->sums[1]) / adamw.lr;
    const double weights = fo_norm_of_weights(step, item, item->sums[0]);

    /* The rate is capped, so that it stays finite when Adam's bias correction multiplies it. */
    const double lr = tensor->settings->lr, rate = weights && move ? lr * weights / move : lr;
    const double most = fo_arithmetic_of(tensor) == FO_FLOAT64 ? 0x1p990 : 0x1p110;
    adamw.lr = rate > most ? most : rate;
    fo_plan plan;
    fo_plan_with(step, &plan, tensor, &adamw, scale);
    fo_update_with(step, item, &plan);
}

const fo_whole_rule fo_lamb = {"lamb", lamb_option_names, .apply = apply};
