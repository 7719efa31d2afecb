/* Turns the rows of a sparse gradient, and of the arrays that they address, into runs. */
#include <string.h>

#include "batch.h"
#include "decay.h"

enum { PREFETCHED_ROWS = 16 };

/* Narrower rows are packed together, because copying one costs less than a kernel call. */
enum { PACKED_WIDTH = 128, PACKED_ELEMENTS = 1024, PACKED_BYTES = PACKED_ELEMENTS * 8 + 320 };
_Static_assert(FO_ROLES *PACKED_BYTES <= FO_SCRATCH_BYTES, "the scratch space is too small");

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

static ptrdiff_t first_to_prefetch(ptrdiff_t first)
{
    return first > FO_EARLY_ROWS ? first : FO_EARLY_ROWS;
}

static void walk_each(fo_walker *walker, const fo_item *item, ptrdiff_t width, ptrdiff_t first,
                      ptrdiff_t last)
{
    const fo_tensor *tensor = item->tensor;
    const fo_view *whole = &tensor->view;
    const fo_rows *sparse = item->rows;
    fo_view row = {whole->shape + 1, width, whole->ndim - 1, {{0}}};
    fo_array sources[FO_ROLES];
    for (int role = 0; role < FO_ROLES; role++) {
        sources[role] = whole->arrays[role];
        if (sparse && role == FO_GRADIENT)
            sources[role] = (fo_array){(char *)sparse->sums, NULL, FO_FLOAT64, 8, false};
        row.arrays[role] = sources[role];
        row.arrays[role].strides = sources[role].strides ? sources[role].strides + 1 : NULL;
    }
    for (ptrdiff_t k = first, ahead = first_to_prefetch(first); k < last; k++) {
        for (; sparse && ahead < last && ahead <= k + PREFETCHED_ROWS; ahead++)
            fo_prefetch_row(whole, sparse->ids[ahead], width);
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

/* Packed rows share a run, which has one average lag and evenly spaced positions. */
static bool can_pack(const fo_item *item)
{
    const fo_view *view = &item->tensor->view;
    return item->rows && item->rows->width <= PACKED_WIDTH && !item->tensor->averaged_until &&
           fo_is_flat(view) && !fo_rounds_stochastically(view);
}

static void walk_packed(const fo_walker *walker, const fo_item *item, ptrdiff_t first,
                        ptrdiff_t last)
{
    const fo_view *view = &item->tensor->view;
    const ptrdiff_t width = item->rows->width, most = PACKED_ELEMENTS / width;
    const int64_t *ids = item->rows->ids;
    fo_run run = walker->run;
    for (int role = FO_WEIGHT; role < FO_ROLES; role++) {
        run.data[role] = view->arrays[role].data ? walker->scratch + role * PACKED_BYTES : NULL;
        run.formats[role] = view->arrays[role].format;
    }
    run.formats[FO_GRADIENT] = FO_FLOAT64;
    const ptrdiff_t bytes = width * view->arrays[FO_WEIGHT].itemsize;

    for (ptrdiff_t start = first, ahead = first_to_prefetch(first); start < last; start += most) {
        const ptrdiff_t stop = start + most < last ? start + most : last;
        for (ptrdiff_t k = start; k < stop; k++) {
            for (; ahead < last && ahead <= k + PREFETCHED_ROWS; ahead++)
                fo_prefetch_row(view, ids[ahead], width);
            for (int role = FO_WEIGHT; role < FO_ROLES; role++)
                if (run.data[role])
                    memcpy(run.data[role] + (k - start) * bytes,
                           view->arrays[role].data + ids[k] * bytes, bytes);
        }
        run.data[FO_GRADIENT] = (char *)(item->rows->sums + start * width);
        run.count = (stop - start) * width;
        walker->visit(walker->context, &run);
        for (int role = FO_WEIGHT; role < FO_ROLES; role++)
            for (ptrdiff_t k = start; k < stop && run.data[role]; k++)
                memcpy(view->arrays[role].data + ids[k] * bytes,
                       run.data[role] + (k - start) * bytes, bytes);
    }
}

void fo_walk_rows(fo_walker *walker, const fo_item *item, ptrdiff_t begin, ptrdiff_t end)
{
    const fo_view *view = &item->tensor->view;
    const ptrdiff_t width = view->size / view->shape[0];
    const ptrdiff_t first = (begin + width - 1) / width, last = (end + width - 1) / width;
    if (can_pack(item))
        walk_packed(walker, item, first, last);
    else
        walk_each(walker, item, width, first, last);
}
