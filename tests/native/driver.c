/* Checks that the core writes the same bits on each instruction set, with any number of threads and
 * beside other callers. Prints a digest of those bits, to compare between builds and machines. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#ifdef _WIN32
#include <windows.h>
#endif

#include "../../csrc/threads/os.h"
#include "fastoptim.h"
#include "fastoptim_training.h"
#include "workload.h"

enum { CALLERS = 4 };

static const int64_t PATIENCE_NANOSECONDS = INT64_C(60000000000);

static uint64_t expected[SCENARIOS];

static void check_scenarios(int first, int end)
{
    for (int number = first; number < end; number++)
        if (run_scenario(number, false) != expected[number]) {
            fprintf(stderr, "scenario %d differs on %s with %d threads\n", number,
                    fo_isa_name(fo_get_isa()), fastoptim_get_num_threads());
            exit(1);
        }
}

typedef struct {
    int awaited;
    atomic_int arrived;
    int visits[FO_MAX_THREADS]; /* not atomic, so that ThreadSanitizer checks the pool's ordering */
    int cpus[FO_MAX_THREADS];
} visit_log;

static void record_visit(void *job, int index)
{
    visit_log *log = job;
    log->visits[index]++;
    atomic_fetch_add_explicit(&log->arrived, 1, memory_order_relaxed);
    const int64_t deadline = fo_nanoseconds() + PATIENCE_NANOSECONDS;
    while (!index && atomic_load_explicit(&log->arrived, memory_order_relaxed) < log->awaited) {
        REQUIRE(fo_nanoseconds() < deadline); /* Otherwise a worker has slept through its wake. */
        sched_yield();
    }
}

/* The caller alone could do all the work, which would hide a worker that never wakes. So here it
 * may wait for all of them. */
static void check_thread_indices(int threads, bool await_all)
{
    visit_log log = {.awaited = await_all ? threads : 1};
    const fo_executor executor = fo_pool_executor();
    executor.run(&executor, threads, record_visit, &log);
    for (int index = 0; index < FO_MAX_THREADS; index++)
        REQUIRE((index < log.awaited) <= log.visits[index] &&
                log.visits[index] <= (index < threads));
}

/* A wake can be lost only at the moment when a worker stops spinning, 25 microseconds after its
 * last job. These jobs come after many different pauses, so that some meet it. */
static void check_workers_falling_asleep(void)
{
    const int64_t end = fo_nanoseconds() + 1000000000;
    for (int round = 0; fo_nanoseconds() < end; round++) {
        const int64_t next = fo_nanoseconds() + round * 37 % 30000;
        while (fo_nanoseconds() < next)
            ;
        check_thread_indices(2, true);
    }
}

static void record_cpus(void *job, int index)
{
    visit_log *log = job;
    fo_affinity mask;
    log->cpus[index] = fo_get_affinity(&mask);
    record_visit(job, index);
}

static void *call_from_one_cpu(void *unused)
{
#ifdef _WIN32
    REQUIRE(SetThreadAffinityMask(GetCurrentThread(), 1ull << GetCurrentProcessorNumber()));
#else
    cpu_set_t one = {0};
    CPU_SET(sched_getcpu(), &one);
    REQUIRE(!sched_setaffinity(0, sizeof one, &one));
#endif
    const fo_executor executor = fo_pool_executor();
    visit_log fixed = {.awaited = 3}, automatic = {.awaited = 1};
    executor.run(&executor, 3, record_cpus, &fixed);
    REQUIRE(fixed.cpus[1] == 1 && fixed.cpus[2] == 1);
    fo_set_auto_threads(3);
    executor.run(&executor, 3, record_visit, &automatic);
    REQUIRE(fastoptim_get_num_threads() == 1 && automatic.arrived == 1);
    return unused;
}

/* The workers exist already, with the main thread's mask. */
static void check_affinity(void)
{
    pthread_t caller;
    REQUIRE(!pthread_create(&caller, NULL, call_from_one_cpu, NULL) && !pthread_join(caller, NULL));
}

static void *call_beside_others(void *argument)
{
    const int caller = (int)(intptr_t)argument;
    for (int number = FIRST_LARGE - CALLERS + caller; number < SCENARIOS - 1; number += 2) {
        fastoptim_set_num_threads(2 + (number + caller) % 7);
        check_scenarios(number, number + 1);
        for (int round = 0; round < 100; round++)
            check_thread_indices(2 + round % 11, false);
    }
    return NULL;
}

