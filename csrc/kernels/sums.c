/* Sums in double, compiled once per instruction set. */
#include "kernels/formats.h"
#include "kernels/kernels.h"

/* Every instruction set keeps the same number of partial sums, so all round alike. */
enum { PARTIALS = 16, VECTORS = PARTIALS / LANES };

typedef struct {
    vec sums[VECTORS], peak[VECTORS];
} partials;

FO_INLINE void add_squares(partials *into, const char *x, ptrdiff_t at, fo_format format,
                           double factor)
{
#pragma GCC unroll 8
    for (int k = 0; k < VECTORS; k++) {
        const vec value = vec_load(x, at + k * LANES, format) * factor, square = value * value;
        into->sums[k] += square;
        into->peak[k % 2] = vec_max(into->peak[k % 2], square);
    }
}

FO_INLINE fo_squares sum_squares(const char *x, fo_format format, ptrdiff_t count, double factor)
{
    const int size = fo_format_size(format);
    partials all = {0};
    ptrdiff_t at = 0;
    for (; at + PARTIALS <= count; at += PARTIALS)
        add_squares(&all, x, at, format, factor);
    if (at < count) {
        char padded[PARTIALS * sizeof(double)] = {0};
        memcpy(padded, x + at * size, (count - at) * size);
        add_squares(&all, padded, 0, format, factor);
    }

    fo_squares result = {0};
    const vec peak = vec_max(all.peak[0], all.peak[1]);
#pragma GCC unroll 8
    for (int k = 0; k < VECTORS; k++)
        for (int lane = 0; lane < LANES; lane++)
            result.sum += all.sums[k][lane];
    for (int lane = 0; lane < LANES; lane++)
        result.peak = peak[lane] > result.peak ? peak[lane] : result.peak;
    return result;
}

fo_squares FO_FOR_ISA(fo_sum_squares)(const char *x, fo_format format, ptrdiff_t count,
                                      double factor)
{
    if (format == FO_FLOAT32 && factor == 1)
        return sum_squares(x, FO_FLOAT32, count, 1);
    return sum_squares(x, format, count, factor);
}

FO_INLINE void add_row(double *sums, const char *x, fo_format format, ptrdiff_t count, bool first)
{
    const int size = fo_format_size(format);
    ptrdiff_t at = 0;
    for (; at + LANES <= count; at += LANES) {
        vec value = vec_load(x, at, format);
        if (!first)
            value += vec_load((const char *)sums, at, FO_FLOAT64);
        memcpy(sums + at, &value, sizeof value);
    }
    if (at < count) {
        vec_tail tail;
        tail_read(&tail, x + at * size, (count - at) * size);
        const vec value = vec_load(tail.bytes, 0, format);
        for (int lane = 0; at + lane < count; lane++)
            sums[at + lane] = first ? value[lane] : sums[at + lane] + value[lane];
    }
}

void FO_FOR_ISA(fo_add_row)(double *sums, const char *x, fo_format format, ptrdiff_t count,
                            bool first)
{
    if (format == FO_FLOAT32)
        add_row(sums, x, FO_FLOAT32, count, first);
    else
        add_row(sums, x, format, count, first);
}
