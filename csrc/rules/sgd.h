#include "rule.h"

FO_RULE(sgd, 1, 1, momentum, dampening, nesterov, lr_in_velocity)

typedef struct {
    real momentum, gain, rate;
    bool has_momentum, nesterov;
} sgd_coefficients;

static inline sgd_coefficients sgd_prepare(sgd_options o, step_info *step)
{
    /* As in torch, the first gradient enters undamped. */
    const double gain = step->t == 1 || o.momentum == 0 ? 1 : 1 - o.dampening;
    step->inertia = 1 / (1 - o.momentum);
    return (sgd_coefficients){.momentum = o.momentum,
                              .gain = o.lr_in_velocity ? -step->lr * gain : gain,
                              .rate = o.lr_in_velocity ? -1 : step->lr,
                              .has_momentum = o.momentum != 0,
                              .nesterov = o.nesterov != 0};
}

FO_INLINE vec sgd_update(const sgd_coefficients *c, element *e)
{
    vec direction = c->gain * e->g;
    if (c->has_momentum) {
        const vec b = e->state[0] = c->momentum * e->state[0] + direction;
        direction = c->nesterov ? c->momentum * b + direction : b;
    }
    return c->rate * direction;
}

static inline fo_idle_rule sgd_idle(const void *coefficients)
{
    const sgd_coefficients *c = coefficients;
    const double keep = c->has_momentum ? c->momentum : 1, rate = c->rate;
    /* The direction is this share of the new buffer, and under Nesterov also the gradient. */
    const double share = c->has_momentum && !c->nesterov ? 1 : c->momentum;
    return (fo_idle_rule){.keep = {keep, 1, 1},
                          .rate = rate * share * keep,
                          .is_linear = true,
                          .gradient_gain = c->has_momentum ? c->gain : 0,
                          .gradient_rate =
                              rate * c->gain * (share + (c->nesterov || !c->has_momentum))};
}

static const rule_traits sgd_traits = {.idle = sgd_idle};
