/* What the walker hands to a kernel: the same contiguous elements of each operand. */
#ifndef FO_RUN_H
#define FO_RUN_H

#include "fastoptim.h"

/* Every instruction set keeps this many partial sums, so that all round their sums alike. */
enum { FO_PARTIALS = 16 };

typedef struct {
    ptrdiff_t length;
    char *data[FO_OPERANDS]; /* NULL: not in use */
    uint8_t formats[FO_OPERANDS];
    bool continues; /* The elements that follow it are needed soon. */
    /* The elements' C-order positions in their tensor. Valid if an operand is rounded
     * stochastically, or the walk is in C order. */
    ptrdiff_t position, position_step;
    /* If a source has packed scattered rows of axis 0 into this run, their ids, and the position is
     * then not valid. Otherwise NULL. */
    const int64_t *row_ids;
    uint64_t key; /* of the random bits */
    /* For a report; otherwise `sums` is NULL. An update adds the squares of the weights' changes to
     * the first FO_PARTIALS of `sums`, and the squares of the new weights to the next FO_PARTIALS.
     * It also stores the changes, padded to a whole vector. Both have the arithmetic's format. */
    void *sums;
    char *changes;
} fo_run;

/* Moves a run on by `distance` elements. */
static inline void fo_advance_run(fo_run *run, ptrdiff_t distance)
{
    run->position += distance * run->position_step;
    for (int operand = 0; operand < FO_OPERANDS; operand++)
        if (run->data[operand])
            run->data[operand] += distance * fo_format_size(run->formats[operand]);
}

/* Cuts a run into pieces of at most `most` elements, and sets `slice` to each in turn. */
#define FO_FOR_EACH_SLICE(slice, run, most)                                                        \
    for (ptrdiff_t left = (run)->length; left; left = 0)                                           \
        for (fo_run slice = *(run); (slice.length = left < (most) ? left : (most));                \
             left -= slice.length, fo_advance_run(&slice, slice.length))

#endif
