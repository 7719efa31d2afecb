#include "product/matmul.h"
#include "layout/gather.h"

enum { CACHED_BYTES = 1 << 18 };

typedef struct {
    fo_product product;
    fo_matmul_result result;
    const fo_threads *threads;
    ptrdiff_t tiles_down;
} matmul;

static void store_tile(const matmul *m, const fo_tile *tile)
{
    const fo_matmul_result *r = &m->result;
    const ptrdiff_t size = fo_format_size(m->product.precision), step = m->product.columns * size;
    const ptrdiff_t end = tile->column + tile->columns;
    for (ptrdiff_t row = tile->row; row < tile->row + tile->rows; row++) {
        const ptrdiff_t first = r->symmetric ? larger(row, tile->column) : tile->column;
        const ptrdiff_t at = row * step + first * size;
        const char *from =
            tile->data + (row - tile->row) * tile->row_step + (first - tile->column) * size;
        if (first < end)
            m->product.kernels->combine(r->out + at, r->gain, from, r->keep,
                                        r->addend ? r->addend + at : NULL, end - first);
        if (r->diagonal && first <= row && row < end) {
            char *const element = r->out + row * (step + size);
            if (size == sizeof(float))
                *(float *)element += (float)r->diagonal;
            else
                *(double *)element += r->diagonal;
        }
    }
}

/* Copies a rectangle above the diagonal to its place below. */
static void mirror(const matmul *m, ptrdiff_t row, ptrdiff_t rows, ptrdiff_t column, ptrdiff_t end)
{
    const ptrdiff_t size = fo_format_size(m->product.precision), step = m->product.columns * size;
    char *const out = m->result.out;
    if (column < end)
        fo_scatter((fo_grid){out + column * step + row * size, step, size},
                   (fo_grid){out + row * step + column * size, size, step}, size, end - column,
                   rows);
}

static void run_tile(void *context, ptrdiff_t task, int thread_index)
{
    const matmul *m = context;
    const fo_product *p = &m->product;
    const fo_matmul_result *r = &m->result;
    const ptrdiff_t size = fo_format_size(p->precision);
    const ptrdiff_t across = divide_up(p->columns, FO_TILE_COLUMNS);
    /* While all of B stays in the cache, a thread takes whole rows, as it will in a later pass. */
    const bool by_rows = !r->symmetric && p->depth * p->columns * size <= CACHED_BYTES;
    fo_tile tile = {.row = (by_rows ? task / across : task % m->tiles_down) * FO_TILE_ROWS,
                    .column = (by_rows ? task % across : task / m->tiles_down) * FO_TILE_COLUMNS,
                    .data = fo_scratch_of(m->threads, thread_index)};
    tile.rows = smaller(FO_TILE_ROWS, p->rows - tile.row);
    tile.columns = smaller(FO_TILE_COLUMNS, p->columns - tile.column);
    const ptrdiff_t bottom = tile.row + tile.rows, end = tile.column + tile.columns;
    if (m->result.symmetric && end <= tile.row)
        return;
    /* The kernel can store the product, or add it to `out`, without a buffer. */
    const bool adds = r->addend == r->out && r->keep == 1;
    const bool is_direct = r->gain == 1 && (adds || !r->addend) && !r->diagonal && !r->symmetric;
    if (is_direct) {
        tile.adds = adds;
        tile.row_step = p->columns * size;
        tile.data = r->out + tile.row * tile.row_step + tile.column * size;
    }
    fo_form_tile(p, &tile, r->symmetric, NULL);
    if (!is_direct)
        store_tile(m, &tile);
    if (!m->result.symmetric)
        return;
    for (ptrdiff_t row = tile.row; row < bottom; row++)
        mirror(m, row, 1, larger(row + 1, tile.column), smaller(bottom, end));
    mirror(m, tile.row, tile.rows, larger(bottom, tile.column), end);
}

void fo_matmul(fo_product product, fo_matmul_result result, char *memory, const fo_threads *threads)
{
    fo_pack_product(&product, memory, threads);
    const fo_threads some = fo_threads_for_product(threads, &product);
    matmul m = {product, result, threads, (product.rows + FO_TILE_ROWS - 1) / FO_TILE_ROWS};
    const ptrdiff_t tiles_across = (product.columns + FO_TILE_COLUMNS - 1) / FO_TILE_COLUMNS;
    fo_run_tasks(&some, m.tiles_down * tiles_across, false, run_tile, &m);
}
