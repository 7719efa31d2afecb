/* Copies between a strided rectangle of an array and a buffer whose rows are contiguous. */
#ifndef FO_GATHER_H
#define FO_GATHER_H

#include "fastoptim.h"

typedef struct {
    char *data;
    ptrdiff_t column_step, row_step; /* in bytes */
} fo_grid;

/* Whether a kernel can read the array's elements as they are. */
static inline bool fo_is_loadable(const fo_array *array)
{
    return fo_formats[array->format].loadable && !array->swapped;
}

/* The format that the array has in a buffer. */
static inline fo_format fo_gathered_format(const fo_array *array)
{
    return fo_formats[array->format].loadable ? array->format : FO_FLOAT64;
}

void fo_gather(fo_grid buffer, fo_grid source, const fo_array *array, ptrdiff_t columns,
               ptrdiff_t rows);
void fo_scatter(fo_grid target, fo_grid buffer, int itemsize, ptrdiff_t columns, ptrdiff_t rows);

#endif
