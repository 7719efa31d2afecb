#include "rule.h"

FO_RULE(adamax, 2, 2, beta1, beta2, eps)

typedef struct {
    decay beta1;
    real beta2, eps, rate;
} adamax_coefficients;

static inline adamax_coefficients adamax_prepare(adamax_options o, rule_moment *now)
{
    return (adamax_coefficients){decay_of(o.beta1), o.beta2, normal_eps(o.eps),
                                 now->lr / one_minus_power(o.beta1, now->t)};
}

FO_INLINE vec adamax_update(const adamax_coefficients *c, vec p, vec g, vec state[])
{
    const vec m = state[0] = average_in(c->beta1, state[0], g);
    const vec faded = c->beta2 * state[1], largest = vec_max(faded, vec_abs(g) + c->eps);
    const vec u = state[1] = vec_select((vec_mask)(faded != faded), faded, largest);
    return p - c->rate * (m / u);
}
