/* A copy on all threads, since one cannot use all of the memory's bandwidth. */
#include <string.h>

#include "fastoptim_training.h"
#include "threads/tasks.h"

enum { TASK_BYTES = 256 * 1024 };

typedef struct {
    char *to;
    const char *from;
} job;

static void copy_part(void *context, ptrdiff_t begin, ptrdiff_t count)
{
    const job *j = context;
    memcpy(j->to + begin, j->from + begin, count);
}

void fo_copy(char *to, const char *from, ptrdiff_t bytes)
{
    fo_run_range_on_pool(bytes, TASK_BYTES, copy_part, &(job){to, from});
}
