#include "rule.h"

FO_RULE(momentum, 1, 1, beta, nesterov)

typedef struct {
    decay beta;
    real rate;
    bool nesterov;
} momentum_coefficients;

static inline momentum_coefficients momentum_prepare(momentum_options o, step_info *step)
{
    step->inertia = 1 / (1 - o.beta);
    return (momentum_coefficients){decay_of(o.beta), step->lr, o.nesterov != 0};
}

FO_INLINE vec momentum_update(const momentum_coefficients *c, element *e)
{
    const vec v = e->state[0] = average_in(c->beta, e->state[0], e->g);
    return c->rate * (c->nesterov ? average_in(c->beta, v, e->g) : v);
}

static inline fo_idle_rule momentum_idle(const void *coefficients)
{
    const momentum_coefficients *c = coefficients;
    const double keep = c->beta.keep, gain = c->beta.gain, rate = c->rate;
    return (fo_idle_rule){.keep = {keep, 1, 1},
                          .rate = rate * keep * (c->nesterov ? keep : 1),
                          .is_linear = true,
                          .gradient_gain = gain,
                          .gradient_rate = rate * gain * (c->nesterov ? 1 + keep : 1)};
}

static const rule_traits momentum_traits = {.idle = momentum_idle};
