/* Changes that may be smaller than half a unit in the last place (ULP) of the value that they join.
 * Rounding to nearest would drop them at every step. With a dither that is uniform over one ULP
 * they arrive on average, and a value that has no change still stays as it is. */
#ifndef FO_DITHER_H
#define FO_DITHER_H

#include <math.h>

#include "simd.h"

/* Step t's dither, in units of a value's leading power of two. Multiples of the golden ratio fill
 * the interval evenly. It is 0 at t = 1, so a caller that keeps no count gets no dither. */
static inline real dither_at(int64_t t)
{
    const int32_t phase = (int32_t)((uint32_t)(t - 1) * 0x9e3779b9u);
    return phase * 0x1p-32 * REAL_EPSILON;
}

FO_INLINE vec leading_power_of_two(vec x)
{
    return (vec)((vec_mask)x & (vec_mask)vec_splat(INFINITY));
}

/* A factor that takes a share of some value. Its dither is 0 unless the share is small. */
typedef struct {
    real share, dither;
} fraction;

static inline fraction average_gain(double share, int64_t t)
{
    return (fraction){share, share < 0.25 ? dither_at(t) : 0};
}

/* Equal infinities do not move, so that a weight used as a mask is its own average. */
FO_INLINE vec move_towards(vec mean, vec p, fraction gain)
{
    const vec move = gain.share * (p - mean) + gain.dither * leading_power_of_two(mean);
    return mean + (vec)((vec_mask)move & (vec_mask)(p != mean));
}

static inline fraction decay_rate(double share, int64_t t)
{
    return (fraction){share, share < 0x1p-18 ? dither_at(t) : 0};
}

/* What decoupled decay takes from a weight. An infinite one stays infinite. */
FO_INLINE vec decay_of_weight(vec p, fraction rate)
{
    const vec decay = rate.share * p + rate.dither * leading_power_of_two(p);
    return (vec)((vec_mask)decay & vec_is_finite(p));
}

/* Leads to the same weight as decay_of_weight with a dither of 0, in fewer operations. */
FO_INLINE vec undithered_decay(vec p, real share)
{
    return share * vec_min(vec_splat(REAL_MAX), vec_max(vec_splat(-REAL_MAX), p));
}

#endif
