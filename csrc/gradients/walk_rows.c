/* Turns the rows of a sparse gradient, and of the arrays that they address, into runs. */
#include <string.h>

#include "rules/decay.h"
#include "step/batch.h"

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

static fo_array gradient_of(const fo_row *row, const fo_array *values)
{
    return (fo_array){(char *)row->gradient, NULL, row->summed ? FO_FLOAT64 : values->format,
                      row->summed ? 8 : values->itemsize, false};
}

static void walk_each(fo_walker *walker, const fo_tensor *tensor, const fo_rows *sparse,
                      ptrdiff_t first, ptrdiff_t last)
{
    const fo_view *whole = &tensor->view;
    const ptrdiff_t width = whole->size / whole->shape[0];
    fo_view row = {whole->shape + 1, width, whole->ndim - 1, {{0}}};
    for (int role = 0; role < FO_ROLES; role++) {
        row.arrays[role] = whole->arrays[role];
        row.arrays[role].strides =
            whole->arrays[role].strides ? whole->arrays[role].strides + 1 : NULL;
    }
    for (ptrdiff_t k = first, ahead = first_to_prefetch(first); k < last; k++) {
        for (; sparse && ahead < last && ahead <= k + PREFETCHED_ROWS; ahead++)
            fo_prefetch_row(whole, sparse->rows[ahead].id, width);
        const int64_t id = sparse ? sparse->rows[k].id : k;
        for (int role = 0; role < FO_ROLES; role++)
            if (sparse && role == FO_GRADIENT)
                row.arrays[role] = gradient_of(&sparse->rows[k], &whole->arrays[role]);
            else if (whole->arrays[role].data)
                row.arrays[role].data = row_of(&whole->arrays[role], id, width);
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
static bool can_pack(const fo_tensor *tensor, const fo_rows *sparse)
{
    return sparse && sparse->width <= PACKED_WIDTH && !tensor->averaged_until &&
           fo_is_flat(&tensor->view) && !fo_rounds_stochastically(&tensor->view);
}

static char *pack_gradients(char *block, const fo_view *view, const fo_row *rows, ptrdiff_t count,
                            ptrdiff_t width)
{
    fo_row_adder *const add_row = fo_current_kernels()->add_row;
    for (ptrdiff_t k = 0; k < count; k++) {
        const fo_array gradient = gradient_of(&rows[k], &view->arrays[FO_GRADIENT]);
        add_row((double *)block + k * width, gradient.data, gradient.format, width, true);
    }
    return block;
}

static void walk_packed(const fo_walker *walker, const fo_view *view, const fo_rows *sparse,
                        ptrdiff_t first, ptrdiff_t last)
{
    const ptrdiff_t width = sparse->width, most = PACKED_ELEMENTS / width;
    const ptrdiff_t bytes = width * view->arrays[FO_WEIGHT].itemsize;
    fo_run run = walker->run;
    for (int role = 0; role < FO_ROLES; role++) {
        run.data[role] = view->arrays[role].data ? walker->scratch + role * PACKED_BYTES : NULL;
        run.formats[role] = role == FO_GRADIENT ? FO_FLOAT64 : view->arrays[role].format;
    }

    for (ptrdiff_t start = first, ahead = first_to_prefetch(first); start < last; start += most) {
        const fo_row *rows = sparse->rows + start;
        const ptrdiff_t count = start + most < last ? most : last - start;
        for (ptrdiff_t k = 0; k < count; k++) {
            for (; ahead < last && ahead <= start + k + PREFETCHED_ROWS; ahead++)
                fo_prefetch_row(view, sparse->rows[ahead].id, width);
            for (int role = FO_WEIGHT; role < FO_ROLES; role++)
                if (run.data[role])
                    memcpy(run.data[role] + k * bytes, view->arrays[role].data + rows[k].id * bytes,
                           bytes);
        }
        run.data[FO_GRADIENT] = sparse->all_summed
                                    ? (char *)rows->gradient
                                    : pack_gradients(walker->scratch, view, rows, count, width);
        run.count = count * width;
        walker->visit(walker->context, &run);
        for (int role = FO_WEIGHT; role < FO_ROLES; role++)
            for (ptrdiff_t k = 0; k < count && run.data[role]; k++)
                memcpy(view->arrays[role].data + rows[k].id * bytes, run.data[role] + k * bytes,
                       bytes);
    }
}

void fo_walk_rows(fo_walker *walker, const fo_tensor *tensor, const fo_rows *sparse,
                  ptrdiff_t begin, ptrdiff_t end)
{
    const ptrdiff_t width = tensor->view.size / tensor->view.shape[0];
    const ptrdiff_t first = (begin + width - 1) / width, last = (end + width - 1) / width;
    if (can_pack(tensor, sparse))
        walk_packed(walker, &tensor->view, sparse, first, last);
    else
        walk_each(walker, tensor, sparse, first, last);
}
