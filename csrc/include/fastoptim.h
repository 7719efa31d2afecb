/* The C core's interface. It trusts its caller: shapes agree, and nothing written overlaps. */
#ifndef FASTOPTIM_H
#define FASTOPTIM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "fastoptim_threads.h"

enum { FO_MAX_DIMS = 64, FO_MAX_OPTIONS = 8, FO_MAX_SLOTS = 3 };

/* Arrays */

typedef enum {
    FO_FLOAT32,
    FO_FLOAT64,
    FO_BFLOAT16,
    FO_FLOAT16, /* This and the formats below are for gradients only. */
    FO_SIGNED,
    FO_UNSIGNED,
    FO_BOOL,
    FO_LONG_DOUBLE
} fo_format;

typedef struct {
    char *data;               /* NULL: not in use */
    const ptrdiff_t *strides; /* in bytes; NULL: C-contiguous */
    uint8_t format, itemsize;
    bool swapped; /* the other byte order; gradients only */
} fo_array;

enum { FO_GRADIENT, FO_WEIGHT, FO_STATE, FO_AVERAGE = FO_STATE + FO_MAX_SLOTS, FO_ROLES };

/* Arrays of one shape. Arithmetic is float64 for float64 weights, and else float32. The average
 * has the arithmetic's format; the state slots all have that one, or all bfloat16. */
typedef struct {
    const ptrdiff_t *shape;
    ptrdiff_t size;
    int ndim;
    fo_array arrays[FO_ROLES];
} fo_view;

/* Rules */

int fo_rule_count(void);
const char *fo_rule_name(int rule);
const char *fo_rule_options(int rule); /* the names of fo_settings.options, between commas */

typedef struct {
    int rule;
    double options[FO_MAX_OPTIONS];
    double lr, weight_decay, clip_value, ema;
    bool decoupled, maximize;
} fo_settings;

/* The step */

typedef struct {
    fo_view view;
    const fo_settings *settings; /* NULL: no gradient in this step */
    int64_t count;               /* updates so far; the step advances it */
    double running;              /* the rule's running scalar, also advanced; NaN: derive it */
    uint64_t key;                /* tells this tensor's random bits from those of others */

    /* With `row_ids`, the gradient holds `row_count` C-contiguous rows in a native float format. */
    const int64_t *row_ids;
    ptrdiff_t row_count;
    /* For each row, the count up to which its average is current. Needed with rows and an average.
     */
    int64_t *averaged_until;
} fo_tensor;

typedef enum { FO_RAISE, FO_SKIP, FO_PROPAGATE } fo_nonfinite;

typedef struct {
    double grad_scale;
    double clip_norm; /* 0: off */
    fo_nonfinite nonfinite;
    uint64_t seed;
    fo_executor executor;
} fo_step_options;

typedef enum {
    FO_DONE,
    FO_DONE_EXCEPT_NONFINITE,
    /* With the outcomes below, nothing was written. */
    FO_NONFINITE,
    FO_BAD_ROW,
    FO_NO_MEMORY
} fo_outcome;

typedef struct {
    fo_outcome outcome;
    ptrdiff_t culprit; /* the first tensor with a non-finite gradient or a bad row */
    int64_t bad_row;
    bool has_norm;
    double norm;
} fo_result;

fo_result fo_step(fo_tensor *tensors, ptrdiff_t count, const fo_step_options *options);

/* Averages a C-contiguous (outer, length, inner) array along its middle axis, in place, passing
 * over NaNs. `weights` is scratch for `inner` values. */
void fo_ewma(double *series, ptrdiff_t outer, ptrdiff_t length, ptrdiff_t inner, double beta,
             bool bias_correction, double *weights);

/* Instruction sets, numbered from the baseline up */

int fo_isa_count(void); /* those that this CPU and OS can run */
const char *fo_isa_name(int isa);
int fo_get_isa(void);
void fo_set_isa(int isa);

#endif
