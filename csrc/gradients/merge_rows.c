/* Merges the repeated ids of a sparse gradient, in time and memory that follow their number. */
#include <float.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "gradients/distinct_ids.h"
#include "gradients/narrow_sums.h"
#include "integers.h"
#include "kernels/kernels.h"

enum {
    ROWS_PER_ID = 4,        /* With at most this many, narrow rows are summed in a whole table. */
    CACHED_BYTES = 1 << 19, /* Fewer values than this stay in the second-level cache. */
    BOUND_TASK = 1 << 17,   /* elements */
    TERMS_PER_ROW = 3       /* Updating a row takes about as long as adding this many terms. */
};

/* The arrays of one merge. They share an allocation, which begins with the fo_rows. */
typedef struct {
    int64_t *ids;
    uint32_t *places, *starts, *sources;
    double *totals, *weights;
    char *search, *sums;
    size_t bytes;
} arrays;

static void *take(arrays *a, uintptr_t base, size_t bytes)
{
    const size_t offset = a->bytes;
    a->bytes += round_up(bytes, 64);
    return (void *)(base + offset);
}

static arrays lay_out(uintptr_t base, const fo_rows *rows, const fo_id_search *search,
                      const fo_bags *bags, bool is_narrow, bool by_id)
{
    const size_t count = search->count, most = smaller(count, search->height);
    arrays a = {.bytes = round_up(sizeof *rows, 64)};
    a.ids = take(&a, base, ((search->way == FO_BY_BITMAP ? most : count) + 1) * sizeof *a.ids);
    a.places = take(&a, base, count * sizeof *a.places);
    a.search = take(&a, base, by_id ? 0 : fo_id_search_bytes(search));
    if (is_narrow) {
        a.totals = take(&a, base, (by_id ? (size_t)search->height : most) * rows->width * 8);
        a.sums = take(&a, base, most * rows->width * fo_format_size(rows->format));
    } else {
        a.starts = take(&a, base, (most + 2) * sizeof *a.starts);
        a.sources = take(&a, base, (count + FO_TERMS_AHEAD) * sizeof *a.sources);
        a.weights = bags->weights.data ? take(&a, base, count * sizeof *a.weights) : NULL;
    }
    return a;
}

/* A counting sort of the terms by their merged row, which keeps the order of each row's terms. */
static void list_terms(fo_rows *rows, const fo_terms *terms, arrays a)
{
    const ptrdiff_t count = terms->count, row_count = rows->count;
    const fo_bags bags = *terms->bags;
    memset(a.starts, 0, (row_count + 2) * sizeof *a.starts);
    memset(a.sources + count, 0, FO_TERMS_AHEAD * sizeof *a.sources);
    /* Each row's cursor is one entry on from its start, where it ends as the next row's start. */
    uint32_t *const cursors = a.starts + 1;
    for (ptrdiff_t i = 0; i < count; i++)
        cursors[a.places[i] + 1]++;
    for (ptrdiff_t k = 0, total = 0; k < row_count; k++)
        cursors[k] = (uint32_t)(total += cursors[k]);

    for (ptrdiff_t i = 0; i < count && !bags.offsets; i++)
        a.sources[cursors[a.places[i]]++] = (uint32_t)i;
    for (ptrdiff_t bag = 0, i = 0; i < count && bags.offsets; bag++)
        for (const ptrdiff_t end = fo_bag_end(terms, bag); i < end; i++) {
            const uint32_t term = cursors[a.places[i]]++;
            a.sources[term] = (uint32_t)bag;
            if (a.weights)
                a.weights[term] = fo_float_at(bags.weights.data, bags.weights.format, i);
        }

    const fo_array *values = terms->values;
    const ptrdiff_t bytes = rows->value_count * rows->width * fo_format_size(values->format);
    rows->lists = (fo_term_lists){a.starts,       a.sources,   a.weights,           values->data,
                                  values->format, rows->width, bytes > CACHED_BYTES};
}

static fo_format format_of_sums(const fo_tensor *tensor, const fo_array *values)
{
    const fo_array *weights = &tensor->gradient.bags.weights;
    const bool wide =
        values->format == FO_FLOAT64 || (weights->data && weights->format == FO_FLOAT64);
    return wide ? FO_FLOAT64 : fo_arithmetic_format(tensor->view.arrays[FO_WEIGHT].format);
}

static void report_bad_id(const fo_id_search *search, fo_result *result)
{
    result->outcome = FO_BAD_ROW;
    for (ptrdiff_t i = search->count - 1; i >= 0; i--)
        if (search->ids[i] < 0 || search->ids[i] >= search->height)
            result->bad_row = search->ids[i];
}

