/* Adafactor for a tensor with fewer than two axes. whole_rules/adafactor.c chooses the rate. */
#include "rule.h"

FO_RULE(adafactor_vector, 1, 1, beta2, eps1)

typedef struct {
    decay beta2;
    real least_variance, rate;
} adafactor_vector_coefficients;

static inline adafactor_vector_coefficients adafactor_vector_prepare(adafactor_vector_options o,
                                                                     step_info *step)
{
    return (adafactor_vector_coefficients){decay_of(o.beta2), normal_eps(o.eps1 * o.eps1),
                                           step->lr};
}

FO_INLINE vec adafactor_vector_update(const adafactor_vector_coefficients *c, element *e)
{
    const vec v = e->state[0] = average_in_square(c->beta2, e->state[0], e->g);
    return c->rate * (e->g / vec_sqrt(vec_max(vec_splat(c->least_variance), v)));
}
