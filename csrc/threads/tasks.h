/* Shares numbered tasks among threads. */
#ifndef FO_TASKS_H
#define FO_TASKS_H

#include <stdbool.h>
#include <stddef.h>

#include "fastoptim_threads.h"
#include "threads/fp_mode.h"
#include "threads/scratch.h"

typedef struct {
    const fo_executor *executor;
    int count;
    fp_mode user_mode;  /* the calling thread's, before the step changed it */
    fo_memory *scratch; /* for each thread; NULL unless the step needs it */
} fo_threads;

/* No more threads than are useful, and at least one. */
static inline fo_threads fo_at_most(const fo_threads *threads, ptrdiff_t useful)
{
    fo_threads some = *threads;
    some.count = useful < 1 ? 1 : useful < threads->count ? (int)useful : threads->count;
    return some;
}

/* Returns false if there is no memory. */
static inline bool fo_borrow_scratch(fo_threads *threads)
{
    threads->scratch =
        fo_borrow(FO_THREAD_SCRATCH, (size_t)threads->count * FO_THREAD_SCRATCH_BYTES);
    return threads->scratch;
}

typedef void fo_task(void *context, ptrdiff_t task, int thread_index);

/* The caller is in the kernels' floating-point mode, and every task runs in it. Each thread goes
 * through its share of the tasks in order, or `backwards`. */
void fo_run_tasks(const fo_threads *threads, ptrdiff_t task_count, bool backwards, fo_task *task,
                  void *context);

#endif
