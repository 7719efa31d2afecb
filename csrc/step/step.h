/* What the phases of a step share. */
#ifndef FO_STEP_H
#define FO_STEP_H

#include <stdatomic.h>

#include "gradients/source.h"
#include "kernels/kernels.h"
#include "threads/tasks.h"

enum { FO_SUMS = 2 };

typedef struct fo_method fo_method;

/* A tensor that has a gradient. Items lie end to end, so that a task is a range of elements. */
typedef struct {
    fo_tensor *tensor;
    fo_source source;
    ptrdiff_t start;
    const fo_method *method; /* NULL for an elementwise rule, */
    const fo_plan *plan;     /* which has this instead */
    uint64_t rounding_key;
    double sums[FO_SUMS];     /* of the last summing pass */
    double known_sum_squares; /* of the gradient, if the source needs no walk for it; else NaN */
    atomic_bool flagged;      /* by the check, for a closer look */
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
    fo_memory *workspace;         /* for one method at a time; may be NULL */
    fo_shared_plan *plans;        /* room for one an item */
    double (*part_sums)[FO_SUMS]; /* by a part's task plus its item's index */
    ptrdiff_t size;               /* of all the items' sources */
    double work;                  /* that size, and the sources' extra work */
    ptrdiff_t item_count;
    fo_item items[];
};

#define FO_FOR_EACH_ITEM(item, step)                                                               \
    for (fo_item *item = (step)->items; item < (step)->items + (step)->item_count; item++)

/* A thread must have more work than it costs to wake. `work` counts updates of one element. */
static inline fo_threads fo_threads_for_work(const fo_threads *threads, double work)
{
    const double useful = work * (1.0 / 49152);
    return fo_at_most(threads, useful < FO_MAX_THREADS ? (ptrdiff_t)useful : FO_MAX_THREADS);
}

/* A rule that needs sums over a tensor; see methods/method.h. Its functions after the first may be
 * NULL. None but the last is called for an empty tensor. */
struct fo_method {
    const char *name, *options;
    void (*apply)(fo_step *step, fo_item *item, fo_scale scale);
    size_t (*workspace_bytes)(const fo_tensor *tensor);
    double (*extra_work)(const fo_tensor *tensor); /* as for a source */
    const char *(*why_unfit)(const fo_tensor *tensor);
    bool in_c_order, takes_rows;
};

/* methods/list.c, which the step knows only through these */

const fo_method *fo_method_of(int rule); /* NULL for an elementwise rule */

/* The point `share` of the way from a slot to the weights. `slot` is -1 for most rules. */
typedef struct {
    int slot;
    double share;
} fo_own_average;
fo_own_average fo_own_average_of(const fo_settings *settings);

/* parts.c */

/* The elements of one item that fall in one task. */
typedef struct {
    const fo_step *step;
    fo_item *item;
    ptrdiff_t begin, end, task;
    char *scratch;
    double *sums; /* in a summing pass, FO_SUMS zeros to add to; else NULL */
} fo_part;

typedef void fo_part_handler(void *context, const fo_part *part);

/* One pass over some items, which are cut into tasks for the step's threads. */
typedef struct {
    fo_part_handler *handler;
    void *context;
    fo_item *only;       /* NULL: all items */
    ptrdiff_t task_size; /* in elements */
    bool backwards;      /* so that the next pass starts on what is still in the cache */
    /* Adds up each item's parts, in order, in its `sums`. The tasks then depend on the sizes alone,
     * so the number of threads changes no bit. */
    bool sums;
} fo_pass;

/* A summing pass makes its tasks longer than asked if there would be too many. */
enum { FO_SHORTEST_SUMMED_TASK = 16384, FO_MOST_SUMMED_TASKS = 1024 };

void fo_run_pass(fo_step *step, fo_pass pass);

/* Visits the part with the walker's `visit`, `context` and `written`, and the operands given. */
void fo_walk_part(const fo_part *part, fo_walker walker, const fo_view *view,
                  fo_row_hook *enter_row);

/* Visits the part's gradient, with the other operands whose bits are set. It writes nothing. */
void fo_read_part(const fo_part *part, unsigned operands,
                  void (*visit)(void *context, const fo_run *run), void *context);

/* norm.c */

/* Also fills in the reports' gradient norms. */
void fo_measure_norm(fo_step *step, fo_result *result);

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
void fo_update_part(const fo_part *part); /* with its item's plan */
/* Visits a part to write it. The visitor's context is `context`, which begins with the part. */
void fo_write_part(const fo_part **context, const fo_view *view,
                   void (*visit)(void *context, const fo_run *run));
/* In a summing pass, the part's sums get the squares of the change and of the new weights. */
void fo_update_run(const fo_part *part, const fo_plan *plan, const fo_run *run);

#endif
