/* What the phases of a step share. */
#ifndef FO_STEP_H
#define FO_STEP_H

#include <stdatomic.h>

#include "gradients/source.h"
#include "kernels/kernels.h"
#include "threads/tasks.h"

/* A tensor that has a gradient. Items lie end to end, so that a task is a range of elements. */
typedef struct {
    fo_tensor *tensor;
    fo_source source;
    ptrdiff_t start;
    const fo_plan *plan;
    uint64_t rounding_key;
    atomic_bool flagged; /* by the check, for a closer look */
} fo_item;

typedef struct {
    fo_plan plan;
    fo_plan_request request;
} fo_shared_plan;

struct fo_step {
    fo_tensor *tensors;
    ptrdiff_t tensor_count;
    const fo_step_options *options;
    const fo_kernels *kernels;
    fo_threads threads;
    struct fo_scratch *scratch; /* NULL when no source needs it */
    fo_shared_plan *plans;      /* room for one an item */
    ptrdiff_t size;             /* of all the items' sources */
    ptrdiff_t item_count;
    fo_item items[];
};

#define FO_FOR_EACH_ITEM(item, step)                                                               \
    for (fo_item *item = (step)->items; item < (step)->items + (step)->item_count; item++)

/* scratch.c */

/* FO_SCRATCH_BYTES for each thread, or NULL if there is no memory. */
struct fo_scratch *fo_borrow_scratch(int thread_count);
void fo_return_scratch(struct fo_scratch *scratch);
char *fo_scratch_of(struct fo_scratch *scratch, int thread_index);

/* parts.c */

/* The elements of one item that fall in one task. */
typedef struct {
    const fo_step *step;
    fo_item *item;
    ptrdiff_t begin, end, task;
    char *scratch;
} fo_part;

typedef void fo_part_handler(void *context, const fo_part *part);

/* Cuts the items into tasks of `task_size` elements, and runs them on the step's threads. */
void fo_for_each_part(fo_step *step, ptrdiff_t task_size, bool backwards, fo_part_handler *handler,
                      void *context);

/* Visits the part's gradient, with the other operands whose bits are set. It writes nothing. */
void fo_read_part(const fo_part *part, unsigned operands,
                  void (*visit)(void *context, const fo_run *run), void *context);

/* norm.c */

fo_norm fo_measure_norm(fo_step *step);

/* What multiplies the gradients: grad_scale, and clipping by this norm. */
fo_scale fo_gradient_scale(const fo_step_options *options, fo_norm norm);

/* check.c. The first item whose update would not be finite, or NULL. `norm` may be NULL. */
const fo_item *fo_find_nonfinite(fo_step *step, const fo_norm *norm);

/* plan.c */

fo_plan_request fo_request_plan(const fo_tensor *tensor, fo_scale scale);
void fo_make_plan(const fo_step *step, fo_plan *plan, const fo_plan_request *request);
void fo_plan_items(fo_step *step, fo_scale scale);
void fo_store_scalars(const fo_item *item);

/* rounding_key.c */

uint64_t fo_rounding_key(const fo_tensor *tensor, uint64_t seed);

/* average.c */

/* Brings up to date the averages of the items whose sources cover all rows. */
void fo_catch_up_averages(fo_step *step);
/* The same for one row, whose average the caller goes on to advance by this step. */
void fo_catch_up_row(const fo_tensor *tensor, const fo_view *row, int64_t id, char *scratch);

/* apply.c */

void fo_update_items(fo_step *step, fo_norm norm);

#endif
