/* A long copy is quicker on several threads, most of all into pages that are not mapped yet. */
#include <string.h>

#include "integers.h"
#include "threads/tasks.h"

enum { TASK_BYTES = 1 << 18, TASKS_PER_THREAD = 2 };

typedef struct {
    char *to;
    const char *from;
    ptrdiff_t bytes;
} copy;

static void copy_task(void *context, ptrdiff_t task, int thread_index)
{
    (void)thread_index;
    const copy *c = context;
    const ptrdiff_t at = task * TASK_BYTES;
    memcpy(c->to + at, c->from + at, smaller(TASK_BYTES, c->bytes - at));
}

void fo_copy_bytes(void *to, const void *from, ptrdiff_t bytes)
{
    const fo_executor pool = fo_pool_executor();
    const fo_threads all = {&pool, pool.size, enter_kernel_mode(), .scratch = NULL};
    const ptrdiff_t tasks = divide_up(bytes, TASK_BYTES);
    const fo_threads threads = fo_at_most(&all, tasks / TASKS_PER_THREAD);
    fo_run_tasks(&threads, tasks, false, copy_task, &(copy){to, from, bytes});
    set_fp_mode(all.user_mode);
}
