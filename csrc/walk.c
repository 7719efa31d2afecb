#include "walk.h"
#include "blocks.h"
#include "layout.h"

enum {
    CACHE_LINE = 64,
    DIRECT_TILE = 16384,            /* elements, when nothing is copied */
    STRIDED_TILE_BYTES = 16384,     /* stays in the first-level cache */
    TRANSPOSED_TILE_BYTES = 524288, /* stays in the second */
    TRANSPOSED_ROWS = 128 /* reads several cache lines at a time of the transposed array */
};

typedef struct {
    fo_layout layout;
    ptrdiff_t columns, rows;
    fo_grid blocks[FO_ROLES]; /* data is NULL where the kernel uses the array itself */
} tiling;

static ptrdiff_t smaller(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
static ptrdiff_t divide_up(ptrdiff_t a, ptrdiff_t b) { return (a + b - 1) / b; }

bool fo_is_flat(const fo_view *view)
{
    for (int role = 0; role < FO_ROLES; role++)
        if (view->arrays[role].strides)
            return false;
    return fo_is_native(&view->arrays[FO_GRADIENT]);
}

static void choose_tiles(tiling *t, const fo_view *view, char *scratch)
{
    const fo_axis *axes = t->layout.axes;
    int sizes[FO_ROLES] = {0}, copied_bytes = 0, copied_arrays = 0;
    for (int role = 0; role < FO_ROLES; role++) {
        const fo_array *a = &view->arrays[role];
        const bool contiguous = axes[0].steps[role] == a->itemsize || axes[0].length == 1;
        if (a->data && !(contiguous && fo_is_native(a))) {
            copied_bytes += sizes[role] = fo_format_size(fo_block_format(a));
            copied_arrays++;
        }
    }

    const ptrdiff_t budget = t->layout.transposed ? TRANSPOSED_TILE_BYTES : STRIDED_TILE_BYTES;
    const ptrdiff_t area = copied_bytes ? budget / copied_bytes : DIRECT_TILE;
    const ptrdiff_t least_rows = t->layout.transposed ? TRANSPOSED_ROWS : 1;
    t->columns = smaller(axes[0].length, area / smaller(least_rows, axes[1].length) / 16 * 16);
    t->rows = smaller(axes[1].length, area / t->columns);
    if (copied_bytes) /* Each row is padded by less than two lines. */
        t->rows = smaller(t->rows, FO_SCRATCH_BYTES / (t->columns * copied_bytes +
                                                       copied_arrays * 2 * CACHE_LINE));

    for (int role = 0; role < FO_ROLES; role++) {
        t->blocks[role].data = NULL;
        if (sizes[role]) {
            /* An odd number of lines spreads a column over the cache's sets. */
            const ptrdiff_t lines = divide_up(t->columns * sizes[role], CACHE_LINE) | 1;
            t->blocks[role] = (fo_grid){scratch, sizes[role], lines * CACHE_LINE};
            scratch += t->rows * lines * CACHE_LINE;
        }
    }
}

static void walk_tile(const fo_walker *walker, const fo_view *view, const tiling *t,
                      ptrdiff_t number)
{
    const fo_axis *axes = t->layout.axes;
    ptrdiff_t offsets[FO_ROLES + 1], extent[2];
    for (int role = 0; role <= FO_POSITION; role++)
        offsets[role] = t->layout.origin[role];
    for (int d = 0; d < t->layout.ndim; d++) {
        const ptrdiff_t side = d == 0 ? t->columns : d == 1 ? t->rows : 1;
        const ptrdiff_t tiles = divide_up(axes[d].length, side), first = number % tiles * side;
        number /= tiles;
        if (d < 2)
            extent[d] = smaller(side, axes[d].length - first);
        for (int role = 0; role <= FO_POSITION; role++)
            offsets[role] += first * axes[d].steps[role];
    }

    fo_run run = walker->run;
    run.count = extent[0];
    run.index += (uint32_t)offsets[FO_POSITION];
    run.index_step = (uint32_t)axes[0].steps[FO_POSITION];
    fo_grid homes[FO_ROLES] = {0};
    for (int role = 0; role < FO_ROLES; role++) {
        const fo_array *a = &view->arrays[role];
        run.formats[role] = fo_block_format(a);
        if (a->data)
            homes[role] =
                (fo_grid){a->data + offsets[role], axes[0].steps[role], axes[1].steps[role]};
        if (t->blocks[role].data)
            fo_gather(t->blocks[role], homes[role], a, extent[0], extent[1]);
    }
    for (ptrdiff_t row = 0; row < extent[1]; row++) {
        for (int role = 0; role < FO_ROLES; role++) {
            const fo_grid *grid = t->blocks[role].data ? &t->blocks[role] : &homes[role];
            run.data[role] = grid->data ? grid->data + row * grid->row_step : NULL;
        }
        walker->visit(walker->context, &run);
        run.index += (uint32_t)axes[1].steps[FO_POSITION];
    }
    for (int role = FO_WEIGHT; role < FO_ROLES; role++)
        if (t->blocks[role].data)
            fo_scatter(homes[role], t->blocks[role], view->arrays[role].itemsize, extent[0],
                       extent[1]);
}

static void walk_tiles(const fo_walker *walker, const fo_view *view, ptrdiff_t begin, ptrdiff_t end)
{
    tiling t;
    fo_lay_out(&t.layout, view);
    choose_tiles(&t, view, walker->scratch);
    const ptrdiff_t width = t.layout.axes[0].length, height = t.layout.axes[1].length;
    const ptrdiff_t tiles =
        divide_up(width, t.columns) * divide_up(height, t.rows) * (view->size / (width * height));
    /* Tile k belongs to the range that holds k * spacing. */
    const ptrdiff_t spacing = view->size / tiles, last = smaller(tiles, divide_up(end, spacing));
    for (ptrdiff_t number = divide_up(begin, spacing); number < last; number++)
        walk_tile(walker, view, &t, number);
}

void fo_walk(const fo_walker *walker, const fo_view *view, ptrdiff_t begin, ptrdiff_t end)
{
    if (!fo_is_flat(view)) {
        walk_tiles(walker, view, begin, end);
        return;
    }
    fo_run run = walker->run;
    run.count = end - begin;
    run.index += (uint32_t)begin;
    run.index_step = 1;
    for (int role = 0; role < FO_ROLES; role++) {
        const fo_array *a = &view->arrays[role];
        run.data[role] = a->data ? a->data + begin * a->itemsize : NULL;
        run.formats[role] = a->format;
    }
    walker->visit(walker->context, &run);
}
