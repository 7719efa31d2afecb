/* What the walker hands to a kernel: the same contiguous elements of each operand. */
#ifndef FO_RUN_H
#define FO_RUN_H

#include "fastoptim.h"

typedef struct {
    ptrdiff_t length;
    char *data[FO_OPERANDS]; /* NULL: not in use */
    uint8_t formats[FO_OPERANDS];
    /* For stochastic rounding: the elements' C-order positions in their tensor, and its key. */
    uint32_t position, position_step;
    uint64_t key;
} fo_run;

#endif
