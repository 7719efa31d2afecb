/* The library's own threads. The caller works too, and never waits for a worker that has not
 * begun, so a core that BLAS or another process holds costs little. */
#include <stdatomic.h>

#include "fastoptim.h"
#include "threads/os.h"

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

/* About the cost of falling asleep and being woken. */
enum { SPIN_NANOSECONDS = 25000 };

enum { BRANCHES = 4 };

enum { IDLE, OFFERED, WORKING };

typedef struct {
    _Alignas(128) atomic_int state;
    atomic_bool asleep;
    fo_thread *thread;
} worker;

static worker workers[FO_MAX_THREADS]; /* by seat; seat 0 is the caller's */
static atomic_int thread_limit = 1;
static atomic_flag in_use = ATOMIC_FLAG_INIT;

/* These belong to the caller that holds `in_use`. Workers read `current` only while WORKING. */
static int started;
static bool watches_fork;
static struct {
    fo_work *work;
    void *job;
    int seats, cpu;
} current;

EXPORT int fastoptim_get_num_threads(void) { return thread_limit; }

EXPORT void fastoptim_set_num_threads(int threads)
{
    thread_limit = threads < 1 ? 1 : threads > FO_MAX_THREADS ? FO_MAX_THREADS : threads;
}

/* Waking is a system call, so it spreads down a tree. With several branches at the root, one
 * worker that is kept from its core holds back only a part of the others. */
static void wake_children(int seat)
{
    for (int child = BRANCHES * seat + 1; child <= BRANCHES * (seat + 1) && child < current.seats;
         child++)
        if (workers[child].asleep && atomic_exchange(&workers[child].asleep, false))
            fo_thread_wake(workers[child].thread);
}

static bool leave_offered(worker *w, int state)
{
    int expected = OFFERED;
    return w->state == OFFERED && atomic_compare_exchange_strong(&w->state, &expected, state);
}

static void sleep_unless_offered(worker *self)
{
    self->asleep = true;
    /* If the flag has been taken already, a wake is on its way and must be consumed. */
    if (self->state != OFFERED || !atomic_exchange(&self->asleep, false))
        fo_thread_sleep(self->thread);
}

/* Not a yield: a thread that gives its turn away is not let in promptly at its next wake. */
static void relax(void)
{
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("isb");
#endif
}

static void await_idle(const worker *w)
{
    const int64_t deadline = fo_nanoseconds() + SPIN_NANOSECONDS;
    while (w->state != IDLE)
        if (fo_nanoseconds() < deadline)
            relax();
        else
            fo_yield(); /* It may be waiting for this very core. */
}

static void serve(void *argument)
{
    worker *self = argument;
    const int seat = (int)(self - workers);
    for (;;) {
        const int64_t deadline = fo_nanoseconds() + SPIN_NANOSECONDS;
        while (self->state != OFFERED && fo_nanoseconds() < deadline)
            relax();
        if (leave_offered(self, WORKING)) {
            /* When BLAS spins on the other cores, Linux wakes us on the caller's. */
            if (current.cpu >= 0 && fo_current_cpu() == current.cpu)
                fo_thread_avoid_cpu(current.cpu);
            wake_children(seat);
            current.work(current.job, seat);
            self->state = IDLE;
        } else {
            sleep_unless_offered(self);
        }
    }
}

/* Only the forking thread lives on in the child. */
static void forget_workers(void)
{
    started = 0;
    atomic_flag_clear(&in_use);
}

/* Returns the number of seats that can be filled. */
static int start_workers(int seats)
{
    watches_fork = watches_fork || fo_on_fork(forget_workers);
    while (watches_fork && started + 1 < seats) {
        worker *w = &workers[started + 1];
        w->state = IDLE;
        w->asleep = false;
        if (!fo_thread_start(&w->thread, serve, w))
            break;
        started++;
    }
    return seats < started + 1 ? seats : started + 1;
}

static void run(const fo_executor *executor, int seats, fo_work *work, void *job)
{
    (void)executor;
    if (atomic_flag_test_and_set(&in_use)) {
        work(job, 0); /* Another caller has the workers, and so the cores are busy. */
        return;
    }
    current.work = work;
    current.job = job;
    current.cpu = fo_current_cpu();
    current.seats = start_workers(seats);
    /* Children first: a parent that finds its child asleep must find the offer made too. */
    for (int seat = current.seats - 1; seat > 0; seat--)
        workers[seat].state = OFFERED;
    wake_children(0);
    work(job, 0);
    for (int seat = 1; seat < current.seats; seat++)
        if (!leave_offered(&workers[seat], IDLE))
            await_idle(&workers[seat]);
    atomic_flag_clear(&in_use);
}

fo_executor fo_pool_executor(void) { return (fo_executor){.run = run, .size = thread_limit}; }
