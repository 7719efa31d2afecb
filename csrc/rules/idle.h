/* A step in which an element's gradient is zero, in a form that lets many be taken at once. */
#ifndef FO_IDLE_H
#define FO_IDLE_H

#include "fastoptim.h"

/* Each slot k is multiplied by keep[k]. The move is `rate` times the slot `momentum`, as that was
 * before the step. */
typedef struct {
    double keep[FO_MAX_ELEMENT_SLOTS];
    int momentum;
    double rate;
    /* If `divides`, the momentum is slot 0, and the move is divided by sqrt(v + eps_inside) +
     * eps_outside, where v is slot 1 after the step. With `has_peak`, slot 2 holds the largest v so
     * far, and is used in place of v. */
    bool divides, has_peak;
    double eps_inside, eps_outside;
    /* If the rule is linear, a gradient g would add gradient_gain * g to the momentum and
     * gradient_rate * g to the move. Coupled weight decay is such a gradient. */
    bool is_linear;
    double gradient_gain, gradient_rate;
} fo_idle_rule;

/* A rule that divides. Here `rate` multiplies the momentum after the step. */
static inline fo_idle_rule fo_idle_like_adam(double beta1, double beta2, double rate, double eps)
{
    return (fo_idle_rule){
        .keep = {beta1, beta2, 1}, .rate = rate * beta1, .divides = true, .eps_outside = eps};
}

#endif
