/* Some blocks at a time are decoded into buffers, walked there, and encoded again. */
#include <string.h>

#include "kernels/kernels.h"
#include "layout/int8.h"

/* Blocks at a time. A few stay in the first-level cache; transposed arrays need many rows. */
enum { FLAT_BLOCKS = 16, STRIDED_BLOCKS = 480 };

/* In elements, with a spare block for the kernels. */
#define BUFFER_LENGTH(blocks) (((blocks) + 1) * FO_BLOCK_LENGTH)
_Static_assert(FO_MAX_ELEMENT_SLOTS *BUFFER_LENGTH(STRIDED_BLOCKS) * sizeof(uint16_t) <=
                   FO_SCRATCH_BYTES - FO_GATHER_BYTES,
               "the scratch space is too small");

static ptrdiff_t smaller(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }

static ptrdiff_t start_of(fo_int8_layout layout, ptrdiff_t block)
{
    const ptrdiff_t per_segment = fo_blocks_per_segment(layout);
    return smaller(layout.size,
                   block / per_segment * layout.segment + block % per_segment * FO_BLOCK_LENGTH);
}

/* The blocks from `first` to `last`, which hold the elements from `begin` to `end`. */
typedef struct {
    ptrdiff_t first, last, begin, end;
} chunk;

static chunk chunk_after(chunk c, fo_int8_layout layout, ptrdiff_t most, ptrdiff_t limit)
{
    const ptrdiff_t last = smaller(c.last + most, limit);
    return (chunk){c.last, last, c.end, start_of(layout, last)};
}

static fo_block_range range_of(char *array, fo_int8_layout layout, chunk c)
{
    return (fo_block_range){.codes = array + c.begin,
                            .headers = array + layout.size + FO_HEADER_BYTES * c.first,
                            .first = c.first,
                            .length = c.end - c.begin,
                            .segment = layout.segment,
                            .left_in_segment = layout.segment - c.begin % layout.segment};
}

typedef struct {
    uint16_t *slots[FO_MAX_ELEMENT_SLOTS]; /* NULL for a slot that is not int8 */
    ptrdiff_t position;                    /* of their first element */
} decoded;

static void walk_whole(const fo_walker *walker, fo_view view, const decoded *d)
{
    for (int k = 0; k < FO_MAX_ELEMENT_SLOTS; k++)
        if (d->slots[k])
            view.arrays[FO_STATE + k] =
                (fo_array){.data = (char *)(d->slots[k] + (walker->position - d->position)),
                           .format = FO_BFLOAT16};
    fo_walk(walker, &view, 0, view.size);
}

/* Walks exactly the elements from `begin` to `end` in C order: the end of a row, whole rows, and
 * the start of another. */
static void walk_exactly(const fo_walker *walker, const fo_view *view, const decoded *d,
                         ptrdiff_t begin, ptrdiff_t end)
{
    if (end - begin == view->size) {
        walk_whole(walker, *view, d);
        return;
    }
    const ptrdiff_t width = view->size / view->shape[0];
    while (begin < end) {
        const ptrdiff_t row = begin / width, start = row * width, rows = (end - begin) / width;
        fo_walker inner = *walker;
        inner.position += start;
        if (begin == start && rows) {
            ptrdiff_t shape[FO_MAX_DIMS];
            walk_whole(&inner, fo_slice_view(view, row, rows, shape), d);
            begin += rows * width;
        } else {
            const fo_view part = fo_row_view(view, row, width);
            walk_exactly(&inner, &part, d, begin - start, smaller(end - start, width));
            begin = start + width;
        }
    }
}

/* Where a range is cut: at a block, or at a segment if ranges take whole rows. */
static ptrdiff_t boundary(const fo_walker *walker, const fo_view *view, ptrdiff_t at)
{
    if (at == 0 || at == view->size)
        return walker->position + at;
    const ptrdiff_t position = walker->position + at, segment = view->int8.segment;
    const ptrdiff_t cut = walker->in_c_order && view->ndim > 1
                              ? (position + segment - 1) / segment * segment
                              : start_of(view->int8, fo_blocks_before(view->int8, position));
    return smaller(cut, walker->position + view->size);
}

