/* One step's tensors, laid end to end so that tasks are plain ranges of elements. */
#ifndef FO_BATCH_H
#define FO_BATCH_H

#include <stdatomic.h>

#include "kernels/kernels.h"
#include "layout/walk.h"

typedef struct {
    int64_t id;
    const char *gradient; /* the caller's row, or if summed, doubles of our own */
    bool summed;
} fo_row;

/* A sparse gradient with its repeats summed. */
typedef struct {
    ptrdiff_t count, width;
    double *sums; /* the summed rows, in order */
    bool all_summed;
    fo_row rows[];
} fo_rows;

typedef struct {
    fo_tensor *tensor;
    const fo_plan *plan;
    fo_rows *sparse; /* NULL for a dense gradient */
    ptrdiff_t start, size;
} fo_item;

typedef struct {
    const fo_step_options *options;
    const fo_kernels *kernels;
    fo_item *items;
    ptrdiff_t item_count, size;
    int seats;
    char *scratch;            /* FO_SCRATCH_BYTES a seat, or NULL when nothing needs copying */
    atomic_ptrdiff_t culprit; /* the first item found non-finite; item_count while there is none */
} fo_batch;

/* Handles the elements from `begin` to `end` of one item. */
typedef void fo_part_handler(void *context, const fo_item *item, ptrdiff_t begin, ptrdiff_t end,
                             ptrdiff_t task, char *scratch);

/* Cuts the batch into tasks of `task_size` elements, and runs them on the executor. */
void fo_for_each_part(const fo_batch *batch, ptrdiff_t task_size, fo_part_handler *handler,
                      void *context);

void fo_blame(fo_batch *batch, const fo_item *item);

/* The first rows are fetched while the gradient is merged; more would not stay in the cache. */
enum { FO_EARLY_ROWS = 512 };

/* Fetches the start of a row of each array that is written. Unless it is inlined, the compiler
 * deletes a function that only prefetches. */
static inline __attribute__((always_inline)) void fo_prefetch_row(const fo_view *view, int64_t id,
                                                                  ptrdiff_t width)
{
    for (int role = FO_WEIGHT; role < FO_ROLES; role++) {
        const fo_array *a = &view->arrays[role];
        if (!a->data || a->strides)
            continue;
        const ptrdiff_t bytes = width * a->itemsize;
        const uintptr_t row = (uintptr_t)a->data + id * bytes;
        for (uintptr_t line = row & ~(uintptr_t)63; line < row + bytes && line < row + 256;
             line += 64)
            __builtin_prefetch((const void *)line, 1, 2);
    }
}

/* rows.c. NULL comes with an outcome in `result`. */
void fo_free_rows(fo_rows *rows);
fo_rows *fo_merge_rows(const fo_tensor *tensor, const fo_kernels *kernels, fo_result *result);

/* norm.c. The unscaled gradients' norm is root / factor, where factor is a power of two. Blames
 * the items with an element that is not finite, or that would not be after scaling by `scale`. */
typedef struct {
    double root, factor;
} fo_norm;
fo_norm fo_measure_norm(fo_batch *batch, double scale);

/* walk_rows.c. Walks the rows that start in the range: those of a sparse gradient, or else all. */
void fo_walk_rows(fo_walker *walker, const fo_tensor *tensor, const fo_rows *sparse,
                  ptrdiff_t begin, ptrdiff_t end);

/* update.c. Blames the items in which the guard held an element back. */
void fo_update(fo_batch *batch);

#endif
