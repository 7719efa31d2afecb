/* Sums of squares that stay right when the squares overflow or underflow. */
#ifndef FO_SQUARES_H
#define FO_SQUARES_H

#include <math.h>

#include "fastoptim.h"

/* Returns 1 if a sum of squares, taken in this arithmetic, has neither overflowed nor lost terms to
 * underflow. Otherwise the values must be summed again, each multiplied by the power of two that
 * this returns. */
static inline double fo_rescaling(double sum_squares, fo_format arithmetic)
{
    if (arithmetic == FO_FLOAT64)
        return sum_squares < 0x1p-900 ? 0x1p600 : sum_squares < 0x1p900 ? 1 : 0x1p-600;
    return sum_squares < 0x1p-70 ? 0x1p80 : sum_squares < INFINITY ? 1 : 0x1p-80;
}

/* A sum of any range is kept as three doubles, one for each result of fo_rescaling in float64. Such
 * sums can be added to each other, double by double. */
enum { FO_ORDINARY_SQUARES, FO_TINY_SQUARES, FO_HUGE_SQUARES, FO_SQUARE_SUMS };

/* Adds the squares of `x`, which has a loadable format. With `skips_infinities`, infinite values
 * count as zero, as weights that serve as a mask should. */
void fo_add_squares(double sums[FO_SQUARE_SUMS], const char *x, fo_format format, ptrdiff_t length,
                    bool skips_infinities);

double fo_root_of_squares(const double sums[FO_SQUARE_SUMS]);

#endif
