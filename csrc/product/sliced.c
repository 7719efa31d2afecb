/* Stores a product whose factors may be far larger than itself. Each task forms one block of it
 * over one stretch of the depth, and packs a slice at a time, so no factor is copied whole. */
#include <string.h>

#include "layout/gather.h"
#include "product/matmul.h"

enum { BLOCK_ROWS = 144, BLOCK_COLUMNS = 256 };

/* A product of few blocks has its depth cut into stretches, whose sums are added in order. The cut
 * depends on the sizes alone, so neither the threads nor the layouts change a bit. */
enum { WANTED_TASKS = 16, SHORTEST_STRETCH = 2 * FO_PARTIAL_DEPTH };

typedef struct {
    fo_product product;
    fo_threads threads;
    ptrdiff_t block_rows, block_columns, down, across;
    ptrdiff_t stretch, sum_bytes;
    char *sums; /* one product for each stretch */
} job;

/* The first slice of the block that starts there. */
static fo_product slice_at(const job *j, ptrdiff_t row, ptrdiff_t column)
{
    fo_product slice = j->product;
    slice.rows = smaller(j->block_rows, slice.rows - row);
    slice.columns = smaller(j->block_columns, slice.columns - column);
    slice.depth = smaller(FO_PARTIAL_DEPTH, slice.depth);
    slice.a.data += row * slice.a.column_step;
    slice.b.data += column * slice.b.column_step;
    return slice;
}

static void form_block(void *context, ptrdiff_t task, int thread_index)
{
    const job *j = context;
    const fo_product *p = &j->product;
    const ptrdiff_t size = fo_format_size(p->precision), part = task / (j->down * j->across);
    const ptrdiff_t row = task / j->across % j->down * j->block_rows;
    const ptrdiff_t column = task % j->across * j->block_columns;
    const ptrdiff_t begin = part * j->stretch, end = smaller(p->depth, begin + j->stretch);
    const fo_product block = slice_at(j, row, column);
    const fo_threads alone = fo_at_most(&j->threads, 1);
    fo_tile tile = {.rows = block.rows,
                    .columns = block.columns,
                    .data = j->sums + part * j->sum_bytes + (row * p->columns + column) * size,
                    .row_step = p->columns * size};
    ptrdiff_t k = begin;
    do { /* An empty sum still writes its zeros. */
        fo_product slice = block;
        slice.depth = smaller(FO_PARTIAL_DEPTH, end - k);
        slice.a.data += k * slice.a.row_step;
        slice.b.data += k * slice.b.row_step;
        fo_pack_product(&slice, fo_scratch_of(&j->threads, thread_index), &alone);
        fo_form_tile(&slice, &tile, false, NULL);
        tile.adds = true;
    } while ((k += FO_PARTIAL_DEPTH) < end);
}

/* The kernel's vectors lie along the columns. If those are few, B^T A takes fewer multiply-adds,
 * and enough depth repays turning the result. */
static bool is_quicker_transposed(const fo_product *p)
{
    const double direct = (double)p->rows * round_up(p->columns, 16);
    const double transposed = (double)p->columns * round_up(p->rows, 16);
    if (p->rows == 1 || p->columns == 1)
        return p->rows > 1;
    return p->depth * (direct - 1.25 * transposed) > 32.0 * p->rows * p->columns;
}

bool fo_sliced_matmul(fo_product product, char *out, const fo_threads *all)
{
    const ptrdiff_t rows = product.rows, columns = product.columns, depth = product.depth;
    const ptrdiff_t size = fo_format_size(product.precision);
    const bool transposed = is_quicker_transposed(&product);
    job j = {.product = product, .sum_bytes = round_up(rows * columns * size, 64)};
    fo_product *const p = &j.product;
    if (transposed)
        p->a = product.b, p->b = product.a, p->rows = columns, p->columns = rows;
    j.block_rows = round_up(divide_up(p->rows, divide_up(p->rows, BLOCK_ROWS)), FO_MICRO_ROWS);
    j.block_columns = BLOCK_COLUMNS;
    j.down = divide_up(p->rows, j.block_rows);
    j.across = divide_up(p->columns, j.block_columns);
    const ptrdiff_t most =
        divide_up(WANTED_TASKS, divide_up(rows * columns, BLOCK_ROWS * BLOCK_COLUMNS));
    j.stretch = larger(SHORTEST_STRETCH, round_up(divide_up(depth, most), FO_PARTIAL_DEPTH));
    const ptrdiff_t parts = larger(1, divide_up(depth, j.stretch));
    const ptrdiff_t tasks = parts * j.down * j.across;

    j.threads = fo_threads_for_product(all, p);
    j.threads = fo_at_most(&j.threads, tasks);
    /* Whichever factors a slice packs, this has room for both. */
    if (!fo_borrow_scratch(&j.threads, FO_PARTIAL_DEPTH * (BLOCK_ROWS + BLOCK_COLUMNS) * size + 64))
        return false;
    const bool is_direct = parts == 1 && !(transposed && columns > 1);
    fo_memory *const sums = is_direct ? NULL : fo_borrow(FO_WORKSPACE, parts * j.sum_bytes);
    if (is_direct || sums) {
        j.sums = sums ? fo_bytes_of(sums) : out;
        fo_run_tasks(&j.threads, tasks, false, form_block, &j);
    }
    if (sums) {
        for (ptrdiff_t part = 1; part < parts; part++)
            fo_in_precision(fo_current_kernels(), p->precision)
                ->product->add(j.sums, j.sums + part * j.sum_bytes, p->precision, rows * columns);
        if (transposed && columns > 1)
            fo_scatter((fo_grid){out, columns * size, size}, (fo_grid){j.sums, size, rows * size},
                       size, rows, columns);
        else
            memcpy(out, j.sums, rows * columns * size);
    }
    fo_give_back(FO_WORKSPACE, sums);
    fo_give_back(FO_THREAD_SCRATCH, j.threads.scratch);
    return is_direct || sums;
}
