/* What the walker hands to a kernel: the same contiguous elements of each operand. */
#ifndef FO_RUN_H
#define FO_RUN_H

#include "fastoptim.h"

/* Every instruction set keeps this many partial sums, so all round alike. */
enum { FO_PARTIALS = 16 };

typedef struct {
    ptrdiff_t length;
    char *data[FO_OPERANDS]; /* NULL: not in use */
    uint8_t formats[FO_OPERANDS];
    bool continues; /* The elements that follow it are needed soon. */
    /* The elements' C-order positions in their tensor. Valid if an operand is rounded
     * stochastically, or the walk is in C order. */
    ptrdiff_t position, position_step;
    /* Or, for rows of axis 0 that a source has packed together, their ids; else NULL. */
    const int64_t *row_ids;
    uint64_t key; /* of the random bits */
    /* If not NULL, an update adds to FO_PARTIALS sums of the weights' squared changes, then to as
     * many of the new weights' squares. They have the arithmetic's format. */
    void *sums;
} fo_run;

/* Moves a run on by `distance` elements. */
static inline void fo_advance_run(fo_run *run, ptrdiff_t distance)
{
    run->position += distance * run->position_step;
    for (int operand = 0; operand < FO_OPERANDS; operand++)
        if (run->data[operand])
            run->data[operand] += distance * fo_format_size(run->formats[operand]);
}

/* Makes `slice` each piece of a run in turn, of at most `most` elements. */
#define FO_FOR_EACH_SLICE(slice, run, most)                                                        \
    for (ptrdiff_t left = (run)->length; left; left = 0)                                           \
        for (fo_run slice = *(run); (slice.length = left < (most) ? left : (most));                \
             left -= slice.length, fo_advance_run(&slice, slice.length))

#endif
