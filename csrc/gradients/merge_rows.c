/* Sums the repeated rows of a sparse gradient, in time and memory that follow its own size. In a
 * large one, a row that comes once stays where it is. */
#include <stdlib.h>
#include <string.h>

#include "gradients/merge_rows.h"
#include "kernels/kernels.h"
#include "layout/walk.h"

/* Up to this many elements, copying every row is free: it hides the wait for the table's rows. */
enum { SMALL_GRADIENT = 32768 };

void fo_free_rows(fo_rows *rows)
{
    free(rows->sums);
    free(rows);
}

/* Lists the distinct ids, and notes in `places` where each of the gradient's rows went. `table` is
 * a zeroed hash table of 1 + place. Returns false for a bad id. */
static bool find_distinct(fo_rows *merged, ptrdiff_t *places, ptrdiff_t *table, int bits,
                          const fo_tensor *tensor, fo_result *result)
{
    for (ptrdiff_t i = 0; i < tensor->gradient.row_count; i++) {
        /* Read once: the caller's array may change under us, and the copy is what was checked. */
        const int64_t id = *(const volatile int64_t *)&tensor->gradient.row_ids[i];
        if (id < 0 || id >= tensor->view.shape[0]) {
            result->outcome = FO_BAD_ROW;
            result->bad_row = id;
            return false;
        }
        size_t bucket = (uint64_t)id * 0x9e3779b97f4a7c15u >> (64 - bits);
        while (table[bucket] && merged->rows[table[bucket] - 1].id != id)
            bucket = (bucket + 1) & (((size_t)1 << bits) - 1);
        /* Repeats come at random, so this is written without a branch. */
        const bool fresh = !table[bucket];
        places[i] = fresh ? merged->count : table[bucket] - 1;
        table[bucket] = places[i] + 1;
        merged->count += fresh;
        merged->rows[places[i]] = (fo_row){.id = id, .summed = merged->all_summed | !fresh};
    }
    return true;
}

static ptrdiff_t count_summed(const fo_rows *merged)
{
    ptrdiff_t count = 0;
    for (ptrdiff_t k = 0; k < merged->count; k++)
        count += merged->rows[k].summed;
    return count;
}

static void find_gradients(fo_rows *merged, const ptrdiff_t *places, const fo_tensor *tensor)
{
    fo_add_row_kernel *const add_row = fo_current_kernels()->add_row;
    const fo_array *values = &tensor->view.arrays[FO_GRADIENT];
    const ptrdiff_t width = merged->width;
    double *unused = merged->sums;
    for (ptrdiff_t i = 0; i < tensor->gradient.row_count; i++) {
        fo_row *row = &merged->rows[places[i]];
        const char *value = values->data + i * width * fo_format_size(values->format);
        const bool first = !row->gradient;
        if (first) {
            if (places[i] < FO_EARLY_ROWS)
                fo_prefetch_row(&tensor->view, row->id, width);
            row->gradient = row->summed ? (char *)unused : value;
            unused += row->summed ? width : 0;
        }
        if (row->summed)
            add_row((double *)row->gradient, value, values->format, width, first);
    }
}

static int compare_ids(const void *a, const void *b)
{
    const int64_t first = ((const fo_row *)a)->id, second = ((const fo_row *)b)->id;
    return (first > second) - (first < second);
}

void fo_sort_rows(fo_rows *rows) { qsort(rows->rows, rows->count, sizeof(fo_row), compare_ids); }

fo_rows *fo_merge_rows(const fo_tensor *tensor, fo_result *result)
{
    const ptrdiff_t height = tensor->view.shape[0];
    const ptrdiff_t most =
        tensor->gradient.row_count < height ? tensor->gradient.row_count : height;
    int bits = 1;
    while (((ptrdiff_t)1 << bits) < 3 * most)
        bits++;
    const size_t buckets = (size_t)1 << bits;

    fo_rows *merged = malloc(sizeof *merged + most * sizeof(fo_row) +
                             (buckets + tensor->gradient.row_count) * sizeof(ptrdiff_t));
    if (!merged) {
        result->outcome = FO_NO_MEMORY;
        return NULL;
    }
    *merged = (fo_rows){.width = height ? tensor->view.size / height : 0};
    merged->rows_per_segment = fo_rows_per_segment(&tensor->view);
    merged->all_summed = most * merged->width <= SMALL_GRADIENT && merged->rows_per_segment == 1;
    ptrdiff_t *table = memset(merged->rows + most, 0, buckets * sizeof *table);
    if (!find_distinct(merged, table + buckets, table, bits, tensor, result)) {
        free(merged);
        return NULL;
    }
    if (!(merged->sums = malloc((count_summed(merged) * merged->width + 1) * sizeof(double)))) {
        result->outcome = FO_NO_MEMORY;
        free(merged);
        return NULL;
    }
    find_gradients(merged, table + buckets, tensor);
    if (merged->rows_per_segment > 1)
        fo_sort_rows(merged);
    return merged;
}
