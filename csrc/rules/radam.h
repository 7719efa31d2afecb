#include "rule.h"

FO_RULE(radam, 2, 2, beta1, beta2, eps)

typedef struct {
    decay beta1, beta2;
    real eps, rate;
    bool adaptive;
} radam_coefficients;

static inline radam_coefficients radam_prepare(radam_options o, step_info *step)
{
    const double bias2 = one_minus_power(o.beta2, step->t);
    const double limit = 2 / (1 - o.beta2) - 1, rho = limit - 2.0 * step->t * (1 - bias2) / bias2;
    /* rho is below t, but for beta2 very near 1 its rounding error could say otherwise. */
    const bool adaptive = step->t > 5 && rho > 5;
    double rate = step->lr / one_minus_power(o.beta1, step->t);
    if (adaptive)
        rate *= sqrt(bias2 * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho));
    return (radam_coefficients){decay_of(o.beta1), decay_of(o.beta2), root_eps(o.eps), rate,
                                adaptive};
}

FO_INLINE vec radam_update(const radam_coefficients *c, element *e)
{
    const vec m = e->state[0] = average_in(c->beta1, e->state[0], e->g);
    const vec v = e->state[1] = average_in_square(c->beta2, e->state[1], e->g);
    return c->rate * (c->adaptive ? m / (vec_sqrt(v) + c->eps) : m);
}

static inline fo_idle_rule radam_idle(const void *coefficients)
{
    const radam_coefficients *c = coefficients;
    fo_idle_rule idle = fo_idle_like_adam(c->beta1.keep, c->beta2.keep, c->rate, c->eps);
    idle.divides = c->adaptive;
    return idle;
}

static const rule_traits radam_traits = {.idle = radam_idle};
