/* Turns a view of any layout into contiguous runs for a kernel. */
#ifndef FO_WALK_H
#define FO_WALK_H

#include "kernels/run.h"

/* Gathered tiles take the first part of the scratch space, and decoded int8 state the rest. */
enum { FO_GATHER_BYTES = 320 * 1024, FO_SCRATCH_BYTES = 512 * 1024 };

typedef struct {
    void (*visit)(void *context, const fo_run *run);
    void *context;
    unsigned written; /* a bit for each operand that `visit` changes */
    char *scratch;    /* FO_SCRATCH_BYTES, aligned to 64; for odd layouts and int8 state */
    uint64_t key;     /* passed on to the runs */
    /* The runs must come in C order. With two axes or more, a range then takes the whole rows of
     * axis 0 that start in it. */
    bool in_c_order;
    bool skips_zeros;   /* A source may leave out elements whose gradient it knows to be zero. */
    ptrdiff_t position; /* of the view's first element in its tensor */
} fo_walker;

/* Whether every operand is C-contiguous and can be loaded as it is. */
bool fo_is_flat(const fo_view *view);

/* Visits the share of the view that belongs to the range. If the ranges of several calls partition
 * 0 to view->size, each element is visited once, though not necessarily by the range that holds its
 * position. */
void fo_walk(const fo_walker *walker, const fo_view *view, ptrdiff_t begin, ptrdiff_t end);

/* The elements from `begin` to `end` of a flat view. The run is filled in place and not returned,
 * because copying a struct just after writing single bytes of it stalls the processor. */
static inline void fo_fill_flat_run(fo_run *run, const fo_walker *walker, const fo_view *view,
                                    ptrdiff_t begin, ptrdiff_t end)
{
    run->length = end - begin;
    run->position = walker->position + begin;
    run->position_step = 1;
    run->key = walker->key;
    run->sums = NULL;
    run->row_ids = NULL;
    run->continues = false;
    for (int operand = 0; operand < FO_OPERANDS; operand++) {
        const fo_array *a = &view->arrays[operand];
        run->data[operand] = a->data ? a->data + begin * fo_format_size(a->format) : NULL;
        run->formats[operand] = a->format;
    }
}

/* `count` indices along axis 0, from `first`. The result's shape is kept in `shape`. */
static inline fo_view fo_slice_view(const fo_view *view, ptrdiff_t first, ptrdiff_t count,
                                    ptrdiff_t *shape)
{
    const ptrdiff_t width = view->size / view->shape[0];
    fo_view result = *view;
    for (int d = 0; d < view->ndim; d++)
        shape[d] = d ? view->shape[d] : count;
    result.shape = shape;
    result.size = count * width;
    for (int operand = 0; operand < FO_OPERANDS; operand++) {
        fo_array *a = &result.arrays[operand];
        if (a->data)
            a->data += first * (a->strides ? a->strides[0] : width * fo_format_size(a->format));
    }
    return result;
}

/* The view of one index along axis 0. */
static inline fo_view fo_row_view(const fo_view *view, ptrdiff_t row, ptrdiff_t width)
{
    fo_view result = {view->shape + 1, width, view->ndim - 1, {{0}}, view->int8};
    for (int operand = 0; operand < FO_OPERANDS; operand++) {
        const fo_array a = view->arrays[operand];
        const ptrdiff_t step = a.strides ? a.strides[0] : width * fo_format_size(a.format);
        if (a.data)
            result.arrays[operand] = (fo_array){
                a.data + row * step, a.strides ? a.strides + 1 : NULL, a.format, a.swapped};
    }
    return result;
}

/* The view with only the operands whose bits are set. */
static inline fo_view fo_select_operands(const fo_view *view, unsigned operands)
{
    fo_view result = {view->shape, view->size, view->ndim, {{0}}, view->int8};
    for (int operand = 0; operand < FO_OPERANDS; operand++)
        if (operands >> operand & 1)
            result.arrays[operand] = view->arrays[operand];
    return result;
}

static inline bool fo_is_int8(const fo_array *array)
{
    return array->format == FO_INT8_BLOCKS && array->data;
}

static inline bool fo_has_int8_state(const fo_view *view)
{
    for (int k = 0; k < FO_MAX_ELEMENT_SLOTS; k++)
        if (fo_is_int8(&view->arrays[FO_STATE + k]))
            return true;
    return false;
}

/* The rows of axis 0 in one segment of int8 state, or 1 without such state. They share a block, so
 * one thread must take them all. */
static inline ptrdiff_t fo_rows_per_segment(const fo_view *view)
{
    return fo_has_int8_state(view) && view->size
               ? view->int8.segment / (view->size / view->shape[0])
               : 1;
}

static inline bool fo_rounds_stochastically(const fo_view *view)
{
    for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++)
        if (view->arrays[operand].data && fo_formats[view->arrays[operand].format].stochastic)
            return true;
    return false;
}

#endif
