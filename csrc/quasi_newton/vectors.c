/* A sum keeps one partial for each element of a line and uses no fused multiply-add, so its bits
 * are the same on every instruction set. */
#include <math.h>

#include "fastoptim_quasi_newton.h"
#include "quasi_newton/vectors.h"
#include "simd.h"

/* Rows are taken in groups, whose sums fill about half of the registers. */
enum { PER_LINE = FO_LINE / VECTOR_BYTES, GROUP = 4 / PER_LINE };

enum { AHEAD = 1024 };

#define UNROLLED(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)

typedef vec __attribute__((may_alias)) stored_vec;

FO_INLINE vec load(const void *x, ptrdiff_t at)
{
    return *(const stored_vec *)((const char *)x + at);
}

FO_INLINE void store(void *x, ptrdiff_t at, vec value) { *(stored_vec *)((char *)x + at) = value; }

/* Adds the upper half of a line's partial sums to the lower, until one is left. */
FO_INLINE double total(const vec line[PER_LINE])
{
    typedef real quarter __attribute__((vector_size(16)));
    quarter parts[4];
    memcpy(parts, line, sizeof parts);
    const quarter sum = (parts[0] + parts[2]) + (parts[1] + parts[3]);
#if FO_BITS == 32
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
#else
    return sum[0] + sum[1];
#endif
}

FO_INLINE void group_dots(double *sums, int count, char *const *rows, int group, ptrdiff_t offset,
                          ptrdiff_t bytes, const char *const others[2], int other_count)
{
    vec partials[2][GROUP][PER_LINE] = {0};
    for (ptrdiff_t at = 0; at < bytes; at += FO_LINE) {
        UNROLLED (r, group) {
            prefetch(rows[r], offset + at + AHEAD);
            UNROLLED (k, PER_LINE) {
                const ptrdiff_t i = at + k * VECTOR_BYTES;
                UNROLLED (v, other_count)
                    partials[v][r][k] += load(rows[r], offset + i) * load(others[v], i);
            }
        }
    }
    UNROLLED (v, other_count)
        UNROLLED (r, group)
            sums[v * count + r] += total(partials[v][r]);
}

FO_INLINE void all_dots(double *sums, char *const *rows, int count, ptrdiff_t offset,
                        ptrdiff_t bytes, const char *const others[2], int other_count)
{
    int i = 0;
    for (; i + GROUP <= count; i += GROUP)
        group_dots(sums + i, count, rows + i, GROUP, offset, bytes, others, other_count);
    for (; i < count; i++)
        group_dots(sums + i, count, rows + i, 1, offset, bytes, others, other_count);
}

static void dots(double *sums, char *const *rows, int count, ptrdiff_t offset, ptrdiff_t bytes,
                 const char *a, const char *b)
{
    const char *const others[2] = {a, b};
    if (b)
        all_dots(sums, rows, count, offset, bytes, others, 2);
    else
        all_dots(sums, rows, count, offset, bytes, others, 1);
}

FO_INLINE void group_combine(char *out, real factor, const char *base, char *const *rows,
                             const double *weights, int group, ptrdiff_t offset, ptrdiff_t bytes)
{
    /* Copies, since a store through `out` might change the originals for all the compiler knows. */
    const char *from[4];
    real by[4];
    for (int r = 0; r < group; r++)
        from[r] = rows[r] + offset, by[r] = weights[r];
    for (ptrdiff_t at = 0; at < bytes; at += FO_LINE) {
        UNROLLED (r, group)
            prefetch(from[r], at + AHEAD);
        UNROLLED (k, PER_LINE) {
            const ptrdiff_t i = at + k * VECTOR_BYTES;
            vec sum = factor * load(base, i);
            UNROLLED (r, group)
                sum += by[r] * load(from[r], i);
            store(out, i, sum);
        }
    }
}

static void combine(char *out, double factor, const char *base, char *const *rows,
                    const double *weights, int count, ptrdiff_t offset, ptrdiff_t bytes)
{
    int i = 0;
    if (!count)
        group_combine(out, factor, base, rows, weights, 0, offset, bytes);
    for (; i + 4 <= count; i += 4, factor = 1, base = out)
        group_combine(out, factor, base, rows + i, weights + i, 4, offset, bytes);
    for (; i < count; i++, factor = 1, base = out)
        group_combine(out, factor, base, rows + i, weights + i, 1, offset, bytes);
}

static void multiply(char *out, const char *a, const char *b, ptrdiff_t bytes)
{
    for (ptrdiff_t at = 0; at < bytes; at += VECTOR_BYTES)
        store(out, at, load(a, at) * load(b, at));
}

static void replace(char *change, char *old, const char *new, ptrdiff_t bytes)
{
    for (ptrdiff_t at = 0; at < bytes; at += VECTOR_BYTES) {
        const vec value = load(new, at);
        store(change, at, value - load(old, at));
        store(old, at, value);
    }
}

/* vec_min gives its second argument for NaN. */
FO_INLINE vec size_of(vec x) { return vec_min(vec_abs(x), vec_splat(INFINITY)); }

FO_INLINE double largest_lane(vec x)
{
    real most = x[0];
    for (int lane = 1; lane < LANES; lane++)
        most = x[lane] > most ? x[lane] : most;
    return most;
}

