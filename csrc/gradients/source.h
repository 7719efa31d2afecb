/* A source supplies a tensor's gradient to the passes of a step, one run at a time. */
#ifndef FO_SOURCE_H
#define FO_SOURCE_H

#include "layout/walk.h"

typedef struct fo_source fo_source;

/* Is told of a row before any of its runs is visited. */
typedef void fo_row_hook(const fo_walker *walker, const fo_view *row, int64_t id);

typedef struct {
    /* Does all that can fail, and fills in the source. On failure it sets the outcome, and holds
     * nothing. */
    bool (*open)(fo_source *source, fo_result *result);
    /* Visits the elements from `begin` to `end`, of `size`. `view` is the tensor's, with some of
     * its operands left out; the source supplies FO_GRADIENT. A source that covers only some rows
     * calls `enter_row`, unless that is NULL. */
    void (*walk)(const fo_source *source, const fo_view *view, const fo_walker *walker,
                 fo_row_hook *enter_row, ptrdiff_t begin, ptrdiff_t end);
    void (*close)(fo_source *source); /* may be NULL */
    bool covers_all_rows;
} fo_source_type;

struct fo_source {
    const fo_source_type *type;
    const fo_tensor *tensor;
    ptrdiff_t size;         /* the number of elements that it covers */
    bool needs_scratch;     /* whether its walkers must have scratch space */
    bool has_float64_range; /* whether the squares of its values may leave a double's range */
    void *data;             /* the type's own */
};

extern const fo_source_type fo_dense_source, fo_rows_source;

static inline const fo_source_type *fo_source_type_of(fo_gradient_kind kind)
{
    static const fo_source_type *const types[] = {[FO_DENSE] = &fo_dense_source,
                                                  [FO_ROWS] = &fo_rows_source};
    return types[kind];
}

#endif
