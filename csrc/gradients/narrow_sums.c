#include <stdatomic.h>

#include "gradients/narrow_sums.h"
#include "integers.h"

#define INLINE static inline __attribute__((always_inline))

/* Each thread scans all the terms and adds those of its own rows, which keeps their order. That
 * pays only while the totals are too many for one core's cache, and for a few threads. */
enum { TOTALS_PER_THREAD = 65536, MOST_SHARES = 4, BLOCK = 1024, TERMS_AHEAD = 48 };

typedef struct {
    fo_rows *rows;
    const fo_terms *terms;
    double *totals;
    ptrdiff_t height, share_count;
    ptrdiff_t found[MOST_SHARES]; /* the rows with a term in each share */
    bool is_large; /* whether the totals are out of the cache, and perhaps shared out */
    atomic_bool has_bad_id;
} job;

/* Some consecutive terms. */
typedef struct {
    ptrdiff_t begin, count; /* the first term, and the number of those that this thread adds */
    const uint32_t *places;
    uint32_t ids[BLOCK], bags[BLOCK];
    uint16_t own[BLOCK + TERMS_AHEAD];
} block;

/* What a copy of the adding loop is compiled for. */
typedef struct {
    ptrdiff_t width;
    fo_format values;
    bool has_bags;
    bool is_large;
} variant;

/* Adding +0 keeps a total from becoming -0, which is FO_NO_TERMS. */
INLINE void add_term(variant v, double *restrict totals, const char *restrict values, double weight)
{
    for (ptrdiff_t c = 0; c < v.width; c++)
        totals[c] = totals[c] + weight * fo_float_at(values, v.values, c) + 0.0;
}

INLINE void add_terms(variant v, const job *j, const block *b)
{
    const fo_array weights = j->terms->bags->weights;
    const char *const values = j->terms->values->data;
    const uint32_t *const places = b->places;
    const ptrdiff_t row_bytes = v.width * (v.values == FO_FLOAT32 ? 4 : 8);
    const ptrdiff_t begin = b->begin, count = b->count;
    double *const totals = j->totals;
    for (ptrdiff_t k = 0; v.is_large && k < TERMS_AHEAD; k++)
        __builtin_prefetch(totals + places[b->own[k]] * v.width, 1);
    for (ptrdiff_t k = 0; k < count; k++) {
        const ptrdiff_t i = v.is_large ? b->own[k] : k;
        if (v.is_large)
            __builtin_prefetch(totals + places[b->own[k + TERMS_AHEAD]] * v.width, 1);
        add_term(v, totals + places[i] * v.width,
                 values + (v.has_bags ? b->bags[i] : begin + i) * row_bytes,
                 v.has_bags && weights.data ? fo_float_at(weights.data, weights.format, begin + i)
                                            : 1);
    }
}

static void add_block(const job *j, const block *b)
{
    const variant v = {j->rows->width, j->terms->values->format, j->terms->bags->offsets,
                       j->is_large};
#define TRY(w, f, bags)                                                                            \
    if (v.width == w && v.values == f && v.has_bags == bags)                                       \
    return v.is_large ? add_terms((variant){w, f, bags, true}, j, b)                               \
                      : add_terms((variant){w, f, bags, false}, j, b)
    TRY(1, FO_FLOAT32, false);
    TRY(1, FO_FLOAT32, true);
    TRY(1, FO_FLOAT64, false);
    TRY(1, FO_FLOAT64, true);
    TRY(8, FO_FLOAT32, false);
    TRY(v.width, FO_FLOAT32, false);
    add_terms(v, j, b);
}

static ptrdiff_t first_row(const job *j, ptrdiff_t share)
{
    return j->height * share / j->share_count;
}

/* Finds the bag of each of `length` terms. `bag` is that of the term before, and so is the result
 * for the next block. */
static ptrdiff_t find_bags(const fo_terms *terms, block *b, ptrdiff_t length, ptrdiff_t bag)
{
    for (ptrdiff_t i = 0;; bag++) {
        for (const ptrdiff_t end = smaller(b->begin + length, fo_bag_end(terms, bag));
             b->begin + i < end; i++)
            b->bags[i] = (uint32_t)bag;
        if (i == length)
            return bag;
    }
}

