/* The norm of all gradients, and clipping by it. */
#include <math.h>

#include "step/step.h"

typedef struct {
    fo_sum_squares_kernel *kernel;
    double factor, *sum;
} part_sum;

static void add_run(void *context, const fo_run *run)
{
    const part_sum *p = context;
    *p->sum += p->kernel(run->data[FO_GRADIENT], run->formats[FO_GRADIENT], run->length, p->factor);
}

static void add_part(void *context, const fo_part *part)
{
    const double factor = *(const double *)context, known = part->item->known_sum_squares;
    part_sum p = {part->step->kernels->sum_squares, factor, part->sums};
    if (isnan(known))
        fo_read_part(part, 0, add_run, &p);
    else if (part->begin == 0)
        *part->sums = known * factor * factor;
}

/* Leaves the sum of (factor * g)^2 in the sums[0] of one item, or of each if `only` is NULL. */
static void sum_squares_by_item(fo_step *step, fo_item *only, double factor)
{
    fo_run_pass(step, (fo_pass){add_part, &factor, only, FO_SHORTEST_SUMMED_TASK, .backwards = true,
                                .sums = true});
}

static double sum_squares(fo_step *step, double factor)
{
    sum_squares_by_item(step, NULL, factor);
    double sum = 0;
    FO_FOR_EACH_ITEM (item, step)
        sum += item->tensor->replicas > 1 ? item->sums[0] / item->tensor->replicas : item->sums[0];
    return sum;
}

/* One item's norm for a report. The factor that suits the sum over all items may not suit an item
 * that is far smaller than the others, and that item is then measured again. */
static fo_norm norm_of_item(fo_step *step, fo_item *item, double factor)
{
    while (item->source.has_float64_range && factor <= 1 &&
           fo_rescaling(item->sums[0], FO_FLOAT64) > 1) {
        factor *= fo_rescaling(item->sums[0], FO_FLOAT64);
        sum_squares_by_item(step, item, factor);
    }
    return (fo_norm){sqrt(item->sums[0]), factor};
}

void fo_measure_norm(fo_step *step, fo_result *result)
{
    FO_FOR_EACH_ITEM (item, step) {
        const fo_source_type *type = item->source.type;
        item->known_sum_squares = type->sum_squares ? type->sum_squares(&item->source) : NAN;
    }
    double sum = sum_squares(step, 1), factor = 1;
    bool sharpened = false, has_float64_range = false;
    FO_FOR_EACH_ITEM (item, step) {
        if (item->source.type->sharpen && isnan(item->known_sum_squares))
            sharpened |= item->source.type->sharpen(&item->source, item->sums[0], result);
        has_float64_range |= item->source.has_float64_range;
    }
    if (sharpened)
        sum = sum_squares(step, 1);
    if (has_float64_range && (factor = fo_rescaling(sum, FO_FLOAT64)) != 1)
        sum = sum_squares(step, factor);
    result->norm = (fo_norm){sqrt(sum), factor};

    const fo_step_options *options = step->options;
    if (options->reports)
        FO_FOR_EACH_ITEM (item, step) {
            const fo_norm norm = norm_of_item(step, item, factor);
            options->reports[item->tensor - step->tensors].gradient =
                norm.root * fabs(options->grad_scale) / norm.factor;
        }
}

/* The scale value * factor. That product may be outside the range of float32, or even of double,
 * and is then split into two equal factors. */
static fo_scale scale_of(double value, double factor)
{
    const double size = fabs(value) * factor;
    if (value == 0 || !(size < 0x1p-100 || size > 0x1p100))
        return (fo_scale){value * factor, 1};
    const double half = sqrt(fabs(value)) * sqrt(factor);
    return (fo_scale){copysign(half, value), half};
}

fo_scale fo_gradient_scale(const fo_step_options *o, fo_norm norm)
{
    const bool clips = o->clip_norm && o->clip_norm < INFINITY;
    if (clips && !(norm.root * fabs(o->grad_scale) / norm.factor <= o->clip_norm))
        return scale_of(copysign(o->clip_norm, o->grad_scale) / norm.root, norm.factor);
    return scale_of(o->grad_scale, 1);
}
