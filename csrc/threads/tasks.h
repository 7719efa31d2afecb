/* Shares numbered tasks among threads. */
#ifndef FO_TASKS_H
#define FO_TASKS_H

#include <stdbool.h>
#include <stddef.h>

#include "fastoptim_threads.h"
#include "threads/fp_mode.h"

typedef struct {
    const fo_executor *executor;
    int count;
    fp_mode user_mode; /* the calling thread's, before the step changed it */
} fo_threads;

typedef void fo_task(void *context, ptrdiff_t task, int thread_index);

/* The caller is in the kernels' floating-point mode, and every task runs in it. Each thread goes
 * through its share of the tasks in order, or `backwards`. */
void fo_run_tasks(const fo_threads *threads, ptrdiff_t task_count, bool backwards, fo_task *task,
                  void *context);

#endif
