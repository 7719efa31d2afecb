/* The iteration: find a direction, search along it, and remember the step. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "quasi_newton/solver.h"

/* Steps that leave the loss as it was may still shrink the gradient, so a few are allowed. */
enum { MAX_STALLS = 10 };

enum { LONG_HISTORY = 20 }; /* see `raises_scale` */

static fo_workspace *enter(fo_solver *s)
{
    fo_workspace *work = (fo_workspace *)s;
    work->kernels = fo_vector_kernels_in(s->config.format);
    work->threads = (fo_threads){
        .executor = &s->executor, .count = s->executor.size, .user_mode = enter_kernel_mode()};
    return work;
}

static fo_solver_status leave(const fo_workspace *work, fo_solver_status status)
{
    set_fp_mode(work->threads.user_mode);
    return status;
}

/* The gradient's norm, and its slopes on either side of the trial if `t` is given. */
static void measure_trial(const fo_block *b, const void *t)
{
    const fo_solver *s = b->solver;
    const fo_vector_kernels *k = b->kernels;
    const char *gradient = s->trial_gradient + b->at, *d = s->direction + b->at;
    if (!s->config.bounded) {
        fo_note_maximum(b, 0, k->largest(gradient, b->bytes));
        if (t)
            fo_add_dot(b, 0, d, gradient);
        return;
    }
    k->unblocked(b->scratch, fo_ray_of(b, s->trial, -0.0, s->trial_gradient), b->bytes);
    k->multiply(b->scratch, b->scratch, gradient, b->bytes);
    fo_note_maximum(b, 0, k->largest(b->scratch, b->bytes));
    for (int side = 0; t && side < 2; side++) {
        const double along = *(const double *)t * (side ? 1 : 1 - 4 * FLT_EPSILON);
        k->unblocked(b->scratch, fo_ray_of(b, s->point, along, s->direction), b->bytes);
        k->multiply(b->scratch, b->scratch, d, b->bytes);
        fo_add_dot(b, side, b->scratch, gradient);
    }
}

/* Makes the trial the current point, and writes the pair that leads there into the spare room.
 * Squares of the gradient may leave the range, so the change is first multiplied by `unit`. */
static void advance(const fo_block *b, const void *unit)
{
    const fo_solver *s = b->solver;
    const fo_vector_kernels *k = b->kernels;
    char *step = s->steps[s->count] + b->at, *change = s->changes[s->count] + b->at;
    /* A short step leaves held elements inside the box, so their curvature must be learned too. */
    if (s->config.dense && s->config.bounded && b->work->search.t < 1)
        k->unblocked(b->work->is_free + b->at, fo_ray_of(b, s->point, -0.0, s->gradient), b->bytes);
    k->replace(step, s->point + b->at, s->trial + b->at, b->bytes);
    if (s->progress.pending)
        fo_scale_block(b, step, s->progress.pending, s->direction + b->at);
    fo_note_maximum(b, 0, k->largest(step, b->bytes));
    fo_note_maximum(b, 1, k->largest(s->point + b->at, b->bytes));
    if (s->config.dense && s->config.bounded)
        k->multiply(step, step, b->work->is_free + b->at, b->bytes);
    fo_add_dot(b, 0, step, s->gradient + b->at);
    k->replace(change, s->gradient + b->at, s->trial_gradient + b->at, b->bytes);
    if (s->config.dense && s->config.bounded)
        k->multiply(change, change, b->work->is_free + b->at, b->bytes);
    fo_add_dot(b, 1, step, change);
    if (s->options.raises_scale)
        fo_add_dot(b, 3, step, step);
    fo_scale_block(b, b->scratch, *(const double *)unit, change);
    fo_add_dot(b, 2, b->scratch, b->scratch);
}

/* A power of two near 1/norm, which float32 can hold. */
static double unit_for(const fo_solver *s, double norm)
{
    const int limit = s->config.format == FO_FLOAT64 ? 1020 : 124;
    const int exponent = norm > 0 ? ilogb(norm) : 0;
    return ldexp(1, exponent > limit ? -limit : exponent < -limit ? limit : -exponent);
}

typedef struct {
    double step_norm, slope, product, scale, square; /* the last four are s'g, s'y, s'y/y'y, s's */
} pair_summary;

