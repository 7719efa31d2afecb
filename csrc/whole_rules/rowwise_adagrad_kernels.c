/* Row-wise Adagrad's loops. */
#include "whole_rules/rowwise_adagrad_kernels.h"
#include "whole_rules/chunk_loops.h"

static bool divide_by_root(fo_scaled given, fo_matrix_span span, const char *by_row, double inside,
                           double outside, const fo_plan *descent, const fo_run *run,
                           fo_chunk *move)
{
    const epsilon eps = inside ? epsilon_of(inside, EPS_INSIDE) : epsilon_of(outside, EPS_OUTSIDE);
    const real scale = given.scale;
    const target to = target_for(descent, run, move);
    FOR_EACH_ROW_PIECE (s, span) {
        const real *const g = (const real *)given.values + s.at;
        const real sum = ((const real *)by_row)[s.row] + eps.inside;
        const real factor = 1 / ((FO_BITS == 32 ? sqrtf(sum) : (real)sqrt(sum)) + eps.outside);
        ptrdiff_t at = 0;
        for (; at + LANES <= s.length; at += LANES)
            put(to, s.at + at, load(g, at) * scale * factor);
        for (; at < s.length; at++)
            put_one(to, s.at + at, g[at] * scale * factor);
    }
    return to.subtracts;
}

static bool step_column(fo_scaled given, fo_matrix_span span, char *by_row, double inside,
                        double outside, const fo_plan *descent, const fo_run *run, fo_chunk *move)
{
    const epsilon eps = inside ? epsilon_of(inside, EPS_INSIDE) : epsilon_of(outside, EPS_OUTSIDE);
    const real scale = given.scale, *const g = (const real *)given.values;
    real *const sums = (real *)by_row + span.position;
    const target to = target_for(descent, run, move);
    ptrdiff_t at = 0;
    for (; at + LANES <= span.length; at += LANES) {
        const vec x = load(g, at) * scale, sum = load(sums, at) + x * x;
        store(sums, at, sum);
        put(to, at, x * (1 / (vec_sqrt(sum + eps.inside) + eps.outside)));
    }
    for (; at < span.length; at++) {
        const real x = g[at] * scale, sum = (sums[at] += x * x) + eps.inside;
        put_one(to, at, x * (1 / (vec_sqrt(vec_splat(sum))[0] + eps.outside)));
    }
    return to.subtracts;
}

const fo_rowwise_adagrad_kernels FO_FOR_PRECISION(fo_rowwise_adagrad_kernels) = {divide_by_root,
                                                                                 step_column};
