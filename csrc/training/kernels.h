/* The loops of the loss and of the average, compiled for each instruction set. */
#ifndef FO_TRAINING_KERNELS_H
#define FO_TRAINING_KERNELS_H

#include "fastoptim_training.h"
#include "kernels/kernels.h"
#include "threads/tasks.h"

/* Writes the gradients and the losses of rows `first` to `end`, each times `share`. `scratch` has
 * room for a row of doubles, padded to 64 bytes. Returns false for bad probabilities. `threads`,
 * unless it is NULL, share each row. */
typedef bool fo_loss_rows_kernel(const fo_loss_batch *batch, ptrdiff_t first, ptrdiff_t end,
                                 double share, double *losses, char *scratch,
                                 const fo_threads *threads);
typedef void fo_move_mean_kernel(double *mean, const char *x, fo_format format, ptrdiff_t length,
                                 double gain);

#define FO_DECLARE_FOR_ISA(name, isa) name##_kernel name##_##isa;
#define FO_LIST_FOR_ISA(name, isa) name##_##isa,
FO_EACH_ISA(FO_DECLARE_FOR_ISA, fo_loss_rows)
FO_EACH_ISA(FO_DECLARE_FOR_ISA, fo_move_mean)

/* One of those kernels, for the current instruction set. */
#define FO_CURRENT(name) ((name##_kernel *[]){FO_EACH_ISA(FO_LIST_FOR_ISA, name)}[fo_get_isa()])

#endif