static void add_share(job *j, ptrdiff_t low, ptrdiff_t high)
{
    const fo_terms *terms = j->terms;
    const fo_row_kernels *kernels = j->rows->kernels;
    kernels->clear_totals(j->totals + low * j->rows->width, (high - low) * j->rows->width);
    block b;
    ptrdiff_t bag = 0;
    for (b.begin = 0; b.begin < terms->count; b.begin += BLOCK) {
        b.count = smaller(BLOCK, terms->count - b.begin);
        b.places = terms->places ? terms->places + b.begin : b.ids;
        if (!terms->places &&
            !kernels->narrow_ids(b.ids, terms->ids + b.begin, b.count, j->height)) {
            j->has_bad_id = true;
            return;
        }
        /* The processor's own prefetching loses track of the ids among the random accesses. */
        for (ptrdiff_t i = b.begin + BLOCK;
             !terms->places && i < smaller(terms->count, b.begin + 2 * BLOCK); i += 8)
            __builtin_prefetch(terms->ids + i);
        if (terms->bags->offsets)
            bag = find_bags(terms, &b, b.count, bag);
        if (j->is_large) {
            b.count = kernels->find_in_range(b.own, b.places, b.count, low, high - low);
            memset(b.own + b.count, 0, TERMS_AHEAD * sizeof *b.own);
        }
        add_block(j, &b);
    }
}

INLINE void store_sum(char *sums, fo_format format, ptrdiff_t i, double total)
{
    if (format == FO_FLOAT32)
        ((float *)sums)[i] = (float)total;
    else
        ((double *)sums)[i] = total;
}

static void sum_places(void *context, ptrdiff_t share, int thread_index)
{
    (void)thread_index;
    job *j = context;
    const ptrdiff_t low = first_row(j, share), high = first_row(j, share + 1);
    add_share(j, low, high);
    const fo_rows r = *j->rows;
    const double *const totals = j->totals;
    for (ptrdiff_t i = low * r.width; i < high * r.width; i++)
        store_sum(r.sums, r.format, i, totals[i]);
}

/* Moves the share's rows that have terms to its start, and returns their number. Every row is
 * stored, and the next overwrites it unless it has terms, so there is no branch. */
INLINE ptrdiff_t pack(const job *j, ptrdiff_t low, ptrdiff_t high, ptrdiff_t width,
                      fo_format format)
{
    const double *const totals = j->totals;
    char *const sums = j->rows->sums, *const ids = (char *)(j->totals + low * width);
    ptrdiff_t k = 0;
    for (int64_t id = low; id < high; id++) {
        const bool has_terms = fo_has_terms(totals[id * width]);
        for (ptrdiff_t c = 0; c < width; c++)
            store_sum(sums, format, (low + k) * width + c, totals[id * width + c]);
        memcpy(ids + k * sizeof id, &id, sizeof id);
        k += has_terms;
    }
    return k;
}

static void sum_ids(void *context, ptrdiff_t share, int thread_index)
{
    (void)thread_index;
    job *j = context;
    const fo_rows *rows = j->rows;
    const ptrdiff_t low = first_row(j, share), high = first_row(j, share + 1);
    add_share(j, low, high);
    if (rows->totals)
        return;
    j->found[share] = rows->width > 1              ? pack(j, low, high, rows->width, rows->format)
                      : rows->format == FO_FLOAT32 ? pack(j, low, high, 1, FO_FLOAT32)
                                                   : pack(j, low, high, 1, FO_FLOAT64);
}

static void run_shares(job *j, fo_task *task, const fo_threads *all)
{
    const ptrdiff_t totals = smaller(j->height, j->terms->count) * j->rows->width;
    const fo_threads threads = fo_at_most(all, smaller(MOST_SHARES, totals / TOTALS_PER_THREAD));
    j->share_count = threads.count;
    j->is_large = totals >= 2 * TOTALS_PER_THREAD;
    fo_run_tasks(&threads, j->share_count, false, task, j);
}

void fo_sum_by_place(fo_rows *rows, const fo_terms *terms, double *totals,
                     const fo_threads *threads)
{
    run_shares(&(job){rows, terms, totals, .height = rows->count}, sum_places, threads);
}

bool fo_sum_by_id(fo_rows *rows, const fo_terms *terms, double *totals, ptrdiff_t height,
                  const fo_threads *threads)
{
    job j = {rows, terms, totals, .height = height};
    run_shares(&j, sum_ids, threads);
    if (rows->totals) {
        rows->count = height;
        return !j.has_bad_id;
    }
    const ptrdiff_t row_bytes = rows->width * fo_format_size(rows->format);
    rows->ids = (int64_t *)totals;
    rows->count = j.found[0];
    for (ptrdiff_t share = 1; share < j.share_count; rows->count += j.found[share++]) {
        const ptrdiff_t low = first_row(&j, share), count = j.found[share];
        memmove(rows->ids + rows->count, totals + low * rows->width, count * sizeof *rows->ids);
        memmove(rows->sums + rows->count * row_bytes, rows->sums + low * row_bytes,
                count * row_bytes);
    }
    return !j.has_bad_id;
}
