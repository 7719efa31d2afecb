#include "rule.h"

FO_RULE(radam, 2, 2, beta1, beta2, eps)

typedef struct {
    decay beta1, beta2;
    real eps, rate;
    bool adaptive;
} radam_coefficients;

static inline radam_coefficients radam_prepare(radam_options o, rule_moment *now)
{
    const double bias2 = one_minus_power(o.beta2, now->t);
    const double limit = 2 / (1 - o.beta2) - 1, rho = limit - 2.0 * now->t * (1 - bias2) / bias2;
    /* rho is below t, but for beta2 very near 1 its rounding error could say otherwise. */
    const bool adaptive = now->t > 5 && rho > 5;
    double rate = now->lr / one_minus_power(o.beta1, now->t);
    if (adaptive)
        rate *= sqrt(bias2 * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho));
    return (radam_coefficients){decay_of(o.beta1), decay_of(o.beta2), root_eps(o.eps), rate,
                                adaptive};
}

FO_INLINE vec radam_update(const radam_coefficients *c, vec p, vec g, vec state[])
{
    const vec m = state[0] = average_in(c->beta1, state[0], g);
    const vec v = state[1] = average_in_square(c->beta2, state[1], g);
    return p - c->rate * (c->adaptive ? m / (vec_sqrt(v) + c->eps) : m);
}
