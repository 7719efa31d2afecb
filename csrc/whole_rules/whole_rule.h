/* A whole rule is a rule that needs sums over a whole tensor, or over whole rows. It steps one
 * tensor at a time. It first measures in passes of its own, and then writes through the loop of an
 * elementwise rule, and so gets decay, bounds, averaging and narrow storage. */
#ifndef FO_WHOLE_RULE_H
#define FO_WHOLE_RULE_H

#include <string.h>

#include "rules/descriptions.h"
#include "step/step.h"
#include "whole_rules/chunks.h"

/* Declares a whole rule's hyperparameters, as FO_RULE does, and `name_options_of(tensor)`. */
#define FO_WHOLE_RULE_OPTIONS(name, ...)                                                           \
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

/* The tensor's settings, with an elementwise rule and its options in place of the whole rule. */
#define FO_SETTINGS_FOR(tensor, name, ...)                                                         \
    fo_settings_for(tensor, RULE_##name, &(name##_options){__VA_ARGS__}, sizeof(name##_options))
fo_settings fo_settings_for(const fo_tensor *tensor, int rule, const void *options, size_t size);

/* Sets the rate of the rule's move, and leaves the weight decay per step as it was. */
void fo_set_move_rate(fo_settings *settings, double rate);

/* Plans a descent: it subtracts `rate` times whatever is passed to it as the gradient. */
void fo_plan_descent(const fo_step *step, fo_plan *plan, const fo_tensor *tensor, double rate,
                     bool decays);

void fo_plan_with(const fo_step *step, fo_plan *plan, const fo_tensor *tensor,
                  const fo_settings *settings, fo_scale scale);

/* One pass, after which item->sums hold the squares of the weights and of the plan's move. */
void fo_measure_move(fo_step *step, fo_item *item, const fo_plan *plan, fo_measure_kernel *kernel);

/* The norm of the finite weights, given the sum of squares that a kernel found. If that sum is out
 * of range, this measures the weights again, and overwrites item->sums. */
double fo_norm_of_weights(fo_step *step, fo_item *item, double sum_squares);

/* The last pass of a whole rule whose move is an elementwise rule's. */
void fo_update_with(fo_step *step, fo_item *item, const fo_plan *plan);

/* The last pass of any whole rule. Its handler writes through fo_update_run. */
void fo_run_last_pass(fo_step *step, fo_item *item, fo_part_handler *handler, void *context);

static inline const fo_product_kernels *fo_product_kernels_for(const fo_step *step,
                                                               const fo_tensor *tensor)
{
    return fo_in_precision(step->kernels, fo_arithmetic_of(tensor))->product;
}

/* The chunks in a thread's scratch space. */
typedef struct {
    fo_chunk values, sums, spare[FO_SPARE_CHUNKS];
} fo_chunks;
_Static_assert(FO_RULE_SCRATCH + sizeof(fo_chunks) <= FO_REPORT_SCRATCH, "no room for chunks");

static inline fo_chunks *fo_chunks_of(const fo_part *part)
{
    return (fo_chunks *)(part->scratch + FO_RULE_SCRATCH);
}

/* The descent for a kernel to apply itself, or NULL in a step with a report, whose sums only the
 * element loop takes. */
static inline const fo_plan *fo_unless_reporting(const fo_part *part, const fo_plan *descent)
{
    return part->sums ? NULL : descent;
}

/* Subtracts a move from the weights, by running the plan with the move as the gradient. A kernel
 * that finds a move stores it in a chunk for this, and returns false. But if the kernel was given a
 * descent that does nothing but subtract, it subtracts the move itself, and returns true. */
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

enum { FO_WHOLE_RULE_TASK = 32768 };

#endif
