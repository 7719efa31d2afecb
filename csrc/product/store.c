/* Stores a product whose factors may be far larger than itself, without copying either whole.
 * Unless it is large, each task forms one block over one stretch of the depth, slice by slice. */
#include <string.h>

#include "layout/gather.h"
#include "product/matmul.h"

enum { BLOCK_ROWS = 144, BLOCK_COLUMNS = 256 };

/* With both sides this long, blocks would pack the same slices too many times. */
enum { LONG_SIDE = 320 };

/* A product of few blocks has its depth cut into stretches, whose sums are added in order. The cut
 * depends on the sizes alone, so neither the threads nor the layouts change a bit. */
enum { WANTED_TASKS = 16, SHORTEST_STRETCH = 2 * FO_PARTIAL_DEPTH };

typedef struct {
    fo_product product;
    fo_threads threads;
    ptrdiff_t block_rows, block_columns, down, across;
    ptrdiff_t stretch, stretches, sum_bytes;
    char *sums; /* one product for each stretch */
} job;

static fo_product stretch_of(fo_product p, ptrdiff_t begin, ptrdiff_t depth)
{
    p.a.data += begin * p.a.row_step;
    p.b.data += begin * p.b.row_step;
    p.depth = depth;
    return p;
}

static fo_product block_at(const job *j, ptrdiff_t row, ptrdiff_t column)
{
    fo_product block = j->product;
    block.rows = smaller(j->block_rows, block.rows - row);
    block.columns = smaller(j->block_columns, block.columns - column);
    block.a.data += row * block.a.column_step;
    block.b.data += column * block.b.column_step;
    return block;
}

static void form_block(void *context, ptrdiff_t task, int thread_index)
{
    const job *j = context;
    const fo_product *p = &j->product;
    const ptrdiff_t size = fo_format_size(p->precision), part = task / (j->down * j->across);
    const ptrdiff_t row = task / j->across % j->down * j->block_rows;
    const ptrdiff_t column = task % j->across * j->block_columns;
    const ptrdiff_t begin = part * j->stretch, end = smaller(p->depth, begin + j->stretch);
    const fo_product block = block_at(j, row, column);
    const fo_threads alone = fo_at_most(&j->threads, 1);
    fo_tile tile = {.rows = block.rows,
                    .columns = block.columns,
                    .data = j->sums + part * j->sum_bytes + (row * p->columns + column) * size,
                    .row_step = p->columns * size};
    ptrdiff_t k = begin;
    do { /* An empty sum still writes its zeros. */
        fo_product slice = stretch_of(block, k, smaller(FO_PARTIAL_DEPTH, end - k));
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

/* The length of equal parts, a multiple of `unit`, into which `length` is cut. */
static ptrdiff_t even_part(ptrdiff_t length, ptrdiff_t longest, ptrdiff_t unit)
{
    return round_up(divide_up(length, divide_up(length, longest)), unit);
}

static job plan(fo_product p, const fo_threads *threads)
{
    const ptrdiff_t size = p.rows * p.columns;
    job j = {p, .sum_bytes = round_up(size * fo_format_size(p.precision), 64)};
    /* A block that is both narrow and shallow would be too little work for a task. */
    const int taller = p.columns <= BLOCK_COLUMNS / 8 && p.depth <= FO_PARTIAL_DEPTH / 8 ? 8 : 1;
    j.block_rows = even_part(p.rows, taller * BLOCK_ROWS, FO_MICRO_ROWS);
    j.block_columns = even_part(p.columns, BLOCK_COLUMNS, FO_WIDEST_PANEL);
    j.down = divide_up(p.rows, j.block_rows);
    j.across = divide_up(p.columns, j.block_columns);
    const ptrdiff_t most = divide_up(WANTED_TASKS, divide_up(size, BLOCK_ROWS * BLOCK_COLUMNS));
    j.stretch = larger(SHORTEST_STRETCH, round_up(divide_up(p.depth, most), FO_PARTIAL_DEPTH));
    j.stretches = larger(1, divide_up(p.depth, j.stretch));
    j.threads = fo_threads_for_product(threads, &p);
    j.threads = fo_at_most(&j.threads, j.stretches * j.down * j.across);
    return j;
}

/* Adds up the stretches' sums, and writes their total or its transpose. */
static void write_total(const job *j, char *out, bool turns)
{
    const fo_product *p = &j->product;
    const ptrdiff_t size = fo_format_size(p->precision), count = p->rows * p->columns;
    for (ptrdiff_t part = 1; part < j->stretches; part++)
        fo_product_kernels_for(p)->add(j->sums, j->sums + part * j->sum_bytes, p->precision, count);
    if (turns)
        fo_scatter((fo_grid){out, p->rows * size, size},
                   (fo_grid){j->sums, size, p->columns * size}, size, p->columns, p->rows);
    else
        memcpy(out, j->sums, count * size);
}

static bool store_in_slices(fo_product p, char *out, const fo_threads *threads)
{
    const bool transposed = is_quicker_transposed(&p), turns = transposed && p.columns > 1;
    if (transposed)
        p = (fo_product){p.b, p.a, p.depth, p.columns, p.rows, .precision = p.precision};
    job j = plan(p, threads);
    /* Whichever factors a slice packs, this has room for both. */
    const ptrdiff_t packed = FO_PARTIAL_DEPTH * (BLOCK_ROWS + BLOCK_COLUMNS);
    if (!fo_borrow_scratch(&j.threads, packed * fo_format_size(p.precision) + 64))
        return false;
    const bool is_direct = j.stretches == 1 && !turns;
    fo_memory *const sums = is_direct ? NULL : fo_borrow(FO_WORKSPACE, j.stretches * j.sum_bytes);
    if (is_direct || sums) {
        j.sums = sums ? fo_bytes_of(sums) : out;
        fo_run_tasks(&j.threads, j.stretches * j.down * j.across, false, form_block, &j);
    }
    if (sums)
        write_total(&j, out, turns);
    fo_give_back(FO_WORKSPACE, sums);
    fo_give_back(FO_THREAD_SCRATCH, j.threads.scratch);
    return is_direct || sums;
}

/* Packs both factors for all threads to share, a long stretch of the depth at a time. */
static bool store_in_tiles(fo_product p, char *out, const fo_threads *all)
{
    const ptrdiff_t depth = p.depth;
    fo_threads threads = fo_threads_for_product(all, &p);
    p.depth = smaller(depth, 2 * FO_PARTIAL_DEPTH);
    fo_memory *const packed = fo_borrow(FO_FACTORS, fo_packed_bytes(&p));
    const bool has_memory = packed && fo_borrow_scratch(&threads, FO_TILE_BYTES);
    for (ptrdiff_t k = 0; has_memory && k < depth; k += p.depth) {
        fo_matmul(stretch_of(p, k, smaller(p.depth, depth - k)),
                  (fo_matmul_result){out, k ? out : NULL, .gain = 1, .keep = 1},
                  fo_bytes_of(packed), &threads);
    }
    if (has_memory)
        fo_give_back(FO_THREAD_SCRATCH, threads.scratch);
    fo_give_back(FO_FACTORS, packed);
    return has_memory;
}

bool fo_store_product(fo_product p, char *out, const fo_threads *threads)
{
    return p.depth && smaller(p.rows, p.columns) >= LONG_SIDE ? store_in_tiles(p, out, threads)
                                                              : store_in_slices(p, out, threads);
}
