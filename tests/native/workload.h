/* Seeded, random runs of the core: every rule, option, format and layout. */
#ifndef WORKLOAD_H
#define WORKLOAD_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition), exit(1)))

/* Scenarios from FIRST_LARGE on are shared among threads; the last can fill MOST_SEATS. */
enum { FIRST_LARGE = 300, SCENARIOS = 309, MOST_SEATS = 70 };

/* A hash of all that the scenario's steps wrote and returned. */
uint64_t run_scenario(int number);

uint64_t mix(uint64_t hash, uint64_t value);

#endif
