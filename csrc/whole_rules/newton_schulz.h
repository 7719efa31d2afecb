/* X <- (a + b R + c R^2) X, with R = X X^T, which moves X's singular values towards 1. */
#ifndef FO_NEWTON_SCHULZ_H
#define FO_NEWTON_SCHULZ_H

#include "fastoptim.h"
#include "threads/tasks.h"

/* C-contiguous, with no more rows than columns. */
typedef struct {
    char *data;
    ptrdiff_t rows, columns;
    fo_format format;
} fo_wide_matrix;

/* The size of the spare memory that the iteration needs, a multiple of 64. */
size_t fo_newton_schulz_bytes(fo_wide_matrix x);

/* Divides x by `norm`, which is not 0, and then iterates in place. `spare` is aligned to 64. */
void fo_newton_schulz(fo_wide_matrix x, double norm, const double coefficients[3], int steps,
                      char *spare, const fo_threads *threads);

#endif
