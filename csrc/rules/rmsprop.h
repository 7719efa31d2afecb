#include "rule.h"

FO_RULE(rmsprop, 1, 3, alpha, eps, momentum, centered, eps_mode)

typedef struct {
    decay alpha;
    epsilon eps;
    real momentum, rate, least_variance;
    bool has_momentum, centered;
} rmsprop_coefficients;

static inline rmsprop_coefficients rmsprop_prepare(rmsprop_options o, rule_moment *now)
{
    return (rmsprop_coefficients){.alpha = decay_of(o.alpha),
                                  .eps = epsilon_of(o.eps, o.eps_mode),
                                  .momentum = o.momentum,
                                  .rate = now->lr,
                                  .least_variance = now->narrow_state ? 0x1p-7 : 0,
                                  .has_momentum = o.momentum != 0,
                                  .centered = o.centered != 0};
}

FO_INLINE vec rmsprop_update(const rmsprop_coefficients *c, vec p, vec g, vec state[])
{
    vec variance = state[0] = average_in_square(c->alpha, state[0], g);
    if (c->centered) {
        /* Under a steady gradient the difference is rounding noise, and may be negative. With
         * bfloat16's noise that is common, and dividing by eps alone would wreck the weights. */
        const vec mean = state[2] = average_in(c->alpha, state[2], g);
        const vec spread = vec_max(c->least_variance * variance, variance - mean * mean);
        variance = vec_select(vec_is_finite(variance), spread, variance);
    }
    vec direction = g / guarded_root(c->eps, variance);
    if (c->has_momentum)
        direction = state[1] = c->momentum * state[1] + direction;
    return p - c->rate * direction;
}
