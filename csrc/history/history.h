/* The steps that a table's waiting rows have missed. For each step at which a row may have stopped,
 * the history holds what takes such a row to the present at once. docs/internals/numerics.md says
 * how. */
#ifndef FO_HISTORY_H
#define FO_HISTORY_H

#include "fastoptim_waiting.h"
#include "kernels/kernels.h"
#include "rules/idle.h"

/* An idle step with its weight decay. Beside what the rule does, the weight p is multiplied by
 * `kept`, and `fed` * p is added to the momentum. */
typedef struct {
    fo_idle_rule rule;
    double kept, fed;
} fo_idle_step;

/* Several idle steps. With p the weight and m the momentum before them:
 *
 *   p becomes kept * p - moved * m
 *   m becomes keep[momentum] * m + fed * p
 *   any other slot k is multiplied by keep[k]
 *
 * If the rule divides, `moved * m` is also multiplied by the mean of an fo_quadrature. */
typedef struct {
    double kept, moved, fed, keep[FO_MAX_ELEMENT_SLOTS];
} fo_transition;

enum { FO_NODES = 4 };

/* Stands for a weighted mean of 1 / (r + x) over the idle steps. r is the root of the variance
 * before them, and a step's x is its epsilon, divided by the factor by which that root has faded by
 * then. The weighted points x are kept as the three-term recurrence of their orthogonal
 * polynomials, which is all that Gauss quadrature with FO_NODES nodes needs. */
typedef struct {
    double unit; /* the first x; `alpha`, `beta` and `least` are for x / unit */
    double alpha[FO_NODES], beta[FO_NODES]; /* alpha[0] is the mean, and beta[0] the variance */
    double least;
    int steps;             /* how many it covers: it ends when the momentum has faded away */
    double momentum, root; /* the factors by which these have faded in those steps */
} fo_quadrature;

/* A step, as a replay needs it. */
typedef struct {
    double rate, eps, keep_momentum, keep_root, keep_variance;
} fo_replayed_step;

/* Entry i of each array serves the rows that were last updated at step `start` + i. */
struct fo_history {
    fo_view view; /* the weights and the state, as a matrix */
    ptrdiff_t shape[2];
    int64_t *clock; /* a row clock; NULL until rows first wait */
    int64_t start;
    int count, capacity;
    int first_open;             /* the first quadrature that still takes steps */
    int64_t updates;            /* the tensor's update count after the last step */
    fo_idle_rule last;          /* the rule of the last step; all steps use the slots as it does */
    fo_idle_step next;          /* the step under way, if rows wait in it */
    fo_transition *transitions; /* from that step to the present */
    fo_quadrature *quadratures; /* likewise, if the rule divides */
    fo_replayed_step *steps;
};

/* Whether an idle step has a closed form. */
bool fo_can_record(const fo_idle_step *step);

/* Whether the history can take that step for this view as it is. If not, the caller catches up
 * every row, and then calls fo_restart_history. */
bool fo_can_extend(const fo_history *history, const fo_view *view, const fo_idle_step *step);

/* Empties a history whose rows have all been caught up. */
void fo_empty_history(fo_history *history);

/* Makes an empty history ready for this view. Returns false if there is no memory. */
bool fo_restart_history(fo_history *history, const fo_view *view);

/* Appends the step `next`. The clock's present reading is then one more, unless the step changes
 * nothing. */
void fo_record_step(fo_history *history);

static inline int64_t fo_present(const fo_history *history)
{
    return history->start + history->count;
}

typedef struct {
    /* Describes the plan's step for a zero gradient. Returns false if the rule or a stage cannot.
     */
    bool (*describe)(const fo_plan *plan, int rule, fo_idle_step *step);
    /* An fo_row_handler, whose context is the history. */
    void (*catch_up)(const void *history, int64_t id, int64_t since, char *scratch);
} fo_history_kernels;
FO_DECLARE_KERNELS(fo_history_kernels)

#endif
