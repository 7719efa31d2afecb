#include "layout/walk.h"
#include "integers.h"
#include "layout/axes.h"
#include "layout/gather.h"
#include "layout/int8.h"

enum {
    CACHE_LINE = 64,
    DIRECT_TILE = 16384,            /* elements, when nothing is copied */
    FOLDED_TILE = 2048,             /* elements */
    STRIDED_TILE_BYTES = 16384,     /* stays in the first-level cache */
    TRANSPOSED_TILE_BYTES = 262144, /* stays in the second-level cache */
    TRANSPOSED_ROWS = 64 /* reads several cache lines at a time of the transposed array */
};

typedef struct {
    fo_layout layout;
    ptrdiff_t columns, rows;
    fo_grid buffers[FO_OPERANDS]; /* data is NULL where the kernel uses the array itself */
} tiling;

typedef struct {
    ptrdiff_t columns, rows;
    fo_grid arrays[FO_OPERANDS]; /* where the tile lies in each operand */
    fo_run run;
} tile;

bool fo_is_flat(const fo_view *view)
{
    for (int operand = 0; operand < FO_OPERANDS; operand++)
        if (view->arrays[operand].strides)
            return false;
    return fo_is_loadable(&view->arrays[FO_GRADIENT]);
}

static void choose_tiles(tiling *t, const fo_view *view, char *scratch)
{
    const fo_axis *axes = t->layout.axes;
    int sizes[FO_OPERANDS] = {0}, copied_bytes = 0, copied_arrays = 0;
    for (int operand = 0; operand < FO_OPERANDS; operand++) {
        const fo_array *a = &view->arrays[operand];
        const bool contiguous =
            axes[0].steps[operand] == fo_format_size(a->format) || axes[0].length == 1;
        if (a->data && !(contiguous && fo_is_loadable(a))) {
            copied_bytes += sizes[operand] = fo_format_size(fo_gathered_format(a));
            copied_arrays++;
        }
    }

    const ptrdiff_t budget = t->layout.transposed ? TRANSPOSED_TILE_BYTES : STRIDED_TILE_BYTES;
    const ptrdiff_t area = copied_bytes ? budget / copied_bytes : DIRECT_TILE;
    const ptrdiff_t least_rows = t->layout.transposed ? TRANSPOSED_ROWS : 1;
    t->columns = smaller(axes[0].length, area / smaller(least_rows, axes[1].length) / 16 * 16);
    t->rows = smaller(axes[1].length, area / t->columns);
    if (copied_bytes) /* Each row is padded by less than two lines. */
        t->rows = smaller(t->rows, FO_GATHER_BYTES / (t->columns * copied_bytes +
                                                      copied_arrays * 2 * CACHE_LINE));

    for (int operand = 0; operand < FO_OPERANDS; operand++) {
        t->buffers[operand].data = NULL;
        if (sizes[operand]) {
            /* Rows of an odd number of cache lines keep a column from falling in one cache set. */
            const ptrdiff_t lines = divide_up(t->columns * sizes[operand], CACHE_LINE) | 1;
            t->buffers[operand] = (fo_grid){scratch, sizes[operand], lines * CACHE_LINE};
            scratch += t->rows * lines * CACHE_LINE;
        }
    }
}

/* For a layout with short leading axes. Together they form a tile's columns, and the whole tile is
 * one run. */
static void choose_folded_tiles(tiling *t, const fo_view *view, char *scratch)
{
    const fo_axis *axes = t->layout.axes;
    const int row_axis = t->layout.short_axes;
    t->columns = 1;
    for (int d = 0; d < row_axis; d++)
        t->columns *= axes[d].length;
    t->rows = smaller(axes[row_axis].length, FOLDED_TILE / t->columns);

    for (int operand = 0; operand < FO_OPERANDS; operand++) {
        const fo_array *a = &view->arrays[operand];
        bool direct = fo_is_loadable(a);
        ptrdiff_t step = fo_format_size(a->format);
        for (int d = 0; d <= row_axis; step *= axes[d++].length)
            direct &= axes[d].steps[operand] == step;
        const int size = fo_format_size(fo_gathered_format(a));
        char *buffer = scratch + operand * (FOLDED_TILE * sizeof(double) + 5 * CACHE_LINE);
        t->buffers[operand] =
            (fo_grid){a->data && !direct ? buffer : NULL, size, t->columns * size};
    }
}

static ptrdiff_t tile_side(const tiling *t, int axis)
{
    const int short_axes = t->layout.short_axes;
    if (short_axes)
        return axis < short_axes ? t->layout.axes[axis].length : axis == short_axes ? t->rows : 1;
    return axis == 0 ? t->columns : axis == 1 ? t->rows : 1;
}

