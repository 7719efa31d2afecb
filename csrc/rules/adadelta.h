#include "rule.h"

FO_RULE(adadelta, 2, 2, rho, eps)

typedef struct {
    decay rho;
    real eps, rate;
} adadelta_coefficients;

static inline adadelta_coefficients adadelta_prepare(adadelta_options o, rule_moment *now)
{
    return (adadelta_coefficients){decay_of(o.rho), normal_eps(o.eps), now->lr};
}

FO_INLINE vec adadelta_update(const adadelta_coefficients *c, vec p, vec g, vec state[])
{
    const vec s = state[0] = average_in_square(c->rho, state[0], g);
    /* One root of the quotient would be faster, but the quotient can underflow. */
    const vec delta = vec_sqrt(state[1] + c->eps) * (g / vec_sqrt(s + c->eps));
    state[1] = average_in_square(c->rho, state[1], delta);
    return p - c->rate * delta;
}
