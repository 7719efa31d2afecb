/* What a rule is written with. A rule `x` defines:
 *
 *   FO_RULE(x, usual, most, options...)  its usual and largest number of per-element slots, and its
 *                                        hyperparameters
 *   x_coefficients                       what its update needs
 *   x_prepare(options, step)             the coefficients of one step, worked out in double
 *   x_update(c, e)                       advances e->state, and returns the move: what is
 *                                        subtracted from the weight
 *   x_traits                             optional: see rule_traits
 *
 * Per-element slots come first. One that the caller left out reads as zero and is not stored. */
#ifndef FO_RULE_H
#define FO_RULE_H

#include <math.h>

#include "fastoptim.h"
#include "idle.h"
#include "powers.h"
#include "simd.h"

/* What only some rules have. FO_RULE declares `x_traits`, which is all zeros unless the rule's file
 * goes on to define it. */
typedef struct {
    bool averages; /* it keeps an average of the weights, and so moves every row at every step */
    /* Given a step's coefficients, describes that step for a zero gradient. Without this, the rows
     * of a table cannot wait. */
    fo_idle_rule (*idle)(const void *coefficients);
} rule_traits;

#define FO_RULE(name, usual, most, ...)                                                            \
    enum { name##_usual_slots = usual, name##_slots = most };                                      \
    typedef struct {                                                                               \
        double __VA_ARGS__;                                                                        \
    } name##_options;                                                                              \
    _Static_assert(sizeof(name##_options) <= FO_MAX_OPTIONS * sizeof(double), "too many options"); \
    _Static_assert(most <= FO_MAX_ELEMENT_SLOTS, "too many slots");                                \
    static const char name##_option_names[] = #__VA_ARGS__;                                        \
    static const rule_traits name##_traits;

typedef struct {
    double lr;
    double weight_decay;  /* A rule that decays the weights itself sets this to 0. */
    double low, high;     /* the bounds, which the loop applies to the weights */
    int64_t t;            /* the number of this update, from 1 */
    double state_spacing; /* the relative spacing of narrow state; 0 at full precision */
    fo_format weight_format;
    /* The per-tensor slots, by slot number, for the rule to advance. An absent one is NaN. */
    double *scalars;
    /* With momentum that is not normalized, one large gradient goes on moving the weights in later
     * steps. Such a rule sets this to their total move divided by the first move, for the check for
     * overflow. */
    double inertia;
} step_info;

/* One vector of weights, with their gradient and state. */
typedef struct {
    vec p, g, state[FO_MAX_ELEMENT_SLOTS];
} element;

/* An exponential average: keep * old + gain * new. */
typedef struct {
    real keep, gain;
} decay;

static inline decay decay_of(double beta) { return (decay){beta, 1 - beta}; }

FO_INLINE vec average_in(decay d, vec old, vec x) { return d.keep * old + d.gain * x; }

FO_INLINE vec average_in_square(decay d, vec old, vec x) { return d.keep * old + d.gain * x * x; }

/* A subnormal epsilon would be read as zero, and let 0 / 0 through. */
static inline real normal_eps(double eps) { return eps < REAL_MIN ? REAL_MIN : eps; }

/* A square below REAL_MIN is flushed to zero, though its gradient is not. An epsilon that is added
 * to the root is at least sqrt(REAL_MIN), so that such a gradient makes no huge move. */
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
