/* The kernels of reduce.h, compiled once per instruction set and precision. */
#include "integers.h"
#include "kernels/plan.h"
#include "kernels/storage.h"

enum { VECTORS = FO_PARTIALS / LANES };

FO_INLINE vec load(const real *x, ptrdiff_t at)
{
    return vec_load((const char *)x, at, REAL_FORMAT);
}
FO_INLINE void store(real *x, ptrdiff_t at, vec value) { store_real((char *)x, at, value); }

const void *FO_FOR_PRECISION(fo_load_real)(const fo_run *run, int operand, void *buffer)
{
    const fo_format format = run->formats[operand];
    const int size = fo_format_size(format);
    if (format == REAL_FORMAT && run->length % FO_PARTIALS == 0)
        return run->data[operand];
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
    return buffer;
}

static const real *operand_of(const fo_run *run, int operand, fo_chunk *buffer)
{
    return FO_FOR_PRECISION(fo_load_real)(run, operand, buffer->bytes);
}

/* Adds halves in a fixed order, which every vector width can follow. */
FO_INLINE real total(const vec sums[VECTORS])
{
    typedef real four __attribute__((vector_size(4 * sizeof(real))));
    four x[FO_PARTIALS / 4];
    memcpy(x, sums, sizeof x);
    const four sum = (x[0] + x[2]) + (x[1] + x[3]);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

static void stage_gradient(const fo_plan *plan, const fo_run *run, fo_chunk *chunk, fo_chunk *spare)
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

FO_INLINE bool is_ready(const fo_plan *plan, const fo_run *run)
{
    return !body_of(plan)->stages.changes_gradient && run->formats[FO_GRADIENT] == REAL_FORMAT &&
           (uintptr_t)run->data[FO_GRADIENT] % sizeof(real) == 0;
}

static fo_scaled gradient(const fo_plan *plan, const fo_run *run, fo_chunk *buffer, fo_chunk *spare)
{
    if (is_ready(plan, run))
        return (fo_scaled){run->data[FO_GRADIENT], body_of(plan)->stages.scale};
    stage_gradient(plan, run, buffer, spare);
    return (fo_scaled){buffer->bytes, 1};
}

FO_INLINE void measure_as(int rule, int slots, const void *coefficients, const fo_plan *plan,
                          const fo_run *run, double sums[2], fo_chunk *spare)
{
    const stages s = body_of(plan)->stages;
    const bool as_given = is_ready(plan, run);
    const real *g = (const real *)spare[0].bytes, scale = as_given ? s.scale : 1;
    if (as_given)
        g = operand_of(run, FO_GRADIENT, &spare[0]);
    else
        stage_gradient(plan, run, &spare[0], &spare[1]);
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

static void measure_move(const fo_plan *plan, int rule, const fo_run *run, double sums[2],
                         fo_chunk *spare)
{
#define MEASURE(name)                                                                              \
    if (rule == RULE_##name) {                                                                     \
        const name##_coefficients c = body_of(plan)->name;                                         \
        measure_as(RULE_##name, name##_usual_slots, &c, plan, run, sums, spare);                   \
    }
    FO_MEASURED_RULES(MEASURE)
}

/* The part of a span that lies in one row. */
typedef struct {
    ptrdiff_t at, length;              /* in the chunk */
    ptrdiff_t row, column;             /* counted through all matrices */
    ptrdiff_t first_column, rows_left; /* of its matrix */
} segment;

FO_INLINE segment first_segment(fo_matrix_span span)
{
    const ptrdiff_t row = span.position / span.columns,
                    skipped = span.position - row * span.columns;
    const ptrdiff_t matrix = row < span.rows ? 0 : row / span.rows, rest = span.columns - skipped;
    return (segment){.length = rest < span.length ? rest : span.length,
                     .row = row,
                     .column = matrix * span.columns + skipped,
                     .first_column = matrix * span.columns,
                     .rows_left = (matrix + 1) * span.rows - row};
}

FO_INLINE void next_segment(segment *s, fo_matrix_span span)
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

#define FOR_EACH_SEGMENT(s, span)                                                                  \
    for (segment s = first_segment(span); s.length; next_segment(&s, span))

FO_INLINE real add_segment_squares(const real *g, real scale, ptrdiff_t length, real *columns)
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
    FOR_EACH_SEGMENT (s, span) {
        const real *const x = (const real *)g.values + s.at;
        const real sum =
            by_column ? add_segment_squares(x, g.scale, s.length, (real *)by_column + s.column)
                      : add_segment_squares(x, g.scale, s.length, NULL);
        ((real *)by_row)[s.row] += (real)gain * sum;
    }
}

static void advance(real *variances, const real *sums, ptrdiff_t count, double keep, double gain)
{
    for (ptrdiff_t i = 0; i < count; i++)
        variances[i] = keep * variances[i] + gain * sums[i];
}

/* An infinite factor would turn a zero one into NaN. One loop for both would not use vectors. */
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
    double sum = 0;
    for (ptrdiff_t i = 0; i < count; i++)
        sum += x[i];
    return 1 / (sum / count < least ? least : sum / count);
}

/* The loops run through all matrices, which may be as small as a convolution's filters. */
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
        for (ptrdiff_t i = at; i < at + count; i++) {
            if (i == next_matrix) {
                per_mean = inverse_mean(rows + i, span.rows, v->least_mean);
                next_matrix += span.rows;
            }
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

/* The weights, if the descent has no stage that needs the element loop. */
FO_INLINE target target_for(const fo_plan *descent, const fo_run *run, fo_chunk *chunk)
{
    const stages *s = descent ? &body_of(descent)->stages : NULL;
    if (!s || s->has_decoupled_decay || s->has_bounds || run->data[FO_AVERAGE] ||
        run->formats[FO_WEIGHT] != REAL_FORMAT || (uintptr_t)run->data[FO_WEIGHT] % sizeof(real))
        return (target){(real *)chunk->bytes, false, 0};
    return (target){(real *)run->data[FO_WEIGHT], true, body_of(descent)->sgd.rate};
}

/* Sums the squares of the move and of `p` if there are `sums`, and else puts the move. */
FO_INLINE void factored(fo_scaled given, fo_matrix_span span, const fo_factors *factors, target to,
                        const char *p, double sums[2])
{
    const real most = factors->most, scale = given.scale;
    FOR_EACH_SEGMENT (s, span) {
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

static bool divide_by_root(fo_scaled given, fo_matrix_span span, const char *by_row, double inside,
                           double outside, const fo_plan *descent, const fo_run *run,
                           fo_chunk *move)
{
    const epsilon eps = inside ? epsilon_of(inside, EPS_INSIDE) : epsilon_of(outside, EPS_OUTSIDE);
    const real scale = given.scale;
    const target to = target_for(descent, run, move);
    FOR_EACH_SEGMENT (s, span) {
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

const fo_reduce_kernels FO_FOR_PRECISION(fo_reduce_kernels) = {
    gradient,         measure_move,  add_squares,   update_factors,
    measure_factored, move_factored, divide_by_root};
