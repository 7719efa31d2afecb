#include "rule.h"

FO_RULE(momentum, 1, 1, beta, nesterov)

typedef struct {
    decay beta;
    real rate;
    bool nesterov;
} momentum_coefficients;

static inline momentum_coefficients momentum_prepare(momentum_options o, rule_moment *now)
{
    return (momentum_coefficients){decay_of(o.beta), now->lr, o.nesterov != 0};
}

FO_INLINE vec momentum_update(const momentum_coefficients *c, vec p, vec g, vec state[])
{
    const vec v = state[0] = average_in(c->beta, state[0], g);
    return p - c->rate * (c->nesterov ? average_in(c->beta, v, g) : v);
}