void fo_walk_int8(const fo_walker *walker, const fo_view *view, ptrdiff_t begin, ptrdiff_t end)
{
    const fo_kernels *kernels = fo_current_kernels();
    const fo_int8_layout layout = view->int8;
    const ptrdiff_t origin = walker->position;
    begin = boundary(walker, view, begin);
    end = boundary(walker, view, end);
    if (begin == end)
        return;

    _Alignas(64) uint16_t near[FO_MAX_ELEMENT_SLOTS * BUFFER_LENGTH(FLAT_BLOCKS)];
    const bool flat = fo_is_flat(view);
    const ptrdiff_t most = flat ? FLAT_BLOCKS : STRIDED_BLOCKS;
    uint16_t *const buffers = flat ? near : (uint16_t *)(walker->scratch + FO_GATHER_BYTES);
    decoded d = {0};
    for (int k = 0; k < FO_MAX_ELEMENT_SLOTS; k++)
        if (fo_is_int8(&view->arrays[FO_STATE + k]))
            d.slots[k] = buffers + k * BUFFER_LENGTH(most);

    const ptrdiff_t first = fo_blocks_before(layout, begin + 1) - 1;
    const ptrdiff_t last = fo_blocks_before(layout, end);
    for (chunk c = {.last = first, .end = start_of(layout, first)}; c.last < last;) {
        c = chunk_after(c, layout, most, last);
        fo_block_range ranges[FO_MAX_ELEMENT_SLOTS];
        for (int k = 0; k < FO_MAX_ELEMENT_SLOTS; k++)
            if (d.slots[k]) {
                ranges[k] = range_of(view->arrays[FO_STATE + k].data - origin, layout, c);
                kernels->decode_int8(d.slots[k], &ranges[k]);
            }

        d.position = c.begin;
        const ptrdiff_t from = begin > c.begin ? begin : c.begin, to = smaller(end, c.end);
        if (flat) {
            fo_run run = fo_flat_run(walker, view, from - origin, to - origin);
            for (int k = 0; k < FO_MAX_ELEMENT_SLOTS; k++)
                if (d.slots[k]) {
                    run.data[FO_STATE + k] = (char *)(d.slots[k] + (from - c.begin));
                    run.formats[FO_STATE + k] = FO_BFLOAT16;
                }
            walker->visit(walker->context, &run);
        } else {
            walk_exactly(walker, view, &d, from - origin, to - origin);
        }

        for (int k = 0; k < FO_MAX_ELEMENT_SLOTS; k++)
            if (d.slots[k] && walker->written >> (FO_STATE + k) & 1) {
                const uint64_t key = walker->key * (2 * k + 3);
                kernels->encode_int8(&ranges[k], d.slots[k], &key);
            }
    }
}

void fo_int8_to_bfloat16(uint16_t *values, const char *array, fo_int8_layout layout)
{
    uint16_t buffer[BUFFER_LENGTH(FLAT_BLOCKS)];
    const ptrdiff_t blocks = fo_blocks_before(layout, layout.size);
    for (chunk c = {0}; c.last < blocks;) {
        c = chunk_after(c, layout, FLAT_BLOCKS, blocks);
        const fo_block_range range = range_of((char *)array, layout, c);
        fo_current_kernels()->decode_int8(buffer, &range);
        memcpy(values + c.begin, buffer, range.length * sizeof *buffer);
    }
}

void fo_int8_from_bfloat16(char *array, const uint16_t *values, fo_int8_layout layout)
{
    uint16_t buffer[BUFFER_LENGTH(FLAT_BLOCKS)] = {0};
    const ptrdiff_t blocks = fo_blocks_before(layout, layout.size);
    for (chunk c = {0}; c.last < blocks;) {
        c = chunk_after(c, layout, FLAT_BLOCKS, blocks);
        const fo_block_range range = range_of(array, layout, c);
        memcpy(buffer, values + c.begin, range.length * sizeof *buffer);
        fo_current_kernels()->encode_int8(&range, buffer, NULL);
    }
}
