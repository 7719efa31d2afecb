/* Shares the rows of a softmax loss among threads. */
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "integers.h"
#include "threads/tasks.h"
#include "training/kernels.h"

/* A task has about this many logits, and a row costs as much as ROW_COST more. */
enum { TASK_COST = 16384, ROW_COST = 48 };
enum { LONG_ROW = 65536 }; /* A lone row of this many logits is worth sharing. */

typedef struct {
    const fo_loss_batch *batch;
    fo_loss_rows_kernel *loss_rows;
    fo_threads threads;
    const fo_threads *within_row;
    ptrdiff_t task_rows;
    double share, *losses;
    atomic_bool invalid;
} job;

static void run_task(void *context, ptrdiff_t task, int thread_index)
{
    job *j = context;
    const ptrdiff_t first = task * j->task_rows;
    if (!j->loss_rows(j->batch, first, smaller(first + j->task_rows, j->batch->rows), j->share,
                      j->losses, fo_scratch_of(&j->threads, thread_index), j->within_row))
        j->invalid = true;
}

static double pairwise_sum(const double *x, ptrdiff_t count)
{
    if (count > 16)
        return pairwise_sum(x, count / 2) + pairwise_sum(x + count / 2, count - count / 2);
    double sum = 0;
    for (ptrdiff_t i = 0; i < count; i++)
        sum += x[i];
    return sum;
}

fo_loss_status fo_cross_entropy(const fo_loss_batch *batch, double *loss)
{
    ptrdiff_t counted = batch->rows;
    for (ptrdiff_t i = 0; batch->ignored_label && i < batch->rows; i++)
        counted -= batch->labels[i] == *batch->ignored_label;
    const ptrdiff_t task_rows = divide_up(TASK_COST, batch->classes + ROW_COST);
    const ptrdiff_t tasks = divide_up(batch->rows, task_rows);
    const fo_executor executor = fo_pool_executor();
    const fo_threads all = {&executor, executor.size, .user_mode = enter_kernel_mode()};
    job j = {batch,
             FO_CURRENT(fo_loss_rows),
             fo_at_most(&all, task_rows > 1 ? tasks / 2 : tasks),
             batch->rows == 1 && batch->classes >= LONG_ROW ? &all : NULL,
             task_rows,
             1.0 / counted,
             .losses = malloc(batch->rows * sizeof(double))};
    fo_loss_status status = FO_LOSS_NO_MEMORY;
    if (j.losses && fo_borrow_scratch(&j.threads, round_up(batch->classes * sizeof(double), 64))) {
        fo_run_tasks(&j.threads, tasks, false, run_task, &j);
        status = j.invalid ? FO_LOSS_BAD_LABEL : FO_LOSS_DONE;
        *loss = counted && !j.invalid ? pairwise_sum(j.losses, batch->rows) : NAN;
    }
    fo_give_back(FO_THREAD_SCRATCH, j.threads.scratch);
    free(j.losses);
    set_fp_mode(all.user_mode);
    return status;
}
