/* The threads that run a step. */
#ifndef FASTOPTIM_THREADS_H
#define FASTOPTIM_THREADS_H

#include <stdint.h>

enum { FO_MAX_THREADS = 1024 };

typedef void fo_work(void *job, int seat);

/* A parallel-for. `run` calls `work` with seat 0, and with any of the seats 1 to seats - 1 that it
 * can fill, each at most once. It returns when those calls have. */
typedef struct fo_executor {
    void (*run)(const struct fo_executor *executor, int seats, fo_work *work, void *job);
    int size;
    uintptr_t gomp_parallel, omp_get_thread_num;
} fo_executor;

fo_executor fo_pool_executor(void);

/* The executor of an OpenMP runtime that is already loaded, given the addresses of two functions.
 */
fo_executor fo_openmp_executor(uintptr_t gomp_parallel, uintptr_t omp_get_thread_num, int size);

/* Exported from the library, for threadpoolctl. */
int fastoptim_get_num_threads(void);
void fastoptim_set_num_threads(int threads);

#endif
