/* A product that fits in one tile has nothing to share among threads but its depth. Packed whole,
 * its factors would also be mostly padding. So it is packed and summed a slice at a time. */
#include <string.h>

#include "product/matmul.h"

/* The tasks depend on the depth alone, so the number of threads changes no bit. */
enum { MOST_TASKS = 16, SLICES_PER_TASK = 2, LOADS_PER_THREAD = 1 << 17 };

typedef struct {
    fo_product product;
    const fo_threads *threads;
    ptrdiff_t task_depth, sum_bytes;
    char *sums; /* one product for each task */
} job;

static void sum_slices(void *context, ptrdiff_t task, int thread_index)
{
    const job *j = context;
    const ptrdiff_t row_bytes = j->product.columns * fo_format_size(j->product.precision);
    const ptrdiff_t end = smaller(j->product.depth, (task + 1) * j->task_depth);
    const fo_threads alone = fo_at_most(j->threads, 1);
    char *const scratch = fo_scratch_of(j->threads, thread_index);
    char *const sum = memset(j->sums + task * j->sum_bytes, 0, j->sum_bytes);
    for (ptrdiff_t k = task * j->task_depth; k < end; k += FO_PARTIAL_DEPTH) {
        fo_product slice = j->product;
        slice.depth = smaller(FO_PARTIAL_DEPTH, end - k);
        slice.a.data += k * slice.a.row_step;
        slice.b.data += k * slice.b.row_step;
        fo_pack_product(&slice, scratch + FO_TILE_BYTES, &alone);
        fo_tile tile = {.rows = slice.rows, .columns = slice.columns, .data = scratch};
        fo_form_tile(&slice, &tile, false, NULL);
        for (ptrdiff_t row = 0; row < tile.rows; row++)
            slice.kernels->add(sum + row * row_bytes, tile.data + row * tile.row_step,
                               slice.precision, tile.columns);
    }
}

bool fo_deep_matmul(fo_product product, char *out, const fo_threads *all)
{
    const ptrdiff_t size = product.rows * product.columns;
    const ptrdiff_t slices = divide_up(product.depth, FO_PARTIAL_DEPTH * MOST_TASKS);
    job j = {product, .task_depth = larger(slices, SLICES_PER_TASK) * FO_PARTIAL_DEPTH,
             .sum_bytes = round_up(size * fo_format_size(product.precision), 64)};
    const ptrdiff_t tasks = divide_up(product.depth, j.task_depth);
    const double loads = (double)product.depth * round_up(product.columns, FO_WIDEST_PANEL) *
                         divide_up(product.rows, FO_MICRO_ROWS);
    fo_threads threads =
        fo_at_most(all, loads < tasks * LOADS_PER_THREAD ? loads / LOADS_PER_THREAD : tasks);

    /* Whichever factors a slice packs, this has room for both. */
    const ptrdiff_t packed = FO_PARTIAL_DEPTH * (FO_TILE_ROWS + FO_TILE_COLUMNS) * sizeof(double);
    fo_memory *sums = fo_borrow(FO_WORKSPACE, tasks * j.sum_bytes);
    const bool has_memory = sums && fo_borrow_scratch(&threads, FO_TILE_BYTES + packed + 64);
    if (has_memory) {
        j.threads = &threads;
        j.sums = fo_bytes_of(sums);
        fo_run_tasks(&threads, tasks, false, sum_slices, &j);
        memcpy(out, j.sums, size * fo_format_size(product.precision));
        for (ptrdiff_t task = 1; task < tasks; task++)
            fo_in_precision(fo_current_kernels(), product.precision)
                ->product->add(out, j.sums + task * j.sum_bytes, product.precision, size);
        fo_give_back(FO_THREAD_SCRATCH, threads.scratch);
    }
    fo_give_back(FO_WORKSPACE, sums);
    return has_memory;
}
