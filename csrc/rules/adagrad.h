#include "rule.h"

FO_RULE(adagrad, 1, 1, eps, lr_decay, eps_mode)

typedef struct {
    epsilon eps;
    real rate;
} adagrad_coefficients;

static inline adagrad_coefficients adagrad_prepare(adagrad_options o, rule_moment *now)
{
    return (adagrad_coefficients){epsilon_of(o.eps, o.eps_mode),
                                  now->lr / (1 + (now->t - 1) * o.lr_decay)};
}

FO_INLINE vec adagrad_update(const adagrad_coefficients *c, vec p, vec g, vec state[])
{
    const vec s = state[0] += g * g;
    return p - c->rate * (g / guarded_root(c->eps, s));
}
