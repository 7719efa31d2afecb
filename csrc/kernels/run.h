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
    /* The elements' C-order positions in their tensor. Valid if an operand is rounded
     * stochastically, or the walk is in C order. */
    ptrdiff_t position, position_step;
    uint64_t key; /* of the random bits */
    /* If not NULL, an update adds to FO_PARTIALS sums of the weights' squared changes, then to as
     * many of the new weights' squares. They have the arithmetic's format. */
    void *sums;
} fo_run;

/* At most `length` elements of a run, from `at`. */
static inline fo_run fo_slice_run(const fo_run *run, ptrdiff_t at, ptrdiff_t length)
{
    fo_run slice = *run;
    slice.length = run->length - at < length ? run->length - at : length;
    slice.position += at * run->position_step;
    for (int operand = 0; operand < FO_OPERANDS; operand++)
        if (run->data[operand])
            slice.data[operand] += at * fo_format_size(run->formats[operand]);
    return slice;
}

#endif
