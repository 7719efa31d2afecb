/* A sparse gradient with its repeated rows summed. */
#ifndef FO_MERGE_ROWS_H
#define FO_MERGE_ROWS_H

#include "fastoptim.h"

typedef struct {
    int64_t id;
    const char *gradient; /* the caller's row, or if summed, doubles of our own */
    bool summed;
} fo_row;

typedef struct {
    ptrdiff_t count, width;
    double *sums; /* the summed rows, in order if all are */
    bool all_summed;
    ptrdiff_t rows_per_segment; /* see fo_rows_per_segment; over 1, the rows are sorted by id */
    fo_row rows[];
} fo_rows;

/* Returns NULL with an outcome if it fails. */
fo_rows *fo_merge_rows(const fo_tensor *tensor, fo_result *result);
void fo_sort_rows(fo_rows *rows); /* by id; `sums` keeps its order */
void fo_free_rows(fo_rows *rows);

/* The first rows are fetched while the gradient is merged; more would not stay in the cache. */
enum { FO_EARLY_ROWS = 512 };

/* Fetches the start of a row of each operand that is written. Unless it is inlined, the compiler
 * deletes a function that only prefetches. */
static inline __attribute__((always_inline)) void fo_prefetch_row(const fo_view *view, int64_t id,
                                                                  ptrdiff_t width)
{
    for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++) {
        const fo_array *a = &view->arrays[operand];
        if (!a->data || a->strides)
            continue;
        const ptrdiff_t bytes = width * fo_format_size(a->format);
        const uintptr_t row = (uintptr_t)a->data + id * bytes;
        for (uintptr_t line = row & ~(uintptr_t)63; line < row + bytes && line < row + 256;
             line += 64)
            __builtin_prefetch((const void *)line, 1, 2);
    }
}

#endif
