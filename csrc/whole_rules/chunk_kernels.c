/* The kernels that several whole rules use. */
#include "whole_rules/chunk_loops.h"

void FO_FOR_PRECISION(fo_stage_gradient)(const fo_plan *plan, const fo_run *run, fo_chunk *chunk,
                                         fo_chunk *spare)
{
    const stages s = body_of(plan)->stages;
    real *const g = (real *)chunk->bytes;
    const ptrdiff_t length = run->length, padded = (length + FO_PARTIALS - 1) & -FO_PARTIALS;
    if (FO_BITS == 32 && run->formats[FO_GRADIENT] == FO_FLOAT64) {
        /* Scale first: that may be what brings the value into float32's range. */
        const char *const wide = run->data[FO_GRADIENT];
        for (ptrdiff_t i = 0; i < length; i++) {
            double x;
            memcpy(&x, wide + 8 * i, sizeof x);
            g[i] = x * s.wide_scale.first * s.wide_scale.second;
        }
        for (ptrdiff_t i = length; i < padded; i++)
            g[i] = 0;
    } else {
        const real *const given = operand_of(run, FO_GRADIENT, chunk);
        for (ptrdiff_t at = 0; at < padded; at += LANES)
            store(g, at,
                  s.changes_gradient ? load(given, at) * s.scale * s.second_scale
                                     : load(given, at) * s.scale);
    }
    if (!s.changes_gradient)
        return;
    const real *const p = s.has_coupled_decay ? operand_of(run, FO_WEIGHT, spare) : g;
    for (ptrdiff_t at = 0; at < padded; at += LANES)
        store(g, at, change_gradient(&s, load(g, at), load(p, at)));
}

static fo_scaled gradient(const fo_plan *plan, const fo_run *run, fo_chunk *buffer, fo_chunk *spare)
{
    if (is_ready(plan, run))
        return (fo_scaled){run->data[FO_GRADIENT], body_of(plan)->stages.scale};
    FO_FOR_PRECISION(fo_stage_gradient)(plan, run, buffer, spare);
    return (fo_scaled){buffer->bytes, 1};
}

FO_INLINE real add_piece_squares(const real *g, real scale, ptrdiff_t length, real *columns)
{
    vec sums[VECTORS] = {0};
    ptrdiff_t at = 0;
    while (at + FO_PARTIALS <= length)
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; v++, at += LANES) {
            const vec x = load(g, at) * scale;
            sums[v] += x * x;
            if (columns)
                store(columns, at, load(columns, at) + x * x);
        }
    real sum = at ? total(sums) : 0;
    for (; at < length; at++) {
        const real x = g[at] * scale;
        sum += x * x;
        if (columns)
            columns[at] += x * x;
    }
    return sum;
}

static void add_squares(fo_scaled g, fo_matrix_span span, double gain, char *by_row,
                        char *by_column)
{
    FOR_EACH_ROW_PIECE (s, span) {
        const real *const x = (const real *)g.values + s.at;
        const real sum = by_column
                             ? add_piece_squares(x, g.scale, s.length, (real *)by_column + s.column)
                             : add_piece_squares(x, g.scale, s.length, NULL);
        ((real *)by_row)[s.row] += (real)gain * sum;
    }
}

const fo_chunk_kernels FO_FOR_PRECISION(fo_chunk_kernels) = {gradient, add_squares};
