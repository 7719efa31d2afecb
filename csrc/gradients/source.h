/* A source supplies a tensor's gradient to the passes of a step, one run at a time. */
#ifndef FO_SOURCE_H
#define FO_SOURCE_H

#include "layout/walk.h"
#include "threads/tasks.h"

typedef struct fo_source fo_source;

/* A source may use this much of a thread's scratch space, after the walker's FO_SCRATCH_BYTES. */
enum { FO_SOURCE_SCRATCH_BYTES = 128 * 1024 };

/* Visits the elements from `begin` to `end`, of the source's `size`. `view` is the tensor's, with
 * some of its operands left out; the source supplies FO_GRADIENT. */
typedef void fo_walk_source(const fo_source *source, const fo_view *view, const fo_walker *walker,
                            ptrdiff_t begin, ptrdiff_t end);

typedef struct {
    /* Allocates and checks all that the later functions need, and fills in the source. If it fails,
     * it sets the outcome and frees what it took. */
    bool (*open)(fo_source *source, fo_result *result);
    fo_walk_source *walk;
    /* The functions below may be NULL. */
    void (*close)(fo_source *source);
    /* The gradient's sum of squares, or NaN if there is no quicker way to it than a walk. */
    double (*sum_squares)(const fo_source *source);
    /* Judges from the sum of squares that a walk found whether the gradient needs more precise
     * arithmetic. If so, it switches to that and returns true, and the step walks it again. It sets
     * an outcome if the switch fails. */
    bool (*sharpen)(fo_source *source, double sum_squares, fo_result *result);
} fo_source_type;

struct fo_source {
    /* Set before `open`. */
    const fo_source_type *type;
    const fo_tensor *tensor;
    const fo_threads *threads;
    bool covers_all_rows;  /* whether it must supply zeros for rows without a gradient */
    bool in_c_order;       /* whether the gradient may be requested in C order */
    bool needs_whole_rows; /* whether a run must not cut a row of up to FO_CHUNK elements */
    bool walked_again;     /* whether its rule walks it more than once */
    bool wants_norm;       /* whether the step needs its sum of squares */
    bool wants_exponent;   /* whether knowing `exponent` would spare the check a walk */

    /* Set by `open`. */
    ptrdiff_t size;    /* the number of elements that it covers */
    double extra_work; /* the cost of supplying them, counted in updates of one element */
    /* The gradient is below 2 to this power, not counting a dense term; or FO_NO_EXPONENT. */
    int exponent;
    bool has_dense_term;    /* whether it adds the FO_GRADIENT operand to what it computes */
    bool is_one_run;        /* whether the tensor's view is already a run, so passes need no walk */
    bool needs_scratch;     /* whether its walkers must have scratch space */
    bool has_float64_range; /* whether the squares of its values may leave a double's range */
    void *data;             /* whatever the type keeps between `open` and `close` */
};

enum { FO_NO_EXPONENT = 1 << 16 };

extern const fo_source_type fo_dense_source, fo_rows_source, fo_outer_source;

static inline const fo_source_type *fo_source_type_of(fo_gradient_kind kind)
{
    static const fo_source_type *const types[] = {
        [FO_DENSE] = &fo_dense_source, [FO_ROWS] = &fo_rows_source, [FO_OUTER] = &fo_outer_source};
    return types[kind];
}

#endif
