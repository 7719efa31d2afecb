/* The kernels of rules with reductions. They work on chunks: short arrays in the arithmetic's
 * format, which stay in the first-level cache from one kernel to the next. */
#ifndef FO_REDUCE_H
#define FO_REDUCE_H

#include "kernels/run.h"

enum { FO_CHUNK = 2048 };

/* It has room for the zeros that pad it to a multiple of FO_PARTIALS. */
typedef struct {
    _Alignas(64) char bytes[(FO_CHUNK + FO_PARTIALS) * sizeof(double)];
} fo_chunk;

/* A kernel may overwrite this many chunks at its argument `spare`. */
enum { FO_SPARE_CHUNKS = 2 + FO_MAX_ELEMENT_SLOTS };

/* A chunk's worth of gradients: `scale` times these values, in the arithmetic's format. */
typedef struct {
    const char *values;
    double scale;
} fo_scaled;

struct fo_plan;

/* Where the elements of a run lie among matrices of `rows` by `columns`, in C order. */
typedef struct {
    ptrdiff_t position, length, rows, columns;
} fo_matrix_span;

/* The move of an element is its gradient times min(by_row * by_column, most). */
typedef struct {
    char *by_row, *by_column;
    double most;
} fo_factors;

/* Adafactor's state, and what advances it in this step. */
typedef struct {
    char *by_row, *by_column;
    double gain, least_mean;
} fo_variances;

typedef struct {
    /* The run's gradient as the plan's rule would receive it: in place, or in `buffer`. */
    fo_scaled (*gradient)(const struct fo_plan *plan, const fo_run *run, fo_chunk *buffer,
                          fo_chunk *spare);
    /* Adds the squares of the weights to sums[0], and those of the moves that the plan would make
     * to sums[1]. It writes nothing. The rule is one of FO_MEASURED_RULES. */
    void (*measure_move)(const struct fo_plan *plan, int rule, const fo_run *run, double sums[2],
                         fo_chunk *spare);
    /* Adds `gain` times each row's squares to its entry in `by_row`, and each column's squares to
     * `by_column` unless that is NULL. Both cover all matrices, and have the arithmetic's format.
     */
    void (*add_squares)(fo_scaled g, fo_matrix_span span, double gain, char *by_row,
                        char *by_column);
    /* For a span of whole matrices: advances the variances by the sums of squares that `factors`
     * holds, and replaces those by the factors. */
    void (*update_factors)(fo_matrix_span span, const fo_variances *variances,
                           const fo_factors *factors, fo_chunk *spare);
    /* Adds the squares of the run's weights to sums[0], and those of its factored move to sums[1].
     */
    void (*measure_factored)(fo_scaled g, fo_matrix_span span, const fo_factors *factors,
                             const fo_run *run, double sums[2], fo_chunk *spare);
    /* The last two store a move in the chunk. If `descent` is given and would only subtract it,
     * they do that to the run's weights instead, and return true. */
    bool (*move_factored)(fo_scaled g, fo_matrix_span span, const fo_factors *factors,
                          const struct fo_plan *descent, const fo_run *run, fo_chunk *move);
    /* move = g / (sqrt(by_row + inside) + outside) */
    bool (*divide_by_root)(fo_scaled g, fo_matrix_span span, const char *by_row, double inside,
                           double outside, const struct fo_plan *descent, const fo_run *run,
                           fo_chunk *move);
} fo_reduce_kernels;

#endif
