/* Sums the repeated rows of a sparse gradient, in time and memory that follow its own size. */
#include <stdlib.h>
#include <string.h>

#include "batch.h"

fo_rows *fo_merge_rows(const fo_tensor *tensor, const fo_kernels *kernels, fo_result *result)
{
    const fo_view *view = &tensor->view;
    const fo_array *values = &view->arrays[FO_GRADIENT];
    const ptrdiff_t height = view->shape[0], width = height ? view->size / height : 0;
    const ptrdiff_t most = tensor->row_count < height ? tensor->row_count : height;
    int bits = 1;
    while (((ptrdiff_t)1 << bits) < 4 * most)
        bits++;
    const size_t buckets = (size_t)1 << bits;

    fo_rows *rows = malloc(sizeof *rows + buckets * sizeof(ptrdiff_t) + most * sizeof(int64_t) +
                           most * width * sizeof(double));
    if (!rows) {
        result->outcome = FO_NO_MEMORY;
        return NULL;
    }
    ptrdiff_t *places = (ptrdiff_t *)(rows + 1); /* a hash table: 1 + the id's place, or 0 */
    memset(places, 0, buckets * sizeof *places);
    int64_t *ids = (int64_t *)(places + buckets);
    *rows = (fo_rows){0, width, ids, (double *)(ids + most)};

    for (ptrdiff_t i = 0; i < tensor->row_count; i++) {
        /* Read once: the caller's array may change under us, and the copy is what was checked. */
        const int64_t id = *(const volatile int64_t *)&tensor->row_ids[i];
        if (id < 0 || id >= height) {
            result->outcome = FO_BAD_ROW;
            result->bad_row = id;
            free(rows);
            return NULL;
        }
        size_t bucket = (uint64_t)id * 0x9e3779b97f4a7c15u >> (64 - bits);
        while (places[bucket] && ids[places[bucket] - 1] != id)
            bucket = (bucket + 1) & (buckets - 1);
        const bool first = !places[bucket];
        if (first) {
            if (rows->count < FO_EARLY_ROWS)
                fo_prefetch_row(view, id, width);
            ids[rows->count++] = id;
            places[bucket] = rows->count;
        }
        kernels->add_row(rows->sums + (places[bucket] - 1) * width,
                         values->data + i * width * values->itemsize, values->format, width, first);
    }
    return rows;
}
