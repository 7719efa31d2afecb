#include <math.h>

#include "simd.h"
#include "training/kernels.h"

#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

/* The long chains of several vectors are interleaved, so that none waits for its last result. */
enum { GROUP = 4 };

typedef vec_f32 __attribute__((may_alias, aligned(4))) unaligned_f32;
typedef vec __attribute__((may_alias, aligned(8))) unaligned_f64;

/* Floats or doubles. All `length` may be touched, so most rows need no special code for their end:
 * a vector may reach into the next row, which is written later. */
typedef struct {
    char *data;
    ptrdiff_t length;
    bool single;
} span;

FO_INLINE span span_of(const char *data, bool single, ptrdiff_t first, ptrdiff_t end)
{
    return (span){(char *)data + first * (single ? 4 : 8), end - first, single};
}

/* These two take a vector that lies within the span. */
FO_INLINE vec load(span x, ptrdiff_t i)
{
    if (x.single)
        return vec_from_f32(*(const unaligned_f32 *)((float *)x.data + i));
    return *(const unaligned_f64 *)((double *)x.data + i);
}

FO_INLINE void store(span x, ptrdiff_t i, vec value)
{
    if (x.single)
        *(unaligned_f32 *)((float *)x.data + i) = __builtin_convertvector(value, vec_f32);
    else
        *(unaligned_f64 *)((double *)x.data + i) = value;
}

/* These two take one that may reach past its end. */
FO_INLINE vec load_some(span x, ptrdiff_t i)
{
    if (i + LANES <= x.length)
        return load(x, i);
    const int size = x.single ? 4 : 8;
    vec_tail tail;
    tail_read(&tail, x.data + i * size, (x.length - i) * size);
    return load((span){tail.bytes, LANES, x.single}, 0);
}

FO_INLINE void store_some(span x, ptrdiff_t i, vec value)
{
    const int size = x.single ? 4 : 8;
    vec_tail tail;
    if (i + LANES <= x.length) {
        store(x, i, value);
    } else {
        store((span){tail.bytes, LANES, x.single}, 0, value);
        tail_write(&tail, x.data + i * size, (x.length - i) * size);
    }
}

FO_INLINE double element(span x, ptrdiff_t i)
{
    return x.single ? ((float *)x.data)[i] : ((double *)x.data)[i];
}

FO_INLINE vec lane_numbers(void)
{
    static const double numbers[] = {0, 1, 2, 3, 4, 5, 6, 7};
    vec lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    return lanes;
}

/* Elements from `i` on of a row of `count`, and `padding` after its end. */
FO_INLINE vec load_row(span x, ptrdiff_t i, ptrdiff_t count, double padding)
{
    if (i + LANES <= count)
        return load(x, i);
    const vec_mask inside = (vec_mask)(lane_numbers() < (double)(count - i));
    return vec_select(inside, load_some(x, i), vec_splat(padding));
}

FO_INLINE double lane_sum(vec x)
{
    typedef double pair __attribute__((vector_size(16)));
    pair pairs[4] = {0};
    memcpy(pairs, &x, sizeof x);
    const pair front = LANES > 2 ? pairs[0] + pairs[1] : pairs[0];
    const pair sum = LANES > 4 ? front + (pairs[2] + pairs[3]) : front;
    return sum[0] + sum[1];
}

/* It may pass over a NaN. */
FO_INLINE double largest(span x, ptrdiff_t count)
{
    vec most = vec_splat(-INFINITY);
    ptrdiff_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
        const vec front = vec_max(load(x, i), load(x, i + LANES));
        const vec back = vec_max(load(x, i + 2 * LANES), load(x, i + 3 * LANES));
        most = vec_max(vec_max(front, back), most);
    }
    for (; i < count; i += LANES)
        most = vec_max(load_row(x, i, count, -INFINITY), most);
    double top = most[0];
    for (int lane = 1; lane < LANES; lane++)
        top = most[lane] > top ? most[lane] : top;
    return top;
}

/* Replaces each x <= 0 by e^x, found as 2^k e^r with r within ln(2)/2 of 0. The polynomials are 1 +
 * r times the Chebyshev interpolant of (e^r - 1)/r, and are good to 1/500 of a last bit. */
