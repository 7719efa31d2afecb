#include <string.h>

#include "integers.h"
#include "kernels/kernels.h"
#include "step/squares.h"

enum { CONVERTED_LENGTH = 128 };

static double sum_finite_squares(const char *x, fo_format format, ptrdiff_t length, double factor)
{
    const fo_kernels *kernels = fo_current_kernels();
    double sum = 0, values[CONVERTED_LENGTH];
    for (ptrdiff_t at = 0; at < length; at += CONVERTED_LENGTH) {
        const ptrdiff_t count = smaller(CONVERTED_LENGTH, length - at);
        memset(values, 0, sizeof values);
        kernels->float64.product->add((char *)values, x + at * fo_format_size(format), format,
                                      count);
        for (ptrdiff_t i = 0; i < count; i++)
            values[i] = fabs(values[i]) == INFINITY ? 0 : values[i];
        sum += kernels->sum_squares((const char *)values, FO_FLOAT64, count, factor);
    }
    return sum;
}

void fo_add_squares(double sums[FO_SQUARE_SUMS], const char *x, fo_format format, ptrdiff_t length,
                    bool skips_infinities)
{
    fo_sum_squares_kernel *sum_squares = fo_current_kernels()->sum_squares;
    double sum = sum_squares(x, format, length, 1);
    if (skips_infinities && isinf(sum)) {
        sum_squares = sum_finite_squares;
        sum = sum_squares(x, format, length, 1);
    }
    /* The square of a narrower number is always within a double's range. */
    const double factor = format == FO_FLOAT64 ? fo_rescaling(sum, FO_FLOAT64) : 1;
    if (factor == 1)
        sums[FO_ORDINARY_SQUARES] += sum;
    else
        sums[factor > 1 ? FO_TINY_SQUARES : FO_HUGE_SQUARES] +=
            sum_squares(x, format, length, factor);
}

double fo_root_of_squares(const double sums[FO_SQUARE_SUMS])
{
    const double up = fo_rescaling(0, FO_FLOAT64), down = fo_rescaling(INFINITY, FO_FLOAT64);
    const double ordinary = sums[FO_ORDINARY_SQUARES], tiny = sums[FO_TINY_SQUARES];
    if (sums[FO_HUGE_SQUARES])
        return sqrt(sums[FO_HUGE_SQUARES] + ordinary * down * down) / down;
    return ordinary ? sqrt(ordinary + tiny / up / up) : sqrt(tiny) / up;
}
