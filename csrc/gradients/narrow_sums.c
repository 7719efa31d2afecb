#include "gradients/narrow_sums.h"
#include "integers.h"

#define INLINE static inline __attribute__((always_inline))

/* Each thread scans all the terms and adds those of its own rows, which keeps their order. That
 * pays only while the totals are too many for one core's cache, and for a few threads. */
enum { TOTALS_PER_THREAD = 131072, MOST_SHARES = 4, SCANNED_TERMS = 1024 };

/* What a copy of the adding loop is compiled for. */
typedef struct {
    ptrdiff_t width;
    fo_format values;
    bool is_shared; /* whether other threads take some of the rows */
} variant;

typedef struct {
    fo_rows *rows;
    fo_terms terms;
    double *totals;
    ptrdiff_t height, share_count;
    ptrdiff_t found[MOST_SHARES + 1]; /* the rows with a term in each share, and then before it */
} job;

/* A total of -0 marks a row without terms. Adding +0 keeps any other from becoming -0. */
INLINE void add_term(variant v, double *totals, const char *values, ptrdiff_t row, double weight)
{
    for (ptrdiff_t c = 0; c < v.width; c++)
        totals[c] = totals[c] + weight * fo_float_at(values, v.values, row * v.width + c) + 0.0;
}

/* Adds the terms from `begin` to `end` whose places are from `low` up to `low + span`. They are of
 * one bag, or of none if that is -1. */
INLINE void add_terms(variant v, const job *j, ptrdiff_t begin, ptrdiff_t end, ptrdiff_t bag,
                      uint32_t low, uint32_t span)
{
    const uint32_t *const places = j->terms.places;
    const char *const values = j->terms.values->data, *const weights = j->terms.bags->weights.data;
    const fo_format weight_format = j->terms.bags->weights.format;
    double *const totals = j->totals;
    uint16_t own[SCANNED_TERMS];
    for (; begin < end; begin += SCANNED_TERMS) {
        const ptrdiff_t length = smaller(SCANNED_TERMS, end - begin);
        ptrdiff_t count = v.is_shared ? 0 : length;
        for (ptrdiff_t k = 0; v.is_shared && k < length; k++) {
            own[count] = (uint16_t)k;
            count += places[begin + k] - low < span;
        }
        for (ptrdiff_t k = 0; k < count; k++) {
            const ptrdiff_t i = begin + (v.is_shared ? own[k] : k);
            add_term(v, totals + places[i] * v.width, values, bag < 0 ? i : bag,
                     bag >= 0 && weights ? fo_float_at(weights, weight_format, i) : 1);
        }
    }
}

INLINE void add_all_terms(variant v, const job *j, uint32_t low, uint32_t span)
{
    if (!j->terms.bags->offsets) {
        add_terms(v, j, 0, j->terms.count, -1, low, span);
        return;
    }
    for (ptrdiff_t bag = 0, begin = 0; begin < j->terms.count; bag++) {
        const ptrdiff_t end = larger(begin, fo_bag_end(&j->terms, bag));
        add_terms(v, j, begin, end, bag, low, span);
        begin = end;
    }
}

static void add_share(const job *j, ptrdiff_t low, ptrdiff_t high)
{
    const ptrdiff_t width = j->rows->width;
    const fo_format format = j->terms.values->format;
    const bool is_shared = j->share_count > 1;
    for (ptrdiff_t i = low * width; i < high * width; i++)
        j->totals[i] = -0.0;
#define TRY(w, f, shared)                                                                          \
    if (width == w && format == f && is_shared == shared)                                          \
    return add_all_terms((variant){w, f, shared}, j, (uint32_t)low, (uint32_t)(high - low))
    TRY(1, FO_FLOAT32, false);
    TRY(1, FO_FLOAT32, true);
    TRY(1, FO_FLOAT64, false);
    TRY(1, FO_FLOAT64, true);
    add_all_terms((variant){width, format, is_shared}, j, (uint32_t)low, (uint32_t)(high - low));
}

INLINE void store_sum(char *sums, fo_format format, ptrdiff_t i, double total)
{
    if (format == FO_FLOAT32)
        ((float *)sums)[i] = (float)total;
    else
        ((double *)sums)[i] = total;
}

void fo_sum_by_place(fo_rows *rows, const fo_terms *terms, double *totals)
{
    add_share(&(job){rows, *terms, totals, rows->count, .share_count = 1}, 0, rows->count);
    const fo_rows r = *rows;
    for (ptrdiff_t i = 0; i < r.count * r.width; i++)
        store_sum(r.sums, r.format, i, totals[i]);
}

INLINE bool has_terms(const double *total)
{
    uint64_t bits;
    memcpy(&bits, total, sizeof bits);
    return bits != (uint64_t)1 << 63;
}

static ptrdiff_t first_id(const job *j, ptrdiff_t share)
{
    return j->height * share / j->share_count;
}

static void sum_share(void *context, ptrdiff_t share, int thread_index)
{
    (void)thread_index;
    job *j = context;
    const ptrdiff_t low = first_id(j, share), high = first_id(j, share + 1), width = j->rows->width;
    add_share(j, low, high);
    if (j->share_count == 1)
        return;
    ptrdiff_t found = 0;
    for (ptrdiff_t id = low; id < high; id++)
        found += has_terms(j->totals + id * width);
    j->found[share + 1] = found;
}

/* Every row is stored, and the next overwrites it unless it has terms, so there is no branch. */
INLINE ptrdiff_t pack(const job *j, ptrdiff_t share, ptrdiff_t width, fo_format format)
{
    int64_t *const ids = j->rows->ids;
    char *const sums = j->rows->sums;
    const double *const totals = j->totals;
    const ptrdiff_t low = first_id(j, share);
    ptrdiff_t high = first_id(j, share + 1), k = j->found[share];
    while (high > low && !has_terms(totals + (high - 1) * width))
        high--; /* These would be stored in the next share's first place. */
    for (ptrdiff_t id = low; id < high; id++) {
        const bool kept = has_terms(totals + id * width);
        ids[k] = id;
        for (ptrdiff_t c = 0; c < width; c++)
            store_sum(sums, format, k * width + c, totals[id * width + c]);
        k += kept;
    }
    return k;
}

static void pack_share(void *context, ptrdiff_t share, int thread_index)
{
    (void)thread_index;
    const job *j = context;
    fo_rows *const rows = j->rows;
    const ptrdiff_t end = rows->width > 1              ? pack(j, share, rows->width, rows->format)
                          : rows->format == FO_FLOAT32 ? pack(j, share, 1, FO_FLOAT32)
                                                       : pack(j, share, 1, FO_FLOAT64);
    if (share == j->share_count - 1)
        rows->count = end;
}

void fo_sum_by_id(fo_rows *rows, const fo_terms *terms, double *totals, ptrdiff_t height,
                  const fo_threads *all)
{
    const fo_threads threads =
        fo_at_most(all, smaller(MOST_SHARES, height * rows->width / TOTALS_PER_THREAD));
    job j = {rows, *terms, totals, height, threads.count, {0}};
    fo_run_tasks(&threads, j.share_count, false, sum_share, &j);
    for (ptrdiff_t share = 1; share < j.share_count; share++)
        j.found[share] += j.found[share - 1];
    fo_run_tasks(&threads, j.share_count, false, pack_share, &j);
}
