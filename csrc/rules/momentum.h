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
