/* Powers of a decay rate. Plain arithmetic gives the same bits everywhere, which libm does not,
 * and working on 1 - x loses no digits for a rate near 1. */
#ifndef FO_POWERS_H
#define FO_POWERS_H

#include <math.h>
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

/* x^y for x >= 0, from series for the logarithm and the exponential. */
static inline double power(double x, double y)
{
    if (y == 0 || x == 1 || x == 0)
        return y == 0 || x == 1 ? 1 : y > 0 ? 0 : INFINITY;
    const double log_2 = 0.6931471805599453;
    int exponent;
    const double mantissa = 2 * frexp(x, &exponent), ratio = (mantissa - 1) / (mantissa + 1);
    double series = 0;
    for (int k = 35; k > 0; k -= 2)
        series = series * ratio * ratio + 1.0 / k;
    const double log2_result = y * (exponent - 1 + 2 * ratio * series / log_2);
    const double whole = fmax(-2000, fmin(2000, floor(log2_result + 0.5)));
    const double rest = fmax(-1, fmin(1, log2_result - whole)) * log_2;
    double result = 1;
    for (int k = 14; k > 0; k--)
        result = 1 + result * (rest / k);
    return ldexp(result, (int)whole);
}

#endif
