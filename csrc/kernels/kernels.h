/* The loops that are compiled once per instruction set. They see contiguous runs and no threads. */
#ifndef FO_KERNELS_H
#define FO_KERNELS_H

#include "kernels/multiply.h"
#include "kernels/run.h"

/* The gradients are multiplied by both. `second` is 1 unless their product is too large or too
 * small to be held in one number. */
typedef struct {
    double first, second;
} fo_scale;

/* All that a plan depends on. Requests are compared byte by byte to find tensors that can share a
 * plan, so the struct must have no padding. */
typedef struct {
    const fo_settings *settings;
    double lr;
    int64_t t, average_t;         /* the number of this update, and of this step of the average */
    double scalars[FO_MAX_SLOTS]; /* the per-tensor slots; NaN where one is absent */
    fo_scale scale;
    int32_t weight_format, state_format; /* the second is that of slot 0 */
} fo_plan_request;

/* The coefficients of one step, and the loop that applies them. */
typedef struct fo_plan {
    void (*update)(const struct fo_plan *plan, const fo_run *run);
    double scalars[FO_MAX_SLOTS]; /* the per-tensor slots after this step */
    double inertia;               /* see step_info */
    double coefficients[36];      /* storage, laid out by plan.h */
} fo_plan;

typedef void fo_plan_kernel(fo_plan *plan, const fo_plan_request *request);

/* Moves the average by `share` of its distance to the weights, and stores the result in the
 * operand `target`: FO_AVERAGE or FO_WEIGHT. `t` chooses the dither. */
typedef void fo_catch_up_kernel(const fo_run *run, double share, int64_t t, int target);

/* The sum of (factor * x)^2. */
typedef double fo_sum_squares_kernel(const char *x, fo_format format, ptrdiff_t length,
                                     double factor);

/* Whether every element is finite, and smaller in size than 2^exponent. */
typedef bool fo_all_below_kernel(const char *x, fo_format format, ptrdiff_t length, int exponent);
enum { FO_ANY_FINITE = 1024 }; /* an exponent that admits every finite number */

/* Copies columns that are contiguous into rows that are. `size` is 4 or 8, and the tile is a whole
 * number of strips, whose sides are given in bytes. */
enum { FO_STRIP_WIDTH = 32, FO_STRIP_HEIGHT = 16 };
typedef void fo_transpose_kernel(char *to, ptrdiff_t row_step, const char *from,
                                 ptrdiff_t column_step, int size, ptrdiff_t columns,
                                 ptrdiff_t rows);

/* Consecutive blocks of one array of int8 state. */
typedef struct {
    char *codes, *headers;
    ptrdiff_t first; /* the first block's number in its tensor */
    int count;
    const uint16_t *starts; /* each block's offset in `codes`, and then their length */
    uintptr_t ahead[2];     /* Encoding a block prefetches FO_FETCHED_BYTES from each address. */
} fo_block_range;
enum { FO_FETCHED_BYTES = 128 };

/* `values` are bfloat16, with room for a block more than the range has. Encoding rounds
 * stochastically, or to nearest if `key` is NULL. */
typedef void fo_decode_int8_kernel(uint16_t *values, const fo_block_range *range);
typedef void fo_encode_int8_kernel(const fo_block_range *range, const uint16_t *values,
                                   const uint64_t *key);

/* The kernels that are also compiled once per precision. */
typedef struct {
    fo_plan_kernel *plan;
    fo_catch_up_kernel *catch_up;
    const fo_product_kernels *product;
} fo_precision_kernels;

typedef struct {
    const char *name;
    fo_precision_kernels float32, float64;
    fo_sum_squares_kernel *sum_squares;
    fo_all_below_kernel *all_below;
    const struct fo_row_kernels *rows; /* see kernels/rows.h */
    fo_transpose_kernel *transpose;
    fo_decode_int8_kernel *decode_int8;
    fo_encode_int8_kernel *encode_int8;
} fo_kernels;

const fo_kernels *fo_current_kernels(void);

static inline const fo_precision_kernels *fo_in_precision(const fo_kernels *kernels,
                                                          fo_format arithmetic)
{
    return arithmetic == FO_FLOAT64 ? &kernels->float64 : &kernels->float32;
}

/* A higher layer keeps its own kernels beside it. It declares a struct `type` of function pointers,
 * followed by FO_DECLARE_KERNELS(type). A file that is compiled once per instruction set and
 * precision defines `const type FO_FOR_PRECISION(type)`. `type_in(arithmetic)` then returns the one
 * for the current instruction set. */
#define FO_DECLARE_KERNELS(type)                                                                   \
    FO_EACH_ISA(FO_EXTERN_KERNELS, type)                                                           \
    static inline const type *type##_in(fo_format arithmetic)                                      \
    {                                                                                              \
        static const type *const all[][2] = {FO_EACH_ISA(FO_LIST_KERNELS, type)};                  \
        return all[fo_get_isa()][arithmetic == FO_FLOAT64];                                        \
    }
#define FO_EXTERN_KERNELS(type, isa) extern const type type##_32_##isa, type##_64_##isa;
#define FO_LIST_KERNELS(type, isa) {&type##_32_##isa, &type##_64_##isa},

/* The instruction sets, in the order of their numbers. */
#ifdef __x86_64__
#define FO_EACH_ISA(X, name) X(name, sse2) X(name, avx2) X(name, avx512)
#else
#define FO_EACH_ISA(X, name) X(name, neon)
#endif

#endif
