/* A copy on all threads, since one cannot use all of the memory's bandwidth. */
#include <string.h>

#include "fastoptim_training.h"
#include "integers.h"
#include "threads/tasks.h"

enum { TASK_BYTES = 256 * 1024 };

typedef struct {
    char *to;
    const char *from;
    ptrdiff_t bytes;
} job;

static void copy_part(void *context, ptrdiff_t task, int thread_index)
{
    (void)thread_index;
    const job *j = context;
    const ptrdiff_t at = task * TASK_BYTES;
    memcpy(j->to + at, j->from + at, smaller(TASK_BYTES, j->bytes - at));
}

void fo_copy(char *to, const char *from, ptrdiff_t bytes)
{
    const fo_executor executor = fo_pool_executor();
    const fo_threads all = {&executor, executor.size, .user_mode = enter_kernel_mode()};
    const ptrdiff_t tasks = divide_up(bytes, TASK_BYTES);
    const fo_threads threads = fo_at_most(&all, tasks / 2);
    fo_run_tasks(&threads, tasks, false, copy_part, &(job){to, from, bytes});
    set_fp_mode(all.user_mode);
}
