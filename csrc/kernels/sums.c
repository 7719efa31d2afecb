/* Sums in double, compiled once per instruction set. */
#include "kernels/kernels.h"
#include "kernels/storage.h"

/* Twice the usual number of partial sums, so that an addition need not wait for the one before. */
enum { PARTIALS = 2 * FO_PARTIALS, VECTORS = PARTIALS / LANES };

FO_INLINE void add_squares(vec sums[VECTORS], const char *x, ptrdiff_t at, fo_format format,
                           double factor)
{
#pragma GCC unroll 16
    for (int k = 0; k < VECTORS; k++) {
        const vec value = vec_load(x, at + k * LANES, format) * factor;
        /* The square of a float32 is exact in double, so fusing changes no bit. */
        sums[k] = format == FO_FLOAT32 && factor == 1 ? multiply_add(value, value, sums[k])
                                                      : sums[k] + value * value;
    }
}

FO_INLINE double sum_squares(const char *x, fo_format format, ptrdiff_t length, double factor)
{
    const int size = fo_format_size(format);
    vec sums[VECTORS] = {0};
    ptrdiff_t at = 0;
    for (; at + PARTIALS <= length; at += PARTIALS) {
        for (int line = 0; line < PARTIALS * size; line += CACHE_LINE)
            prefetch(x, at * size + line + STREAM_AHEAD);
        add_squares(sums, x, at, format, factor);
    }
    if (at < length) {
        char padded[PARTIALS * sizeof(double)] = {0};
        memcpy(padded, x + at * size, (length - at) * size);
        add_squares(sums, padded, 0, format, factor);
    }

    double sum = 0;
#pragma GCC unroll 8
    for (int k = 0; k < VECTORS / 2; k++) {
        const vec pairs = sums[k] + sums[k + VECTORS / 2];
        for (int lane = 0; lane < LANES; lane++)
            sum += pairs[lane];
    }
    return sum;
}

double FO_FOR_ISA(fo_sum_squares)(const char *x, fo_format format, ptrdiff_t length, double factor)
{
    if (format == FO_FLOAT32 && factor == 1)
        return sum_squares(x, FO_FLOAT32, length, 1);
    return sum_squares(x, format, length, factor);
}
