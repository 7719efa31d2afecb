/* A gradient for some rows of the weight. */
#include <string.h>

#include "gradients/merge_rows.h"
#include "gradients/source.h"
#include "kernels/kernels.h"

enum { PREFETCHED_ROWS = 16 };

/* Narrower rows are packed together, because copying one costs less than a kernel call. */
enum { PACKED_WIDTH = 128, PACKED_ELEMENTS = 1024, PACKED_BYTES = PACKED_ELEMENTS * 8 + 320 };
_Static_assert(PACKED_BYTES <= FO_SCRATCH_BYTES / (FO_OPERANDS + 1),
               "the scratch space is too small");

static ptrdiff_t first_to_prefetch(ptrdiff_t first)
{
    return first > FO_EARLY_ROWS ? first : FO_EARLY_ROWS;
}

static fo_array gradient_of(const fo_row *row, const fo_view *view)
{
    return (fo_array){.data = (char *)row->gradient,
                      .format = row->summed ? FO_FLOAT64 : view->arrays[FO_GRADIENT].format};
}

static void walk_each(fo_walker walker, const fo_view *view, const fo_rows *merged, ptrdiff_t first,
                      ptrdiff_t last)
{
    const ptrdiff_t width = merged->width;
    const fo_view without_gradient = fo_select_operands(view, ~(1u << FO_GRADIENT));
    for (ptrdiff_t k = first, ahead = first_to_prefetch(first); k < last; k++) {
        for (; ahead < last && ahead <= k + PREFETCHED_ROWS; ahead++)
            fo_prefetch_row(view, merged->rows[ahead].id, width);
        const int64_t id = merged->rows[k].id;
        fo_view row = fo_row_view(&without_gradient, id, width);
        row.arrays[FO_GRADIENT] = gradient_of(&merged->rows[k], view);
        walker.position = id * width;
        fo_walk(&walker, &row, 0, width);
    }
}

static char *pack_gradients(char *buffer, const fo_view *view, const fo_row *rows, ptrdiff_t count,
                            ptrdiff_t width)
{
    fo_add_row_kernel *const add_row = fo_current_kernels()->add_row;
    for (ptrdiff_t k = 0; k < count; k++) {
        const fo_array gradient = gradient_of(&rows[k], view);
        add_row((double *)buffer + k * width, gradient.data, gradient.format, width, true);
    }
    return buffer;
}

/* Every operand has the weight's format here. */
static void walk_packed(const fo_walker *walker, const fo_view *view, const fo_rows *merged,
                        ptrdiff_t first, ptrdiff_t last)
{
    const ptrdiff_t width = merged->width, most = PACKED_ELEMENTS / width;
    const ptrdiff_t bytes = width * fo_format_size(view->arrays[FO_WEIGHT].format);
    int64_t *const ids = (int64_t *)(walker->scratch + FO_OPERANDS * PACKED_BYTES);
    fo_run run = {.formats[FO_GRADIENT] = FO_FLOAT64, .row_ids = ids};
    for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++)
        if (view->arrays[operand].data) {
            run.data[operand] = walker->scratch + operand * PACKED_BYTES;
            run.formats[operand] = view->arrays[operand].format;
        }

    for (ptrdiff_t start = first, ahead = first_to_prefetch(first); start < last; start += most) {
        const fo_row *rows = merged->rows + start;
        const ptrdiff_t count = start + most < last ? most : last - start;
        for (ptrdiff_t k = 0; k < count && run.data[FO_WEIGHT]; k++) {
            ids[k] = rows[k].id;
            for (; ahead < last && ahead <= start + k + PREFETCHED_ROWS; ahead++)
                fo_prefetch_row(view, merged->rows[ahead].id, width);
            for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++)
                if (run.data[operand])
                    memcpy(run.data[operand] + k * bytes,
                           view->arrays[operand].data + rows[k].id * bytes, bytes);
        }
        run.data[FO_GRADIENT] = merged->all_summed
                                    ? (char *)rows->gradient
                                    : pack_gradients(walker->scratch, view, rows, count, width);
        run.length = count * width;
        walker->visit(walker->context, &run);
        for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++)
            if (run.data[operand] && walker->written >> operand & 1)
                for (ptrdiff_t k = 0; k < count; k++)
                    memcpy(view->arrays[operand].data + rows[k].id * bytes,
                           run.data[operand] + k * bytes, bytes);
    }
}

/* The first row that starts at `element` or later, and is in another group than the one before. */
static ptrdiff_t boundary(const fo_rows *merged, ptrdiff_t element)
{
    const ptrdiff_t group = merged->rows_per_segment;
    ptrdiff_t k = (element + merged->width - 1) / merged->width;
    while (k && k < merged->count && merged->rows[k].id / group == merged->rows[k - 1].id / group)
        k++;
    return k;
}

/* Takes the rows that start in the range. Packed rows share a run, in which positions would have to
 * be evenly spaced for stochastic rounding. */
static void walk_rows(const fo_source *source, const fo_view *view, const fo_walker *walker,
                      ptrdiff_t begin, ptrdiff_t end)
{
    const fo_rows *merged = source->data;
    const ptrdiff_t width = merged->width;
    const ptrdiff_t first = boundary(merged, begin), last = boundary(merged, end);
    if (width <= PACKED_WIDTH && fo_is_flat(view) && !fo_rounds_stochastically(view))
        walk_packed(walker, view, merged, first, last);
    else
        walk_each(*walker, view, merged, first, last);
}

static bool open_rows(fo_source *source, fo_result *result)
{
    const fo_rows *merged = source->data = fo_merge_rows(source->tensor, result);
    if (!merged)
        return false;
    source->size = merged->count * merged->width;
    source->needs_scratch = true;
    source->has_float64_range = source->tensor->view.arrays[FO_GRADIENT].format == FO_FLOAT64;
    return true;
}

static void close_rows(fo_source *source) { fo_free_rows(source->data); }

const fo_source_type fo_rows_source = {open_rows, walk_rows, close_rows, .covers_all_rows = false};
