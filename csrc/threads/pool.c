/* The library's own threads. The caller works too, and never waits for a worker that has not
 * begun, so a core that BLAS or another process holds costs little. */
#include <stdatomic.h>
#include <string.h>

#include "fastoptim_threads.h"
#include "threads/os.h"

/* About the cost of falling asleep and being woken. */
enum { SPIN_NANOSECONDS = 25000 };

enum { BRANCHES = 4 };

enum { IDLE, OFFERED, WORKING };

typedef struct {
    _Alignas(128) atomic_int state;
    atomic_bool asleep;
    fo_thread *thread;
} worker;

static worker workers[FO_MAX_THREADS]; /* by thread index; 0 is the caller's, and unused */
static atomic_int thread_limit = 1;
static atomic_bool auto_threads;
static atomic_bool watches_fork;
static atomic_flag in_use = ATOMIC_FLAG_INIT;

/* The number of CPUs in this thread's mask at its last `run`. It saves small steps a syscall. */
static _Thread_local int last_cpus = FO_MAX_THREADS;

/* These belong to the caller that holds `in_use`. Workers read `current` only while WORKING. */
static int started, confined; /* workers that exist, and those that were given current.mask */
static struct {
    fo_work *work;
    void *job;
    int threads;
    int avoided_cpu; /* the caller's, or -1 if the workers have no other */
    fo_affinity mask;
} current;

static int min_int(int a, int b) { return a < b ? a : b; }

/* Only the forking thread lives on in the child. */
static void forget_workers(void)
{
    started = confined = 0;
    atomic_flag_clear(&in_use);
}

static void set_threads(int limit, bool automatic)
{
    /* This must precede every job, or a fork could leave `in_use` set. Twice does no harm. */
    if (!watches_fork && fo_on_fork(forget_workers))
        watches_fork = true;
    thread_limit = limit < 1 ? 1 : min_int(limit, FO_MAX_THREADS);
    auto_threads = automatic;
}

void fastoptim_set_num_threads(int threads) { set_threads(threads, false); }

void fo_set_auto_threads(int limit) { set_threads(limit, true); }

int fo_get_auto_threads(void) { return auto_threads ? thread_limit : 0; }

int fastoptim_get_num_threads(void)
{
    fo_affinity mask;
    return auto_threads ? min_int(thread_limit, fo_get_affinity(&mask)) : thread_limit;
}

/* Waking a worker is a system call, so the workers share that job and wake each other down a tree.
 * The tree has several branches, so a worker that cannot get a core delays only some of the others.
 */
static void wake_children(int parent)
{
    const int first = BRANCHES * parent + 1, end = min_int(first + BRANCHES, current.threads);
    for (int child = first; child < end; child++)
        if (workers[child].asleep && atomic_exchange(&workers[child].asleep, false))
            fo_thread_wake(workers[child].thread);
}

static bool leave_offered(worker *w, int state)
{
    int expected = OFFERED;
    return w->state == OFFERED && atomic_compare_exchange_strong(&w->state, &expected, state);
}

/* A worker sets `asleep` and then reads `state`, and a caller sets `state` and then reads `asleep`,
 * so one of them sees the other. Both set by an exchange, because QEMU on x86 lets an Arm load
 * overtake a plain atomic store, and the worker would then sleep through the job. */
static void sleep_unless_offered(worker *self)
{
    atomic_exchange(&self->asleep, true);
    /* If another thread has already cleared `asleep`, it is about to wake this one, which must
     * sleep to consume that wake. */
    if (self->state != OFFERED || !atomic_exchange(&self->asleep, false))
        fo_thread_sleep(self->thread);
}

/* Pauses in a spin loop. It does not yield, because the scheduler is slow to run a thread that has
 * yielded when it is next woken. */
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
            fo_yield(); /* The worker may be waiting for this very core. */
}

static void serve(void *argument)
{
    worker *self = argument;
    const int index = (int)(self - workers);
    for (;;) {
        const int64_t deadline = fo_nanoseconds() + SPIN_NANOSECONDS;
        while (self->state != OFFERED && fo_nanoseconds() < deadline)
            relax();
        if (leave_offered(self, WORKING)) {
            /* When BLAS spins on the other cores, Linux wakes us on the caller's. */
            if (current.avoided_cpu >= 0 && fo_current_cpu() == current.avoided_cpu)
                fo_thread_set_affinity(self->thread, &current.mask, current.avoided_cpu);
            wake_children(index);
            current.work(current.job, index);
            self->state = IDLE;
        } else {
            sleep_unless_offered(self);
        }
    }
}

/* Returns how many of `threads` exist, the caller included. */
static int start_workers(int threads)
{
    while (watches_fork && started + 1 < threads) {
        worker *w = &workers[started + 1];
        w->state = IDLE;
        w->asleep = false;
        if (!fo_thread_start(&w->thread, serve, w))
            break;
        started++;
    }
    return min_int(threads, started + 1);
}

/* Gives every worker the caller's affinity mask, which may differ from that of the last call.
 */
static void confine_workers(const fo_affinity *mask)
{
    if (memcmp(mask, &current.mask, sizeof *mask) != 0) {
        current.mask = *mask;
        confined = 0;
    }
    while (confined < started)
        fo_thread_set_affinity(workers[++confined].thread, mask, -1);
}

static void run(const fo_executor *executor, int threads, fo_work *work, void *job)
{
    (void)executor;
    if (atomic_flag_test_and_set(&in_use)) {
        work(job, 0); /* Another caller has the workers, and so the cores are busy. */
        return;
    }
    fo_affinity mask;
    const int cpus = last_cpus = fo_get_affinity(&mask);
    current.work = work;
    current.job = job;
    current.avoided_cpu = cpus > 1 ? fo_current_cpu() : -1;
    current.threads = start_workers(auto_threads ? min_int(threads, cpus) : threads);
    confine_workers(&mask);
    /* Children get the offer before their parents, so that it is there when a parent wakes them. */
    for (int index = current.threads - 1; index > 0; index--)
        atomic_exchange(&workers[index].state, OFFERED);
    wake_children(0);
    work(job, 0);
    for (int index = 1; index < current.threads; index++)
        if (!leave_offered(&workers[index], IDLE))
            await_idle(&workers[index]);
    atomic_flag_clear(&in_use);
}

fo_executor fo_pool_executor(void)
{
    /* Ask for at least 2 threads. With 1, no step would call `run`, and only `run` reads the
     * affinity mask again. A caller that was once pinned to one CPU would then stay on one thread
     * after its mask had grown. */
    const int cpus = last_cpus < 2 ? 2 : last_cpus;
    return (fo_executor){.run = run,
                         .size = auto_threads ? min_int(thread_limit, cpus) : thread_limit};
}
