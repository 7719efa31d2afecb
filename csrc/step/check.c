/* Finds, before anything is written, a gradient that is not finite or that would overflow.
 *
 * A gradient is called ordinary if it is so small that adding its square to any finite number
 * cannot overflow. Then no state can overflow either. One read of the gradient shows whether it is
 * ordinary, and so does its norm. Any other gradient gets a dry run: the real update, on copies. A
 * whole rule has no dry run, and refuses such a gradient. */
#include <math.h>
#include <string.h>

#include "step/step.h"

enum { TASK_SIZE = 32768, DRY_RUN_LENGTH = 128 };

/* A gradient is ordinary if it is below 2 to this power, after it is multiplied by the scale, and
 * by the rate if that is over 1. */
enum { ORDINARY_FLOAT32 = 50, ORDINARY_FLOAT64 = 480 };

static int ordinary_exponent(const fo_tensor *tensor)
{
    const fo_array *arrays = tensor->view.arrays;
    const bool wide = arrays[FO_WEIGHT].format == FO_FLOAT64 &&
                      (!arrays[FO_STATE].data || arrays[FO_STATE].format == FO_FLOAT64);
    const double lr = tensor->settings->lr;
    return (wide ? ORDINARY_FLOAT64 : ORDINARY_FLOAT32) - (lr > 1 ? ilogb(lr) + 1 : 0);
}

/* Returns an exponent e such that |x| < 2^e. */
static int exponent_above(double x)
{
    return x == 1 ? 1 : x == 0 ? -4 * FO_ANY_FINITE : ilogb(x) + 1;
}

typedef struct {
    fo_all_below_kernel *all_below;
    int exponent;
    bool passed;
} bound_check;

static void check_run(void *context, const fo_run *run)
{
    bound_check *c = context;
    c->passed &=
        c->all_below(run->data[FO_GRADIENT], run->formats[FO_GRADIENT], run->length, c->exponent);
}

static void flag_unless_below(const fo_part *part, int exponent)
{
    bound_check c = {part->step->kernels->all_below, exponent, true};
    const fo_source *source = &part->item->source;
    const fo_view *view = &source->tensor->view;
    /* A source adds up its terms before the scale applies, perhaps in float32. */
    const int in_range = view->arrays[FO_WEIGHT].format == FO_FLOAT64 ? 1023 : 127;
    const int half = (exponent < in_range ? exponent : in_range) - 1;
    if (source->exponent >= half) {
        fo_read_part(part, 0, check_run, &c);
    } else if (source->has_dense_term) {
        /* The gradient is a stored array plus a product. The product is known to be under half the
         * limit, so check the array against the other half. */
        const fo_view stored = fo_select_operands(view, 1 << FO_GRADIENT);
        const fo_walker walker = {.visit = check_run, .context = &c, .scratch = part->scratch};
        c.exponent = half;
        fo_walk(&walker, &stored, part->begin, part->end);
    }
    if (!c.passed)
        part->item->flagged = true;
}

static void flag_nonfinite(void *context, const fo_part *part)
{
    (void)context;
    bound_check c = {part->step->kernels->all_below, FO_ANY_FINITE, true};
    if (!isfinite(part->item->sums[0]))
        fo_read_part(part, 0, check_run, &c);
    if (!c.passed)
        part->item->flagged = true;
}

static void flag_unusual(void *scale_exponent, const fo_part *part)
{
    const int ordinary = ordinary_exponent(part->item->tensor);
    if (ordinary <= 0) /* The rate itself may overflow. */
        part->item->flagged = true;
    else if (part->item->tensor->settings->clip_value < 0x1p40 && ordinary > 40)
        flag_unless_below(part, FO_ANY_FINITE);
    else
        flag_unless_below(part, ordinary - *(const int *)scale_exponent);
}

typedef struct {
    fo_all_below_kernel *all_below;
    fo_plan plan;
    bool failed;
} dry_run;

/* Stochastic rounding never rounds up to infinity. So in such a format, a value has overflowed once
 * it has the largest exponent. */
