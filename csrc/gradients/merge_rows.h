/* A sparse gradient with its repeated ids merged.
 *
 * Each merged row is the sum of its terms in double, in the order in which they were given, rounded
 * once to `format`. So neither the threads nor the way of merging changes a value. */
#ifndef FO_MERGE_ROWS_H
#define FO_MERGE_ROWS_H

#include "gradients/source.h"
#include "kernels/rows.h"

typedef struct {
    ptrdiff_t count, width;
    int64_t *ids;     /* distinct and in range */
    fo_format format; /* float64 if the weight or an input is, and else float32 */
    /* Narrow rows, and those with many repeats, are summed at once into `sums`. Others are summed
     * from `lists` whenever they are read, so that no row of the values is copied or repeated. */
    char *sums;
    fo_term_lists lists;
    /* Or, in place of `ids` and both of those, a total for every element of the table. */
    const double *totals;
    const fo_row_kernels *kernels;
    ptrdiff_t term_count, value_count; /* the ids and the rows of values that were given */
    fo_memory *of_ids, *of_sums;
} fo_rows;

/* Merges the ids of the source's tensor. They come out in ascending order if the source covers all
 * rows, or rows share blocks of int8 state. Returns NULL with an outcome if it fails. */
fo_rows *fo_merge_rows(const fo_source *source, const fo_array *values, fo_result *result);
void fo_free_rows(fo_rows *rows);

/* The block's values in C order: where they are stored, or else in `buffer`. A block of several
 * rows has all columns. */
static inline char *fo_read_rows(const fo_rows *rows, fo_row_block block, char *buffer)
{
    if (rows->sums)
        return rows->sums + (block.row * rows->width + block.column) * fo_format_size(rows->format);
    rows->kernels->sum_terms(&rows->lists, block, buffer, rows->format);
    return buffer;
}

/* An e with |x| < 2^e for every merged value, which is over FO_ANY_FINITE if one may not be finite.
 * It reads the values as they were given, which is quicker than summing them. */
int fo_rows_exponent(const fo_rows *rows, const fo_threads *threads);

/* The first of the ascending rows whose id is at least `id`, or their count. */
ptrdiff_t fo_first_row_from(const fo_rows *rows, int64_t id);

/* The row that lies `part / whole` of the way through the work of reading them all. */
ptrdiff_t fo_row_at_share(const fo_rows *rows, ptrdiff_t part, ptrdiff_t whole);

/* Fetches these rows of each operand that is written: their first lines, after which the hardware
 * takes over. The compiler deletes a function that only prefetches, unless it is inlined. */
static inline __attribute__((always_inline)) void
fo_prefetch_rows(const fo_view *view, const int64_t *ids, ptrdiff_t count, ptrdiff_t width)
{
    for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++) {
        const fo_array *a = &view->arrays[operand];
        const ptrdiff_t step = width * fo_format_size(a->format), bytes = step < 256 ? step : 256;
        for (ptrdiff_t k = 0; k < count && a->data && !a->strides; k++) {
            const char *const row = a->data + ids[k] * step;
            for (ptrdiff_t at = 0; at < bytes; at += 64)
                __builtin_prefetch(row + at, 1, 2);
            __builtin_prefetch(row + bytes - 1, 1, 2);
        }
    }
}

#endif
