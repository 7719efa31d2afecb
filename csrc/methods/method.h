/* A method is a rule that needs sums over a tensor. It steps one tensor at a time, in passes of its
 * own, and writes through the loop of an elementwise rule, which brings all shared stages. */
#ifndef FO_METHOD_H
#define FO_METHOD_H

#include <string.h>

#define FO_BITS 64 /* Only the rules' numbers and options are used. */
#include "rules/list.h"
#include "step/step.h"

/* Declares a method's hyperparameters, as FO_RULE does, and `name_options_of(tensor)`. */
#define FO_METHOD_OPTIONS(name, ...)                                                               \
    typedef struct {                                                                               \
        double __VA_ARGS__;                                                                        \
    } name##_options;                                                                              \
    _Static_assert(sizeof(name##_options) <= FO_MAX_OPTIONS * sizeof(double), "too many options"); \
    static const char name##_option_names[] = #__VA_ARGS__;                                        \
    static inline name##_options name##_options_of(const fo_tensor *tensor)                        \
    {                                                                                              \
        name##_options options;                                                                    \
        memcpy(&options, tensor->settings->options, sizeof options);                               \
        return options;                                                                            \
    }

/* The tensor's settings, with an elementwise rule and its options in place of the method. */
#define FO_SETTINGS_FOR(tensor, name, ...)                                                         \
    fo_settings_for(tensor, RULE_##name, &(name##_options){__VA_ARGS__}, sizeof(name##_options))
fo_settings fo_settings_for(const fo_tensor *tensor, int rule, const void *options, size_t size);

/* Changes the rate of the rule's move, but not the share of the weights that decay takes. */
void fo_set_move_rate(fo_settings *settings, double rate);

/* The plan that subtracts `rate` times a direction, which stands in for the gradient. */
void fo_plan_descent(const fo_step *step, fo_plan *plan, const fo_tensor *tensor, double rate,
                     bool decays);

void fo_plan_with(const fo_step *step, fo_plan *plan, const fo_tensor *tensor,
                  const fo_settings *settings, fo_scale scale);

/* One pass, after which item->sums hold the squares of the weights and of the plan's move. */
void fo_measure_move(fo_step *step, fo_item *item, const fo_plan *plan, int rule);

/* Whether a sum of squares in the tensor's arithmetic has neither overflowed nor lost its terms. */
bool fo_is_in_range(const fo_tensor *tensor, double sum_squares);

/* The norm of the weights but for infinite ones. Unless a kernel's sum is in range, it takes a pass
 * that replaces item->sums. */
double fo_norm_of_weights(fo_step *step, fo_item *item, double sum_squares);

/* The last pass of a method whose move is an elementwise rule's. */
void fo_update_with(fo_step *step, fo_item *item, const fo_plan *plan);

/* The last pass of any method. Its handler writes through fo_update_run. */
void fo_run_last_pass(fo_step *step, fo_item *item, fo_part_handler *handler, void *context);

static inline const fo_precision_kernels *fo_kernels_for(const fo_step *step,
                                                         const fo_tensor *tensor)
{
    return fo_in_precision(step->kernels,
                           fo_arithmetic_format(tensor->view.arrays[FO_WEIGHT].format));
}

/* The chunks in a thread's scratch space. */
typedef struct {
    fo_chunk values, sums, spare[FO_SPARE_CHUNKS];
} fo_chunks;
_Static_assert(FO_CHUNKS_OFFSET + sizeof(fo_chunks) <= FO_THREAD_SCRATCH_BYTES,
               "no room for chunks");

static inline fo_chunks *fo_chunks_of(const fo_part *part)
{
    return (fo_chunks *)(part->scratch + FO_CHUNKS_OFFSET);
}

/* Only the element loop sums what a report needs. */
static inline const fo_plan *fo_unless_reporting(const fo_part *part, const fo_plan *descent)
{
    return part->sums ? NULL : descent;
}

/* Runs the plan on a run whose gradient is replaced by a chunk. */
static inline void fo_descend(const fo_part *part, const fo_plan *plan, fo_run *run,
                              fo_chunk *chunk)
{
    char *const gradient = run->data[FO_GRADIENT];
    const uint8_t format = run->formats[FO_GRADIENT];
    run->data[FO_GRADIENT] = chunk->bytes;
    run->formats[FO_GRADIENT] = fo_arithmetic_format(run->formats[FO_WEIGHT]);
    fo_update_run(part, plan, run);
    run->data[FO_GRADIENT] = gradient;
    run->formats[FO_GRADIENT] = format;
}

enum { FO_METHOD_TASK = 32768 };

#endif