static pair_summary advance_to_trial(fo_workspace *work)
{
    fo_progress *p = &work->solver.progress;
    const double unit = unit_for(&work->solver, fmax(work->trial_norm, p->gradient_norm));
    const fo_totals *found = fo_over_blocks(work, advance, &unit, 4, 8);
    const double *sums = found->sums;
    p->gradient_norm = work->trial_norm;
    p->weight_norm = found->maxima[1];
    return (pair_summary){found->maxima[0], sums[0], sums[1], sums[1] * unit / sums[2] * unit,
                          sums[3]};
}

void fo_solver_push(fo_solver *s)
{
    fo_workspace *work = (fo_workspace *)s;
    char *step = s->steps[s->count], *change = s->changes[s->count];
    double *products = work->products[s->count];
    memmove(s->steps + 1, s->steps, s->count * sizeof step);
    memmove(s->changes + 1, s->changes, s->count * sizeof change);
    memmove(work->products + 1, work->products, s->count * sizeof products);
    s->steps[0] = step, s->changes[0] = change, work->products[0] = products;
    s->count += s->count < s->config.history;
    work->unmeasured += work->unmeasured < s->count;
    s->progress.updates++;
}

/* Returns whether the pair shows enough curvature to keep. */
static bool remember(fo_workspace *work, pair_summary pair, double least_product)
{
    fo_solver *s = &work->solver;
    if (!(pair.product > least_product && pair.scale > 0 && isfinite(pair.scale)))
        return false;
    if (s->config.dense && s->count)
        fo_dense_defer(work);
    fo_solver_push(s);
    s->progress.scale = pair.scale;
    return true;
}

/* Keeps only the newest `kept` pairs, 0 or 1. */
static void forget(fo_workspace *work, int kept)
{
    fo_solver *s = &work->solver;
    if (s->config.dense)
        fo_dense_clear(work);
    s->progress.updates = work->unmeasured = s->count = kept;
}

static void take_pending_pair(fo_workspace *work, double least_product)
{
    fo_progress *p = &work->solver.progress;
    const pair_summary pair = advance_to_trial(work);
    if (p->pending)
        remember(work, pair, least_product);
    p->pending = 0;
}

double fo_solver_measure(fo_solver *s)
{
    fo_workspace *work = enter(s);
    work->trial_norm = fo_over_blocks(work, measure_trial, NULL, 0, 1)->maxima[0];
    leave(work, FO_ACCEPTED);
    return work->trial_norm;
}

fo_solver_status fo_solver_start(fo_solver *s, double loss)
{
    if (!isfinite(fo_solver_measure(s)) || !isfinite(loss))
        return FO_NOT_FINITE;
    fo_workspace *work = enter(s);
    fo_progress *p = &s->progress;
    const bool resumed = loss == p->loss && work->trial_norm == p->gradient_norm;
    take_pending_pair(work, 0);
    if (!resumed) {
        p->loss = p->first_loss = loss;
        p->first_gradient_norm = p->gradient_norm;
        p->first_weight_norm = p->weight_norm;
        p->decrease = p->step_norm = p->earlier_step_norm = INFINITY;
        p->stalls = 0;
    }
    return leave(work, isfinite(p->weight_norm) ? FO_ACCEPTED : FO_NOT_FINITE);
}

static void square_gradient(const fo_block *b, const void *unit)
{
    const fo_solver *s = b->solver;
    const char *gradient = s->gradient + b->at;
    if (s->config.bounded) {
        b->kernels->unblocked(b->scratch, fo_ray_of(b, s->point, -0.0, s->gradient), b->bytes);
        b->kernels->multiply(b->scratch, b->scratch, gradient, b->bytes);
        gradient = b->scratch;
    }
    fo_scale_block(b, b->scratch, *(const double *)unit, gradient);
    fo_add_dot(b, 0, b->scratch, b->scratch);
}

static void measure_slope(const fo_block *b, const void *context)
{
    (void)context;
    fo_add_dot(b, 0, b->solver->direction + b->at, b->solver->gradient + b->at);
}

/* Returns the slope along the direction. */
static double find_direction(fo_workspace *work)
{
    const fo_solver *s = &work->solver;
    double slope;
    if (s->config.bounded)
        fo_find_free(work);
    if (s->config.dense && !work->steepest) {
        fo_dense_direction(work);
        slope = fo_over_blocks(work, measure_slope, NULL, 1, 2)->sums[0];
    } else {
        slope = fo_limited_direction(work, work->steepest ? 0 : s->count);
    }
    return s->config.bounded ? fo_fit_to_bounds(work) : slope;
}

static void move(const fo_block *b, const void *t)
{
    const fo_solver *s = b->solver;
    const fo_ray ray = fo_ray_of(b, s->point, *(const double *)t, s->direction);
    const double norm = b->kernels->move(s->trial + b->at, ray, b->bytes);
    fo_note_maximum(b, 0, norm);
    fo_note_maximum(b, 1, norm >= 0);
}

