/* What the pool needs of the operating system. */
#ifndef FO_OS_H
#define FO_OS_H

#include <stdbool.h>
#include <stdint.h>

/* A detached thread that takes no signals, with a counting semaphore to sleep on. */
typedef struct fo_thread fo_thread;

/* Fills *thread before `main` runs. Returns false if the OS refuses. */
bool fo_thread_start(fo_thread **thread, void (*main)(void *), void *argument);
void fo_thread_sleep(fo_thread *self);
void fo_thread_wake(fo_thread *thread);

/* The calling thread's CPU, or -1 where threads are not moved. */
int fo_current_cpu(void);
/* Moves the calling thread to its other CPUs, and keeps it there until the next call. */
void fo_thread_avoid_cpu(int cpu);

void fo_yield(void);
int64_t fo_nanoseconds(void);

/* Has `reset` called in the child of every later fork. Returns false if the OS refuses. */
bool fo_on_fork(void (*reset)(void));

#endif
