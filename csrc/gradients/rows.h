/* What the walks of a sparse gradient share. The source's data is its fo_rows. */
#ifndef FO_ROWS_H
#define FO_ROWS_H

#include "gradients/merge_rows.h"

/* The most gradient values in one run. Their buffer follows the walker's own scratch space. */
enum { FO_ROW_BUFFER_LENGTH = 4096 };

static inline char *fo_row_buffer(const fo_walker *walker)
{
    return walker->scratch + FO_SCRATCH_BYTES;
}

/* dense_rows.c. Visits every row, and supplies zeros for those without a gradient. */
fo_walk_source fo_walk_dense_rows;

#endif
