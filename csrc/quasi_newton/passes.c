/* Shares the blocks of a pass among threads. The tasks depend on the size alone, and their totals
 * are added in order, so the threads change no bit. */
#include <string.h>

#include "integers.h"
#include "quasi_newton/solver.h"

typedef struct {
    fo_workspace *work;
    fo_block_handler *handler;
    const void *context;
    ptrdiff_t task_bytes, totals_bytes;
} job;

ptrdiff_t fo_totals_bytes(ptrdiff_t sum_count)
{
    return round_up(sizeof(fo_totals) + sum_count * sizeof(double), FO_LINE);
}

fo_threads fo_threads_for_bytes(const fo_workspace *work, double bytes)
{
    const double useful = bytes / (512 * 1024);
    return fo_at_most(&work->threads, useful < FO_MAX_THREADS ? (ptrdiff_t)useful : FO_MAX_THREADS);
}

static fo_totals *totals_of(const job *j, ptrdiff_t task)
{
    return (fo_totals *)(j->work->task_totals + task * j->totals_bytes);
}

static void run_task(void *context, ptrdiff_t task, int thread_index)
{
    (void)thread_index;
    const job *j = context;
    _Alignas(FO_LINE) char scratch[FO_BLOCK_BYTES];
    fo_block block = {j->work, &j->work->solver, j->work->kernels, .scratch = scratch,
                      .totals = totals_of(j, task)};
    memset(block.totals, 0, j->totals_bytes);
    const ptrdiff_t end = smaller((task + 1) * j->task_bytes, j->work->bytes);
    for (block.at = task * j->task_bytes; block.at < end; block.at += FO_BLOCK_BYTES) {
        block.bytes = smaller(FO_BLOCK_BYTES, end - block.at);
        j->handler(&block, j->context);
    }
}

const fo_totals *fo_over_blocks(fo_workspace *work, fo_block_handler *handler, const void *context,
                                int sum_count, int vectors)
{
    const ptrdiff_t task_bytes = round_up(divide_up(work->bytes, FO_MOST_TASKS), FO_BLOCK_BYTES);
    const ptrdiff_t tasks = divide_up(work->bytes, task_bytes);
    job j = {work, handler, context, task_bytes, fo_totals_bytes(sum_count)};
    const fo_threads useful = fo_threads_for_bytes(work, (double)work->bytes * vectors);
    const fo_threads threads = fo_at_most(&useful, tasks);
    fo_run_tasks(&threads, tasks, false, run_task, &j);

    fo_totals *all = totals_of(&j, 0);
    for (ptrdiff_t task = 1; task < tasks; task++) {
        const fo_totals *part = totals_of(&j, task);
        for (int k = 0; k < 2; k++)
            all->maxima[k] = part->maxima[k] > all->maxima[k] ? part->maxima[k] : all->maxima[k];
        for (int k = 0; k < sum_count; k++)
            all->sums[k] += part->sums[k];
    }
    return all;
}
