/* Turns a view of any layout into contiguous runs for a kernel. */
#ifndef FO_WALK_H
#define FO_WALK_H

#include "kernels/kernels.h"

enum { FO_SCRATCH_BYTES = 320 * 1024 };

typedef struct {
    void (*visit)(void *context, const fo_run *run);
    void *context;
    char *scratch; /* FO_SCRATCH_BYTES, aligned to 64; only a view that is not flat needs it */
    fo_run run;    /* the caller sets key, average_lag and the index of the view's first element */
} fo_walker;

/* Whether every array is C-contiguous and can be read as it is. */
bool fo_is_flat(const fo_view *view);

/* Ranges that partition 0 to view->size visit each element once, though not in C order. */
void fo_walk(const fo_walker *walker, const fo_view *view, ptrdiff_t begin, ptrdiff_t end);

#endif
