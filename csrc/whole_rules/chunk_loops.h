/* What the kernels of whole rules are written with. Each file that includes this is compiled once
 * per instruction set and precision. */
#ifndef FO_CHUNK_LOOPS_H
#define FO_CHUNK_LOOPS_H

#include "kernels/plan.h"
#include "kernels/storage.h"
#include "whole_rules/chunks.h"

enum { VECTORS = FO_PARTIALS / LANES };

FO_INLINE vec load(const real *x, ptrdiff_t at)
{
    return vec_load((const char *)x, at, REAL_FORMAT);
}
FO_INLINE void store(real *x, ptrdiff_t at, vec value) { store_real((char *)x, at, value); }

/* An operand in the arithmetic's format, padded with zeros to a multiple of FO_PARTIALS. Returns
 * the operand itself if it is like that already, and otherwise a copy in `chunk`. */
static inline const real *operand_of(const fo_run *run, int operand, fo_chunk *chunk)
{
    char *const buffer = chunk->bytes;
    const fo_format format = run->formats[operand];
    const int size = fo_format_size(format);
    if (format == REAL_FORMAT && run->length % FO_PARTIALS == 0)
        return (const real *)run->data[operand];
    ptrdiff_t at = 0;
    for (; at + LANES <= run->length; at += LANES)
        store_real(buffer, at, vec_load(run->data[operand], at, format));
    if (at < run->length) {
        vec_tail tail;
        tail_read(&tail, run->data[operand] + at * size, (run->length - at) * size);
        store_real(buffer, at, vec_load(tail.bytes, 0, format));
        at += LANES;
    }
    for (; at % FO_PARTIALS; at += LANES)
        store_real(buffer, at, vec_splat(0));
    return (const real *)buffer;
}

/* Adds up the partial sums in an order that is the same for every vector width. */
FO_INLINE real total(const vec sums[VECTORS])
{
    four x[FO_PARTIALS / 4];
    memcpy(x, sums, sizeof x);
    const four sum = (x[0] + x[2]) + (x[1] + x[3]);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* Whether the rule would receive the run's gradient as it is stored, but for the scale. */
FO_INLINE bool is_ready(const fo_plan *plan, const fo_run *run)
{
    return !body_of(plan)->stages.changes_gradient && run->formats[FO_GRADIENT] == REAL_FORMAT &&
           (uintptr_t)run->data[FO_GRADIENT] % sizeof(real) == 0;
}

/* Stores in `chunk` the run's gradient after scaling, clipping and coupled decay. */
void FO_FOR_PRECISION(fo_stage_gradient)(const fo_plan *plan, const fo_run *run, fo_chunk *chunk,
                                         fo_chunk *spare);

/* The body of an fo_measure_kernel, for the elementwise rule given by the first three arguments. */
FO_INLINE void measure_as(int rule, int slots, const void *coefficients, const fo_plan *plan,
                          const fo_run *run, double sums[2], fo_chunk *spare)
{
    const stages s = body_of(plan)->stages;
    const bool as_given = is_ready(plan, run);
    const real *g = (const real *)spare[0].bytes, scale = as_given ? s.scale : 1;
    if (as_given)
        g = operand_of(run, FO_GRADIENT, &spare[0]);
    else
        FO_FOR_PRECISION(fo_stage_gradient)(plan, run, &spare[0], &spare[1]);
    const real *const p = operand_of(run, FO_WEIGHT, &spare[1]), *state[FO_MAX_ELEMENT_SLOTS];
    for (int k = 0; k < slots; k++)
        state[k] = operand_of(run, FO_STATE + k, &spare[2 + k]);

    vec weights[VECTORS] = {0}, moves[VECTORS] = {0};
    for (ptrdiff_t start = 0; start < run->length; start += FO_PARTIALS)
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; v++) {
            const ptrdiff_t at = start + v * LANES;
            element e = {.p = load(p, at), .g = load(g, at) * scale};
            for (int k = 0; k < slots; k++)
                e.state[k] = load(state[k], at);
            const vec decayed = (vec)((vec_mask)e.p & vec_is_finite(e.p));
            const vec move = apply_rule(rule, coefficients, &e) + s.decoupled_decay.share * decayed;
            weights[v] += e.p * e.p;
            moves[v] += move * move;
        }
    sums[0] += total(weights);
    sums[1] += total(moves);
}

/* The part of a span that lies in one row. */
typedef struct {
    ptrdiff_t at, length;              /* in the chunk */
    ptrdiff_t row, column;             /* numbered across all the matrices */
    ptrdiff_t first_column, rows_left; /* of its matrix */
} row_piece;

FO_INLINE row_piece first_piece(fo_matrix_span span)
{
    const ptrdiff_t row = span.position / span.columns,
                    skipped = span.position - row * span.columns;
    const ptrdiff_t matrix = row < span.rows ? 0 : row / span.rows, rest = span.columns - skipped;
    return (row_piece){.length = rest < span.length ? rest : span.length,
                       .row = row,
                       .column = matrix * span.columns + skipped,
                       .first_column = matrix * span.columns,
                       .rows_left = (matrix + 1) * span.rows - row};
}

FO_INLINE void next_piece(row_piece *s, fo_matrix_span span)
{
    s->at += s->length;
    s->length = span.columns < span.length - s->at ? span.columns : span.length - s->at;
    s->row++;
    if (!--s->rows_left) {
        s->rows_left = span.rows;
        s->first_column += span.columns;
    }
    s->column = s->first_column;
}

#define FOR_EACH_ROW_PIECE(s, span)                                                                \
    for (row_piece s = first_piece(span); s.length; next_piece(&s, span))

/* Where a move goes: into a chunk, or at `rate` straight into the weights. */
typedef struct {
    real *data;
    bool subtracts;
    real rate;
} target;

FO_INLINE void put(target to, ptrdiff_t at, vec move)
{
    store(to.data, at, to.subtracts ? load(to.data, at) - to.rate * move : move);
}

FO_INLINE void put_one(target to, ptrdiff_t at, real move)
{
    to.data[at] = to.subtracts ? to.data[at] - to.rate * move : move;
}

/* The target is the weights themselves, unless the descent has a stage that needs the element loop.
 */
FO_INLINE target target_for(const fo_plan *descent, const fo_run *run, fo_chunk *chunk)
{
    const stages *s = descent ? &body_of(descent)->stages : NULL;
    if (!s || s->has_decoupled_decay || s->has_bounds || run->data[FO_AVERAGE] ||
        run->formats[FO_WEIGHT] != REAL_FORMAT || (uintptr_t)run->data[FO_WEIGHT] % sizeof(real))
        return (target){(real *)chunk->bytes, false, 0};
    return (target){(real *)run->data[FO_WEIGHT], true, body_of(descent)->sgd.rate};
}

#endif