static bool overflowed(fo_all_below_kernel *all_below, const char *before, const char *after,
                       fo_format format, ptrdiff_t length)
{
    const fo_format_info *f = &fo_formats[format];
    const int limit = f->stochastic ? (1 << (f->exponent_bits - 1)) - 1 : FO_ANY_FINITE;
    if (all_below(after, format, length, limit))
        return false;
    for (ptrdiff_t at = 0; at < length * f->size; at += f->size)
        if (all_below(before + at, format, 1, limit) && !all_below(after + at, format, 1, limit))
            return true;
    return false;
}

static void try_run(void *context, const fo_run *run)
{
    dry_run *d = context;
    if (!d->all_below(run->data[FO_GRADIENT], run->formats[FO_GRADIENT], run->length,
                      FO_ANY_FINITE))
        d->failed = true;
    FO_FOR_EACH_SLICE (original, run, DRY_RUN_LENGTH) {
        if (d->failed)
            return;
        double copies[FO_OPERANDS][DRY_RUN_LENGTH];
        fo_run copy = original;
        for (int operand = 0; operand < FO_OPERANDS; operand++)
            if (run->data[operand]) {
                const int size = fo_format_size(run->formats[operand]);
                copy.data[operand] =
                    memcpy(copies[operand], original.data[operand], copy.length * size);
            }
        d->plan.update(&d->plan, &copy);
        for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++)
            if (original.data[operand] &&
                overflowed(d->all_below, original.data[operand], copy.data[operand],
                           run->formats[operand], copy.length))
                d->failed = true;
    }
}

/* Momentum goes on moving the weights in later steps, which may have ordinary gradients and so get
 * no dry run. To try those moves too, the rate is multiplied by the rule's inertia. */
static bool fails_dry_run(const fo_step *step, fo_item *item, fo_scale scale)
{
    dry_run d = {.all_below = step->kernels->all_below};
    fo_plan_request request = fo_request_plan(item->tensor, scale);
    fo_make_plan(step, &d.plan, &request);
    request.lr *= fmin(d.plan.inertia, 0x1p24);
    fo_make_plan(step, &d.plan, &request);

    const fo_part whole = {.step = step,
                           .item = item,
                           .end = item->source.size,
                           .scratch = fo_scratch_of(&step->threads, 0)};
    fo_read_part(&whole, ~(1u << FO_AVERAGE), try_run, &d);
    return d.failed;
}

static bool norm_is_ordinary(fo_step *step, fo_norm norm, int scale_exponent)
{
    const int exponent = exponent_above(norm.root) - ilogb(norm.factor) + scale_exponent;
    FO_FOR_EACH_ITEM (item, step)
        if (ordinary_exponent(item->tensor) <= (exponent > 0 ? exponent : 0))
            return false;
    return true;
}

fo_item *fo_find_nonfinite(fo_step *step, const fo_norm *norm)
{
    if (norm && !isfinite(norm->root)) {
        fo_run_pass(step, (fo_pass){flag_nonfinite, .task_size = TASK_SIZE});
        FO_FOR_EACH_ITEM (item, step)
            if (item->flagged)
                return item;
        return step->items; /* Another thread has changed a gradient meanwhile. */
    }

    const fo_scale scale = fo_gradient_scale(step->options, norm ? *norm : (fo_norm){0, 1});
    int scale_exponent = exponent_above(scale.first) + exponent_above(scale.second);
    if (norm && norm_is_ordinary(step, *norm, scale_exponent))
        return NULL;
    fo_run_pass(
        step, (fo_pass){flag_unusual, &scale_exponent, .task_size = TASK_SIZE, .backwards = true});
    FO_FOR_EACH_ITEM (item, step)
        if (item->flagged && (item->whole_rule || fails_dry_run(step, item, scale)))
            return item;
    return NULL;
}

static void flag_unless_finite(void *context, const fo_part *part)
{
    (void)context;
    flag_unless_below(part, FO_ANY_FINITE);
}

double fo_exceeded_limit(fo_step *step, fo_item *item)
{
    if (!item->whole_rule)
        return 0;
    item->flagged = false;
    fo_run_pass(step, (fo_pass){flag_unless_finite, NULL, item, .task_size = TASK_SIZE});
    return item->flagged ? 0 : ldexp(1, ordinary_exponent(item->tensor));
}
