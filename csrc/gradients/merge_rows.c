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
    NARROW_WIDTH = 4,    /* Rows up to this wide are added to totals, and their terms not sorted. */
    REPEATED_WIDTH = 16, /* So are rows up to this wide, */
    MANY_REPEATS = 4,    /* if each has this many rows of values. */
    ROWS_PER_ID = 4,     /* With at most this many, narrow rows are summed in a whole table. */
    ELEMENTS_PER_ID = 4, /* With at most this many, the step may read that table as it is. */
    CACHED_BYTES = 1 << 19, /* Fewer values than this stay in the second-level cache. */
    BOUND_TASK = 1 << 17,   /* elements */
    TERMS_PER_ROW = 3       /* Updating a row takes about as long as adding this many terms. */
};

/* The arrays of one allocation. Their addresses are of use only once `base` is known. */
typedef struct {
    uintptr_t base;
    size_t bytes;
} arena;

static void *take(arena *a, size_t bytes)
{
    const size_t offset = a->bytes;
    a->bytes += round_up(bytes, 64);
    return (void *)(a->base + offset);
}

/* Borrows as much as has been taken, after which the same arrays are taken again. */
static fo_memory *borrow(arena *a, fo_memory_kind kind)
{
    fo_memory *const memory = fo_borrow(kind, a->bytes);
    *a = (arena){memory ? (uintptr_t)fo_bytes_of(memory) : 0, 0};
    return memory;
}

typedef struct {
    int64_t *ids;
    uint32_t *places;
    char *scratch;
} search_arrays;

static search_arrays take_for_search(arena *a, const fo_id_search *search)
{
    const ptrdiff_t most =
        search->way == FO_BY_BITMAP ? smaller(search->count, search->height) : search->count;
    search_arrays s = {.ids = take(a, (most + 1) * sizeof *s.ids)};
    s.places = take(a, search->count * sizeof *s.places);
    s.scratch = take(a, fo_id_search_bytes(search));
    return s;
}

/* Takes the rows' sums, and returns the totals. */
static double *take_for_sums(arena *a, fo_rows *rows, ptrdiff_t height)
{
    rows->sums = take(a, height * rows->width * fo_format_size(rows->format));
    return take(a, height * rows->width * sizeof(double));
}

typedef struct {
    uint32_t *starts, *sources;
    double *weights;
} list_arrays;

static list_arrays take_for_lists(arena *a, const fo_rows *rows, const fo_bags *bags)
{
    list_arrays l = {.starts = take(a, (rows->count + 2) * sizeof *l.starts)};
    l.sources = take(a, (rows->term_count + FO_TERMS_AHEAD) * sizeof *l.sources);
    l.weights = bags->weights.data ? take(a, rows->term_count * sizeof *l.weights) : NULL;
    return l;
}

