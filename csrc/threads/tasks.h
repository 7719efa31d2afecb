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
    fp_mode user_mode;    /* the calling thread's, before the step changed it */
    fo_memory *scratch;   /* scratch space for all the threads, or NULL */
    size_t scratch_bytes; /* of each thread's share */
} fo_threads;

/* The same threads, limited to the number that is useful, but at least one. */
static inline fo_threads fo_at_most(const fo_threads *threads, ptrdiff_t useful)
{
    fo_threads some = *threads;
    some.count = useful < 1 ? 1 : useful < threads->count ? (int)useful : threads->count;
    return some;
}

/* Gives each thread `bytes` of scratch space, a multiple of 64. Large buffers go there because the
 * caller's stack may be as small as 32 KiB. Returns false if there is no memory. */
static inline bool fo_borrow_scratch(fo_threads *threads, size_t bytes)
{
    threads->scratch_bytes = bytes;
    threads->scratch = fo_borrow(FO_THREAD_SCRATCH, threads->count * bytes);
    return threads->scratch;
}

static inline char *fo_scratch_of(const fo_threads *threads, int thread_index)
{
    return threads->scratch ? fo_bytes_of(threads->scratch) + thread_index * threads->scratch_bytes
                            : NULL;
}

typedef void fo_task(void *context, ptrdiff_t task, int thread_index);

/* The caller is in the kernels' floating-point mode, and every task runs in it. Each thread goes
 * through its share of the tasks in order, or `backwards`. */
void fo_run_tasks(const fo_threads *threads, ptrdiff_t task_count, bool backwards, fo_task *task,
                  void *context);

typedef void fo_range_task(void *context, ptrdiff_t begin, ptrdiff_t count);

/* Cuts the range from 0 to `length` into tasks of `task_length`, and uses a thread for each two. */
void fo_run_range(const fo_threads *threads, ptrdiff_t length, ptrdiff_t task_length,
                  fo_range_task *task, void *context);

/* The same outside a step: on the pool's threads, and from any floating-point mode. */
void fo_run_range_on_pool(ptrdiff_t length, ptrdiff_t task_length, fo_range_task *task,
                          void *context);

#endif
