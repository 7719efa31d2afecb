/* Walks a view that has int8 state. Kernels see that state as bfloat16. */
#ifndef FO_LAYOUT_INT8_H
#define FO_LAYOUT_INT8_H

#include "layout/walk.h"

/* A range takes the blocks that start in it. A view that has only some of a block's elements
 * rewrites all of them, so views that share a block must be walked by one thread, in a fixed order.
 */
void fo_walk_int8(const fo_walker *walker, const fo_view *view, ptrdiff_t begin, ptrdiff_t end);

#endif
