/* Sums rows by adding each term to a table of totals. That is quicker than sorting the terms if the
 * rows are narrow, or so few that their totals stay in the cache. */
#ifndef FO_NARROW_SUMS_H
#define FO_NARROW_SUMS_H

#include <string.h>

#include "gradients/merge_rows.h"

/* The terms of a sparse gradient, in the order in which they were given. */
typedef struct {
    ptrdiff_t count;
    const uint32_t *places; /* each one's merged row; NULL if those are not known yet */
    const int64_t *ids;     /* the caller's, which are not checked yet */
    const fo_array *values;
    const fo_bags *bags;
} fo_terms;

/* Where a bag's terms end. The caller's offsets may change meanwhile, so they are not trusted. */
static inline ptrdiff_t fo_bag_end(const fo_terms *terms, ptrdiff_t bag)
{
    const int64_t end = *(const volatile int64_t *)&terms->bags->offsets[bag + 1];
    return end < terms->count && bag + 1 < terms->bags->count ? end : terms->count;
}

static inline double fo_float_at(const char *data, fo_format format, ptrdiff_t i)
{
    float single;
    double wide;
    if (format == FO_FLOAT32)
        return memcpy(&single, data + 4 * i, 4), single;
    return memcpy(&wide, data + 8 * i, 8), wide;
}

/* Fills in the rows' `sums`. `totals` is scratch for as many elements. */
void fo_sum_by_place(fo_rows *rows, const fo_terms *terms, double *totals,
                     const fo_threads *threads);

/* Needs no places, since `totals` and the rows' `sums` each have room for a table of `height` rows.
 * It lists the distinct ids too, in ascending order, in the memory of the totals. If those are the
 * rows' own `totals`, it only fills them in. Returns false if an id is out of range. */
bool fo_sum_by_id(fo_rows *rows, const fo_terms *terms, double *totals, ptrdiff_t height,
                  const fo_threads *threads);

#endif
