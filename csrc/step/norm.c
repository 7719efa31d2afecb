/* The norm of all gradients, and clipping by it. The tasks depend on the sizes alone and their sums
 * are added in order, so the number of threads changes no bit. */
#include <math.h>

#include "step/step.h"

enum { SHORTEST_TASK = 16384, MOST_TASKS = 1024 };

typedef struct {
    double factor;
    double sums[MOST_TASKS];
} task_sums;

typedef struct {
    fo_sum_squares_kernel *kernel;
    double factor, sum;
} part_sum;

static void add_run(void *context, const fo_run *run)
{
    part_sum *p = context;
    p->sum += p->kernel(run->data[FO_GRADIENT], run->formats[FO_GRADIENT], run->length, p->factor);
}

static void add_part(void *context, const fo_part *part)
{
    task_sums *all = context;
    part_sum p = {part->step->kernels->sum_squares, all->factor, 0};
    fo_read_part(part, 0, add_run, &p);
    all->sums[part->task] += p.sum;
}

/* It reads backwards, so that the update starts on gradients that are still in the cache. */
static double sum_squares(fo_step *step, double factor)
{
    const ptrdiff_t task_size =
        (step->size / ((ptrdiff_t)SHORTEST_TASK * MOST_TASKS) + 1) * SHORTEST_TASK;
    const ptrdiff_t task_count = (step->size + task_size - 1) / task_size;
    task_sums all;
    all.factor = factor;
    for (ptrdiff_t task = 0; task < task_count; task++)
        all.sums[task] = 0;
    fo_for_each_part(step, task_size, true, add_part, &all);
    double sum = 0;
    for (ptrdiff_t task = 0; task < task_count; task++)
        sum += all.sums[task];
    return sum;
}

fo_norm fo_measure_norm(fo_step *step)
{
    const double sum = sum_squares(step, 1);
    bool has_float64_range = false;
    FO_FOR_EACH_ITEM (item, step)
        has_float64_range |= item->source.has_float64_range;
    if ((sum >= 0x1p-900 && sum < INFINITY) || !has_float64_range)
        return (fo_norm){sqrt(sum), 1};
    const double factor = sum < 1 ? 0x1p600 : 0x1p-600;
    return (fo_norm){sqrt(sum_squares(step, factor)), factor};
}

/* value * factor, which may be far outside the range of float32, or of double. */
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
