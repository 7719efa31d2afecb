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
    /* Does all that can fail, and fills in the source. On failure it sets the outcome, and holds
     * nothing. */
    bool (*open)(fo_source *source, fo_result *result);
    fo_walk_source *walk;
    /* The functions below may be NULL. */
    void (*close)(fo_source *source);
    /* The sum of squares, if there is a quicker way to it than a walk, and else NaN. */
    double (*sum_squares)(const fo_source *source);
    /* Given the sum of squares that a walk found, it may turn to more precise arithmetic. It then
     * returns true, and is walked again, unless it has set an outcome. */
    bool (*sharpen)(fo_source *source, double sum_squares, fo_result *result);
    bool covers_all_rows;
} fo_source_type;

struct fo_source {
    /* Set before `open`. */
    const fo_source_type *type;
    const fo_tensor *tensor;
    const fo_threads *threads;
    bool in_c_order;   /* whether a walker may ask for it */
    bool walked_again; /* whether the step walks it more than once, apart from its check */

    ptrdiff_t size;    /* the number of elements that it covers */
    double extra_work; /* that of supplying them, counted in updates of one element */
    /* If not FO_NO_EXPONENT: the gradient less its FO_GRADIENT operand is below 2 to this power. */
    int exponent;
    bool is_one_run; /* whether the tensor's view, as it is, is a run; passes then need no walk */
    bool needs_scratch;     /* whether its walkers must have scratch space */
    bool has_float64_range; /* whether the squares of its values may leave a double's range */
    void *data;             /* the type's own */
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