/* A counting sort of the terms by their merged row, which keeps the order of each row's terms. */
static void list_terms(fo_rows *rows, const fo_terms *terms, list_arrays a)
{
    const uint32_t *const places = terms->places;
    const ptrdiff_t count = terms->count, row_count = rows->count;
    const fo_bags bags = *terms->bags;
    memset(a.starts, 0, (row_count + 2) * sizeof *a.starts);
    memset(a.sources + count, 0, FO_TERMS_AHEAD * sizeof *a.sources);
    /* Each row's cursor is one entry on from its start, where it ends as the next row's start. */
    uint32_t *const cursors = a.starts + 1;
    for (ptrdiff_t i = 0; i < count; i++)
        cursors[places[i] + 1]++;
    for (ptrdiff_t k = 0, total = 0; k < row_count; k++)
        cursors[k] = (uint32_t)(total += cursors[k]);

    for (ptrdiff_t i = 0; i < count && !bags.offsets; i++)
        a.sources[cursors[places[i]]++] = (uint32_t)i;
    for (ptrdiff_t bag = 0, i = 0; i < count && bags.offsets; bag++)
        for (const ptrdiff_t end = fo_bag_end(terms, bag); i < end; i++) {
            const uint32_t term = cursors[places[i]]++;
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

/* With many ids, it is quicker to step every row and store only some than to gather those. A norm
 * would then be summed in another order, and so would depend on the layout. */
static bool steps_from_totals(const fo_rows *rows, const fo_source *source)
{
    const fo_view stepped = fo_select_operands(&source->tensor->view, ~(1u << FO_GRADIENT));
    return rows->kernels->store_with_terms && stepped.size <= ELEMENTS_PER_ID * rows->term_count &&
           !source->covers_all_rows && !source->needs_whole_rows && !source->wants_norm &&
           fo_is_flat(&stepped) && !fo_rounds_stochastically(&stepped);
}

static fo_outcome merge_in_table(fo_rows *rows, const fo_terms *terms, const fo_source *source)
{
    const fo_view *view = &source->tensor->view;
    arena a = {0};
    take_for_sums(&a, rows, view->shape[0]);
    if (!(rows->of_sums = borrow(&a, FO_MERGED_ROWS)))
        return FO_NO_MEMORY;
    double *const totals = take_for_sums(&a, rows, view->shape[0]);
    if (steps_from_totals(rows, source))
        rows->totals = totals, rows->sums = NULL;
    return fo_sum_by_id(rows, terms, totals, view->shape[0], source->threads) ? FO_OK : FO_BAD_ROW;
}

static fo_outcome find_places(fo_rows *rows, fo_terms *terms, const fo_id_search *search)
{
    arena a = {0};
    take_for_search(&a, search);
    if (!(rows->of_ids = borrow(&a, FO_FOUND_IDS)))
        return FO_NO_MEMORY;
    const search_arrays s = take_for_search(&a, search);
    rows->ids = s.ids;
    terms->places = s.places;
    return fo_find_distinct_ids(search, s.scratch, rows, s.places) ? FO_OK : FO_BAD_ROW;
}

static fo_outcome merge_places(fo_rows *rows, const fo_terms *terms, bool adds_at_once,
                               const fo_threads *threads)
{
    arena a = {0};
    if (adds_at_once)
        take_for_sums(&a, rows, rows->count);
    else
        take_for_lists(&a, rows, terms->bags);
    if (!(rows->of_sums = borrow(&a, FO_MERGED_ROWS)))
        return FO_NO_MEMORY;
    if (adds_at_once)
        fo_sum_by_place(rows, terms, take_for_sums(&a, rows, rows->count), threads);
    else
        list_terms(rows, terms, take_for_lists(&a, rows, terms->bags));
    return FO_OK;
}

static fo_outcome merge(fo_rows *rows, fo_terms terms, const fo_id_search *search,
                        const fo_source *source)
{
    if (rows->term_count > FO_MAX_ROW_IDS || rows->value_count > FO_MAX_ROW_IDS)
        return FO_NO_MEMORY;
    const bool can_add = rows->width && fo_format_size(terms.values->format) >= (int)sizeof(float);
    const bool is_narrow = can_add && rows->width <= NARROW_WIDTH;
    if (is_narrow && search->way == FO_BY_BITMAP && search->height <= ROWS_PER_ID * search->count)
        return merge_in_table(rows, &terms, source);
    const fo_outcome outcome = find_places(rows, &terms, search);
    const bool repeats =
        can_add && rows->width <= REPEATED_WIDTH && rows->count * MANY_REPEATS <= rows->value_count;
    return outcome == FO_OK ? merge_places(rows, &terms, is_narrow || repeats, source->threads)
                            : outcome;
}

fo_rows *fo_merge_rows(const fo_source *source, const fo_array *values, fo_result *result)
{
    const fo_tensor *tensor = source->tensor;
    const fo_view *view = &tensor->view;
    const fo_bags *bags = &tensor->gradient.bags;
    const bool all_rows = source->covers_all_rows;
    const fo_id_search search = fo_plan_id_search(tensor, all_rows || fo_rows_per_segment(view) > 1,
                                                  all_rows && view->size);
    fo_rows *rows = malloc(sizeof *rows);
    if (!rows) {
        result->outcome = FO_NO_MEMORY;
        return NULL;
    }
    *rows = (fo_rows){.width = search.height ? view->size / search.height : 0,
                      .format = format_of_sums(tensor, values),
                      .kernels = fo_current_kernels()->rows,
                      .term_count = search.count,
                      .value_count = bags->offsets ? bags->count : search.count};
    const fo_terms terms = {search.count, NULL, search.ids, values, bags};
    const fo_outcome outcome = merge(rows, terms, &search, source);
    if (outcome == FO_OK)
        return rows;
    result->outcome = outcome;
    for (ptrdiff_t i = search.count - 1; i >= 0 && outcome == FO_BAD_ROW; i--)
        if (search.ids[i] < 0 || search.ids[i] >= search.height)
            result->bad_row = search.ids[i];
    fo_free_rows(rows);
    return NULL;
}

void fo_free_rows(fo_rows *rows)
{
    if (!rows)
        return;
    fo_give_back(FO_FOUND_IDS, rows->of_ids);
    fo_give_back(FO_MERGED_ROWS, rows->of_sums);
    free(rows);
}

typedef struct {
    const fo_row_kernels *kernels;
    const char *data;
    fo_format format;
    atomic_int exponent;
} bound;

static void bound_task(void *context, ptrdiff_t begin, ptrdiff_t count)
{
    bound *b = context;
    const int found =
        b->kernels->exponent_above(b->data + begin * fo_format_size(b->format), b->format, count);
    int known = b->exponent;
    while (known < found && !atomic_compare_exchange_weak(&b->exponent, &known, found))
        ;
}

static int exponent_of(const fo_rows *rows, const void *data, fo_format format, ptrdiff_t length,
                       const fo_threads *threads)
{
    bound b = {rows->kernels, data, format, -FO_ANY_FINITE};
    fo_run_range(threads, length, BOUND_TASK, bound_task, &b);
    return b.exponent;
}

int fo_rows_exponent(const fo_rows *rows, const fo_threads *threads)
{
    if (rows->totals) /* Rounding adds a bit. */
        return 1 + exponent_of(rows, rows->totals, FO_FLOAT64, rows->count * rows->width, threads);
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
