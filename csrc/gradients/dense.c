/* A gradient that is an array of the weight's shape. */
#include "gradients/source.h"

static bool open_dense(fo_source *source, fo_result *result)
{
    (void)result;
    const fo_view *view = &source->tensor->view;
    source->size = view->size;
    source->needs_scratch = !fo_is_flat(view) || fo_has_int8_state(view);
    source->is_one_run = !source->needs_scratch;
    source->has_float64_range = fo_format_size(view->arrays[FO_GRADIENT].format) >= 8;
    return true;
}

static void walk_dense(const fo_source *source, const fo_view *view, const fo_walker *walker,
                       ptrdiff_t begin, ptrdiff_t end)
{
    (void)source;
    fo_walk(walker, view, begin, end);
}

const fo_source_type fo_dense_source = {open_dense, walk_dense, .close = NULL};
