/* A gradient for some rows of the weight. The others are visited only if the source must cover
 * all rows. */
#include "gradients/rows.h"
#include "integers.h"

enum {
    /* Rows up to this wide are copied together into one run, which costs less than a run each. */
    PACKED_WIDTH = 128,
    PACKED_ELEMENTS = 1024,
    PACKED_BYTES = PACKED_ELEMENTS * 8 + 320, /* The odd size spreads the buffers over the cache. */
    PREFETCHED_ROWS = 16,
    ROW_WORK = 16 /* Reaching a row takes as long as updating this many elements. */
};
_Static_assert(PACKED_BYTES <= FO_SCRATCH_BYTES / FO_OPERANDS, "the scratch space is too small");

static inline __attribute__((always_inline)) void
prefetch_rows(const fo_source *source, const fo_view *view, ptrdiff_t first, ptrdiff_t last)
{
    const fo_rows *rows = source->data;
    if (first >= last)
        return;
    fo_prefetch_rows(view, rows->ids + first, last - first, rows->width);
    const fo_reduced_slot slot = source->tensor->reduced[0];
    if (slot.data && slot.extent == FO_PER_ROW && view->arrays[FO_WEIGHT].data)
        for (ptrdiff_t k = first; k < last; k++)
            __builtin_prefetch(slot.data + rows->ids[k] * fo_format_size(slot.format), 1, 2);
}

/* Adds one merged row's gradient to the runs of its other operands. */
typedef struct {
    const fo_rows *rows;
    const fo_walker *walker;
    ptrdiff_t row;
} row_relay;

static void relay_run(void *context, const fo_run *run)
{
    const row_relay *r = context;
    const ptrdiff_t start = r->rows->ids[r->row] * r->rows->width;
    FO_FOR_EACH_SLICE (slice, run, FO_ROW_BUFFER_LENGTH) {
        const fo_row_block block = {r->row, 1, slice.position - start, slice.length};
        slice.data[FO_GRADIENT] = fo_read_rows(r->rows, block, fo_row_buffer(r->walker));
        slice.formats[FO_GRADIENT] = r->rows->format;
        r->walker->visit(r->walker->context, &slice);
    }
}

/* Takes any layout and storage. `view` has no gradient. */
static void walk_each(const fo_source *source, const fo_view *view, const fo_walker *walker,
                      ptrdiff_t first, ptrdiff_t last)
{
    const fo_rows *rows = source->data;
    row_relay relay = {rows, walker, first};
    fo_walker inner = *walker;
    inner.visit = relay_run;
    inner.context = &relay;
    inner.in_c_order = true;
    prefetch_rows(source, view, first, smaller(last, first + PREFETCHED_ROWS));
    for (; relay.row < last; relay.row++) {
        const ptrdiff_t ahead = relay.row + PREFETCHED_ROWS;
        prefetch_rows(source, view, ahead, smaller(last, ahead + 1));
        const int64_t id = rows->ids[relay.row];
        const fo_view row = fo_row_view(view, id, rows->width);
        inner.position = id * rows->width;
        fo_walk(&inner, &row, 0, rows->width);
    }
}

/* Copies the run's rows between one of the view's arrays and the run, with `gather` or `scatter`.
 */
static void copy_rows(void (*copy)(const fo_row_copy *), const fo_view *view, const fo_run *run,
                      int operand, ptrdiff_t count, ptrdiff_t width)
{
    const fo_array *a = &view->arrays[operand];
    const ptrdiff_t size = fo_format_size(a->format), bytes = width * size;
    fo_row_copy c = {
        a->data, run->data[operand], run->row_ids, count, bytes, a->strides ? a->strides[0] : bytes,
        bytes};
    if (!a->strides || width == 1 || a->strides[1] == size) {
        copy(&c);
        return;
    }
    c.bytes = size;
    for (ptrdiff_t column = 0; column < width; column++, c.buffer += size) {
        c.table = a->data + column * a->strides[1];
        copy(&c);
    }
}

static void walk_packed(const fo_source *source, const fo_view *view, const fo_walker *walker,
                        ptrdiff_t first, ptrdiff_t last)
{
    const fo_rows *rows = source->data;
    const ptrdiff_t width = rows->width, most = PACKED_ELEMENTS / width;
    fo_run run = {.formats[FO_GRADIENT] = rows->format};
    for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++)
        if (view->arrays[operand].data) {
            run.data[operand] = walker->scratch + operand * PACKED_BYTES;
            run.formats[operand] = view->arrays[operand].format;
        }

    /* The processor overlaps the loads of the narrowest rows by itself. */
    const bool prefetches = width > 2;
    if (prefetches)
        prefetch_rows(source, view, first, smaller(last, first + most));
    for (ptrdiff_t start = first; start < last; start += most) {
        const ptrdiff_t count = smaller(most, last - start);
        run.row_ids = rows->ids + start;
        run.length = count * width;
        for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++)
            if (run.data[operand])
                copy_rows(rows->kernels->gather, view, &run, operand, count, width);
        if (prefetches)
            prefetch_rows(source, view, start + count, smaller(last, start + count + most));
        run.data[FO_GRADIENT] =
            fo_read_rows(rows, (fo_row_block){start, count, 0, width}, fo_row_buffer(walker));
        walker->visit(walker->context, &run);
        for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++)
            if (run.data[operand] && walker->written >> operand & 1)
                copy_rows(rows->kernels->scatter, view, &run, operand, count, width);
    }
}

