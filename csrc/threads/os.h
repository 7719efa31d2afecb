/* What the library needs of the operating system. */
#ifndef FO_OS_H
#define FO_OS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A detached thread with a counting semaphore to sleep on. It blocks every signal but those that
 * its own faults raise. */
typedef struct fo_thread fo_thread;

/* Fills *thread before `main` runs. Returns false if the OS refuses. */
bool fo_thread_start(fo_thread **thread, void (*main)(void *), void *argument);
void fo_thread_sleep(fo_thread *self);
void fo_thread_wake(fo_thread *thread);

/* An affinity mask in the OS's own format, with room for the 8,192 CPUs that Linux allows. */
typedef struct {
    uint64_t words[128];
} fo_affinity;

/* Reads the calling thread's mask and returns its number of CPUs, or INT_MAX if it is unknown. */
int fo_get_affinity(fo_affinity *mask);
/* Confines a thread to the CPUs of `mask`, less `excluded_cpu` unless that is -1. */
void fo_thread_set_affinity(fo_thread *thread, const fo_affinity *mask, int excluded_cpu);

/* The calling thread's CPU, or -1 where workers need not be moved away from it. */
int fo_current_cpu(void);

void fo_yield(void);
int64_t fo_nanoseconds(void);

/* Has `reset` called in the child of every later fork. Returns false if the OS refuses. */
bool fo_on_fork(void (*reset)(void));

/* malloc, with huge pages for a large block where the OS gives them on request, as NumPy's arrays
 * have. Random access to small pages would wait for their addresses. */
void *fo_allocate(size_t bytes);

#endif