fo_rows *fo_merge_rows(const fo_source *source, const fo_array *values, fo_result *result)
{
    const fo_tensor *tensor = source->tensor;
    const fo_view *view = &tensor->view;
    const fo_bags *bags = &tensor->gradient.bags;
    const bool all_rows = source->covers_all_rows;
    const fo_id_search search = fo_plan_id_search(tensor, all_rows || fo_rows_per_segment(view) > 1,
                                                  all_rows && view->size);
    const fo_rows start = {.width = search.height ? view->size / search.height : 0,
                           .format = format_of_sums(tensor, values),
                           .kernels = fo_current_kernels()->rows,
                           .term_count = search.count,
                           .value_count = bags->offsets ? bags->count : search.count};
    const bool is_narrow = start.width && start.width <= FO_NARROW_WIDTH &&
                           fo_format_size(values->format) >= (int)sizeof(float);
    const bool by_id =
        is_narrow && search.way == FO_BY_BITMAP && search.height <= ROWS_PER_ID * search.count;

    const bool fits = start.term_count <= FO_MAX_ROW_IDS && start.value_count <= FO_MAX_ROW_IDS;
    fo_rows *rows = fits ? malloc(lay_out(0, &start, &search, bags, is_narrow, by_id).bytes) : NULL;
    if (!rows) {
        result->outcome = FO_NO_MEMORY;
        return NULL;
    }
    const arrays a = lay_out((uintptr_t)rows, &start, &search, bags, is_narrow, by_id);
    *rows = start;
    rows->ids = a.ids;
    rows->sums = a.sums;
    if (by_id ? !rows->kernels->narrow_ids(a.places, search.ids, search.count, search.height)
              : !fo_find_distinct_ids(&search, a.search, rows, a.places)) {
        report_bad_id(&search, result);
        free(rows);
        return NULL;
    }
    const fo_terms terms = {search.count, a.places, values, bags};
    if (by_id)
        fo_sum_by_id(rows, &terms, a.totals, search.height, source->threads);
    else if (is_narrow)
        fo_sum_by_place(rows, &terms, a.totals);
    else
        list_terms(rows, &terms, a);
    return rows;
}

void fo_free_rows(fo_rows *rows) { free(rows); }

typedef struct {
    const fo_row_kernels *kernels;
    const char *data;
    fo_format format;
    ptrdiff_t length;
    atomic_int exponent;
} bound;

static void bound_task(void *context, ptrdiff_t task, int thread_index)
{
    (void)thread_index;
    bound *b = context;
    const ptrdiff_t begin = task * BOUND_TASK;
    const int found = b->kernels->exponent_above(b->data + begin * fo_format_size(b->format),
                                                 b->format, smaller(BOUND_TASK, b->length - begin));
    int known = b->exponent;
    while (known < found && !atomic_compare_exchange_weak(&b->exponent, &known, found))
        ;
}

static int exponent_of(const fo_rows *rows, const void *data, fo_format format, ptrdiff_t length,
                       const fo_threads *all)
{
    bound b = {rows->kernels, data, format, length, -FO_ANY_FINITE};
    const ptrdiff_t tasks = divide_up(length, BOUND_TASK);
    const fo_threads threads = fo_at_most(all, tasks / 2);
    fo_run_tasks(&threads, tasks, false, bound_task, &b);
    return b.exponent;
}

int fo_rows_exponent(const fo_rows *rows, const fo_threads *threads)
{
    if (rows->sums)
        return exponent_of(rows, rows->sums, rows->format, rows->count * rows->width, threads);
    const fo_term_lists *l = &rows->lists;
    const int of_values =
        exponent_of(rows, l->values, l->format, rows->value_count * rows->width, threads);
    const int of_weights =
        l->weights ? exponent_of(rows, l->weights, FO_FLOAT64, rows->term_count, threads) : 0;
    /* The terms that no other row needs are the most that one can have. Rounding adds a bit. */
    const int of_sums = of_values + of_weights + ilogb(rows->term_count - rows->count + 1) + 2;
    const bool is_finite = of_values <= FO_ANY_FINITE && of_weights <= FO_ANY_FINITE &&
                           of_sums < (rows->format == FO_FLOAT32 ? FLT_MAX_EXP : DBL_MAX_EXP);
    return is_finite ? of_sums : FO_ANY_FINITE + 1;
}

ptrdiff_t fo_first_row_from(const fo_rows *rows, int64_t id)
{
    ptrdiff_t first = 0;
    for (ptrdiff_t count = rows->count; count; count /= 2)
        first += rows->ids[first + count / 2] < id ? count - count / 2 : 0;
    return first;
}

ptrdiff_t fo_row_at_share(const fo_rows *rows, ptrdiff_t part, ptrdiff_t whole)
{
    if (part == 0 || part == whole)
        return part ? rows->count : 0;
    const double share = (double)part / whole;
    if (rows->sums)
        return (ptrdiff_t)(share * rows->count);
    const double work = share * (rows->term_count + TERMS_PER_ROW * rows->count);
    ptrdiff_t first = 0;
    for (ptrdiff_t count = rows->count; count; count /= 2) {
        const ptrdiff_t middle = first + count / 2;
        first += rows->lists.starts[middle] + TERMS_PER_ROW * middle < work ? count - count / 2 : 0;
    }
    return first;
}
