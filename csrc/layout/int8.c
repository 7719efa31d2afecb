/* Steps int8 state a few blocks at a time: decodes them, walks them, and encodes them again. */
#include <string.h>

#include "integers.h"
#include "kernels/kernels.h"
#include "layout/int8.h"

/* How many blocks are decoded at a time. A flat view takes few, which stay in the first-level
 * cache. A strided one takes more, because a transpose needs many rows. */
enum { FLAT_BLOCKS = 32, STRIDED_BLOCKS = 480 };

/* A buffer's length in elements. The kernels need room for one more block. */
#define BUFFER_LENGTH(blocks) (((blocks) + 1) * FO_BLOCK_LENGTH)
_Static_assert(FO_MAX_ELEMENT_SLOTS *BUFFER_LENGTH(STRIDED_BLOCKS) * sizeof(uint16_t) <=
                   FO_SCRATCH_BYTES - FO_GATHER_BYTES,
               "the scratch space is too small");

static ptrdiff_t start_of(fo_int8_layout layout, ptrdiff_t block)
{
    const ptrdiff_t per_segment = fo_blocks_per_segment(layout);
    return smaller(layout.size,
                   block / per_segment * layout.segment + block % per_segment * FO_BLOCK_LENGTH);
}

/* The blocks from `first` to `last`, which hold the elements from `begin` to `end`. */
typedef struct {
    ptrdiff_t first, last, begin, end, segment_end;
    uint16_t starts[STRIDED_BLOCKS + 1];
} chunk;

/* Makes `c` an empty chunk just before the block that holds `position`. */
static void start_at(chunk *c, fo_int8_layout layout, ptrdiff_t position)
{
    const ptrdiff_t segment = position / layout.segment, in_segment = position % layout.segment;
    c->last = segment * fo_blocks_per_segment(layout) + in_segment / FO_BLOCK_LENGTH;
    c->end = position - in_segment % FO_BLOCK_LENGTH;
    c->segment_end = smaller(layout.size, (segment + 1) * layout.segment);
}

/* Moves on to at most `most` blocks that start before `limit`. Returns false if there are none. */
static bool advance(chunk *c, fo_int8_layout layout, int most, ptrdiff_t limit)
{
    const ptrdiff_t begin = c->end;
    ptrdiff_t end = begin, segment_end = c->segment_end;
    int count = 0;
    for (c->starts[0] = 0; count < most && end < limit; c->starts[++count] = end - begin)
        if ((end += FO_BLOCK_LENGTH) >= segment_end) {
            end = segment_end;
            segment_end = smaller(layout.size, end + layout.segment);
        }
    c->first = c->last, c->last += count;
    c->begin = begin, c->end = end, c->segment_end = segment_end;
    return count;
}

static fo_block_range range_of(char *array, fo_int8_layout layout, const chunk *c)
{
    return (fo_block_range){.codes = array + c->begin,
                            .headers = array + layout.size + FO_HEADER_BYTES * c->first,
                            .first = c->first,
                            .count = (int)(c->last - c->first),
                            .starts = c->starts,
                            .ahead = {(uintptr_t)array + c->begin, (uintptr_t)array + c->begin}};
}

/* While slot k is encoded, it prefetches its share of the gradient and weights that follow the run.
 */
static void look_ahead(fo_block_range *range, const fo_run *run, int k)
{
    for (int operand = FO_GRADIENT; operand <= FO_WEIGHT; operand++)
        if (run->data[operand])
            range->ahead[operand] = (uintptr_t)run->data[operand] +
                                    run->length * fo_format_size(run->formats[operand]) +
                                    k * range->count * FO_FETCHED_BYTES;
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
    /* Walk in the buffers' order. The other operands are then the ones that get transposed, which
     * is faster for their wider elements. */
    fo_walker inner = *walker;
    inner.in_c_order = true;
    fo_walk(&inner, &view, 0, view.size);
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

    const bool flat = fo_is_flat(view);
    const int most = flat ? FLAT_BLOCKS : STRIDED_BLOCKS;
    uint16_t *const buffers = (uint16_t *)(walker->scratch + FO_GATHER_BYTES);
    decoded d = {0};
    for (int k = 0; k < FO_MAX_ELEMENT_SLOTS; k++)
        if (fo_is_int8(&view->arrays[FO_STATE + k]))
            d.slots[k] = buffers + k * BUFFER_LENGTH(most);

    chunk c;
    for (start_at(&c, layout, begin); advance(&c, layout, most, end);) {
        fo_block_range ranges[FO_MAX_ELEMENT_SLOTS];
        for (int k = 0; k < FO_MAX_ELEMENT_SLOTS; k++)
            if (d.slots[k]) {
                ranges[k] = range_of(view->arrays[FO_STATE + k].data - origin, layout, &c);
                kernels->decode_int8(d.slots[k], &ranges[k]);
            }

        d.position = c.begin;
        const ptrdiff_t from = begin > c.begin ? begin : c.begin, to = smaller(end, c.end);
        if (flat) {
            fo_run run;
            fo_fill_flat_run(&run, walker, view, from - origin, to - origin);
            for (int k = 0; k < FO_MAX_ELEMENT_SLOTS; k++)
                if (d.slots[k]) {
                    run.data[FO_STATE + k] = (char *)(d.slots[k] + (from - c.begin));
                    run.formats[FO_STATE + k] = FO_BFLOAT16;
                    look_ahead(&ranges[k], &run, k);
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
    chunk c;
    for (start_at(&c, layout, 0); advance(&c, layout, FLAT_BLOCKS, layout.size);) {
        const fo_block_range range = range_of((char *)array, layout, &c);
        fo_current_kernels()->decode_int8(buffer, &range);
        memcpy(values + c.begin, buffer, (c.end - c.begin) * sizeof *buffer);
    }
}

void fo_int8_from_bfloat16(char *array, const uint16_t *values, fo_int8_layout layout)
{
    uint16_t buffer[BUFFER_LENGTH(FLAT_BLOCKS)] = {0};
    chunk c;
    for (start_at(&c, layout, 0); advance(&c, layout, FLAT_BLOCKS, layout.size);) {
        const fo_block_range range = range_of(array, layout, &c);
        memcpy(buffer, values + c.begin, (c.end - c.begin) * sizeof *buffer);
        fo_current_kernels()->encode_int8(&range, buffer, NULL);
    }
}
