/* The loops of the loss and of the average, compiled for each instruction set. */
#ifndef FO_TRAINING_KERNELS_H
#define FO_TRAINING_KERNELS_H

#include "fastoptim_training.h"
#include "kernels/kernels.h"
#include "threads/tasks.h"

typedef struct {
    /* Writes the gradients and the losses of rows `first` to `end`, each times `share`. `scratch`
     * has room for a row of doubles, padded to 64 bytes. Returns false for bad probabilities.
     * `threads`, unless it is NULL, share each row. */
    bool (*loss_rows)(const fo_loss_batch *batch, ptrdiff_t first, ptrdiff_t end, double share,
                      double *losses, char *scratch, const fo_threads *threads);
    void (*move_mean)(double *mean, const char *x, fo_format format, ptrdiff_t length, double gain);
} fo_training_kernels;

#define FO_EXTERN_TRAINING_KERNELS(type, isa) extern const type type##_##isa;
#define FO_LIST_TRAINING_KERNELS(type, isa) &type##_##isa,
FO_EACH_ISA(FO_EXTERN_TRAINING_KERNELS, fo_training_kernels)

static inline const fo_training_kernels *fo_current_training_kernels(void)
{
    static const fo_training_kernels *const all[] = {
        FO_EACH_ISA(FO_LIST_TRAINING_KERNELS, fo_training_kernels)};
    return all[fo_get_isa()];
}

#endif
