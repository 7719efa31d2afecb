/* The direction of L-BFGS: the two-loop recursion (Nocedal and Wright, algorithm 7.4).
 *
 * Each step of that recursion waits for a product with the whole vector. Given the products of the
 * steps with the changes, both loops run on numbers instead, and three passes remain: they read the
 * steps twice and the changes once. Bounds that hold some elements change all of those products, so
 * then the recursion runs on the vectors. */
#include <math.h>

#include "quasi_newton/solver.h"

typedef struct {
    int first, count;
    double factor;
    const double *weights;
} selection;

/* The steps' products with one change and with the gradient. */
static void measure_steps(const fo_block *b, const void *context)
{
    const selection *pairs = context;
    const fo_solver *s = b->solver;
    b->kernels->dots(b->totals->sums, s->steps + pairs->first, pairs->count, b->at, b->bytes,
                     s->changes[pairs->first] + b->at, s->gradient + b->at);
}

static void add_changes(const fo_block *b, const void *context)
{
    const selection *pairs = context;
    const fo_solver *s = b->solver;
    char *q = s->direction + b->at;
    b->kernels->combine(q, pairs->factor, s->gradient + b->at, s->changes, pairs->weights,
                        pairs->count, b->at, b->bytes);
    b->kernels->dots(b->totals->sums, s->changes, pairs->count, b->at, b->bytes, q, NULL);
}

static void add_steps(const fo_block *b, const void *context)
{
    const selection *pairs = context;
    const fo_solver *s = b->solver;
    char *d = s->direction + b->at;
    b->kernels->combine(d, 1, d, s->steps, pairs->weights, pairs->count, b->at, b->bytes);
    fo_add_dot(b, 0, d, s->gradient + b->at);
}

/* Four partial sums, so that the additions do not wait for each other. */
static double short_dot(const double *a, const double *b, int count)
{
    double sums[4] = {0};
    int i = 0;
    for (; i + 4 <= count; i += 4)
        for (int k = 0; k < 4; k++)
            sums[k] += a[i + k] * b[i + k];
    for (; i < count; i++)
        sums[0] += a[i] * b[i];
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

/* Fills in the missing products, and puts each step's product with the gradient in `alpha`. */
static void measure_pairs(fo_workspace *work, int count, double *alpha)
{
    for (int j = work->unmeasured ? work->unmeasured - 1 : 0; j >= 0; j--) {
        const selection older = {.first = j, .count = count - j};
        const double *sums =
            fo_over_blocks(work, measure_steps, &older, 2 * older.count, older.count + 2)->sums;
        for (int k = 0; k < older.count; k++) {
            work->products[j][k] = sums[k];
            alpha[k] = sums[older.count + k];
        }
    }
    work->unmeasured = 0;
}

static double in_three_passes(fo_workspace *work, int count)
{
    double *alpha = work->weights, *weights = alpha + count;
    const double scale = work->solver.progress.scale;
    if (count)
        measure_pairs(work, count, alpha);
    for (int j = 0; j < count; j++) {
        const double *products = work->products[j], found = alpha[j] /= products[0];
        for (int k = 1; j + k < count; k++)
            alpha[j + k] -= found * products[k];
        weights[j] = scale * found;
    }
    const selection all = {0, count, -scale, weights};
    const double *sums = fo_over_blocks(work, add_changes, &all, count, 2 * count + 2)->sums;
    for (int j = count - 1; j >= 0; j--) {
        const double *products = work->products[j];
        const double along = sums[j] + short_dot(products + 1, weights + j + 1, count - j - 1);
        weights[j] = -alpha[j] - along / products[0];
    }
    return fo_over_blocks(work, add_steps, &all, 1, count + 2)->sums[0];
}

/* One step of the recursion on the free elements: direction = factor*base + weight*row. Then it
 * measures the pair or the change that the next step needs, if any. */
typedef struct {
    const char *base;
    char *row;
    double factor, weight;
    const char *step, *change;
    bool measures_change;
} recursion_step;

static void recur(const fo_block *b, const void *context)
{
    const recursion_step *r = context;
    const fo_vector_kernels *k = b->kernels;
    char *d = b->solver->direction + b->at;
    const char *is_free = b->work->is_free + b->at;
    k->combine(d, r->factor, r->base + b->at, &r->row, &r->weight, r->row != NULL, b->at, b->bytes);
    k->multiply(d, d, is_free, b->bytes);
    if (r->step) {
        char *const step = (char *)r->step;
        k->multiply(b->scratch, r->change + b->at, is_free, b->bytes);
        k->dots(b->totals->sums, &step, 1, b->at, b->bytes, d, b->scratch);
        if (r->measures_change) {
            fo_scale_block(b, b->scratch, b->solver->progress.scale, b->scratch);
            fo_add_dot(b, 2, b->scratch, b->scratch);
        }
    } else if (r->change) {
        fo_add_dot(b, 0, r->change + b->at, d);
    }
}

/* The recursion on the pairs' free elements, as in Thiébaut's VMLM-B (2002). A pair whose free
 * elements show no positive curvature is left out. */
static void on_free_elements(fo_workspace *work, int count)
{
    const fo_solver *s = &work->solver;
    double *alpha = work->weights, *products = alpha + count, scale = s->progress.scale;
    recursion_step next = {.base = s->gradient, .factor = -1, .measures_change = true};
    for (int j = 0; j < count; j++) {
        next.step = s->steps[j], next.change = s->changes[j];
        const double *sums = fo_over_blocks(work, recur, &next, 3, 5)->sums;
        next = (recursion_step){s->direction, .factor = 1, .measures_change = next.measures_change};
        products[j] = sums[1];
        if (!(products[j] > 0))
            continue;
        alpha[j] = sums[0] / products[j];
        next.row = s->changes[j], next.weight = -alpha[j];
        if (next.measures_change && sums[2] > 0)
            scale *= scale * products[j] / sums[2];
        next.measures_change = false;
    }
    next.factor *= scale, next.weight *= scale;
    for (int j = count - 1; j >= 0; j--) {
        if (!(products[j] > 0))
            continue;
        next.change = s->changes[j];
        const double beta = fo_over_blocks(work, recur, &next, 1, 5)->sums[0] / products[j];
        next = (recursion_step){s->direction, s->steps[j], 1, .weight = alpha[j] - beta};
    }
    fo_over_blocks(work, recur, &next, 0, 4);
}

double fo_limited_direction(fo_workspace *work, int pairs)
{
    if (work->free_count == work->solver.config.size)
        return in_three_passes(work, pairs);
    on_free_elements(work, pairs);
    return NAN;
}
