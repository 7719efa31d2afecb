/* The loss and the averages of a training loop. Arrays are contiguous, and float32 or float64. The
 * arithmetic is float64. */
#ifndef FASTOPTIM_TRAINING_H
#define FASTOPTIM_TRAINING_H

#include <stddef.h>

#include "fastoptim_formats.h"

typedef struct {
    ptrdiff_t rows, classes;
    fo_format format; /* of the logits and the gradient */
    const char *logits;
    char *gradient;
    const int64_t *labels;        /* a class for each row, or NULL */
    const int64_t *ignored_label; /* the label of padding, or NULL */
    const char *probabilities;    /* without labels, a row of them for each row */
    fo_format probability_format;
} fo_loss_batch;

typedef enum { FO_LOSS_DONE, FO_LOSS_BAD_LABEL, FO_LOSS_NO_MEMORY } fo_loss_status;

/* The mean cross entropy of the softmax, and its gradient. No bit depends on the threads. The last
 * bits depend on the instruction set, as those of NumPy's exp do. */
fo_loss_status fo_cross_entropy(const fo_loss_batch *batch, double *loss);

/* Averages an (outer, length, inner) array along its middle axis, in place, passing over NaNs.
 * `scratch` has room for `2*inner` values. */
void fo_ewma(double *series, ptrdiff_t outer, ptrdiff_t length, ptrdiff_t inner, double beta,
             bool bias_correction, double *scratch);

bool fo_all_finite(const char *x, fo_format format, ptrdiff_t length);

/* Moves `mean` by `gain` times its distance to `x`. Finite numbers never overflow. */
void fo_move_mean(double *mean, const char *x, fo_format format, ptrdiff_t length, double gain);

/* The two must not overlap. */
void fo_copy(char *to, const char *from, ptrdiff_t bytes);

#endif
