/* The loop that moves a running mean, compiled for each instruction set. */
#include "training/kernels.h"
#include "training/span.h"

FO_INLINE vec moved(vec mean, vec x, double gain)
{
    const vec result = gain == 1 ? x : mean + gain * (x - mean);
    if (!vec_any(~vec_is_finite(result)))
        return result;
    /* The difference overflows only between opposite signs, where this form cannot. */
    return vec_select(vec_is_finite(result), result, (1 - gain) * mean + gain * x);
}

FO_INLINE void move_span(span means, span values, double gain)
{
    ptrdiff_t i = 0;
#pragma GCC unroll 4
    for (; i + LANES <= means.length; i += LANES) {
        const vec mean = load(means, i), x = load(values, i);
        /* A float32 is too small to make the difference overflow. Adding by way of a product with 1
         * gives the same bits, and spares the adders, which the conversion needs too. */
        store(means, i,
              values.single && gain < 1 ? multiply_add(gain * (x - mean), vec_splat(1), mean)
                                        : moved(mean, x, gain));
    }
    if (i < means.length)
        store_some(means, i, moved(load_some(means, i), load_some(values, i), gain));
}

void FO_FOR_ISA(fo_move_mean)(double *mean, const char *x, fo_format format, ptrdiff_t length,
                              double gain)
{
    const span means = span_of((char *)mean, false, 0, length);
    if (format == FO_FLOAT32)
        move_span(means, span_of(x, true, 0, length), gain);
    else
        move_span(means, span_of(x, false, 0, length), gain);
}
