/* Lays a solver out in the memory that its caller gives. */
#include "integers.h"
#include "quasi_newton/solver.h"

/* Hands out aligned pieces. Starting from address 0, it measures how much a layout needs. */
static void *take(uintptr_t *next, ptrdiff_t bytes)
{
    const uintptr_t piece = (*next + FO_LINE - 1) / FO_LINE * FO_LINE;
    /* The gap keeps vectors whose size is a power of two from sharing their cache sets. */
    *next = piece + bytes + (bytes % 1024 ? 0 : 3 * FO_LINE);
    return (void *)piece;
}

static void lay_out(fo_workspace *work, const fo_solver_config *config, uintptr_t *next)
{
    fo_solver *s = &work->solver;
    const ptrdiff_t bytes = round_up(config->size * fo_format_size(config->format), FO_LINE);
    const ptrdiff_t slots = config->history + 1;
    const ptrdiff_t tasks = smaller(FO_MOST_TASKS, divide_up(bytes, FO_BLOCK_BYTES));
    work->bytes = bytes;
    char **const vectors[] = {&s->trial,     &s->trial_gradient, &s->point, &s->gradient,
                              &s->direction, &s->lower,          &s->upper, &work->is_free};
    for (int i = 0; i < (config->bounded ? 8 : 5); i++)
        *vectors[i] = take(next, bytes);
    s->steps = take(next, slots * sizeof(char *));
    s->changes = take(next, slots * sizeof(char *));
    work->products = take(next, slots * sizeof(double *));
    work->weights = take(next, 2 * slots * sizeof(double));
    work->task_totals = take(next, tasks * fo_totals_bytes(2 * slots));
    if (config->dense) {
        work->zeros = take(next, bytes);
        work->deferred_s = take(next, bytes);
        work->deferred_a = take(next, bytes);
        work->next_a = take(next, bytes);
        work->triangle_sums = take(next, 2 * FO_MOST_TRIANGLE_TASKS * bytes);
        s->triangle = take(next, fo_triangle_offset(bytes / sizeof(double)) * sizeof(double));
    }
}

size_t fo_solver_bytes(const fo_solver_config *config)
{
    uintptr_t end = 0;
    take(&end, sizeof(fo_workspace));
    lay_out(&(fo_workspace){0}, config, &end);
    return end + FO_LINE;
}

fo_solver *fo_solver_init(void *memory, const fo_solver_config *config)
{
    uintptr_t next = (uintptr_t)memory;
    fo_workspace *work = take(&next, sizeof *work);
    lay_out(work, config, &next);
    work->free_count = config->size;
    work->solver.config = *config;
    work->solver.options = (fo_search_options){1, 1e-4, 0.9, 30, false};
    work->solver.executor = fo_pool_executor();
    return &work->solver;
}

size_t fo_solver_wanted_bytes(const fo_solver *solver)
{
    const fo_workspace *work = (const fo_workspace *)solver;
    if (work->capacity > solver->count)
        return 0;
    return 2 * work->bytes + solver->config.history * sizeof(double) + 4096 + 8 * FO_LINE;
}

void fo_solver_give(fo_solver *solver, void *memory)
{
    fo_workspace *work = (fo_workspace *)solver;
    const int slot = work->capacity++;
    /* Large allocations all start at the same place in a page, so each pair is moved along. */
    uintptr_t next = (uintptr_t)memory + slot * 11 * FO_LINE % 4096;
    solver->steps[slot] = take(&next, work->bytes);
    solver->changes[slot] = take(&next, work->bytes);
    work->products[slot] = take(&next, solver->config.history * sizeof(double));
}
