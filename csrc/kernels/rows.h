/* The kernels of sparse gradients. */
#ifndef FO_ROWS_KERNELS_H
#define FO_ROWS_KERNELS_H

#include <string.h>

#include "fastoptim.h"

/* The summing kernel prefetches this many terms ahead, so `sources` has as many spare zeros. */
enum { FO_TERMS_AHEAD = 16 };

/* In a table of totals, -0 marks an element without terms. These are its bits. */
#define FO_NO_TERMS INT64_MIN

static inline bool fo_has_terms(double total)
{
    int64_t bits;
    memcpy(&bits, &total, sizeof bits);
    return bits != FO_NO_TERMS;
}

/* For each merged row, the rows of `values` that it is the sum of. */
typedef struct {
    const uint32_t *starts;  /* row k has the terms from starts[k] up to starts[k + 1] */
    const uint32_t *sources; /* each term's row in `values` */
    const double *weights;   /* each term's factor; NULL if all are 1 */
    const char *values;
    fo_format format;
    ptrdiff_t width;
    bool prefetches; /* whether the values are too many to be in the cache */
} fo_term_lists;

/* Some consecutive columns of some consecutive merged rows. */
typedef struct {
    ptrdiff_t row, rows, column, columns;
} fo_row_block;

/* Pieces of `bytes` each, one for each id. In the table a piece starts at id * table_step, and in
 * the buffer the pieces are `buffer_step` apart. */
typedef struct {
    char *table, *buffer;
    const int64_t *ids;
    ptrdiff_t count, bytes, table_step, buffer_step;
} fo_row_copy;

typedef struct fo_row_kernels {
    /* Copies the ids, and returns whether all are below `height`, which is at most 2^32. */
    bool (*narrow_ids)(uint32_t *narrow, const int64_t *ids, ptrdiff_t count, ptrdiff_t height);
    /* Lists the positions of the places from `low` up to `low + span`, and returns their number.
     * `count` is under 2^16, and `found` has room for 16 more. */
    ptrdiff_t (*find_in_range)(uint16_t *found, const uint32_t *places, ptrdiff_t count,
                               uint32_t low, uint32_t span);
    /* Replaces each of `places`, an id, by its rank among the distinct ids, and lists those in
     * order. Returns their number. `words` is a zeroed bitmap, and `ranks` scratch for each word.
     */
    ptrdiff_t (*rank_ids)(uint32_t *places, ptrdiff_t count, int64_t *distinct, uint64_t *words,
                          uint32_t *ranks, ptrdiff_t word_count);
    /* Sums each row's terms in double, in order, and stores the block as float32 or float64. */
    void (*sum_terms)(const fo_term_lists *lists, fo_row_block block, char *out, fo_format format);
    /* An e with |x| < 2^e for every element. It is over FO_ANY_FINITE if one is not finite. */
    int (*exponent_above)(const char *x, fo_format format, ptrdiff_t length);
    void (*gather)(const fo_row_copy *copy);
    void (*scatter)(const fo_row_copy *copy);
    void (*clear_totals)(double *totals, ptrdiff_t length);
    void (*round_totals)(float *out, const double *totals, ptrdiff_t length);
    /* Copies the elements, of 4 or 8 bytes, whose totals are not FO_NO_TERMS. It never writes the
     * others, which another process may be updating. NULL without masked stores. */
    void (*store_with_terms)(char *to, const char *from, const double *totals, ptrdiff_t length,
                             int size);
} fo_row_kernels;

#endif
