/* The loops of the softmax loss, compiled for each instruction set. */
#include <math.h>

#include "integers.h"
#include "training/kernels.h"
#include "training/span.h"

#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

/* The long chains of several vectors are interleaved, so that none waits for its last result. */
enum { GROUP = 8 };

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

/* The larger of each pair of doubles, or of floats, of which a `vec` holds twice as many. */
FO_INLINE vec lane_max(vec a, vec b, bool single)
{
    typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
    if (!single)
        return vec_max(a, b);
#if VECTOR_BYTES == 64
    return (vec)_mm512_max_ps((floats)a, (floats)b);
#elif VECTOR_BYTES == 32
    return (vec)_mm256_max_ps((floats)a, (floats)b);
#else
    return vec_select((vec_mask)((floats)a > (floats)b), a, b);
#endif
}

/* It may pass over a NaN. */
FO_INLINE double largest(span x, ptrdiff_t count)
{
    const int width = x.single ? 8 * LANES : 4 * LANES;
    vec most = vec_splat(-INFINITY);
    ptrdiff_t i = 0;
    if (count >= width) {
        const unaligned_f64 *next = (const unaligned_f64 *)x.data;
        vec found[4] = {next[0], next[1], next[2], next[3]};
        for (i = width, next += 4; i + width <= count; i += width, next += 4)
            UNROLLED (v, 4)
                found[v] = lane_max(next[v], found[v], x.single);
        UNROLLED (v, width / LANES)
            most = vec_max(load((span){(char *)found, width, x.single}, v * LANES), most);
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
    /* Adding this rounds to a whole k, and leaves it in the low bits. For float32 they are then
     * added to the polynomial's exponent. For float64 they are biased, and become that of 2^k. */
    const vec shift = vec_splat(0x1.8p52 + (single ? 0 : 1023));
    vec biased[GROUP], r[GROUP];
    UNROLLED (v, count) {
        r[v] = vec_max(vec_splat(single ? -700 : -709.1), x[v]); /* There the result is 0. */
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
    UNROLLED (v, count) {
        const vec_u64 exponent = (vec_u64)biased[v] << 52;
        x[v] = single ? (vec)((vec_u64)x[v] + exponent) : x[v] * (vec)exponent;
    }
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
        const vec part = ((e[0] + e[1]) + (e[2] + e[3])) + ((e[4] + e[5]) + (e[6] + e[7]));
        const vec next = sum + part;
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

/* A row takes three passes, and each needs what the one before found. */
typedef enum { FIND_TOP, EXPONENTIATE, WRITE_GRADIENT } pass;

typedef struct {
    span logits, targets, gradient;
    double *e; /* e^(logit - top) */
    ptrdiff_t main;
    double top, scale, target_scale;
} softmax_row;

/* Takes `count` classes from `first` on. Returns their top, or the sum of their exponentials. */
FO_INLINE double pass_over(pass p, softmax_row r, ptrdiff_t first, ptrdiff_t count, bool single,
                           bool soft)
{
    const span logits = span_of(r.logits.data, single, first, r.logits.length);
    const span gradient = span_of(r.gradient.data, single, first, r.gradient.length);
    vec *e = (vec *)(r.e + first);
    if (p == FIND_TOP)
        return largest(logits, count);
    if (p == EXPONENTIATE)
        return exponentials(e, logits, count, r.top, r.main - first, gradient.data);
    ptrdiff_t i = 0;
#pragma GCC unroll 4
    for (; i + LANES <= count; i += LANES, e++)
        store(gradient, i,
              *e * r.scale - (soft ? load(r.targets, first + i) * r.target_scale : (vec){0}));
    if (i < count)
        store_some(gradient, i,
                   *e * r.scale -
                       (soft ? load_some(r.targets, first + i) * r.target_scale : (vec){0}));
    return 0;
}

/* Threads share a long row in pieces. These depend only on its length, so the sum does too. */
enum { MOST_PIECES = 32, PIECE_UNIT = 4096 };

typedef struct {
    pass pass;
    softmax_row row;
    ptrdiff_t piece_length;
    double found[MOST_PIECES];
} shared_pass;

static void pass_over_piece(void *context, ptrdiff_t first, ptrdiff_t count)
{
    shared_pass *s = context;
    const bool soft = s->row.targets.data;
    s->found[first / s->piece_length] = s->row.logits.single
                                            ? pass_over(s->pass, s->row, first, count, true, soft)
                                            : pass_over(s->pass, s->row, first, count, false, soft);
}

static double share_pass(pass p, softmax_row r, ptrdiff_t count, const fo_threads *threads)
{
    shared_pass s = {p, r, round_up(divide_up(count, MOST_PIECES), PIECE_UNIT), {0}};
    fo_run_range(threads, count, s.piece_length, pass_over_piece, &s);
    const ptrdiff_t pieces = divide_up(count, s.piece_length);
    for (int gap = 1; gap < pieces; gap *= 2)
        for (int i = 0; i + gap < pieces; i += 2 * gap)
            s.found[i] =
                p == FIND_TOP ? fmax(s.found[i], s.found[i + gap]) : s.found[i] + s.found[i + gap];
    return s.found[0];
}

FO_INLINE double pass_over_row(pass p, softmax_row r, ptrdiff_t count, const fo_threads *threads,
                               bool single, bool soft)
{
    return threads ? share_pass(p, r, count, threads) : pass_over(p, r, 0, count, single, soft);
}

FO_INLINE bool rows_of(const fo_loss_batch b, ptrdiff_t first, ptrdiff_t end, double share,
                       double *losses, char *scratch, const fo_threads *threads, bool single,
                       bool soft)
{
    const ptrdiff_t count = b.classes;
    for (ptrdiff_t row = first; row < end; row++) {
        softmax_row r = {.logits = span_of(b.logits, single, row * count, end * count),
                         .gradient = span_of(b.gradient, single, row * count, end * count),
                         .e = (double *)scratch};
        if (!soft && b.ignored_label && b.labels[row] == *b.ignored_label) {
            memset(r.gradient.data, 0, count * (single ? 4 : 8));
            losses[row] = 0;
            continue;
        }
        r.top = pass_over_row(FIND_TOP, r, count, threads, single, soft);
        target_summary t;
        if (soft) {
            const bool narrow = b.probability_format == FO_FLOAT32;
            r.targets = span_of(b.probabilities, narrow, row * count, end * count);
            t = summarize(r.targets, r.logits, count, r.top);
        } else {
            const int64_t label = b.labels[row];
            t = (target_summary){1, 0, label, 0 <= label && label < count};
            t.gap = t.valid ? r.top - element(r.logits, label) : 0;
        }
        if (!t.valid)
            return false;

        r.main = t.main;
        const double rest = pass_over_row(EXPONENTIATE, r, count, threads, single, soft);
        const double own = r.e[t.main];
        r.scale = share / (rest + own);
        r.target_scale = share / t.sum;
        pass_over_row(WRITE_GRADIENT, r, count, threads, single, soft);
        const double p = soft ? element(r.targets, t.main) : 1;
        if (p > 0.75) {
            const double g = (t.sum - p) * r.target_scale - rest * r.scale;
            if (single)
                ((float *)r.gradient.data)[t.main] = g;
            else
                ((double *)r.gradient.data)[t.main] = g;
        }
        losses[row] = t.gap * r.target_scale + log1p(rest + (own - 1)) * share;
    }
    return true;
}

bool FO_FOR_ISA(fo_loss_rows)(const fo_loss_batch *b, ptrdiff_t first, ptrdiff_t end, double share,
                              double *losses, char *scratch, const fo_threads *threads)
{
    const bool single = b->format == FO_FLOAT32;
    if (b->labels)
        return single ? rows_of(*b, first, end, share, losses, scratch, threads, true, false)
                      : rows_of(*b, first, end, share, losses, scratch, threads, false, false);
    return single ? rows_of(*b, first, end, share, losses, scratch, threads, true, true)
                  : rows_of(*b, first, end, share, losses, scratch, threads, false, true);
}