static double largest(const char *x, ptrdiff_t bytes)
{
    vec most = {0};
    for (ptrdiff_t at = 0; at < bytes; at += VECTOR_BYTES)
        most = vec_max(most, size_of(load(x, at)));
    return largest_lane(most);
}

static double move(char *out, fo_ray ray, ptrdiff_t bytes)
{
    vec most = {0};
    vec_mask moved = {0};
    for (ptrdiff_t at = 0; at < bytes; at += VECTOR_BYTES) {
        const vec x = load(ray.x, at), step = (real)ray.t * load(ray.d, at);
        vec end = x + step;
        if (ray.lower) {
            /* A step of exactly `bound - x` must end on the bound, however the sum rounds. */
            const vec lower = load(ray.lower, at), upper = load(ray.upper, at);
            end = vec_select((vec_mask)(step <= lower - x), lower, vec_max(lower, end));
            end = vec_select((vec_mask)(step >= upper - x), upper, vec_min(upper, end));
        }
        store(out, at, end);
        most = vec_max(most, size_of(end));
        moved |= (vec_mask)(end != x);
    }
    return largest_lane(vec_select(moved, vec_splat(1), (vec){0})) ? largest_lane(most) : -1;
}

static void displacement(char *out, fo_ray ray, ptrdiff_t bytes)
{
    for (ptrdiff_t at = 0; at < bytes; at += VECTOR_BYTES) {
        const vec x = load(ray.x, at), step = (real)ray.t * load(ray.d, at);
        store(out, at, vec_min(load(ray.upper, at) - x, vec_max(load(ray.lower, at) - x, step)));
    }
}

static void unblocked(char *out, fo_ray ray, ptrdiff_t bytes)
{
    const real sign = copysign(1, ray.t);
    for (ptrdiff_t at = 0; at < bytes; at += VECTOR_BYTES) {
        const vec x = load(ray.x, at), d = load(ray.d, at), step = (real)ray.t * d;
        const vec lower = load(ray.lower, at), upper = load(ray.upper, at);
        const vec_mask below = (vec_mask)(sign * d < 0) & (vec_mask)(step <= lower - x);
        const vec_mask above = (vec_mask)(sign * d > 0) & (vec_mask)(step >= upper - x);
        const vec_mask blocked = below | above | (vec_mask)(lower == upper);
        store(out, at, vec_select(blocked, (vec){0}, vec_splat(1)));
    }
}

#if FO_BITS == 64
/* One line of GROUP rows. Left of the diagonal block, each element also stands for its mirror. */
FO_INLINE void triangle_line(const fo_triangle_pass p, double *rows, ptrdiff_t row_bytes,
                             const double at_row[4][GROUP], ptrdiff_t at, bool mirrored,
                             vec sums[2][GROUP][PER_LINE], double *const products[2])
{
    UNROLLED (k, PER_LINE) {
        const ptrdiff_t j = at + k * VECTOR_BYTES;
        const vec s = load(p.s, j), a = load(p.a, j);
        const vec vectors[2] = {load(p.vectors[0], j), load(p.vectors[1], j)};
        vec columns[2] = {load(products[0], j), load(products[1], j)};
        UNROLLED (r, GROUP) {
            const vec change = at_row[2][r] * a + at_row[3][r] * s;
            const vec h = p.factor * load(rows, r * row_bytes + j) + change;
            store(rows, r * row_bytes + j, h);
            UNROLLED (v, 2) {
                sums[v][r][k] += h * vectors[v];
                columns[v] += h * at_row[v][r];
            }
        }
        UNROLLED (v, 2 * mirrored)
            store(products[v], j, columns[v]);
    }
}

static void triangle_rows(const fo_triangle_pass *pass, ptrdiff_t first, ptrdiff_t end,
                          double *const products[2])
{
    const fo_triangle_pass p = *pass;
    const double *const sources[4] = {p.vectors[0], p.vectors[1], p.s, p.a};
    double *const targets[2] = {products[0], products[1]};
    for (ptrdiff_t i = first; i < end; i += GROUP) {
        double *rows = p.triangle + fo_triangle_offset(i), at_row[4][GROUP];
        const ptrdiff_t diagonal = i / 8 * FO_LINE, row_bytes = diagonal + FO_LINE;
        vec sums[2][GROUP][PER_LINE] = {0};
        for (int v = 0; v < 4; v++)
            memcpy(at_row[v], sources[v] + i, sizeof at_row[v]);
        for (ptrdiff_t at = 0; at < diagonal; at += FO_LINE) {
            UNROLLED (r, GROUP)
                prefetch(rows, r * row_bytes + at + AHEAD);
            triangle_line(p, rows, row_bytes, at_row, at, true, sums, targets);
        }
        triangle_line(p, rows, row_bytes, at_row, diagonal, false, sums, targets);
        UNROLLED (v, 2)
            UNROLLED (r, GROUP)
                targets[v][i + r] += total(sums[v][r]);
    }
}
#else
#define triangle_rows NULL
#endif

const fo_vector_kernels FO_FOR_PRECISION(fo_vector_kernels) = {
    dots, combine, multiply, replace, largest, move, displacement, unblocked, triangle_rows};
