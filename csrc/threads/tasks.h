/* Shares numbered tasks among a executor's threads, which take on the kernels' floating-point mode.
 * The caller is in it already. */
#ifndef FO_TASKS_H
#define FO_TASKS_H

#include "fastoptim.h"

typedef void fo_task(void *context, ptrdiff_t task, int seat);

void fo_run_tasks(const fo_executor *executor, int seats, ptrdiff_t count, fo_task *task,
                  void *context);

#endif
