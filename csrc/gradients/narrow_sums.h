/* Sums rows so narrow that adding each term where it belongs is quicker than sorting the terms. */
#ifndef FO_NARROW_SUMS_H
#define FO_NARROW_SUMS_H

#include <string.h>

#include "gradients/merge_rows.h"

enum { FO_NARROW_WIDTH = 4 };

/* The terms of a sparse gradient, in the order in which they were given. */
typedef struct {
    ptrdiff_t count;
    const uint32_t *places; /* where each is added */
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

/* The places are merged rows. `totals` is scratch for their elements. */
void fo_sum_by_place(fo_rows *rows, const fo_terms *terms, double *totals);

/* The places are ids, and `totals` is scratch for a table of `height` rows. It needs no search for
 * the distinct ids, which it fills in too, in ascending order. */
void fo_sum_by_id(fo_rows *rows, const fo_terms *terms, double *totals, ptrdiff_t height,
                  const fo_threads *threads);

#endif
