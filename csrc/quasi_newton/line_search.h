/* A search along a line for a step that meets the strong Wolfe conditions. It sees only numbers. */
#ifndef FO_LINE_SEARCH_H
#define FO_LINE_SEARCH_H

#include "fastoptim_quasi_newton.h"

typedef struct {
    double t, loss, slope;
} fo_sample;

typedef struct {
    double t;   /* the step to try next */
    bool wolfe; /* whether the accepted step met the conditions, or was only the best found */

    fo_search_options options;
    double epsilon;
    int trials;
    fo_sample start, best; /* `best` has the lowest loss seen */
    /* Once `bracketed`, a minimum lies between these two. `low` slopes down towards it. */
    fo_sample low, high;
    bool bracketed, returned_to_best;
    double widths[2]; /* the bracket's, one and two trials ago */
    double retreat;   /* the share of the bracket to keep when a trial is not finite */
    /* Evidence for why a search failed: the most that the slopes said could be gained, and the
     * smallest change of the loss that was not zero. */
    double promised, least_change;
} fo_search;

void fo_search_begin(fo_search *search, fo_search_options options, double epsilon, double loss,
                     double slope);

/* Takes the result of trying `t`. The slopes before and after it differ where a bound bends the
 * path. Returns FO_ACCEPTED, FO_EVALUATE with a new `t`, or the reason for failing. */
fo_solver_status fo_search_judge(fo_search *search, double loss, double arriving, double leaving);

/* The same for a `t` too small to change any weight, which needs no evaluation. */
fo_solver_status fo_search_unmoved(fo_search *search);

#endif
