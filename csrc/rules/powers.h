/* Powers of a decay rate. Plain arithmetic gives the same bits everywhere, which libm does not,
 * and working on 1 - x loses no digits for a rate near 1. */
#ifndef FO_POWERS_H
#define FO_POWERS_H

#include <stdint.h>

static inline double one_minus_power(double beta, int64_t t)
{
    double result = 0;
    for (double gap = 1 - beta; t > 0; t >>= 1, gap *= 2 - gap)
        if (t & 1)
            result += gap * (1 - result);
    return result;
}

/* 1 - e^-x for x >= 0: a series at x / 2^20, then twenty squarings. */
static inline double one_minus_exp(double x)
{
    if (x > 40)
        return 1;
    x *= 0x1p-20;
    double gap = x * (1 - x / 2 * (1 - x / 3 * (1 - x / 4)));
    for (int i = 0; i < 20; i++)
        gap *= 2 - gap;
    return gap;
}

#endif