/* The first element from `i` on that has terms, or that has none; or else `end`. */
static ptrdiff_t next_with(bool terms, const double *totals, ptrdiff_t i, ptrdiff_t end)
{
    while (i < end && fo_has_terms(totals[i]) != terms)
        i++;
    return i;
}

/* For a table of totals. A walker that writes gets copies of all elements, and only those with
 * terms are stored. One that reads must not see the others, so it gets short runs. */
static void walk_totals(const fo_rows *rows, const fo_view *view, const fo_walker *walker,
                        ptrdiff_t begin, ptrdiff_t end)
{
    const double *const totals = rows->totals;
    for (ptrdiff_t stop; begin < end; begin = stop) {
        begin = walker->written ? begin : next_with(true, totals, begin, end);
        stop = smaller(begin + PACKED_ELEMENTS, end);
        stop = walker->written ? stop : next_with(false, totals, begin, stop);
        fo_run table, run;
        fo_fill_flat_run(&table, walker, view, begin, stop);
        run = table;
        run.formats[FO_GRADIENT] = rows->format;
        run.data[FO_GRADIENT] = (char *)(totals + begin);
        if (rows->format == FO_FLOAT32)
            rows->kernels->round_totals((float *)(run.data[FO_GRADIENT] = fo_row_buffer(walker)),
                                        totals + begin, run.length);
        for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++)
            if (run.data[operand] && walker->written >> operand & 1)
                run.data[operand] =
                    memcpy(walker->scratch + operand * PACKED_BYTES, table.data[operand],
                           run.length * fo_format_size(run.formats[operand]));
        walker->visit(walker->context, &run);
        for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++)
            if (run.data[operand] != table.data[operand])
                rows->kernels->store_with_terms(table.data[operand], run.data[operand],
                                                totals + begin, run.length,
                                                fo_format_size(run.formats[operand]));
    }
}

/* The row at which a range is cut. Rows that share a block of int8 state stay in one range. */
static ptrdiff_t boundary(const fo_source *source, ptrdiff_t element)
{
    const fo_rows *rows = source->data;
    const ptrdiff_t segment = fo_rows_per_segment(&source->tensor->view);
    ptrdiff_t k = fo_row_at_share(rows, element, source->size);
    while (segment > 1 && k && k < rows->count &&
           rows->ids[k] / segment == rows->ids[k - 1] / segment)
        k++;
    return k;
}

static void walk_rows(const fo_source *source, const fo_view *view, const fo_walker *walker,
                      ptrdiff_t begin, ptrdiff_t end)
{
    if (source->covers_all_rows && !walker->skips_zeros) {
        fo_walk_dense_rows(source, view, walker, begin, end);
        return;
    }
    const fo_rows *rows = source->data;
    const fo_view others = fo_select_operands(view, ~(1u << FO_GRADIENT));
    if (rows->totals) {
        walk_totals(rows, &others, walker, begin, end);
        return;
    }
    /* Stochastic rounding needs evenly spaced positions, which packed rows do not have. */
    const bool packs = rows->width <= PACKED_WIDTH && (view->ndim <= 2 || fo_is_flat(&others)) &&
                       !fo_rounds_stochastically(view);
    (packs ? walk_packed : walk_each)(source, &others, walker, boundary(source, begin),
                                      boundary(source, end));
}

static bool open_rows(fo_source *source, fo_result *result)
{
    const fo_view *view = &source->tensor->view;
    const fo_rows *rows = source->data = fo_merge_rows(source, &view->arrays[FO_GRADIENT], result);
    if (!rows)
        return false;
    source->size = source->covers_all_rows ? view->size : rows->count * rows->width;
    source->extra_work = rows->totals ? 0 : (double)rows->count * ROW_WORK;
    if (rows->lists.starts)
        source->extra_work += (double)rows->term_count * rows->width;
    source->needs_scratch = true;
    source->has_float64_range = rows->format == FO_FLOAT64;
    if (source->wants_exponent)
        source->exponent = fo_rows_exponent(rows, source->threads);
    return true;
}

static void close_rows(fo_source *source) { fo_free_rows(source->data); }

const fo_source_type fo_rows_source = {.open = open_rows, .walk = walk_rows, .close = close_rows};
