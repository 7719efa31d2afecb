/* What the parts of the solver share. */
#ifndef FO_SOLVER_H
#define FO_SOLVER_H

#include "fastoptim_quasi_newton.h"
#include "quasi_newton/line_search.h"
#include "quasi_newton/vectors.h"
#include "threads/tasks.h"

/* A pass takes the vectors a block at a time, so that what it reads twice is still in the cache. */
enum { FO_BLOCK_BYTES = 8192, FO_MOST_TASKS = 128, FO_MOST_TRIANGLE_TASKS = 16 };

/* What a pass finds. The blocks' maxima are combined, and their sums added. */
typedef struct {
    double maxima[2];
    double sums[];
} fo_totals;

typedef struct {
    fo_solver solver; /* first, so that a pointer to either is a pointer to the other */
    ptrdiff_t bytes;  /* of each vector, with its padding of zeros */
    int capacity;     /* the pairs that have memory */
    char *task_totals;

    /* Valid during a call. */
    const fo_vector_kernels *kernels;
    fo_threads threads;

    fo_search search;
    bool steepest;              /* this search ignores the history */
    fo_solver_status first_end; /* why the search before it failed */
    double trial_norm;          /* of the last trial's gradient */

    /* If bounded: 1 for each element that the history may move, and 0 for one held by a bound. */
    char *is_free;
    ptrdiff_t free_count;

    /* L-BFGS. products[j][k] is the product of step j + k with change j. The newest `unmeasured`
     * pairs lack theirs. */
    double **products;
    int unmeasured;
    double *weights; /* two numbers for each pair */

    /* BFGS. `deferred` is an update that the next pass over the triangle applies. `next_*` is the
     * update for the pair in the history, once a direction has been found. */
    fo_triangle_pass deferred;
    double *zeros, *deferred_s, *deferred_a, *next_a, next_factor;
    double *triangle_sums; /* two vectors for each task */
} fo_workspace;

typedef struct {
    fo_workspace *work;
    const fo_solver *solver;
    const fo_vector_kernels *kernels;
    ptrdiff_t at, bytes;
    char *scratch; /* one block */
    fo_totals *totals;
} fo_block;

typedef void fo_block_handler(const fo_block *block, const void *context);

/* Calls the handler on each block. `vectors` is about how many it reads, which decides the threads.
 * The result lasts until the next pass. */
const fo_totals *fo_over_blocks(fo_workspace *work, fo_block_handler *handler, const void *context,
                                int sum_count, int vectors);

/* The bytes between two tasks' totals. */
ptrdiff_t fo_totals_bytes(ptrdiff_t sum_count);

/* The threads that are worth waking to read this many bytes. */
fo_threads fo_threads_for_bytes(const fo_workspace *work, double bytes);

/* Adds the product of two blocks to a sum. */
static inline void fo_add_dot(const fo_block *block, int sum, const char *a, const char *b)
{
    char *const row = (char *)a;
    block->kernels->dots(block->totals->sums + sum, &row, 1, 0, block->bytes, b, NULL);
}

static inline void fo_note_maximum(const fo_block *block, int which, double value)
{
    if (value > block->totals->maxima[which])
        block->totals->maxima[which] = value;
}

/* out = factor*x, for blocks. */
static inline void fo_scale_block(const fo_block *block, char *out, double factor, const char *x)
{
    static char *const no_rows[1];
    block->kernels->combine(out, factor, x, no_rows, &factor, 0, 0, block->bytes);
}

/* The block's part of the path from `x` along `d`. */
static inline fo_ray fo_ray_of(const fo_block *block, const char *x, double t, const char *d)
{
    const fo_solver *s = block->solver;
    const bool bounded = s->config.bounded;
    return (fo_ray){x + block->at, d + block->at, bounded ? s->lower + block->at : NULL,
                    bounded ? s->upper + block->at : NULL, t};
}

/* Each puts minus the inverse Hessian times the gradient in `direction`, for the free elements.
 * The others are zero. The limited one returns the slope if there are no bounds. */
double fo_limited_direction(fo_workspace *work, int pairs);
void fo_dense_direction(fo_workspace *work);

/* Before a new pair replaces a dense solver's one, hands that over to the triangle. */
void fo_dense_defer(fo_workspace *work);
void fo_dense_flush(fo_workspace *work, bool fold);
void fo_dense_clear(fo_workspace *work);

/* Finds the elements that are free. Then, given their direction, makes it a step that stays within
 * the bounds, and returns its slope. */
void fo_find_free(fo_workspace *work);
double fo_fit_to_bounds(fo_workspace *work);

#endif
