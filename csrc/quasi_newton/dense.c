/* The direction of BFGS, from the lower triangle of the inverse Hessian H.
 *
 * A pair's update needs H times its change, and the direction needs H times the gradient. One pass
 * finds both products and applies the update of the pair before, so an iteration reads H once.
 *
 * With bounds, H is the inverse of the free elements' Hessian, and its other rows are zero. */
#include <math.h>
#include <string.h>

#include "integers.h"
#include "quasi_newton/solver.h"

/* Each exact removal of an element costs a pass, so an iteration makes only this many. */
enum { EXACT_REMOVALS = 32 };

typedef struct {
    fo_workspace *work;
    ptrdiff_t size, tasks;
} job;

static ptrdiff_t padded_size(const fo_workspace *work) { return work->bytes / sizeof(double); }

/* The tasks have about equal areas. */
static ptrdiff_t first_row(const job *j, ptrdiff_t task)
{
    return 8 * (ptrdiff_t)(j->size / 8 * sqrt((double)task / j->tasks));
}

static void run_rows(void *context, ptrdiff_t task, int thread_index)
{
    (void)thread_index;
    const job *j = context;
    double *sums = j->work->triangle_sums + 2 * task * j->size;
    memset(sums, 0, 2 * j->work->bytes);
    j->work->kernels->triangle_rows(&j->work->deferred, first_row(j, task), first_row(j, task + 1),
                                    (double *[]){sums, sums + j->size});
}

static void defer(fo_workspace *work, double factor, const double *s, const double *a)
{
    work->deferred = (fo_triangle_pass){work->solver.triangle, factor, s, a, {0}};
}

/* Applies the deferred update. Returns H times `a`, followed by H times `b`. */
static const double *pass(fo_workspace *work, const void *a, const void *b)
{
    const ptrdiff_t size = padded_size(work), area = fo_triangle_offset(size);
    job j = {work, size, smaller(area / 32768 + 1, FO_MOST_TRIANGLE_TASKS)};
    const fo_threads useful = fo_threads_for_bytes(work, 16.0 * area);
    const fo_threads threads = fo_at_most(&useful, j.tasks);
    if (!work->deferred.s)
        defer(work, 1, work->zeros, work->zeros);
    work->deferred.vectors[0] = a, work->deferred.vectors[1] = b;
    fo_run_tasks(&threads, j.tasks, false, run_rows, &j);
    work->deferred.s = NULL;

    double *sums = work->triangle_sums;
    for (ptrdiff_t task = 1; task < j.tasks; task++)
        for (ptrdiff_t i = 0; i < 2 * size; i++)
            sums[i] += sums[2 * task * size + i];
    return sums;
}

static double dot(const fo_workspace *work, const void *a, const void *b)
{
    double sum = 0;
    char *const row = (char *)a;
    work->kernels->dots(&sum, &row, 1, 0, work->bytes, b, NULL);
    return sum;
}

/* Writes the pair's update as factor*H + s*a' + a*s', given H times its change. The factor is that
 * of self-scaled BFGS (Al-Baali 1998), and only ever enlarges H. */
static void plan_update(fo_workspace *work, const double *h_y)
{
    const fo_solver *solver = &work->solver;
    const double *s = (double *)solver->steps[0], *y = (double *)solver->changes[0];
    const double s_y = dot(work, s, y);
    const double factor =
        solver->config.self_scaling ? fmax(1, solver->progress.curvature / s_y) : 1;
    const double along_s = (factor * dot(work, y, h_y) / s_y + 1) / 2;
    for (ptrdiff_t i = 0; i < solver->config.size; i++)
        work->next_a[i] = (along_s * s[i] - factor * h_y[i]) / s_y;
    work->next_factor = factor;
}

void fo_dense_defer(fo_workspace *work)
{
    const fo_solver *s = &work->solver;
    memcpy(work->deferred_s, s->steps[0], work->bytes);
    memcpy(work->deferred_a, work->next_a, work->bytes);
    defer(work, work->next_factor, work->deferred_s, work->deferred_a);
}

static double *element(const fo_workspace *work, ptrdiff_t i, ptrdiff_t j)
{
    double *triangle = work->solver.triangle;
    return j / 8 <= i / 8 ? triangle + fo_triangle_offset(i) + j
                          : triangle + fo_triangle_offset(j) + i;
}

static void apply_deferred(fo_workspace *work)
{
    if (work->deferred.s)
        pass(work, work->zeros, work->zeros);
}

static bool is_free(const fo_workspace *work, ptrdiff_t i)
{
    return !work->is_free || ((double *)work->is_free)[i];
}

/* Gives H a diagonal element where it has none and needs one: at first, or when a bound lets go. */
static void add_missing(fo_workspace *work, bool only_stepped)
{
    const fo_solver *s = &work->solver;
    for (ptrdiff_t i = 0; i < s->config.size; i++) {
        const bool stepped = s->count && ((double *)s->steps[0])[i];
        if ((stepped || (!only_stepped && is_free(work, i))) && !*element(work, i, i)) {
            apply_deferred(work);
            *element(work, i, i) = s->progress.scale;
        }
    }
}

void fo_dense_flush(fo_workspace *work, bool fold)
{
    fo_solver *s = &work->solver;
    if (fold && s->count) {
        add_missing(work, s->config.bounded);
        plan_update(work, pass(work, s->changes[0], work->zeros));
        fo_dense_defer(work);
        s->count = 0;
    }
    apply_deferred(work);
}

void fo_dense_clear(fo_workspace *work)
{
    memset(work->solver.triangle, 0, fo_triangle_offset(padded_size(work)) * sizeof(double));
    work->deferred.s = NULL;
}

/* Taking h*h'/h[i] from H, for its column h, leaves the inverse of the Hessian without element i.
 */
static void remove_element(fo_workspace *work, ptrdiff_t i, bool exactly)
{
    const ptrdiff_t size = work->solver.config.size;
    fo_dense_flush(work, true);
    const double diagonal = *element(work, i, i);
    if (exactly && diagonal > 0) {
        for (ptrdiff_t j = 0; j < size; j++) {
            work->deferred_s[j] = *element(work, i, j);
            work->deferred_a[j] = work->deferred_s[j] / (-2 * diagonal);
        }
        defer(work, 1, work->deferred_s, work->deferred_a);
        apply_deferred(work);
    }
    for (ptrdiff_t j = 0; j < size; j++)
        *element(work, i, j) = *element(work, j, i) = 0;
}

void fo_dense_direction(fo_workspace *work)
{
    const fo_solver *solver = &work->solver;
    const ptrdiff_t size = solver->config.size;
    add_missing(work, false);
    for (ptrdiff_t i = 0, removed = 0; i < size && work->free_count < size; i++)
        if (!is_free(work, i) && *element(work, i, i))
            remove_element(work, i, removed++ < EXACT_REMOVALS);

    double *d = (double *)solver->direction;
    const double *s = solver->count ? (double *)solver->steps[0] : work->zeros;
    const double *h_g =
        pass(work, solver->gradient, solver->count ? solver->changes[0] : (char *)s);
    work->next_factor = 1;
    if (solver->count)
        plan_update(work, h_g + padded_size(work));
    const double *a = solver->count ? work->next_a : work->zeros;
    const double a_g = dot(work, a, solver->gradient), s_g = dot(work, s, solver->gradient);
    for (ptrdiff_t i = 0; i < size; i++)
        d[i] = -(work->next_factor * h_g[i] + s[i] * a_g + a[i] * s_g);
    memset(d + size, 0, work->bytes - size * sizeof *d);
}
