/* Runs jobs on an OpenMP runtime that another library has loaded. Its workers spin between that
 * library's operations, and would compete with our pool for the cores. */
#include "fastoptim_threads.h"

typedef void gomp_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);

typedef struct {
    int (*thread_index)(void);
    int threads;
    fo_work *work;
    void *job;
} region;

static void run_thread(void *data)
{
    const region *r = data;
    const int index = r->thread_index();
    if (index < r->threads)
        r->work(r->job, index);
}

/* Always asks for all the threads, since libgomp ends those that a smaller region leaves out. */
static void run(const fo_executor *executor, int threads, fo_work *work, void *job)
{
    region r = {(int (*)(void))executor->omp_get_thread_num, threads, work, job};
    ((gomp_parallel *)executor->gomp_parallel)(run_thread, &r, executor->size, 0);
}

fo_executor fo_openmp_executor(uintptr_t parallel, uintptr_t thread_index, int size)
{
    return (fo_executor){run, size, parallel, thread_index};
}
