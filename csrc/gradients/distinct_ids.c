#include <stdlib.h>
#include <string.h>

#include "gradients/distinct_ids.h"
#include "integers.h"

/* A bitmap of the table is quicker than hashing while it has at most this many words for an id. */
enum { WORDS_PER_ID = 2 };

static ptrdiff_t word_count(const fo_id_search *s) { return s->height / 64 + 1; }

/* Most buckets stay empty, since a collision costs a mispredicted branch. */
static int bucket_bits(const fo_id_search *s)
{
    int bits = 1;
    while (((ptrdiff_t)1 << bits) < (s->count < 16384 ? 8 : 3) * s->count)
        bits++;
    return bits;
}

fo_id_search fo_plan_id_search(const fo_tensor *tensor, bool ascending, bool visits_table)
{
    fo_id_search s = {tensor->gradient.row_ids, tensor->gradient.row_count, tensor->view.shape[0],
                      ascending ? FO_BY_SORTING : FO_BY_HASH};
    if (s.height <= UINT32_MAX && (visits_table || word_count(&s) <= WORDS_PER_ID * s.count))
        s.way = FO_BY_BITMAP;
    return s;
}

size_t fo_id_search_bytes(const fo_id_search *s)
{
    return s->way == FO_BY_BITMAP ? word_count(s) * (sizeof(uint64_t) + sizeof(uint32_t))
           : s->way == FO_BY_HASH ? sizeof(uint32_t) << bucket_bits(s)
                                  : s->count * sizeof(int64_t);
}

/* Each id is read once, so the value that is used is the one that was checked. */
static int64_t read_id(const fo_id_search *s, ptrdiff_t i)
{
    return *(const volatile int64_t *)&s->ids[i];
}

static bool by_bitmap(const fo_id_search *s, uint64_t *words, fo_rows *rows, uint32_t *places)
{
    if (!rows->kernels->narrow_ids(places, s->ids, s->count, s->height))
        return false;
    memset(words, 0, word_count(s) * sizeof *words);
    rows->count = rows->kernels->rank_ids(places, s->count, rows->ids, words,
                                          (uint32_t *)(words + word_count(s)), word_count(s));
    return true;
}

/* A bucket holds 1 + the place of its id. Two rounds of mixing spread ids of any spacing. */
static bool by_hash(fo_id_search s, uint32_t *buckets, fo_rows *rows, uint32_t *places)
{
    const int bits = bucket_bits(&s);
    const size_t mask = ((size_t)1 << bits) - 1;
    int64_t *const distinct = rows->ids;
    uint32_t found = 0;
    memset(buckets, 0, sizeof *buckets << bits);
    for (ptrdiff_t i = 0; i < s.count; i++) {
        const int64_t id = read_id(&s, i);
        if (id < 0 || id >= s.height)
            return false;
        const uint64_t mixed = (uint64_t)id * 0x9e3779b97f4a7c15u;
        size_t bucket = (mixed ^ mixed >> 32) * 0xbf58476d1ce4e5b9u >> (64 - bits);
        /* Repeats come at random, so a new id is told from a known one without a branch: it is
         * listed in advance, and an empty bucket leads to that entry. */
        distinct[found] = id;
        uint32_t place;
        while (distinct[place = (uint32_t)smaller(found, buckets[bucket] - 1)] != id)
            bucket = (bucket + 1) & mask;
        buckets[bucket] = place + 1;
        places[i] = place;
        found += place == found;
    }
    rows->count = found;
    return true;
}

static int compare_ids(const void *a, const void *b)
{
    const int64_t first = *(const int64_t *)a, second = *(const int64_t *)b;
    return (first > second) - (first < second);
}

static bool by_sorting(const fo_id_search *s, int64_t *given, fo_rows *rows, uint32_t *places)
{
    for (ptrdiff_t i = 0; i < s->count; i++)
        if ((given[i] = rows->ids[i] = read_id(s, i)) < 0 || given[i] >= s->height)
            return false;
    qsort(rows->ids, s->count, sizeof *rows->ids, compare_ids);
    for (ptrdiff_t i = 0; i < s->count; i++)
        if (!i || rows->ids[i] != rows->ids[rows->count - 1])
            rows->ids[rows->count++] = rows->ids[i];
    for (ptrdiff_t i = 0; i < s->count; i++)
        places[i] = (uint32_t)fo_first_row_from(rows, given[i]);
    return true;
}

bool fo_find_distinct_ids(const fo_id_search *s, char *memory, fo_rows *rows, uint32_t *places)
{
    return s->way == FO_BY_BITMAP ? by_bitmap(s, (uint64_t *)memory, rows, places)
           : s->way == FO_BY_HASH ? by_hash(*s, (uint32_t *)memory, rows, places)
                                  : by_sorting(s, (int64_t *)memory, rows, places);
}