static void locate_tile(tile *at, const fo_walker *walker, const fo_view *view, const tiling *t,
                        ptrdiff_t number)
{
    const fo_axis *axes = t->layout.axes;
    const int row_axis = t->layout.short_axes ? t->layout.short_axes : 1;
    ptrdiff_t offsets[FO_OPERANDS + 1];
    for (int operand = 0; operand <= FO_POSITION; operand++)
        offsets[operand] = t->layout.origin[operand];
    at->columns = t->columns;
    for (int d = t->layout.short_axes; d < t->layout.ndim; d++) {
        const ptrdiff_t side = tile_side(t, d);
        const ptrdiff_t tiles = divide_up(axes[d].length, side), first = number % tiles * side;
        number /= tiles;
        if (d <= row_axis)
            *(d == row_axis ? &at->rows : &at->columns) = smaller(side, axes[d].length - first);
        for (int operand = 0; operand <= FO_POSITION; operand++)
            offsets[operand] += first * axes[d].steps[operand];
    }

    at->run.key = walker->key;
    at->run.position = walker->position + offsets[FO_POSITION];
    at->run.position_step = axes[0].steps[FO_POSITION];
    for (int operand = 0; operand < FO_OPERANDS; operand++) {
        const fo_array *a = &view->arrays[operand];
        at->run.formats[operand] = fo_gathered_format(a);
        at->arrays[operand] = (fo_grid){a->data ? a->data + offsets[operand] : NULL,
                                        axes[0].steps[operand], axes[row_axis].steps[operand]};
    }
}

static void copy_rectangle(fo_grid buffer, fo_grid grid, const fo_array *a, ptrdiff_t columns,
                           ptrdiff_t rows, bool back)
{
    if (back)
        fo_scatter(grid, buffer, fo_format_size(a->format), columns, rows);
    else
        fo_gather(buffer, grid, a, columns, rows);
}

/* Copies one array's part of a tile into its buffer, or back. */
static void copy_tile(const tiling *t, const tile *at, const fo_array *a, int operand, bool back)
{
    const fo_grid buffer = t->buffers[operand], grid = at->arrays[operand];
    if (!t->layout.short_axes) {
        copy_rectangle(buffer, grid, a, at->columns, at->rows, back);
        return;
    }
    /* Column by column, so that the inner loop is the long one. */
    for (ptrdiff_t column = 0; column < at->columns; column++) {
        char *top = grid.data;
        for (ptrdiff_t d = 0, rest = column; rest; rest /= t->layout.axes[d++].length)
            top += rest % t->layout.axes[d].length * t->layout.axes[d].steps[operand];
        copy_rectangle((fo_grid){buffer.data + column * buffer.column_step, buffer.row_step, 0},
                       (fo_grid){top, grid.row_step, 0}, a, at->rows, 1, back);
    }
}

static void walk_tile(const fo_walker *walker, const fo_view *view, const tiling *t,
                      ptrdiff_t number)
{
    tile at = {0};
    locate_tile(&at, walker, view, t, number);
    for (int operand = 0; operand < FO_OPERANDS; operand++)
        if (t->buffers[operand].data)
            copy_tile(t, &at, &view->arrays[operand], operand, false);

    const ptrdiff_t runs = t->layout.short_axes ? 1 : at.rows;
    at.run.length = at.columns * at.rows / runs;
    for (ptrdiff_t row = 0; row < runs; row++) {
        for (int operand = 0; operand < FO_OPERANDS; operand++) {
            const fo_grid *grid =
                t->buffers[operand].data ? &t->buffers[operand] : &at.arrays[operand];
            at.run.data[operand] = grid->data ? grid->data + row * grid->row_step : NULL;
        }
        walker->visit(walker->context, &at.run);
        at.run.position += t->layout.axes[1].steps[FO_POSITION];
    }

    for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++)
        if (t->buffers[operand].data && walker->written >> operand & 1)
            copy_tile(t, &at, &view->arrays[operand], operand, true);
}

static void walk_tiles(const fo_walker *walker, const fo_view *view, ptrdiff_t begin, ptrdiff_t end)
{
    tiling t;
    fo_lay_out(&t.layout, view, walker->in_c_order);
    if (t.layout.short_axes)
        choose_folded_tiles(&t, view, walker->scratch);
    else
        choose_tiles(&t, view, walker->scratch);
    ptrdiff_t tiles = 1;
    for (int d = 0; d < t.layout.ndim; d++)
        tiles *= divide_up(t.layout.axes[d].length, tile_side(&t, d));
    /* To share the tiles out evenly, tile k goes to the range that holds element k * spacing. */
    const ptrdiff_t spacing = view->size / tiles, last = smaller(tiles, divide_up(end, spacing));
    for (ptrdiff_t number = divide_up(begin, spacing); number < last; number++)
        walk_tile(walker, view, &t, number);
}

static void walk_rows(fo_walker walker, const fo_view *view, ptrdiff_t first, ptrdiff_t count)
{
    ptrdiff_t shape[FO_MAX_DIMS];
    const fo_view rows = fo_slice_view(view, first, count, shape);
    walker.position += first * (view->size / view->shape[0]);
    walk_tiles(&walker, &rows, 0, rows.size);
}

void fo_walk(const fo_walker *walker, const fo_view *view, ptrdiff_t begin, ptrdiff_t end)
{
    if (fo_has_int8_state(view)) {
        fo_walk_int8(walker, view, begin, end);
        return;
    }
    if (walker->in_c_order && view->ndim > 1) {
        const ptrdiff_t width = view->size / view->shape[0];
        begin = divide_up(begin, width) * width;
        end = divide_up(end, width) * width;
        if (begin == end)
            return;
        if (!fo_is_flat(view)) {
            walk_rows(*walker, view, begin / width, (end - begin) / width);
            return;
        }
    }
    if (!fo_is_flat(view)) {
        walk_tiles(walker, view, begin, end);
        return;
    }
    fo_run run;
    fo_fill_flat_run(&run, walker, view, begin, end);
    walker->visit(walker->context, &run);
}
