/* The kernels of row-wise Adagrad. */
#ifndef FO_ROWWISE_ADAGRAD_KERNELS_H
#define FO_ROWWISE_ADAGRAD_KERNELS_H

#include "whole_rules/chunks.h"

typedef struct {
    /* Finds the move g / (sqrt(by_row + inside) + outside). See fo_descend for where it goes. */
    bool (*divide_by_root)(fo_scaled g, fo_matrix_span span, const char *by_row, double inside,
                           double outside, const fo_plan *descent, const fo_run *run,
                           fo_chunk *move);
    /* For rows of one element. Adds the squares to `by_row` first, in the same loop. */
    bool (*step_column)(fo_scaled g, fo_matrix_span span, char *by_row, double inside,
                        double outside, const fo_plan *descent, const fo_run *run, fo_chunk *move);
} fo_rowwise_adagrad_kernels;
FO_DECLARE_KERNELS(fo_rowwise_adagrad_kernels)

#endif
