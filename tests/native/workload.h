/* Seeded, random runs of the core: every rule, option, format and layout. */
#ifndef WORKLOAD_H
#define WORKLOAD_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition), exit(1)))

/* Scenarios from FIRST_LARGE on are shared among threads; the last can fill MOST_THREADS. */
enum { FIRST_LARGE = 340, SCENARIOS = 358, MOST_THREADS = 70 };

/* A hash of all that the scenario's steps wrote and returned. A `fused` scenario has products
 * that round, so its bits are the same only among instruction sets with fused multiply-adds. */
uint64_t run_scenario(int number, bool fused);

const char *scenario_rule(int number);

/* Checks the softmax loss, the moving mean and the copy, on each instruction set. */
void check_training(void);

/* A hash of where several runs of the quasi-Newton solver ended. */
uint64_t run_solvers(void);

uint64_t mix(uint64_t hash, uint64_t value);

/* The same for a table whose rows wait. Only the first scenario uses several threads. */
enum { TABLE_SCENARIOS = 8 };
uint64_t run_table_scenario(int number);

#endif
