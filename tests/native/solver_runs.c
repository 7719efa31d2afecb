/* Runs of the quasi-Newton solver on a chain of Rosenbrock valleys. Each piece of memory has just
 * the size that the solver asks for, so that a sanitizer sees any access past it. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "fastoptim_quasi_newton.h"
#include "workload.h"

enum { HISTORY = 5 };

static double get(const fo_solver *s, const char *vector, ptrdiff_t i)
{
    return s->config.format == FO_FLOAT64 ? ((double *)vector)[i] : ((float *)vector)[i];
}

static void set(const fo_solver *s, char *vector, ptrdiff_t i, double value)
{
    if (s->config.format == FO_FLOAT64)
        ((double *)vector)[i] = value;
    else
        ((float *)vector)[i] = value;
}

static double evaluate(fo_solver *s)
{
    double loss = 0, carried = 0;
    for (ptrdiff_t i = 0; i < s->config.size; i++) {
        const double x = get(s, s->trial, i);
        const double valley = i + 1 < s->config.size ? get(s, s->trial, i + 1) - x * x : 0;
        REQUIRE(!s->lower || (get(s, s->lower, i) <= x && x <= get(s, s->upper, i)));
        loss += 10 * valley * valley + (1 - x) * (1 - x);
        set(s, s->trial_gradient, i, carried - 40 * x * valley - 2 * (1 - x));
        carried = 20 * valley;
    }
    return loss;
}

static void **give_room(fo_solver *s, void **memory)
{
    const size_t wanted = fo_solver_wanted_bytes(s);
    if (wanted) {
        REQUIRE((*memory = calloc(wanted, 1)));
        fo_solver_give(s, *memory++);
    }
    return memory;
}

static uint64_t run(fo_solver_config config, int steps, uint64_t hash)
{
    void *memory[HISTORY + 2] = {calloc(fo_solver_bytes(&config), 1)}, **next = memory + 1;
    REQUIRE(memory[0]);
    fo_solver *s = fo_solver_init(memory[0], &config);
    for (ptrdiff_t i = 0; i < config.size; i++) {
        set(s, s->trial, i, i % 7 / 14.0);
        if (config.bounded) {
            set(s, s->lower, i, i % 2 ? 0 : -INFINITY);
            set(s, s->upper, i, i % 3 ? INFINITY : 0.5);
        }
    }
    next = give_room(s, next);
    fo_solver_status status = fo_solver_start(s, evaluate(s));
    for (int step = 0; step < steps && status == FO_ACCEPTED; step++) {
        const double before = s->progress.loss;
        next = give_room(s, next);
        for (status = fo_solver_begin(s); status == FO_EVALUATE;)
            status = fo_solver_judge(s, evaluate(s));
        REQUIRE(s->progress.loss <= before);
    }
    const fo_progress *p = &s->progress;
    REQUIRE(p->loss < p->first_loss);
    REQUIRE(steps < 100 || p->gradient_norm < 1e-3 * p->first_gradient_norm);
    if (config.dense) {
        fo_solver_flush(s, true);
    } else if (!config.bounded) {
        fo_solver_retreat(s);
        evaluate(s);
        next = give_room(s, next);
        REQUIRE(isfinite(fo_solver_measure(s)) && fo_solver_fixed_step(s, 0.5, 0) <= 0);
    }
    for (ptrdiff_t i = 0; i < config.size; i++) {
        uint64_t bits;
        memcpy(&bits, &(double){get(s, s->trial, i)}, sizeof bits);
        hash = mix(hash, bits);
    }
    while (next > memory)
        free(*--next);
    return hash;
}

uint64_t run_solvers(void)
{
    static const struct {
        ptrdiff_t size;
        fo_format format;
        bool dense;
        int steps;
    } cases[] = {{1, FO_FLOAT32, false, 200},   {37, FO_FLOAT32, false, 200},
                 {16, FO_FLOAT64, false, 200},  {21, FO_FLOAT64, true, 200},
                 {60001, FO_FLOAT32, false, 7}, {30003, FO_FLOAT64, false, 7},
                 {403, FO_FLOAT64, true, 4}};
    uint64_t hash = 0;
    for (size_t k = 0; k < 2 * sizeof cases / sizeof *cases; k++) {
        const bool dense = cases[k / 2].dense, single = cases[k / 2].format == FO_FLOAT32;
        const fo_solver_config config = {.size = cases[k / 2].size,
                                         .format = cases[k / 2].format,
                                         .history = dense ? 1 : HISTORY,
                                         .dense = dense,
                                         .self_scaling = true,
                                         .bounded = k % 2,
                                         .epsilon = single ? FLT_EPSILON : DBL_EPSILON};
        hash = run(config, cases[k / 2].steps, hash);
    }
    return hash;
}
