/* The norm of all gradients. The tasks depend on the sizes alone and their sums are added in
 * order, so the number of threads changes no bit. */
#include <float.h>
#include <math.h>

#include "step/batch.h"

enum { SHORTEST_TASK = 16384, MOST_TASKS = 1024 };

typedef struct {
    fo_batch *batch;
    double factor, scale;
    double sums[MOST_TASKS];
} measurement;

typedef struct {
    const measurement *m;
    fo_squares squares;
} part;

static void add_run(void *context, const fo_run *run)
{
    part *p = context;
    const fo_squares found = p->m->batch->kernels->sum_squares(
        run->data[FO_GRADIENT], run->formats[FO_GRADIENT], run->count, p->m->factor);
    p->squares.sum += found.sum;
    p->squares.peak = found.peak > p->squares.peak ? found.peak : p->squares.peak;
}

static void measure_part(void *context, const fo_item *item, ptrdiff_t begin, ptrdiff_t end,
                         ptrdiff_t task, char *scratch)
{
    measurement *m = context;
    const fo_view *whole = &item->tensor->view;
    const fo_tensor gradient = {
        .view = {whole->shape, whole->size, whole->ndim, {whole->arrays[FO_GRADIENT]}}};
    part p = {.m = m};
    fo_walker walker = {.visit = add_run, .context = &p, .scratch = scratch};
    if (item->sparse)
        fo_walk_rows(&walker, &gradient, item->sparse, begin, end);
    else
        fo_walk(&walker, &gradient.view, begin, end);
    m->sums[task] += p.squares.sum;

    const double limit = whole->arrays[FO_WEIGHT].format == FO_FLOAT64 ? DBL_MAX : FLT_MAX;
    if (!isfinite(p.squares.sum) || sqrt(p.squares.peak) * m->scale / m->factor > limit)
        fo_blame(m->batch, item);
}

static double sum_squares(fo_batch *batch, double scale, double factor)
{
    const ptrdiff_t task_size =
        (batch->size / ((ptrdiff_t)SHORTEST_TASK * MOST_TASKS) + 1) * SHORTEST_TASK;
    const ptrdiff_t tasks = (batch->size + task_size - 1) / task_size;
    measurement m;
    m.batch = batch;
    m.factor = factor;
    m.scale = fabs(scale);
    for (ptrdiff_t task = 0; task < tasks; task++)
        m.sums[task] = 0;
    batch->culprit = batch->item_count;
    fo_for_each_part(batch, task_size, measure_part, &m);
    double sum = 0;
    for (ptrdiff_t task = 0; task < tasks; task++)
        sum += m.sums[task];
    return sum;
}

/* The square of anything narrower than a double fits in one. */
static bool squares_may_leave_range(const fo_batch *batch)
{
    for (ptrdiff_t i = 0; i < batch->item_count; i++)
        if (batch->items[i].tensor->view.arrays[FO_GRADIENT].itemsize >= 8)
            return true;
    return false;
}

fo_norm fo_measure_norm(fo_batch *batch, double scale)
{
    const double sum = sum_squares(batch, scale, 1);
    if ((sum >= 0x1p-900 && sum < INFINITY) || !squares_may_leave_range(batch))
        return (fo_norm){sqrt(sum), 1};
    const double factor = sum < 1 ? 0x1p600 : 0x1p-600;
    return (fo_norm){sqrt(sum_squares(batch, scale, factor)), factor};
}
