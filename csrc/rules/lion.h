#include "rule.h"

FO_RULE(lion, 1, 1, beta1, beta2)

typedef struct {
    decay beta1, beta2;
    real rate;
} lion_coefficients;

static inline lion_coefficients lion_prepare(lion_options o, step_info *step)
{
    return (lion_coefficients){decay_of(o.beta1), decay_of(o.beta2), step->lr};
}

FO_INLINE vec lion_update(const lion_coefficients *c, element *e)
{
    const vec blend = average_in(c->beta1, e->state[0], e->g);
    e->state[0] = average_in(c->beta2, e->state[0], e->g);
    /* Zero and NaN are their own signs. */
    const vec sign = vec_select((vec_mask)(blend > 0), vec_splat(1),
                                vec_select((vec_mask)(blend < 0), vec_splat(-1), blend));
    return c->rate * sign;
}
