/* Finds the distinct ids of a sparse gradient, in time and memory that follow their number. */
#ifndef FO_DISTINCT_IDS_H
#define FO_DISTINCT_IDS_H

#include "gradients/merge_rows.h"

typedef struct {
    const int64_t *ids; /* the caller's, which another thread may change meanwhile */
    ptrdiff_t count, height;
    enum { FO_BY_BITMAP, FO_BY_HASH, FO_BY_SORTING } way; /* Only hashing leaves them unordered. */
} fo_id_search;

/* `visits_table` says that the step costs the table's size anyway. */
fo_id_search fo_plan_id_search(const fo_tensor *tensor, bool ascending, bool visits_table);
size_t fo_id_search_bytes(const fo_id_search *search);

/* Fills in the rows' `ids`, which has room for one more than were given, and their `count`.
 * places[i] becomes the merged row of the i-th id. Returns false if an id is out of range. */
bool fo_find_distinct_ids(const fo_id_search *search, char *memory, fo_rows *rows,
                          uint32_t *places);

#endif
