/* The exponentially weighted average of a series, and of a stream. */
#include <float.h>
#include <math.h>

#include "threads/tasks.h"
#include "training/kernels.h"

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

/* `means` and `weights` have room for `inner` values. */
static inline void average_rows(double *x, ptrdiff_t length, ptrdiff_t inner, double beta,
                                bool bias_correction, double *means, double *weights)
{
    for (ptrdiff_t i = 0; i < inner; i++)
        means[i] = NAN, weights[i] = 0;
    double bias = 0; /* 1 - beta^t */
    for (ptrdiff_t t = 0; t < length; t++, x += inner) {
        bias = bias_correction ? 1 : beta * bias + (1 - beta);
        for (ptrdiff_t i = 0; i < inner; i++) {
            means[i] = fold_in(means[i], &weights[i], x[i], beta);
            x[i] = bias * means[i];
        }
    }
}

void fo_ewma(double *series, ptrdiff_t outer, ptrdiff_t length, ptrdiff_t inner, double beta,
             bool bias_correction, double *scratch)
{
    for (ptrdiff_t k = 0; k < outer; k++, series += length * inner) {
        double mean, weight; /* Those of a lone series stay in registers. */
        if (inner == 1)
            average_rows(series, length, 1, beta, bias_correction, &mean, &weight);
        else
            average_rows(series, length, inner, beta, bias_correction, scratch, scratch + inner);
    }
}

bool fo_all_finite(const char *x, fo_format format, ptrdiff_t length)
{
    return fo_current_kernels()->all_below(x, format, length, FO_ANY_FINITE);
}

enum { TASK_LENGTH = 32768 };

typedef struct {
    double *mean;
    const char *x;
    fo_format format;
    double gain;
} job;

static void move_part(void *context, ptrdiff_t begin, ptrdiff_t count)
{
    const job *j = context;
    FO_CURRENT(fo_move_mean)(j->mean + begin, j->x + begin * fo_format_size(j->format), j->format,
                             count, j->gain);
}

void fo_move_mean(double *mean, const char *x, fo_format format, ptrdiff_t length, double gain)
{
    fo_run_range_on_pool(length, TASK_LENGTH, move_part, &(job){mean, x, format, gain});
}
