#include "step/row_clock.h"
#include "gradients/merge_rows.h"
#include "integers.h"
#include "step/step.h"

enum { ROWS_PER_TASK = 128, PREFETCHED_ROWS = 8 };

/* Reaching a row costs about as much as updating this many elements. */
enum { WORK_PER_ROW = 64 };

typedef struct {
    const fo_threads *threads;
    const fo_catch_up_job *job;
    const int64_t *ids;
    ptrdiff_t count, width, rows_per_task;
} late_rows;

typedef struct {
    int64_t id, since;
} late_row;

/* Lists the late rows in a range, and advances their clocks. Two tasks may meet the same id, so a
 * task claims a row by an atomic exchange. Returns how many it claimed. */
static int claim(const late_rows *r, ptrdiff_t begin, ptrdiff_t end, late_row *claimed)
{
    int64_t *const clock = r->job->clock;
    const int64_t now = r->job->now, height = r->job->view->shape[0];
    const bool contended = r->ids && r->threads->count > 1;
    for (ptrdiff_t k = begin; k < end && r->ids; k++)
        __builtin_prefetch((const void *)((uintptr_t)clock + r->ids[k] * sizeof *clock), 1);
    int count = 0;
    for (ptrdiff_t k = begin; k < end; k++) {
        int64_t id = r->ids ? r->ids[k] : k;
        id += id < 0 ? height : 0;
        if (id < 0 || id >= height)
            continue;
        int64_t since = __atomic_load_n(&clock[id], __ATOMIC_RELAXED);
        if (!contended)
            clock[id] = now;
        else if (since != now)
            since = __atomic_exchange_n(&clock[id], now, __ATOMIC_RELAXED);
        claimed[count] = (late_row){id, since};
        count += since != now;
    }
    return count;
}

static void run_task(void *context, ptrdiff_t task, int thread_index)
{
    const late_rows *r = context;
    const fo_catch_up_job *job = r->job;
    char *const scratch = fo_scratch_of(r->threads, thread_index);
    const ptrdiff_t begin = task * r->rows_per_task;
    late_row rows[ROWS_PER_TASK];
    const int count = claim(r, begin, smaller(begin + r->rows_per_task, r->count), rows);
    for (int k = 0, ahead = 0; k < count; k++) {
        for (; r->ids && ahead < count && ahead <= k + PREFETCHED_ROWS; ahead++)
            fo_prefetch_rows(job->view, &rows[ahead].id, 1, r->width);
        job->handler(job->context, rows[k].id, rows[k].since, scratch);
    }
}

void fo_catch_up_late_rows(const fo_threads *threads, const fo_catch_up_job *job,
                           const int64_t *ids, ptrdiff_t count)
{
    if (!job->view->size || !count)
        return;
    const ptrdiff_t width = job->view->size / job->view->shape[0];
    const fo_threads some = fo_threads_for_work(threads, (double)count * (width + WORK_PER_ROW));
    late_rows r = {&some, job, ids, count, width, smaller(ROWS_PER_TASK, divide_up(32768, width))};
    fo_run_tasks(&some, divide_up(count, r.rows_per_task), false, run_task, &r);
}
