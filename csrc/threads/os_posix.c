#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "threads/os.h"

/* macOS has no unnamed semaphores. */
struct fo_thread {
    pthread_mutex_t lock;
    pthread_cond_t woken;
    int wakes;
    void (*main)(void *), *argument;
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
    **thread = (fo_thread){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0, main, argument};

    /* The new thread inherits this mask, which leaves Ctrl-C to the program's own threads. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t handle;
    const bool started = pthread_create(&handle, NULL, enter, *thread) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);

    if (started)
        pthread_detach(handle);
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
int fo_current_cpu(void) { return sched_getcpu(); }

/* Chooses among the main thread's CPUs, which follow `taskset` and are not narrowed by an earlier
 * call. A thread that would have none left stays where it is. */
void fo_thread_avoid_cpu(int cpu)
{
    cpu_set_t allowed;
    if (sched_getaffinity(getpid(), sizeof allowed, &allowed) != 0 || !CPU_ISSET(cpu, &allowed))
        return;
    CPU_CLR(cpu, &allowed);
    sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
int fo_current_cpu(void) { return -1; }
void fo_thread_avoid_cpu(int cpu) { (void)cpu; }
#endif

void fo_yield(void) { sched_yield(); }

int64_t fo_nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

bool fo_on_fork(void (*reset)(void)) { return pthread_atfork(NULL, NULL, reset) == 0; }
