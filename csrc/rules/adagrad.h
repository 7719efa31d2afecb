#include "rule.h"

FO_RULE(adagrad, 1, 1, eps, lr_decay, eps_mode)

typedef struct {
    epsilon eps;
    real rate;
} adagrad_coefficients;

static inline adagrad_coefficients adagrad_prepare(adagrad_options o, step_info *step)
{
    return (adagrad_coefficients){epsilon_of(o.eps, o.eps_mode),
                                  step->lr / (1 + (step->t - 1) * o.lr_decay)};
}

FO_INLINE vec adagrad_update(const adagrad_coefficients *c, element *e)
{
    const vec s = e->state[0] += e->g * e->g;
    return c->rate * (e->g / guarded_root(c->eps, s));
}

static inline fo_idle_rule adagrad_idle(const void *coefficients)
{
    (void)coefficients;
    return (fo_idle_rule){.keep = {1, 1, 1}};
}

static const rule_traits adagrad_traits = {.idle = adagrad_idle};
