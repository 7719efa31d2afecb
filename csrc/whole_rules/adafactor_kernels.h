/* The kernels of Adafactor. */
#ifndef FO_ADAFACTOR_KERNELS_H
#define FO_ADAFACTOR_KERNELS_H

#include "whole_rules/chunks.h"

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
    fo_measure_kernel *measure_vector; /* for a tensor with fewer than two axes */
    /* For a span of whole matrices. `factors` arrives holding the sums of squared gradients. This
     * advances the variances by those sums, and then overwrites the sums with the factors. */
    void (*update_factors)(fo_matrix_span span, const fo_variances *variances,
                           const fo_factors *factors, fo_chunk *spare);
    /* Adds the squares of the run's weights to sums[0], and those of its move to sums[1]. */
    void (*measure_factored)(fo_scaled g, fo_matrix_span span, const fo_factors *factors,
                             const fo_run *run, double sums[2], fo_chunk *spare);
    /* Finds the move. See fo_descend for where it goes. */
    bool (*move_factored)(fo_scaled g, fo_matrix_span span, const fo_factors *factors,
                          const fo_plan *descent, const fo_run *run, fo_chunk *move);
} fo_adafactor_kernels;
FO_DECLARE_KERNELS(fo_adafactor_kernels)

#endif
