#define _GNU_SOURCE
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#include "threads/os.h"

/* macOS has no unnamed semaphores. */
struct fo_thread {
    pthread_mutex_t lock;
    pthread_cond_t woken;
    int wakes;
    void (*main)(void *), *argument;
    pthread_t handle;
};

static void *enter(void *thread)
{
    const fo_thread *self = thread;
    self->main(self->argument);
    return NULL;
}

bool fo_thread_start(fo_thread **thread, void (*main)(void *), void *argument)
{
    if (!(*thread = malloc(sizeof **thread)))
        return false;
    **thread = (fo_thread){.lock = PTHREAD_MUTEX_INITIALIZER,
                           .woken = PTHREAD_COND_INITIALIZER,
                           .main = main,
                           .argument = argument};

    /* The new thread inherits this mask, which leaves Ctrl-C to the program's own threads. A fault
     * whose signal is blocked would kill the process without running its handler. */
    static const int faults[] = {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    sigset_t blocked, previous;
    sigfillset(&blocked);
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++)
        sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    const bool started = pthread_create(&(*thread)->handle, NULL, enter, *thread) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);

    if (started)
        pthread_detach((*thread)->handle);
    else
        free(*thread);
    return started;
}

void fo_thread_sleep(fo_thread *self)
{
    pthread_mutex_lock(&self->lock);
    while (!self->wakes)
        pthread_cond_wait(&self->woken, &self->lock);
    self->wakes--;
    pthread_mutex_unlock(&self->lock);
}

void fo_thread_wake(fo_thread *thread)
{
    pthread_mutex_lock(&thread->lock);
    thread->wakes++;
    pthread_mutex_unlock(&thread->lock);
    pthread_cond_signal(&thread->woken);
}

#ifdef __linux__
typedef union {
    fo_affinity mask;
    cpu_set_t sets[sizeof(fo_affinity) / sizeof(cpu_set_t)];
} cpu_sets;

int fo_get_affinity(fo_affinity *mask)
{
    cpu_sets cpus = {0};
    const bool known = sched_getaffinity(0, sizeof cpus, cpus.sets) == 0;
    *mask = cpus.mask;
    return known ? CPU_COUNT_S(sizeof cpus, cpus.sets) : INT_MAX;
}

void fo_thread_set_affinity(fo_thread *thread, const fo_affinity *mask, int excluded_cpu)
{
    cpu_sets cpus = {*mask};
    if (excluded_cpu >= 0)
        CPU_CLR_S(excluded_cpu, sizeof cpus, cpus.sets);
    pthread_setaffinity_np(thread->handle, sizeof cpus, cpus.sets);
}

int fo_current_cpu(void) { return sched_getcpu(); }
#else
/* macOS has no affinity masks. */
int fo_get_affinity(fo_affinity *mask)
{
    *mask = (fo_affinity){0};
    return INT_MAX;
}

void fo_thread_set_affinity(fo_thread *thread, const fo_affinity *mask, int excluded_cpu)
{
    (void)thread, (void)mask, (void)excluded_cpu;
}

int fo_current_cpu(void) { return -1; }
#endif

void fo_yield(void) { sched_yield(); }

int64_t fo_nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

bool fo_on_fork(void (*reset)(void)) { return pthread_atfork(NULL, NULL, reset) == 0; }

void *fo_allocate(size_t bytes)
{
    char *const memory = malloc(bytes);
#ifdef MADV_HUGEPAGE
    const size_t huge_page = 2 << 20, skipped = -(uintptr_t)memory % huge_page;
    if (memory && bytes >= 2 * huge_page)
        madvise(memory + skipped, bytes - skipped, MADV_HUGEPAGE);
#endif
    return memory;
}
