/* Adds the gradient to the weights, or copies it there. It accumulates micro-batches. */
#include "whole_rules/whole_rule.h"

FO_WHOLE_RULE_OPTIONS(sum, overwrite)

static void add_run(void *context, const fo_run *run)
{
    const fo_part *part = *(const fo_part **)context;
    const fo_tensor *tensor = part->item->tensor;
    const fo_product_kernels *kernels = fo_product_kernels_for(part->step, tensor);
    FO_FOR_EACH_SLICE (slice, run, FO_CHUNK) {
        if (sum_options_of(tensor).overwrite)
            memset(slice.data[FO_WEIGHT], 0,
                   slice.length * fo_format_size(slice.formats[FO_WEIGHT]));
        kernels->add(slice.data[FO_WEIGHT], slice.data[FO_GRADIENT], slice.formats[FO_GRADIENT],
                     slice.length);
    }
}

static void add_part(void *context, const fo_part *part)
{
    (void)context;
    fo_write_part(&part, &part->item->tensor->view, add_run);
}

static void apply(fo_step *step, fo_item *item, fo_scale scale)
{
    (void)scale;
    fo_run_last_pass(step, item, add_part, NULL);
}

static const char *why_unfit(const fo_tensor *tensor)
{
    return fo_formats[tensor->view.arrays[FO_WEIGHT].format].stochastic ? "is too narrow for a sum"
                                                                        : NULL;
}

const fo_whole_rule fo_sum = {"sum", sum_option_names, apply, .why_unfit = why_unfit,
                              .takes_shards = true};
