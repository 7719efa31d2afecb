/* Bounds, by two-metric projection (Bertsekas 1982). An element that a scaled gradient step would
 * take to its bound goes there, and the quasi-Newton step moves the others. */
#include <math.h>

#include "quasi_newton/solver.h"

static void mark_free(const fo_block *b, const void *context)
{
    (void)context;
    const fo_solver *s = b->solver;
    char *is_free = b->work->is_free + b->at;
    b->kernels->unblocked(is_free, fo_ray_of(b, s->point, -s->progress.scale, s->gradient),
                          b->bytes);
    fo_add_dot(b, 0, is_free, is_free);
}

void fo_find_free(fo_workspace *work)
{
    work->free_count = (ptrdiff_t)fo_over_blocks(work, mark_free, NULL, 1, 5)->sums[0];
}

/* Gives the elements that are not free their scaled gradient step. */
static void add_held(const fo_block *b, const void *context)
{
    (void)context;
    const fo_solver *s = b->solver;
    const fo_vector_kernels *k = b->kernels;
    char *const gradient = s->gradient + b->at, *d = s->direction + b->at;
    const double one = 1;
    k->multiply(b->scratch, gradient, b->work->is_free + b->at, b->bytes);
    k->combine(b->scratch, -1, b->scratch, &gradient, &one, 1, 0, b->bytes);
    k->combine(d, 1, d, &b->scratch, &(double){-s->progress.scale}, 1, 0, b->bytes);
}

/* Puts the clipped step in the room for the next pair, and measures its slope. */
static void clip_step(const fo_block *b, const void *context)
{
    const fo_solver *s = b->solver;
    const double t = *(const double *)context;
    char *clipped = s->steps[s->count] + b->at;
    if (t == 1)
        add_held(b, NULL);
    b->kernels->displacement(clipped, fo_ray_of(b, s->point, t, s->direction), b->bytes);
    fo_add_dot(b, 0, clipped, s->gradient + b->at);
}

double fo_fit_to_bounds(fo_workspace *work)
{
    fo_solver *s = &work->solver;
    /* Clipping may turn a step uphill. A shorter step is clipped less. */
    double slope = 0;
    for (double t = 1; t > 1e-12 && slope >= 0; t /= 2)
        slope = fo_over_blocks(work, clip_step, &t, 1, 7)->sums[0];
    char *clipped = s->steps[s->count];
    s->steps[s->count] = s->direction;
    s->direction = clipped;
    return slope;
}
