/* What the phases of a step share. docs/internals/architecture.md defines the words. */
#ifndef FO_STEP_H
#define FO_STEP_H

#include <stdatomic.h>

#include "gradients/source.h"
#include "kernels/kernels.h"
#include "step/squares.h"
#include "threads/tasks.h"

/* The most sums that a pass takes. A report needs those of the changes and of the new weights. */
enum { FO_SUMS = 2 * FO_SQUARE_SUMS };

/* A report's sums are checked, and added up in double, after this many elements. */
enum { FO_REPORTED_RUN = 8192 };

/* A thread's scratch space holds the walker's share and the source's, and then these two. */
enum {
    FO_RULE_SCRATCH = FO_SCRATCH_BYTES + FO_SOURCE_SCRATCH_BYTES, /* a whole rule's chunks */
    FO_REPORT_SCRATCH = FO_RULE_SCRATCH + 128 * 1024, /* the changes of one reported run */
    FO_STEP_SCRATCH_BYTES = FO_REPORT_SCRATCH + FO_REPORTED_RUN * sizeof(double)
};

typedef struct fo_whole_rule fo_whole_rule;

/* An item is a tensor that has a gradient in this step. The elements of all items are numbered
 * consecutively, so that a task is a range of those numbers. */
typedef struct {
    fo_tensor *tensor;
    fo_source source;
    ptrdiff_t start;                 /* the number of its first element */
    const fo_whole_rule *whole_rule; /* NULL for an elementwise rule */
    const fo_plan *plan;             /* the coefficients, if the rule is elementwise */
    uint64_t rounding_key;
    bool rows_wait;           /* Rows without a gradient skip this step, and catch up later. */
    double sums[FO_SUMS];     /* the results of the last summing pass */
    double known_sum_squares; /* of the gradient, if the source needs no walk for it; else NaN */
    atomic_bool flagged;      /* The check found a gradient that is not ordinary. */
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
    fo_memory *workspace;         /* for one whole rule at a time; may be NULL */
    fo_shared_plan *plans;        /* with room for one for each item */
    double (*part_sums)[FO_SUMS]; /* indexed by the task's number plus the item's */
    ptrdiff_t size;               /* the number of elements in all the items' sources */
    double work;                  /* that size, and the sources' extra work */
    ptrdiff_t item_count;
    fo_item items[];
};

#define FO_FOR_EACH_ITEM(item, step)                                                               \
    for (fo_item *item = (step)->items; item < (step)->items + (step)->item_count; item++)

/* As many threads as the work justifies, given the cost of waking one. `work` is counted in updates
 * of one element. */
static inline fo_threads fo_threads_for_work(const fo_threads *threads, double work)
{
    const double useful = work * (1.0 / 49152);
    return fo_at_most(threads, useful < FO_MAX_THREADS ? (ptrdiff_t)useful : FO_MAX_THREADS);
}

static inline fo_format fo_arithmetic_of(const fo_tensor *tensor)
{
    return fo_arithmetic_format(tensor->view.arrays[FO_WEIGHT].format);
}

/* A rule that needs sums over a tensor; see whole_rules/whole_rule.h. Every function but `apply`
 * may be NULL. For an empty tensor, only `why_unfit` is called. */
struct fo_whole_rule {
    const char *name, *options;
    void (*apply)(fo_step *step, fo_item *item, fo_scale scale);
    size_t (*workspace_bytes)(const fo_tensor *tensor);
    double (*extra_work)(const fo_tensor *tensor); /* in updates of one element */
    const char *(*why_unfit)(const fo_tensor *tensor);
    bool in_c_order;   /* It walks the tensor in C order. */
    bool takes_rows;   /* It can step some rows alone. A zero gradient leaves a row as it is. */
    bool takes_shards; /* It can step any piece of a tensor without the rest. */
};

/* step.c */

/* fo_begin and fo_measure, for a caller in the kernels' floating-point mode. `whole_rules` is
 * indexed by the rule's number, and holds NULL for an elementwise rule. */
fo_step *fo_open_step(fo_tensor *tensors, ptrdiff_t tensor_count, const fo_step_options *options,
                      const fo_whole_rule *const *whole_rules, fp_mode user_mode,
                      fo_result *result);
void fo_measure_items(fo_step *step, fo_result *result);

/* Whether the step reaches every row of a tensor that has settings. `whole_rule` is NULL for an
 * elementwise rule. */
bool fo_covers_all_rows(const fo_tensor *tensor, const fo_whole_rule *whole_rule);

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

/* Walks the part over the operands of `view`. This fills in the walker's `scratch` and `key`. */
void fo_walk_part(const fo_part *part, fo_walker walker, const fo_view *view);

/* Visits the part's gradient, with the other operands whose bits are set. It writes nothing.
 * Without other operands, zeros may be left out. */
void fo_read_part(const fo_part *part, unsigned operands,
                  void (*visit)(void *context, const fo_run *run), void *context);

/* norm.c */

/* Also fills in the reports' gradient norms. */
void fo_measure_norm(fo_step *step, fo_result *result);

/* The factor for all gradients: grad_scale, reduced if clipping by this norm calls for it. */
fo_scale fo_gradient_scale(const fo_step_options *options, fo_norm norm);

/* check.c */

/* The first item whose update would not be finite, or NULL. `norm` may be NULL. */
fo_item *fo_find_nonfinite(fo_step *step, const fo_norm *norm);
/* fo_result's `limit`, for an item that fo_find_nonfinite returned. */
double fo_exceeded_limit(fo_step *step, fo_item *item);

/* plan.c */

fo_plan_request fo_request_plan(const fo_tensor *tensor, fo_scale scale);
void fo_make_plan(const fo_step *step, fo_plan *plan, const fo_plan_request *request);
void fo_plan_items(fo_step *step, fo_scale scale);
void fo_store_scalars(const fo_item *item);

/* rounding_key.c */

uint64_t fo_rounding_key(const fo_tensor *tensor, uint64_t seed);

/* average.c */

/* Brings up to date the averages that this step is about to advance. */
void fo_catch_up_averages(fo_step *step);
/* The work of fo_catch_up_average, and of fo_copy_averages_to_weights for one tensor. */
void fo_catch_up_whole_average(fo_tensor *tensor, const fo_threads *threads);
void fo_copy_average(const fo_tensor *tensor, char *scratch);

/* waiting.c */

/* For an item that has a history, before its source opens. Catches up the rows that the step will
 * need. Returns true if those are the gradient's rows alone, and the others wait. */
bool fo_let_rows_wait(fo_step *step, const fo_item *item);
/* Records the step in that item's history, once it has been written. */
void fo_note_waiting_step(const fo_item *item, fo_scale scale);
/* The work of fo_catch_up_rows. */
void fo_catch_up_waiting_rows(fo_history *history, const int64_t *ids, ptrdiff_t count,
                              const fo_threads *threads);

/* apply.c */

void fo_update_items(fo_step *step, fo_norm norm);
void fo_update_part(const fo_part *part); /* with its item's plan */
/* Walks a part with a visitor that writes. `context` points to the first member of the visitor's
 * context, which must be a pointer to the part. */
void fo_write_part(const fo_part **context, const fo_view *view,
                   void (*visit)(void *context, const fo_run *run));
/* Applies the plan to a run. In a summing pass it also takes a report's sums: FO_SQUARE_SUMS for
 * the changes, and then as many for the new weights. */
void fo_update_run(const fo_part *part, const fo_plan *plan, const fo_run *run);

#endif
