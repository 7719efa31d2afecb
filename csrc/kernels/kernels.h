/* The loops that are compiled once per instruction set. They see contiguous runs and no threads. */
#ifndef FO_KERNELS_H
#define FO_KERNELS_H

#include "fastoptim.h"

typedef struct {
    ptrdiff_t count;
    char *data[FO_ROLES];
    uint8_t formats[FO_ROLES];
    uint32_t index, index_step; /* C-order positions in the tensor, for stochastic rounding */
    uint64_t key;
    double average_lag; /* the share left of the average's distance to the weight; 1: current */
} fo_run;

/* The gradients' factor. One beyond the normal range is applied as two halves. */
typedef struct {
    double first, second;
} fo_scale;

/* What the tensors with the same settings, precision and count share in one step. */
typedef struct fo_plan {
    /* Returns whether the guard held an element back. */
    bool (*update)(const struct fo_plan *plan, const fo_run *run);
    double running;          /* the rule's running scalar after this step */
    double coefficients[28]; /* storage, laid out by the kernel */
} fo_plan;

typedef struct {
    const fo_settings *settings;
    int64_t t;
    double running;
    fo_scale scale;
    bool guard, narrow_state;
} fo_plan_request;

typedef void fo_planner(fo_plan *plan, const fo_plan_request *request);

typedef struct {
    double sum, peak;
} fo_squares;

/* The sum and the largest of (factor * x)^2. */
typedef fo_squares fo_square_summer(const char *x, fo_format format, ptrdiff_t count,
                                    double factor);
/* sums = x, or sums += x. */
typedef void fo_row_adder(double *sums, const char *x, fo_format format, ptrdiff_t count,
                          bool first);

/* Copies columns that are contiguous into rows that are. `size` is 4 or 8, and the block is a whole
 * number of strips, whose sides are given in bytes. */
enum { FO_STRIP_WIDTH = 32, FO_STRIP_HEIGHT = 16 };
typedef void fo_transposer(char *to, ptrdiff_t row_step, const char *from, ptrdiff_t column_step,
                           int size, ptrdiff_t columns, ptrdiff_t rows);

typedef struct {
    const char *name;
    fo_planner *plan_float32, *plan_float64;
    fo_square_summer *sum_squares;
    fo_row_adder *add_row;
    fo_transposer *transpose;
} fo_kernels;

const fo_kernels *fo_current_kernels(void);

#define FO_DECLARE_KERNELS(isa)                                                                    \
    fo_planner fo_plan_float32_##isa, fo_plan_float64_##isa;                                       \
    fo_square_summer fo_sum_squares_##isa;                                                         \
    fo_row_adder fo_add_row_##isa;                                                                 \
    fo_transposer fo_transpose_##isa

static inline int fo_format_size(fo_format format)
{
    return format == FO_FLOAT32 ? 4 : format == FO_FLOAT64 ? 8 : 2;
}

static inline bool fo_rounds_stochastically(const fo_view *view)
{
    for (int role = FO_WEIGHT; role < FO_ROLES; role++)
        if (view->arrays[role].data && view->arrays[role].format == FO_BFLOAT16)
            return true;
    return false;
}

#endif
