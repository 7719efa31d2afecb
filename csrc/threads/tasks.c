#include <stdatomic.h>

#include "integers.h"
#include "threads/tasks.h"

enum { MAX_SHARES = 64 };

/* A thread starts on its own share, so it streams through memory and meets the same data at each
 * step. Then it helps with the others, whose owners may be late or absent. */
typedef struct {
    _Alignas(64) atomic_ptrdiff_t claimed;
    ptrdiff_t first, size;
} share;

typedef struct {
    fo_task *task;
    void *context;
    bool backwards;
    int share_count;
    share shares[MAX_SHARES];
} job;

static void claim_tasks(void *argument, int thread_index)
{
    job *j = argument;
    const fp_mode previous = enter_kernel_mode();
    for (int i = 0; i < j->share_count; i++) {
        share *s = &j->shares[(thread_index + i) % j->share_count];
        /* Read before incrementing, so that the threads do not all write to a finished share. */
        for (ptrdiff_t k; s->claimed < s->size && (k = s->claimed++) < s->size;)
            j->task(j->context, s->first + (j->backwards ? s->size - 1 - k : k), thread_index);
    }
    set_fp_mode(previous);
}

void fo_run_tasks(const fo_threads *threads, ptrdiff_t task_count, bool backwards, fo_task *task,
                  void *context)
{
    if (threads->count == 1) {
        for (ptrdiff_t k = 0; k < task_count; k++)
            task(context, backwards ? task_count - 1 - k : k, 0);
        return;
    }
    job j;
    j.task = task;
    j.context = context;
    j.backwards = backwards;
    j.share_count = threads->count < MAX_SHARES ? threads->count : MAX_SHARES;
    for (int i = 0; i < j.share_count; i++) {
        atomic_init(&j.shares[i].claimed, 0);
        j.shares[i].first = task_count * i / j.share_count;
        j.shares[i].size = task_count * (i + 1) / j.share_count - j.shares[i].first;
    }
    /* The executor may start threads, which inherit this thread's mode and may serve others. */
    set_fp_mode(threads->user_mode);
    threads->executor->run(threads->executor, threads->count, claim_tasks, &j);
    set_fp_mode(KERNEL_FP_MODE);
}

typedef struct {
    fo_range_task *task;
    void *context;
    ptrdiff_t length, task_length;
} range;

static void run_part(void *context, ptrdiff_t task, int thread_index)
{
    (void)thread_index;
    const range *r = context;
    const ptrdiff_t begin = task * r->task_length;
    r->task(r->context, begin, smaller(r->task_length, r->length - begin));
}

void fo_run_range(const fo_threads *threads, ptrdiff_t length, ptrdiff_t task_length,
                  fo_range_task *task, void *context)
{
    const ptrdiff_t tasks = divide_up(length, task_length);
    const fo_threads some = fo_at_most(threads, tasks / 2);
    fo_run_tasks(&some, tasks, false, run_part, &(range){task, context, length, task_length});
}

void fo_run_range_on_pool(ptrdiff_t length, ptrdiff_t task_length, fo_range_task *task,
                          void *context)
{
    const fo_executor executor = fo_pool_executor();
    const fo_threads all = {&executor, executor.size, .user_mode = enter_kernel_mode()};
    fo_run_range(&all, length, task_length, task, context);
    set_fp_mode(all.user_mode);
}
