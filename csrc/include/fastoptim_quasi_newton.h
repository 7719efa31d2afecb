/* L-BFGS and BFGS on one flat vector. The solver never calls the objective: it puts a point in
 * `trial`, and the caller answers with the loss there, and the gradient in `trial_gradient`.
 *
 *     fo_solver_start(solver, evaluate());
 *     do {
 *         status = fo_solver_begin(solver);
 *         while (status == FO_EVALUATE)
 *             status = fo_solver_judge(solver, evaluate());
 *     } while (status == FO_ACCEPTED);
 *
 * `point` is always the best point accepted, so a search may be dropped at any time. The caller
 * owns all memory. No result depends on the instruction set or on the number of threads. */
#ifndef FASTOPTIM_QUASI_NEWTON_H
#define FASTOPTIM_QUASI_NEWTON_H

#include <stddef.h>

#include "fastoptim_formats.h"
#include "fastoptim_threads.h"

enum { FO_MAX_HISTORY = 10000, FO_MAX_DENSE_SIZE = 20000 };

typedef struct {
    ptrdiff_t size;
    fo_format format; /* float32 or float64; a dense solver's is float64 */
    int history;      /* the most pairs that are kept; a dense solver's is 1 */
    bool dense, self_scaling, bounded;
    double epsilon; /* the rounding unit of the caller's weights */
} fo_solver_config;

/* With the pairs and the triangle, this is all that a resumed run needs. A norm is the largest
 * element's size, and a gradient's leaves out the elements that a bound holds. */
typedef struct {
    double loss, gradient_norm, weight_norm;                   /* at `point` */
    double first_loss, first_gradient_norm, first_weight_norm; /* where the run began */
    /* Of the last step, and the one before. Each is infinite for a step that met no Wolfe
     * conditions, since that does not show how near the minimum is. */
    double decrease, step_norm, earlier_step_norm;
    double scale;     /* the first inverse Hessian is this multiple of the identity */
    double curvature; /* s'Bs for the newest step s and the Hessian B that chose it, or 0 */
    double updates;   /* pairs taken since the history was last cleared */
    double stalls;    /* accepted steps in a row that left the loss as it was */
    double pending;   /* the length along `direction` of a fixed step whose pair is not yet taken */
} fo_progress;

typedef struct {
    double first_step;                      /* the first multiple of the direction to try */
    double sufficient_decrease, flattening; /* c1 and c2 of the Wolfe conditions */
    int max_trials;
    /* A history of 20 pairs or more holds a network's stiff directions, so the usual scale s'y/y'y
     * is too small for the others. This moves it a quarter of the way to s's/s'y, in logarithms. */
    bool raises_scale;
} fo_search_options;

typedef struct {
    fo_solver_config config;
    fo_search_options options; /* the caller may change these and the executor between searches */
    fo_executor executor;
    fo_progress progress;
    char *trial, *trial_gradient, *point, *gradient, *direction;
    char *lower, *upper; /* if bounded; the caller fills them, and starts within them */
    /* Each step and the change of the gradient over it, newest first. The pair after the last is
     * room for the next. */
    char **steps, **changes;
    int count;
    /* If dense, the inverse Hessian before the one pair in the history, in rows that
     * fo_triangle_offset finds. Call fo_solver_flush before reading or writing it. */
    double *triangle;
} fo_solver;

typedef enum {
    FO_EVALUATE,
    FO_ACCEPTED,
    FO_STATIONARY, /* the gradient is zero, or bounds hold the rest of it */
    FO_NOISE,      /* what the gradient still promises is lost in the loss's noise */
    FO_NO_DESCENT, /* the loss does not fall as the gradient promises */
    FO_NOT_FINITE  /* the loss or gradient is not finite at the start, or just beyond `point` */
} fo_solver_status;

/* `memory` has that many bytes, all zero. */
size_t fo_solver_bytes(const fo_solver_config *config);
fo_solver *fo_solver_init(void *memory, const fo_solver_config *config);

/* The history grows a pair at a time. Before each call below but `judge`, give the solver the bytes
 * that it wants, if any, all zero. */
size_t fo_solver_wanted_bytes(const fo_solver *solver);
void fo_solver_give(fo_solver *solver, void *memory);

/* Makes the trial the current point, and keeps the history. Returns FO_ACCEPTED or FO_NOT_FINITE.
 */
fo_solver_status fo_solver_start(fo_solver *solver, double loss);
fo_solver_status fo_solver_begin(fo_solver *solver);
fo_solver_status fo_solver_judge(fo_solver *solver, double loss);

/* Puts the current point in `trial`. */
void fo_solver_retreat(fo_solver *solver);

/* The norm of `trial_gradient`; infinite if an element is not finite. */
double fo_solver_measure(fo_solver *solver);

/* An iteration without a search, for a solver that is neither dense nor bounded. It takes the
 * pending step's pair if s'y exceeds `least_product`, and puts the point `step` times the direction
 * ahead in `trial`. Returns the slope along the direction; NaN if that point is not finite. */
double fo_solver_fixed_step(fo_solver *solver, double step, double least_product);

/* Adds the pair that the caller has written into the room for the next. */
void fo_solver_push(fo_solver *solver);

/* Brings the triangle up to date. With `fold`, it also takes in the pair. */
void fo_solver_flush(fo_solver *solver, bool fold);

/* Row i holds columns 0 to i, and the rest of its 8 by 8 block on the diagonal. */
static inline ptrdiff_t fo_triangle_offset(ptrdiff_t row)
{
    return 8 * (row / 8 + 1) * (row / 8 * 4 + row % 8);
}

#endif
