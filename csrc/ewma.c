/* The exponentially weighted average of a series. */
#include <float.h>
#include <math.h>

#include "fastoptim.h"

/* Returns the mean with x included. *weight is the total weight of the values so far, and is
 * updated. */
static inline double fold_in(double mean, double *weight, double x, double beta)
{
    const double past = *weight * beta;
    if (isnan(x)) {
        *weight = past;
        return mean;
    }
    *weight = past + 1;
    const double gain = 1 / *weight;
    const double next = past == 0 ? x : past * gain * mean + gain * x;
    return fabs(next) < DBL_MIN ? 0 : next; /* A subnormal would stick, and be slow. */
}

void fo_ewma(double *series, ptrdiff_t outer, ptrdiff_t length, ptrdiff_t inner, double beta,
             bool bias_correction, double *weights)
{
    for (ptrdiff_t k = 0; k < outer; k++) {
        double *const x = series + k * length * inner;
        for (ptrdiff_t i = 0; i < inner; i++)
            weights[i] = 0;
        for (ptrdiff_t t = 0; t < length; t++)
            for (ptrdiff_t i = 0; i < inner; i++)
                x[t * inner + i] =
                    fold_in(t ? x[(t - 1) * inner + i] : NAN, &weights[i], x[t * inner + i], beta);

        double bias = 0; /* 1 - beta^t */
        for (ptrdiff_t t = 0; t < length && !bias_correction; t++) {
            bias = beta * bias + (1 - beta);
            for (ptrdiff_t i = 0; i < inner; i++)
                x[t * inner + i] *= bias;
        }
    }
}
