/* Adafactor's loops. */
#include "whole_rules/adafactor_kernels.h"
#include "integers.h"
#include "whole_rules/chunk_loops.h"

static void measure_vector(const fo_plan *plan, const fo_run *run, double sums[2], fo_chunk *spare)
{
    const adafactor_vector_coefficients c = body_of(plan)->adafactor_vector;
    measure_as(RULE_adafactor_vector, adafactor_vector_usual_slots, &c, plan, run, sums, spare);
}

static void advance(real *variances, const real *sums, ptrdiff_t count, double keep, double gain)
{
    for (ptrdiff_t i = 0; i < count; i++)
        variances[i] = keep * variances[i] + gain * sums[i];
}

/* Keeps each factor finite, since infinity times another factor's zero would be NaN. The loops are
 * separate so that the compiler vectorizes them. */
static void store_inverse_roots(real *factors, double *x, ptrdiff_t count)
{
    const double least = FO_BITS == 32 ? (double)REAL_MIN * REAL_MIN : REAL_MIN;
    for (ptrdiff_t i = 0; i < count; i++)
        x[i] = x[i] < least ? least : x[i];
    for (ptrdiff_t i = 0; i < count; i++)
        factors[i] = 1 / sqrt(x[i]);
}

FO_INLINE double inverse_mean(const real *x, ptrdiff_t count, double least)
{
    double sum = 0, partials[FO_PARTIALS] = {0};
    ptrdiff_t i = 0;
    for (; i + FO_PARTIALS <= count; i += FO_PARTIALS)
        for (int k = 0; k < FO_PARTIALS; k++)
            partials[k] += x[i + k];
    for (int k = 0; k < FO_PARTIALS && i; k++)
        sum += partials[k];
    for (; i < count; i++)
        sum += x[i];
    return 1 / (sum / count < least ? least : sum / count);
}

/* Each loop runs across all the matrices, because one may be as small as a convolution's filter. */
static void update_factors(fo_matrix_span span, const fo_variances *v, const fo_factors *factors,
                           fo_chunk *spare)
{
    real *const rows = (real *)v->by_row, *const by_row = (real *)factors->by_row;
    real *const columns = (real *)v->by_column, *const by_column = (real *)factors->by_column;
    double *const x = (double *)spare->bytes, per_mean = 0;

    ptrdiff_t first = span.position / span.columns, end = first + span.length / span.columns;
    advance(rows + first, by_row + first, end - first, 1 - v->gain, v->gain / span.columns);
    for (ptrdiff_t at = first, next_matrix = first; at < end; at += FO_CHUNK) {
        const ptrdiff_t count = smaller(FO_CHUNK, end - at);
        for (ptrdiff_t i = at; i < at + count;) {
            if (i == next_matrix) {
                per_mean = inverse_mean(rows + i, span.rows, v->least_mean);
                next_matrix += span.rows;
            }
            for (const ptrdiff_t stop = smaller(at + count, next_matrix); i < stop; i++)
                x[i - at] = rows[i] * per_mean;
        }
        store_inverse_roots(by_row + at, x, count);
    }

    first = span.position / span.rows, end = first + span.length / span.rows;
    advance(columns + first, by_column + first, end - first, 1 - v->gain, v->gain / span.rows);
    for (ptrdiff_t at = first; at < end; at += FO_CHUNK) {
        const ptrdiff_t count = smaller(FO_CHUNK, end - at);
        for (ptrdiff_t i = 0; i < count; i++)
            x[i] = columns[at + i];
        store_inverse_roots(by_column + at, x, count);
    }
}

/* With `sums`, adds up the squares of the weights `p` and of the move. Without, writes the move to
 * its target. */
FO_INLINE void factored(fo_scaled given, fo_matrix_span span, const fo_factors *factors, target to,
                        const char *p, double sums[2])
{
    const real most = factors->most, scale = given.scale;
    FOR_EACH_ROW_PIECE (s, span) {
        const real *const g = (const real *)given.values + s.at;
        const real *const columns = (const real *)factors->by_column + s.column;
        const real row = ((const real *)factors->by_row)[s.row];
        vec weights[VECTORS] = {0}, moves[VECTORS] = {0};
        ptrdiff_t at = 0;
        while (at + FO_PARTIALS <= s.length)
#pragma GCC unroll 8
            for (int v = 0; v < VECTORS; v++, at += LANES) {
                const vec x =
                    load(g, at) * scale * vec_min(vec_splat(most), row * load(columns, at));
                if (!sums) {
                    put(to, s.at + at, x);
                    continue;
                }
                const vec weight = vec_load(p, s.at + at, REAL_FORMAT);
                weights[v] += weight * weight;
                moves[v] += x * x;
            }
        real of_weights = at ? total(weights) : 0, of_moves = at ? total(moves) : 0;
        for (; at < s.length; at++) {
            const real factor = row * columns[at],
                       x = g[at] * scale * (most < factor ? most : factor);
            if (!sums) {
                put_one(to, s.at + at, x);
                continue;
            }
            real weight;
            memcpy(&weight, p + (s.at + at) * sizeof weight, sizeof weight);
            of_weights += weight * weight;
            of_moves += x * x;
        }
        if (sums) {
            sums[0] += of_weights;
            sums[1] += of_moves;
        }
    }
}

static void measure_factored(fo_scaled g, fo_matrix_span span, const fo_factors *factors,
                             const fo_run *run, double sums[2], fo_chunk *spare)
{
    double own[2] = {0};
    factored(g, span, factors, (target){0}, (const char *)operand_of(run, FO_WEIGHT, spare), own);
    sums[0] += own[0];
    sums[1] += own[1];
}

static bool move_factored(fo_scaled g, fo_matrix_span span, const fo_factors *factors,
                          const fo_plan *descent, const fo_run *run, fo_chunk *move)
{
    const target to = target_for(descent, run, move);
    factored(g, span, factors, to, NULL, NULL);
    return to.subtracts;
}

const fo_adafactor_kernels FO_FOR_PRECISION(fo_adafactor_kernels) = {
    measure_vector, update_factors, measure_factored, move_factored};