static void check_concurrent_callers(void)
{
    pthread_t callers[CALLERS];
    for (intptr_t i = 0; i < CALLERS; i++)
        REQUIRE(!pthread_create(&callers[i], NULL, call_beside_others, (void *)i));
    for (int i = 0; i < CALLERS; i++)
        REQUIRE(!pthread_join(callers[i], NULL));
}

static uint64_t mix_ewma(uint64_t hash)
{
    enum { OUTER = 2, LENGTH = 50, INNER = 3, SIZE = OUTER * LENGTH * INNER };
    for (int corrected = 0; corrected < 2; corrected++) {
        double series[SIZE], scratch[2 * INNER];
        for (int i = 0; i < SIZE; i++)
            series[i] = i % 13 == 12 ? NAN : i % 7 / 3.0;
        fo_ewma(series, OUTER, LENGTH, INNER, 0.9, corrected, scratch);
        for (int i = 0; i < SIZE; i++) {
            REQUIRE(series[i] >= 0 && series[i] <= 2);
            uint64_t bits;
            memcpy(&bits, &series[i], sizeof bits);
            hash = mix(hash, bits);
        }
    }
    return hash;
}

static uint64_t mix_tables(uint64_t digest)
{
    for (int number = 0; number < TABLE_SCENARIOS; number++) {
        uint64_t hash = 0;
        for (int isa = 0; isa < fo_isa_count(); isa++) {
            fo_set_isa(isa);
            fastoptim_set_num_threads(1);
            hash = isa ? hash : run_table_scenario(number);
            fastoptim_set_num_threads(3);
            if (isa || !number)
                REQUIRE(run_table_scenario(number) == hash);
        }
        digest = mix(digest, hash);
    }
    return digest;
}

/* Some small scenarios and the large ones, whose digest must not depend on the threads. */
static uint64_t fused_digest(int threads)
{
    uint64_t digest = 0;
    fastoptim_set_num_threads(threads);
    for (int number = FIRST_LARGE - 3 * fo_rule_count(); number < FIRST_LARGE; number++)
        digest = mix(digest, run_scenario(number, true));
    for (int number = FIRST_LARGE; number < SCENARIOS - 1; number++)
        if (number % 4 == 0 || !strcmp(scenario_rule(number), "muon"))
            digest = mix(digest, run_scenario(number, true));
    return digest;
}

/* Prints the digest that every instruction set but SSE2 must give, or "-" if there is only that. */
static void check_fused_products(void)
{
    uint64_t shared = 0;
    for (int isa = 0; isa < fo_isa_count(); isa++) {
        if (!strcmp(fo_isa_name(isa), "sse2"))
            continue;
        fo_set_isa(isa);
        shared = shared ? shared : fused_digest(1);
        REQUIRE(fused_digest(3) == shared);
    }
    if (shared)
        printf("%016" PRIx64 "\n", shared);
    else
        puts("-");
}

static uint64_t check_solvers(void)
{
    fo_set_isa(0);
    fastoptim_set_num_threads(1);
    const uint64_t digest = run_solvers();
    for (int isa = 0; isa < fo_isa_count(); isa++) {
        fo_set_isa(isa);
        fastoptim_set_num_threads(3 + isa);
        REQUIRE(run_solvers() == digest);
    }
    return digest;
}

int main(void)
{
    check_training();
    uint64_t digest = mix_tables(mix_ewma(check_solvers()));
    fo_set_isa(0);
    fastoptim_set_num_threads(1);
    for (int number = 0; number < SCENARIOS; number++)
        digest = mix(digest, expected[number] = run_scenario(number, false));

    for (int isa = 0; isa < fo_isa_count(); isa++) {
        fo_set_isa(isa);
        fastoptim_set_num_threads(1);
        if (isa)
            check_scenarios(0, SCENARIOS - 1);
        fastoptim_set_num_threads(3);
        check_scenarios(FIRST_LARGE, SCENARIOS - 1);
    }
    fastoptim_set_num_threads(MOST_THREADS);
    check_scenarios(FIRST_LARGE, SCENARIOS);
    for (int threads = 2; threads <= MOST_THREADS; threads += 4)
        check_thread_indices(threads, true);
    check_workers_falling_asleep();
    check_concurrent_callers();
    check_affinity();

    printf("%016" PRIx64 " %s ", digest, fo_isa_name(fo_get_isa()));
    check_fused_products();
    return 0;
}
