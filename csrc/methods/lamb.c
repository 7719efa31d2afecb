/* LAMB: AdamW's move, scaled to `lr` times the norm of the weights. */
#include "methods/method.h"

FO_METHOD_OPTIONS(lamb, beta1, beta2, eps)

static void measure(fo_step *step, fo_item *item, const fo_settings *adamw, fo_scale scale)
{
    fo_plan plan;
    fo_plan_with(step, &plan, item->tensor, adamw, scale);
    fo_measure_move(step, item, &plan, RULE_adam);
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

    /* Without a gradient the move fades, and its squares underflow. A rate brings them back. */
    const bool wide = tensor->view.arrays[FO_WEIGHT].format == FO_FLOAT64;
    if (!fo_is_in_range(tensor, item->sums[1])) {
        const double stretch = wide ? 0x1p600 : 0x1p80;
        adamw.lr = item->sums[1] < 1 ? stretch : 1 / stretch;
        measure(step, item, &adamw, scale);
    }
    const double move = sqrt(item->sums[1]) / adamw.lr;
    const double weights = fo_norm_of_weights(step, item, item->sums[0]);

    /* The rate must stay finite after its bias correction. */
    const double lr = tensor->settings->lr, rate = weights && move ? lr * weights / move : lr;
    const double most = wide ? 0x1p990 : 0x1p110;
    adamw.lr = rate > most ? most : rate;
    fo_plan plan;
    fo_plan_with(step, &plan, tensor, &adamw, scale);
    fo_update_with(step, item, &plan);
}

const fo_method fo_lamb = {"lamb", lamb_option_names, .apply = apply};
