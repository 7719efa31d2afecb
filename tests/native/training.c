/* The loss, the moving mean and the copy. Each array has just its size, so that a sanitizer sees a
 * vector that reaches past the last row. */
#include <math.h>

#include "fastoptim.h"
#include "fastoptim_training.h"
#include "workload.h"

static void *allocate(size_t bytes)
{
    void *memory = calloc(bytes, 1);
    REQUIRE(memory);
    return memory;
}

/* With equal logits, each class has the probability 1/classes. */
static void check_batch(ptrdiff_t rows, ptrdiff_t classes, fo_format format, bool soft)
{
    const ptrdiff_t size = rows * classes, bytes = size * fo_format_size(format);
    char *logits = allocate(bytes), *gradient = allocate(bytes);
    int64_t *labels = allocate(rows * sizeof *labels);
    float *one_hot = allocate(size * sizeof *one_hot);
    double *mean = allocate(size * sizeof *mean), loss;
    for (ptrdiff_t row = 0; row < rows; row++)
        one_hot[row * classes + (labels[row] = row * 7 % classes)] = 1;
    const fo_loss_batch batch = {rows,
                                 classes,
                                 format,
                                 logits,
                                 gradient,
                                 soft ? NULL : labels,
                                 .probabilities = (char *)one_hot,
                                 .probability_format = FO_FLOAT32};
    REQUIRE(fo_cross_entropy(&batch, &loss) == FO_LOSS_DONE && fabs(loss - log(classes)) < 1e-12);
    fo_copy(logits, gradient, bytes);
    fo_move_mean(mean, logits, format, size, 0.5);
    for (ptrdiff_t i = 0; i < size; i++)
        REQUIRE(fabs(2 * rows * mean[i] - (1.0 / classes - one_hot[i])) < 1e-7);
    free(logits), free(gradient), free(labels), free(one_hot), free(mean);
}

void check_training(void)
{
    static const ptrdiff_t shapes[][2] = {{1, 2}, {5, 3}, {3, 37}, {2, 64}, {2001, 131}};
    fastoptim_set_num_threads(3);
    for (int isa = 0; isa < fo_isa_count(); isa++) {
        fo_set_isa(isa);
        for (size_t k = 0; k < 4 * sizeof shapes / sizeof *shapes; k++)
            check_batch(shapes[k / 4][0], shapes[k / 4][1], k & 1 ? FO_FLOAT32 : FO_FLOAT64, k & 2);
    }
}