FO_INLINE void exponentiate(vec x[], int count, bool single)
{
    static const double coarse[] = {1.9899285575896282e-4,
                                    1.3941118895837e-3,
                                    8.33329846980059e-3,
                                    0.04166635277111221,
                                    0.16666666719028936,
                                    0.5000000047146057,
                                    1,
                                    1};
    static const double fine[] = {2.0918137737642736e-09,
                                  2.5110049204818658e-08,
                                  2.75572632790885e-07,
                                  2.755724088722987e-06,
                                  2.4801587336442236e-05,
                                  1.9841269890076403e-4,
                                  1.3888888888879073e-3,
                                  8.333333333319589e-3,
                                  0.04166666666666668,
                                  0.1666666666666668,
                                  0.5,
                                  1,
                                  1};
    const double *terms = single ? coarse : fine;
    typedef LANES_OF(uint64_t) vec_u64;
    /* Adding this rounds to a whole k, and leaves the biased exponent of 2^k in the low bits. */
    const vec shift = vec_splat(0x1.8p52 + 1023);
    vec biased[GROUP], r[GROUP];
    UNROLLED (v, count) {
        r[v] = vec_max(vec_splat(-709.1), x[v]); /* There that exponent is 0, and so is e^x. */
        biased[v] = multiply_add(r[v], vec_splat(0x1.71547652b82fep0), shift);
        /* For float64, ln 2 is split so that the product with its first part is exact. */
        const vec k = biased[v] - shift;
        r[v] = multiply_add(k, vec_splat(single ? -0x1.62e42fefa39efp-1 : -0x1.62e42feep-1), r[v]);
        if (!single)
            r[v] = multiply_add(k, vec_splat(-0x1.a39ef35793c76p-33), r[v]);
        x[v] = vec_splat(terms[0]);
    }
    const int degree = single ? 7 : 12;
    UNROLLED (n, degree)
        UNROLLED (v, count)
            x[v] = multiply_add(x[v], r[v], vec_splat(terms[n + 1]));
    UNROLLED (v, count)
        x[v] *= (vec)((vec_u64)biased[v] << 52);
}

/* Writes e^(logit - top) for each class, and returns the sum of all but one. Kept apart, a likely
 * class cannot swallow a tiny loss. */
FO_INLINE double exponentials(vec *out, span logits, ptrdiff_t count, double top, ptrdiff_t apart,
                              const char *gradient)
{
    const int size = logits.single ? 4 : 8, width = GROUP * LANES;
    vec sum = {0}, lost = {0}, e[GROUP];
    for (ptrdiff_t i = 0; i < count;) {
        if (i + width > count || (i <= apart && apart < i + width)) {
            e[0] = load_row(logits, i, count, -INFINITY) - top;
            exponentiate(e, 1, logits.single);
            *out++ = e[0];
            sum += (vec)((vec_mask)e[0] & (vec_mask)(lane_numbers() != (double)(apart - i)));
            i += LANES;
            continue;
        }
        /* The other two loops would wait for memory, and this one has time to fetch it. */
        UNROLLED (line, (width * size + CACHE_LINE - 1) / CACHE_LINE) {
            prefetch(logits.data, (count + i) * size + line * CACHE_LINE);
            prefetch(gradient, i * size + line * CACHE_LINE);
        }
        UNROLLED (v, GROUP)
            e[v] = load(logits, i + v * LANES) - top;
        exponentiate(e, GROUP, logits.single);
        UNROLLED (v, GROUP)
            *out++ = e[v];
        const vec part = (e[0] + e[1]) + (e[2] + e[3]), next = sum + part;
        if (!logits.single) /* A long row's roundings would add up. */
            lost += part - (next - sum);
        sum = next;
        i += width;
    }
    return lane_sum(sum + lost);
}

/* What the loss needs to know of a row of probabilities. */
typedef struct {
    double sum, gap; /* `gap` is the sum of probability*(top - logit) */
    ptrdiff_t main;  /* a class with over 3/4 of the probability, or else 0 */
    bool valid;
} target_summary;

