/* The threads that run a step. */
#ifndef FASTOPTIM_THREADS_H
#define FASTOPTIM_THREADS_H

#include <stdint.h>

#ifdef _WIN32
#define FO_EXPORT __declspec(dllexport)
#else
#define FO_EXPORT __attribute__((visibility("default")))
#endif

enum { FO_MAX_THREADS = 1024 };

typedef void fo_work(void *job, int thread_index);

/* A parallel-for. `run` calls `work` with index 0 on the calling thread, and with some of the
 * indices 1 to threads - 1 on other threads, each at most once. It returns when those calls have.
 * Any call but the first may be left out, so `work` must claim its tasks. */
typedef struct fo_executor {
    void (*run)(const struct fo_executor *executor, int threads, fo_work *work, void *job);
    int size; /* the most threads to ask of `run` */
    uintptr_t gomp_parallel, omp_get_thread_num;
} fo_executor;

/* The library's own threads, which stay within the caller's affinity mask. Only `run` makes system
 * calls. */
fo_executor fo_pool_executor(void);

/* An OpenMP runtime that is already loaded, given the addresses of two of its functions. */
fo_executor fo_openmp_executor(uintptr_t gomp_parallel, uintptr_t omp_get_thread_num, int size);

/* The first returns the number of threads that the calling thread would get. The second fixes that
 * number for all callers. They are exported so that threadpoolctl finds the library. */
FO_EXPORT int fastoptim_get_num_threads(void);
FO_EXPORT void fastoptim_set_num_threads(int threads);

/* Gives up the fixed number: a caller gets one thread for each CPU in its mask, up to `limit`. */
void fo_set_auto_threads(int limit);
int fo_get_auto_threads(void); /* that limit, or 0 if the count is fixed */

#endif
