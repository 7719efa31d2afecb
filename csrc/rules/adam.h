#include "rule.h"

FO_RULE(adam, 2, 3, beta1, beta2, eps, amsgrad, bias_correction, eps_mode)

typedef struct {
    decay beta1, beta2;
    epsilon eps;
    real rate;
    bool amsgrad;
} adam_coefficients;

/* Both bias corrections fold into the rate and epsilon, which leaves one divide per element. */
static inline adam_coefficients adam_prepare(adam_options o, step_info *step)
{
    const double bias1 = o.bias_correction ? one_minus_power(o.beta1, step->t) : 1;
    const double bias2 = o.bias_correction ? one_minus_power(o.beta2, step->t) : 1;
    const double eps_factor = o.eps_mode == EPS_OUTSIDE  ? sqrt(bias2)
                              : o.eps_mode == EPS_INSIDE ? bias2
                                                         : 1;
    return (adam_coefficients){.beta1 = decay_of(o.beta1),
                               .beta2 = decay_of(o.beta2),
                               .eps = epsilon_of(o.eps * eps_factor, o.eps_mode),
                               .rate = step->lr * sqrt(bias2) / bias1,
                               .amsgrad = o.amsgrad != 0};
}

FO_INLINE vec adam_update(const adam_coefficients *c, element *e)
{
    const vec m = e->state[0] = average_in(c->beta1, e->state[0], e->g);
    vec v = e->state[1] = average_in_square(c->beta2, e->state[1], e->g);
    if (c->amsgrad)
        v = e->state[2] = vec_max(e->state[2], v);
    return c->rate * (m / guarded_root(c->eps, v));
}

static inline fo_idle_rule adam_idle(const void *coefficients)
{
    const adam_coefficients *c = coefficients;
    fo_idle_rule idle = fo_idle_like_adam(c->beta1.keep, c->beta2.keep, c->rate, c->eps.outside);
    idle.eps_inside = c->eps.inside;
    idle.has_peak = c->amsgrad;
    return idle;
}

static const rule_traits adam_traits = {.idle = adam_idle};
