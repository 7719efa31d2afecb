/* What a rule is written with. A rule `x` defines:
 *
 *   FO_RULE(x, usual, most, options...)  its usual and largest number of state slots, and its
 *                                        hyperparameters
 *   x_coefficients                       what its update needs
 *   x_prepare(options, moment)           the coefficients of one step, worked out in double
 *   x_update(c, p, g, state)             the new weight; it also advances the state
 *
 * A slot that the caller left out reads as zero and is not stored. */
#ifndef FO_RULE_H
#define FO_RULE_H

#include <math.h>

#include "decay.h"
#include "kernels/simd.h"

#define FO_RULE(name, usual, most, ...)                                                            \
    enum { name##_usual_slots = usual, name##_slots = most };                                      \
    typedef struct {                                                                               \
        double __VA_ARGS__;                                                                        \
    } name##_options;                                                                              \
    static inline const char *name##_option_names(void) { return #__VA_ARGS__; }

typedef struct {
    double lr;
    int64_t t;      /* the number of this update, from 1 */
    double running; /* a scalar that the rule may carry between steps; NaN when it is not known */
    bool narrow_state;
} rule_moment;

/* An exponential average: keep * old + gain * new. */
typedef struct {
    real keep, gain;
} decay;

static inline decay decay_of(double beta) { return (decay){beta, 1 - beta}; }

FO_INLINE vec average_in(decay d, vec old, vec x) { return d.keep * old + d.gain * x; }

FO_INLINE vec average_in_square(decay d, vec old, vec x) { return d.keep * old + d.gain * x * x; }

/* A subnormal epsilon would be read as zero, and let 0 / 0 through. */
static inline real normal_eps(double eps) { return eps < REAL_MIN ? REAL_MIN : eps; }

/* An epsilon beside a root also stands in for the roots of the squares that were flushed. */
static inline real root_eps(double eps) { return eps < sqrt(REAL_MIN) ? sqrt(REAL_MIN) : eps; }

enum { EPS_OUTSIDE, EPS_INSIDE, EPS_UNCORRECTED };

typedef struct {
    real inside, outside;
} epsilon;

static inline epsilon epsilon_of(double eps, double mode)
{
    return mode == EPS_INSIDE ? (epsilon){.inside = normal_eps(eps)}
                              : (epsilon){.outside = root_eps(eps)};
}

FO_INLINE vec guarded_root(epsilon eps, vec x) { return vec_sqrt(x + eps.inside) + eps.outside; }

#endif
