/* The pass that writes: each item's elements go through its plan, whole or row by row. */
#include "batch.h"
#include "decay.h"
#include "walk.h"

/* Short tasks even out the threads; long ones keep the hardware's prefetchers running. */
enum { SHORTEST_TASK = 8192, LONGEST_TASK = 262144, TASKS_PER_SEAT = 16 };

enum { PREFETCHED_ROWS = 8, PREFETCHED_ROW_BYTES = 256 };

typedef struct {
    const fo_plan *plan;
    bool held_back;
} part;

static void update_run(void *context, const fo_run *run)
{
    part *p = context;
    p->held_back |= p->plan->update(p->plan, run);
}

/* SplitMix64's finalizer. */
static uint64_t scramble(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

static uint64_t rounding_key(uint64_t seed, const fo_tensor *tensor)
{
    const uint64_t golden = 0x9e3779b97f4a7c15u;
    return scramble(scramble(scramble(seed + golden) + tensor->key) + golden * tensor->count);
}

/* While a row rests, its average closes in on its weights. This is the share of the gap left. */
static double average_lag(double beta, int64_t since, int64_t now)
{
    return since == now ? 1
                        : (1 - one_minus_power(beta, now - since)) * one_minus_power(beta, since) /
                              one_minus_power(beta, now);
}

static char *row_of(const fo_array *a, int64_t row, ptrdiff_t width)
{
    return a->data + row * (a->strides ? a->strides[0] : width * a->itemsize);
}

static void prefetch_row(const fo_view *view, int64_t id, ptrdiff_t width)
{
    for (int role = FO_WEIGHT; role < FO_ROLES; role++) {
        const fo_array *a = &view->arrays[role];
        if (!a->data || a->strides)
            continue;
        const char *row = row_of(a, id, width);
        const ptrdiff_t bytes = width * a->itemsize;
        for (ptrdiff_t at = 0; at < bytes && at < PREFETCHED_ROW_BYTES; at += 64)
            __builtin_prefetch(row + at, 1);
        __builtin_prefetch(row + bytes - 1, 1);
    }
}

/* Takes the rows that start in the range: those of a sparse gradient, or else all. */
static void walk_rows(fo_walker *walker, const fo_item *item, ptrdiff_t begin, ptrdiff_t end)
{
    const fo_tensor *tensor = item->tensor;
    const fo_view *whole = &tensor->view;
    const fo_rows *sparse = item->rows;
    const ptrdiff_t width = whole->size / whole->shape[0], last = (end + width - 1) / width;

    fo_view row = {whole->shape + 1, width, whole->ndim - 1, {{0}}};
    fo_array sources[FO_ROLES];
    for (int role = 0; role < FO_ROLES; role++) {
        sources[role] = whole->arrays[role];
        if (sparse && role == FO_GRADIENT)
            sources[role] = (fo_array){(char *)sparse->sums, NULL, FO_FLOAT64, 8, false};
        row.arrays[role] = sources[role];
        row.arrays[role].strides = sources[role].strides ? sources[role].strides + 1 : NULL;
    }
    for (ptrdiff_t k = (begin + width - 1) / width, ahead = k; k < last; k++) {
        for (; sparse && ahead < last && ahead <= k + PREFETCHED_ROWS; ahead++)
            prefetch_row(whole, sparse->ids[ahead], width);
        const int64_t id = sparse ? sparse->ids[k] : k;
        for (int role = 0; role < FO_ROLES; role++)
            if (sources[role].data)
                row.arrays[role].data = row_of(&sources[role], role == FO_GRADIENT ? k : id, width);
        walker->run.index = (uint32_t)(id * width);
        if (tensor->averaged_until) {
            walker->run.average_lag =
                average_lag(tensor->settings->ema, tensor->averaged_until[id], tensor->count);
            tensor->averaged_until[id] = tensor->count + 1;
        }
        fo_walk(walker, &row, 0, width);
    }
}

static void update_part(void *context, const fo_item *item, ptrdiff_t begin, ptrdiff_t end,
                        ptrdiff_t task, char *scratch)
{
    (void)task;
    fo_batch *batch = context;
    const fo_tensor *tensor = item->tensor;
    part p = {item->plan, false};
    fo_walker walker = {update_run,
                        &p,
                        scratch,
                        {.key = rounding_key(batch->options->seed, tensor), .average_lag = 1}};
    if (item->rows || tensor->averaged_until)
        walk_rows(&walker, item, begin, end);
    else
        fo_walk(&walker, &tensor->view, begin, end);
    if (p.held_back)
        fo_blame(batch, item);
}

void fo_update(fo_batch *batch)
{
    ptrdiff_t task_size = batch->seats == 1 ? LONGEST_TASK : SHORTEST_TASK;
    while (task_size < LONGEST_TASK && 2 * task_size * TASKS_PER_SEAT * batch->seats <= batch->size)
        task_size *= 2;
    batch->culprit = batch->item_count;
    fo_for_each_part(batch, task_size, update_part, batch);
}
