#include "rule.h"

FO_RULE(adadelta, 2, 2, rho, eps)

typedef struct {
    decay rho;
    real eps, rate;
} adadelta_coefficients;

static inline adadelta_coefficients adadelta_prepare(adadelta_options o, step_info *step)
{
    return (adadelta_coefficients){decay_of(o.rho), normal_eps(o.eps), step->lr};
}

FO_INLINE vec adadelta_update(const adadelta_coefficients *c, element *e)
{
    const vec s = e->state[0] = average_in_square(c->rho, e->state[0], e->g);
    /* One root of the quotient would be faster, but the quotient can underflow. */
    const vec delta = vec_sqrt(e->state[1] + c->eps) * (e->g / vec_sqrt(s + c->eps));
    e->state[1] = average_in_square(c->rho, e->state[1], delta);
    return c->rate * delta;
}

static inline fo_idle_rule adadelta_idle(const void *coefficients)
{
    const adadelta_coefficients *c = coefficients;
    return (fo_idle_rule){.keep = {c->rho.keep, c->rho.keep, 1}};
}

static const rule_traits adadelta_traits = {.idle = adadelta_idle};
