#include "rule.h"

FO_RULE(adamax, 2, 2, beta1, beta2, eps)

typedef struct {
    decay beta1;
    real beta2, eps, rate;
} adamax_coefficients;

static inline adamax_coefficients adamax_prepare(adamax_options o, step_info *step)
{
    return (adamax_coefficients){decay_of(o.beta1), o.beta2, normal_eps(o.eps),
                                 step->lr / one_minus_power(o.beta1, step->t)};
}

FO_INLINE vec adamax_update(const adamax_coefficients *c, element *e)
{
    const vec m = e->state[0] = average_in(c->beta1, e->state[0], e->g);
    const vec faded = c->beta2 * e->state[1], largest = vec_max(faded, vec_abs(e->g) + c->eps);
    const vec u = e->state[1] = vec_select((vec_mask)(faded != faded), faded, largest);
    return c->rate * (m / u);
}
