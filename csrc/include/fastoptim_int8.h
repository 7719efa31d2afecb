/* State in one byte an element. An array holds every element's code in C order, and after them a
 * header for each block of elements. docs/internals/formats.md describes the bits. */
#ifndef FASTOPTIM_INT8_H
#define FASTOPTIM_INT8_H

#include <stddef.h>
#include <stdint.h>

enum { FO_BLOCK_LENGTH = 64, FO_HEADER_BYTES = 2 };

/* A tensor is cut into segments, and each segment into blocks, the last of which may be short. A
 * segment is a row of axis 0, or as many whole rows as fit in one block. */
typedef struct {
    ptrdiff_t size, segment; /* in elements */
} fo_int8_layout;

static inline fo_int8_layout fo_int8_layout_of(ptrdiff_t size, ptrdiff_t rows)
{
    const ptrdiff_t width = size ? size / rows : 1;
    return (fo_int8_layout){size,
                            width < FO_BLOCK_LENGTH ? FO_BLOCK_LENGTH / width * width : width};
}

static inline ptrdiff_t fo_blocks_per_segment(fo_int8_layout layout)
{
    return (layout.segment + FO_BLOCK_LENGTH - 1) / FO_BLOCK_LENGTH;
}

/* The number of blocks that start before an element. */
static inline ptrdiff_t fo_blocks_before(fo_int8_layout layout, ptrdiff_t position)
{
    return position / layout.segment * fo_blocks_per_segment(layout) +
           (position % layout.segment + FO_BLOCK_LENGTH - 1) / FO_BLOCK_LENGTH;
}

static inline ptrdiff_t fo_int8_bytes(fo_int8_layout layout)
{
    return layout.size + FO_HEADER_BYTES * fo_blocks_before(layout, layout.size);
}

/* Convert a whole array to and from C-contiguous bfloat16. The first is exact, and the second
 * rounds to nearest. */
void fo_int8_to_bfloat16(uint16_t *values, const char *array, fo_int8_layout layout);
void fo_int8_from_bfloat16(char *array, const uint16_t *values, fo_int8_layout layout);

#endif