static fo_solver_status begin_search(fo_workspace *work, bool steepest);

/* Makes the trial that the search asks for. A search that fails is tried again down the gradient,
 * since the history may have misled it. */
static fo_solver_status follow(fo_workspace *work, fo_solver_status status)
{
    while (status == FO_EVALUATE) {
        const double *found = fo_over_blocks(work, move, &work->search.t, 0, 3)->maxima;
        if (found[1] && isfinite(found[0]))
            return FO_EVALUATE;
        status = found[1] ? fo_search_judge(&work->search, NAN, NAN, NAN)
                          : fo_search_unmoved(&work->search);
    }
    if (work->steepest)
        return status == FO_NOISE ? work->first_end : status;
    work->first_end = status;
    return begin_search(work, true);
}

static fo_solver_status begin_search(fo_workspace *work, bool steepest)
{
    const fo_solver *s = &work->solver;
    work->steepest = steepest;
    const double slope = find_direction(work);
    fo_search_begin(&work->search, s->options, s->config.epsilon, s->progress.loss, slope);
    const fo_solver_status end = isfinite(slope) || !steepest ? FO_NOISE : FO_NOT_FINITE;
    return follow(work, slope < 0 && isfinite(slope) ? FO_EVALUATE : end);
}

fo_solver_status fo_solver_begin(fo_solver *s)
{
    fo_progress *p = &s->progress;
    if (p->gradient_norm == 0)
        return FO_STATIONARY;
    if (p->stalls >= MAX_STALLS)
        return FO_NOISE;
    fo_workspace *work = enter(s);
    if (!p->updates) {
        /* With nothing known of the curvature, the first step has length 1. */
        const double unit = unit_for(s, p->gradient_norm);
        p->scale = unit / sqrt(fo_over_blocks(work, square_gradient, &unit, 1, 1)->sums[0]);
    }
    work->first_end = FO_NOISE;
    return leave(work, begin_search(work, !p->updates));
}

static void accept(fo_workspace *work, double loss)
{
    fo_progress *p = &work->solver.progress;
    const fo_search *search = &work->search;
    const pair_summary pair = advance_to_trial(work);
    const bool had_history = p->updates > 0;
    const bool kept = remember(work, pair, DBL_EPSILON * fabs(pair.slope));
    if (kept)
        p->curvature = work->steepest ? 0 : -search->t * pair.slope;
    if (work->steepest && had_history)
        forget(work, kept);
    const double room = pair.square / pair.product / pair.scale;
    if (kept && work->solver.count >= LONG_HISTORY && room > 1 && isfinite(room))
        p->scale *= sqrt(sqrt(room));
    p->decrease = search->wolfe ? p->loss - loss : INFINITY;
    p->earlier_step_norm = p->step_norm;
    p->step_norm = search->wolfe ? pair.step_norm : INFINITY;
    p->stalls = loss < p->loss ? 0 : p->stalls + 1;
    p->loss = loss;
}

fo_solver_status fo_solver_judge(fo_solver *s, double loss)
{
    fo_workspace *work = enter(s);
    const fo_totals *found = fo_over_blocks(work, measure_trial, &work->search.t, 2, 2);
    work->trial_norm = found->maxima[0];
    const fo_solver_status status =
        fo_search_judge(&work->search, isfinite(work->trial_norm) ? loss : NAN, found->sums[0],
                        found->sums[s->config.bounded]);
    if (status != FO_ACCEPTED)
        return leave(work, follow(work, status));
    accept(work, loss);
    return leave(work, FO_ACCEPTED);
}

double fo_solver_fixed_step(fo_solver *s, double step, double least_product)
{
    fo_workspace *work = enter(s);
    take_pending_pair(work, least_product);
    if (!s->count)
        s->progress.scale = 1;
    const double slope = fo_limited_direction(work, s->count);
    const double norm = fo_over_blocks(work, move, &step, 0, 3)->maxima[0];
    s->progress.pending = step;
    leave(work, FO_ACCEPTED);
    return isfinite(norm) ? slope : NAN;
}

void fo_solver_retreat(fo_solver *s) { memcpy(s->trial, s->point, ((fo_workspace *)s)->bytes); }

void fo_solver_flush(fo_solver *s, bool fold)
{
    fo_workspace *work = enter(s);
    fo_dense_flush(work, fold);
    leave(work, FO_ACCEPTED);
}
