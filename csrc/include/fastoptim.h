/* The C core's interface. It trusts its caller: shapes agree, and nothing written overlaps. */
#ifndef FASTOPTIM_H
#define FASTOPTIM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "fastoptim_formats.h"
#include "fastoptim_int8.h"
#include "fastoptim_threads.h"

enum { FO_MAX_DIMS = 64, FO_MAX_OPTIONS = 10, FO_MAX_SLOTS = 5, FO_MAX_ELEMENT_SLOTS = 3 };

/* Arrays */

typedef struct {
    char *data;               /* NULL: not in use */
    const ptrdiff_t *strides; /* in bytes; NULL: C-contiguous */
    uint8_t format;
    bool swapped; /* the other byte order; gradients only */
} fo_array;

/* The arrays that the element loop reads. It writes all but the gradient. */
enum {
    FO_GRADIENT,
    FO_WEIGHT,
    FO_STATE,
    FO_AVERAGE = FO_STATE + FO_MAX_ELEMENT_SLOTS,
    FO_OPERANDS
};

/* Operands of one shape. The average has the arithmetic's format. */
typedef struct {
    const ptrdiff_t *shape;
    ptrdiff_t size;
    int ndim;
    fo_array arrays[FO_OPERANDS];
    fo_int8_layout int8; /* that of the whole tensor, if it has FO_INT8_BLOCKS state */
} fo_view;

/* Rules */

int fo_rule_count(void);
const char *fo_rule_name(int rule);
const char *fo_rule_options(int rule); /* the names of fo_settings.options, separated by commas */
/* Whether the rule sums over a tensor or its rows, and so cannot step a shard of it. */
bool fo_rule_needs_whole_tensors(int rule);
/* Whether the rule keeps an average of its own, in its state. */
bool fo_rule_averages(int rule);

typedef struct {
    int rule;
    double options[FO_MAX_OPTIONS];
    double lr, weight_decay, clip_value, ema;
    double low, high; /* the weights' bounds; infinite where there is none */
    bool decoupled, maximize;
} fo_settings;

/* Tensors */

/* What a slot of state holds one value for. */
typedef enum {
    FO_PER_ELEMENT,
    FO_PER_TENSOR,
    FO_PER_ROW,          /* each index of axis 0 */
    FO_PER_MATRIX_ROW,   /* each index of all axes but the last */
    FO_PER_MATRIX_COLUMN /* each index of all axes but the one before the last */
} fo_extent;

/* A slot with fewer values than the weight has elements. Unless it is per tensor, it has the
 * arithmetic's format. */
typedef struct {
    char *data; /* contiguous; NULL: not in use */
    uint8_t format, extent;
} fo_reduced_slot;

/* The average is brought up to date only when its tensor, or its row, has a gradient. */
typedef struct {
    int64_t steps;      /* the steps that the average covers, with or without a gradient */
    int64_t until;      /* the value of `steps` at which the stored average was last current */
    int64_t *row_until; /* NULL, or an `until` for each row, which FO_ROWS needs */
} fo_average_clock;

typedef enum {
    FO_DENSE, /* the view's FO_GRADIENT operand */
    FO_ROWS, /* that operand holds C-contiguous rows in a loadable format, one for each id or bag */
    FO_OUTER /* a^T b for a 2-D weight, plus that operand and `row_values` if they are there */
} fo_gradient_kind;

typedef struct {
    const char *data;                /* aligned */
    ptrdiff_t row_step, column_step; /* in bytes */
    uint8_t format;                  /* float32 or float64 */
} fo_matrix;

/* Consecutive ids that share one row of values, as the ids of a pooled lookup do. */
typedef struct {
    const int64_t *offsets; /* count + 1, rising from 0 to the number of ids; NULL: no bags */
    ptrdiff_t count;
    fo_array weights; /* each id's factor, contiguous float32 or float64; may be absent */
} fo_bags;

enum { FO_MAX_ROW_IDS = 0x7fffffff }; /* More ids or bags in one gradient give FO_NO_MEMORY. */

typedef struct {
    fo_gradient_kind kind;
    const int64_t *row_ids; /* NULL if there are no rows */
    ptrdiff_t row_count;    /* the number of ids */
    fo_bags bags;
    /* For FO_ROWS: the other rows are stepped too, with a gradient of zero. A rule that must move
     * every row does so without this flag. */
    bool as_dense;
    /* For FO_OUTER. Each factor has `batch` rows. */
    fo_array row_values;
    fo_matrix a, b;
    ptrdiff_t batch;
} fo_gradient;

