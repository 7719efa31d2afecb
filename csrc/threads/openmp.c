/* Runs jobs on an OpenMP runtime that another library has loaded. Its workers spin between that
 * library's operations, and would fight our pool for the cores. */
#include "fastoptim.h"

typedef void gomp_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);

typedef struct {
    int (*thread_number)(void);
    int seats;
    fo_work *work;
    void *job;
} region;

static void take_seat(void *data)
{
    const region *r = data;
    const int seat = r->thread_number();
    if (seat < r->seats)
        r->work(r->job, seat);
}

/* Always asks for the whole team: libgomp ends the threads that a smaller one leaves out. */
static void run(const fo_executor *executor, int seats, fo_work *work, void *job)
{
    region r = {(int (*)(void))executor->omp_get_thread_num, seats, work, job};
    ((gomp_parallel *)executor->gomp_parallel)(take_seat, &r, executor->size, 0);
}

fo_executor fo_openmp_executor(uintptr_t parallel, uintptr_t thread_number, int size)
{
    return (fo_executor){run, size, parallel, thread_number};
}
