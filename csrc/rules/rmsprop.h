#include "rule.h"

FO_RULE(rmsprop, 1, 3, alpha, eps, momentum, centered, eps_mode)

typedef struct {
    decay alpha;
    epsilon eps;
    real momentum, rate, least_variance;
    bool has_momentum, centered;
} rmsprop_coefficients;

static inline rmsprop_coefficients rmsprop_prepare(rmsprop_options o, step_info *step)
{
    return (rmsprop_coefficients){.alpha = decay_of(o.alpha),
                                  .eps = epsilon_of(o.eps, o.eps_mode),
                                  .momentum = o.momentum,
                                  .rate = step->lr,
                                  .least_variance = step->state_spacing,
                                  .has_momentum = o.momentum != 0,
                                  .centered = o.centered != 0};
}

FO_INLINE vec rmsprop_update(const rmsprop_coefficients *c, element *e)
{
    vec variance = e->state[0] = average_in_square(c->alpha, e->state[0], e->g);
    if (c->centered) {
        /* Under a steady gradient the difference is rounding noise, and may be negative. With
         * bfloat16's noise that is common, and dividing by eps alone would wreck the weights. */
        const vec mean = e->state[2] = average_in(c->alpha, e->state[2], e->g);
        const vec spread = vec_max(c->least_variance * variance, variance - mean * mean);
        variance = vec_select(vec_is_finite(variance), spread, variance);
    }
    vec direction = e->g / guarded_root(c->eps, variance);
    if (c->has_momentum)
        direction = e->state[1] = c->momentum * e->state[1] + direction;
    return c->rate * direction;
}

static inline fo_idle_rule rmsprop_idle(const void *coefficients)
{
    const rmsprop_coefficients *c = coefficients;
    return (fo_idle_rule){
        .keep = {c->alpha.keep, c->has_momentum ? c->momentum : 1, c->centered ? c->alpha.keep : 1},
        .momentum = 1,
        .rate = (double)c->rate * c->momentum};
}

static const rule_traits rmsprop_traits = {.idle = rmsprop_idle};