typedef struct fo_history fo_history; /* see fastoptim_waiting.h */

/* The rule's slot k is the operand FO_STATE + k if it is per element, and else reduced[k]. */
typedef struct {
    fo_view view;
    fo_reduced_slot reduced[FO_MAX_SLOTS];
    /* The fields below change at every step. They are kept apart from the view, so that the view
     * stays in the other threads' caches.
     */
    const fo_settings *settings; /* NULL: no gradient in this step */
    int64_t updates;             /* so far; the step advances it */
    uint64_t key;                /* gives this tensor other random bits than the rest */
    int replicas;                /* how many processes hold a copy, if over 1; see fo_apply */
    fo_average_clock average;
    fo_history *history; /* NULL unless its rows may wait */
    fo_gradient gradient;
} fo_tensor;

/* NULL if the tensor's rule can step it. Otherwise the reason, worded to follow the tensor's name.
 */
const char *fo_why_unfit(const fo_tensor *tensor);
/* False if a step leaves out the rows that have no gradient. The tensor must have settings. */
bool fo_steps_every_row(const fo_tensor *tensor);

/* The step */

typedef enum { FO_RAISE, FO_SKIP, FO_PROPAGATE } fo_nonfinite;

/* 2-norms: of the gradient after grad_scale and before clipping, of the weights' change, and of the
 * new weights that are finite. */
typedef struct {
    double gradient, update, weight;
} fo_report;

typedef struct {
    double grad_scale;
    double clip_norm; /* 0: off */
    fo_nonfinite nonfinite;
    uint64_t seed;
    fo_executor executor;
    fo_report *reports; /* NULL, or one for each tensor; those with a gradient are filled in */
} fo_step_options;

/* With any outcome but FO_OK, nothing was written. FO_NONFINITE covers a finite gradient that
 * would make a weight or its state overflow. */
typedef enum { FO_OK, FO_NONFINITE, FO_BAD_ROW, FO_NO_MEMORY } fo_outcome;

/* root / factor, where factor is a power of two. The quotient may be outside a double's range. */
typedef struct {
    double root, factor;
} fo_norm;

typedef struct {
    fo_outcome outcome;
    ptrdiff_t tensor; /* the first that is non-finite or has a bad row */
    int64_t bad_row;
    /* With FO_NONFINITE, usually 0. If that tensor's gradient is finite, but too large for a rule
     * that needs whole tensors, this is about the largest size that the rule accepts. */
    double limit;
    bool has_norm; /* with clip_norm, FO_SKIP or reports */
    fo_norm norm;  /* of the gradients before grad_scale */
} fo_result;

/* Runs the four phases below, as far as the outcome stays FO_OK. */
fo_result fo_run_step(fo_tensor *tensors, ptrdiff_t tensor_count, const fo_step_options *options);

/* The tensors, their settings and the options must outlive the step. */
typedef struct fo_step fo_step;

/* Allocates, and prepares the gradients. Returns NULL with an outcome if it fails. */
fo_step *fo_begin(fo_tensor *tensors, ptrdiff_t tensor_count, const fo_step_options *options,
                  fo_result *result);
/* Reads the gradients for their norm and for the non-finite check, as the options ask. */
void fo_measure(fo_step *step, fo_result *result);
/* Writes, and cannot fail. It clips by `norm`, which is the measured norm, or the total of the
 * norms that several processes measured. For that total, fo_measure divides a tensor's squares by
 * its `replicas`, so that the tensor counts once. */
void fo_apply(fo_step *step, fo_norm norm);
void fo_end(fo_step *step);

/* Stores the product of an FO_OUTER gradient's factors, as a step would: `rows` x `columns` in C
 * order, and float64 if a factor is. Returns FO_NONFINITE if an element of it is not finite. */
fo_outcome fo_multiply_factors(char *out, const fo_gradient *gradient, ptrdiff_t rows,
                               ptrdiff_t columns);

/* Averages */

/* For each tensor that has settings, overwrites the weights with their moving average, rounded to
 * nearest. Returns false, with nothing written, if there is no memory. */
bool fo_copy_averages_to_weights(const fo_tensor *tensors, ptrdiff_t tensor_count);

/* Brings up to date the average of a tensor that has settings. The caller must then drop its
 * `row_until`. Returns false, with nothing written, if there is no memory. */
bool fo_catch_up_average(fo_tensor *tensor);

/* Instruction sets, numbered from the baseline up */

int fo_isa_count(void); /* those that this CPU and OS can run */
const char *fo_isa_name(int isa);
int fo_get_isa(void);
void fo_set_isa(int isa);

#endif