FO_INLINE target_summary summarize(span targets, span logits, ptrdiff_t count, double top)
{
    vec sum = {0}, gap = {0}, main = {0}, classes = lane_numbers();
    vec_mask negative = {0};
    for (ptrdiff_t i = 0; i < count; i += LANES, classes += LANES) {
        const vec p = load_row(targets, i, count, 0);
        sum += p;
        gap += (vec)((vec_mask)(p * (top - load_row(logits, i, count, 0))) & (vec_mask)(p > 0));
        main += (vec)((vec_mask)classes & (vec_mask)(p > 0.75));
        negative |= (vec_mask)(p < 0);
    }
    const double total = lane_sum(sum);
    /* Loose enough for probabilities that were rounded to 16 bits. */
    const bool valid = !vec_any(negative) && fabs(total - 1) <= 0x1p-7;
    return (target_summary){total, lane_sum(gap), valid ? lane_sum(main) : 0, valid};
}

FO_INLINE bool rows_of(const fo_loss_batch b, ptrdiff_t first, ptrdiff_t end, double share,
                       double *losses, char *scratch, bool single, bool soft)
{
    const ptrdiff_t count = b.classes;
    for (ptrdiff_t row = first; row < end; row++) {
        const span logits = span_of(b.logits, single, row * count, end * count);
        const span gradient = span_of(b.gradient, single, row * count, end * count);
        if (!soft && b.ignored_label && b.labels[row] == *b.ignored_label) {
            memset(gradient.data, 0, count * (single ? 4 : 8));
            losses[row] = 0;
            continue;
        }
        const double top = largest(logits, count);
        span targets = {0};
        target_summary t;
        if (soft) {
            const bool narrow = b.probability_format == FO_FLOAT32;
            targets = span_of(b.probabilities, narrow, row * count, end * count);
            t = summarize(targets, logits, count, top);
        } else {
            const int64_t label = b.labels[row];
            t = (target_summary){1, 0, label, 0 <= label && label < count};
            t.gap = t.valid ? top - element(logits, label) : 0;
        }
        if (!t.valid)
            return false;

        const vec *e = (vec *)scratch;
        const double rest = exponentials((vec *)scratch, logits, count, top, t.main, gradient.data);
        const double own = ((double *)scratch)[t.main], scale = share / (rest + own);
        const double target_scale = share / t.sum;
        ptrdiff_t i = 0;
        for (; i + LANES <= count; i += LANES, e++)
            store(gradient, i, soft ? *e * scale - load(targets, i) * target_scale : *e * scale);
        if (i < count)
            store_some(gradient, i,
                       *e * scale - (soft ? load_some(targets, i) * target_scale : (vec){0}));
        const double p = soft ? element(targets, t.main) : 1;
        if (p > 0.75) {
            const double g = (t.sum - p) * target_scale - rest * scale;
            if (single)
                ((float *)gradient.data)[t.main] = g;
            else
                ((double *)gradient.data)[t.main] = g;
        }
        losses[row] = t.gap * target_scale + log1p(rest + (own - 1)) * share;
    }
    return true;
}

static bool loss_rows(const fo_loss_batch *b, ptrdiff_t first, ptrdiff_t end, double share,
                      double *losses, char *scratch)
{
    const bool single = b->format == FO_FLOAT32;
    if (b->labels)
        return single ? rows_of(*b, first, end, share, losses, scratch, true, false)
                      : rows_of(*b, first, end, share, losses, scratch, false, false);
    return single ? rows_of(*b, first, end, share, losses, scratch, true, true)
                  : rows_of(*b, first, end, share, losses, scratch, false, true);
}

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
    for (; i + LANES <= means.length; i += LANES) {
        const vec mean = load(means, i), x = load(values, i);
        /* A float32 is too small to make the difference overflow. */
        store(means, i,
              values.single && gain < 1 ? mean + gain * (x - mean) : moved(mean, x, gain));
    }
    if (i < means.length)
        store_some(means, i, moved(load_some(means, i), load_some(values, i), gain));
}

static void move_mean(double *mean, const char *x, fo_format format, ptrdiff_t length, double gain)
{
    const span means = span_of((char *)mean, false, 0, length);
    if (format == FO_FLOAT32)
        move_span(means, span_of(x, true, 0, length), gain);
    else
        move_span(means, span_of(x, false, 0, length), gain);
}

const fo_training_kernels FO_FOR_ISA(fo_training_kernels) = {loss_rows, move_mean};
