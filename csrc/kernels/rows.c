/* The kernels of sparse gradients, compiled once per instruction set. */
#include "kernels/rows.h"
#include "integers.h"
#include "kernels/kernels.h"
#include "kernels/storage.h"

static bool narrow_ids(uint32_t *restrict narrow, const int64_t *restrict ids, ptrdiff_t count,
                       ptrdiff_t height)
{
    uint64_t signs = 0;
    for (ptrdiff_t i = 0; i < count; i++) {
        const uint64_t id = ids[i];
        narrow[i] = (uint32_t)id;
        signs |= id | ((uint64_t)height - 1 - id);
    }
    return !(signs >> 63);
}

static ptrdiff_t find_in_range(uint16_t *restrict found, const uint32_t *restrict places,
                               ptrdiff_t count, uint32_t low, uint32_t span)
{
    ptrdiff_t i = 0, total = 0;
#if VECTOR_BYTES == 64
    typedef uint32_t positions __attribute__((vector_size(64)));
    for (positions at = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}; i + 16 <= count;
         i += 16, at += 16) {
        const __mmask16 in_range = _mm512_cmplt_epu32_mask(
            _mm512_sub_epi32(_mm512_loadu_si512(places + i), _mm512_set1_epi32(low)),
            _mm512_set1_epi32(span));
        const __m512i kept = _mm512_maskz_compress_epi32(in_range, (__m512i)at);
        _mm256_storeu_si256((__m256i *)(found + total), _mm512_cvtepi32_epi16(kept));
        total += __builtin_popcount(in_range);
    }
#endif
#pragma GCC unroll 4
    for (; i < count; i++) {
        found[total] = (uint16_t)i;
        total += places[i] - low < span;
    }
    return total;
}

/* No branch here depends on the ids, so their order and skew cost nothing. */
static ptrdiff_t rank_ids(uint32_t *restrict places, ptrdiff_t count, int64_t *restrict distinct,
                          uint64_t *restrict words, uint32_t *restrict ranks, ptrdiff_t word_count)
{
    for (ptrdiff_t i = 0; i < count; i++)
        words[places[i] / 64] |= (uint64_t)1 << places[i] % 64;
    uint32_t total = 0;
    for (ptrdiff_t w = 0; w < word_count; w++) {
        ranks[w] = total;
        total += __builtin_popcountll(words[w]);
    }
    for (ptrdiff_t i = 0; i < count; i++) {
        const uint32_t id = places[i];
        const uint64_t before = words[id / 64] & (((uint64_t)1 << id % 64) - 1);
        distinct[places[i] = ranks[id / 64] + __builtin_popcountll(before)] = id;
    }
    return total;
}

/* Copies in whole vectors, of which the last may overlap the one before. */
FO_INLINE void copy_bytes(char *to, const char *from, ptrdiff_t bytes)
{
#define COPY_IN_PIECES(size)                                                                       \
    if (bytes >= size) {                                                                           \
        for (ptrdiff_t at = 0; at < bytes - size; at += size)                                      \
            memcpy(to + at, from + at, size);                                                      \
        memcpy(to + bytes - size, from + bytes - size, size);                                      \
        return;                                                                                    \
    }
    COPY_IN_PIECES(VECTOR_BYTES)
    COPY_IN_PIECES(16)
    COPY_IN_PIECES(4)
    COPY_IN_PIECES(2)
}

FO_INLINE void copy_rows(fo_row_copy c, ptrdiff_t bytes, bool to_table)
{
    for (ptrdiff_t k = 0; k < c.count; k++) {
        char *const row = c.table + c.ids[k] * c.table_step, *const piece =
                                                                 c.buffer + k * c.buffer_step;
        copy_bytes(to_table ? row : piece, to_table ? piece : row, bytes);
    }
}

/* A constant size makes each copy of a narrow row one instruction. */
FO_INLINE void copy_rows_of_any_size(fo_row_copy c, bool to_table)
{
    if (c.bytes == 4)
        copy_rows(c, 4, to_table);
    else if (c.bytes == 8)
        copy_rows(c, 8, to_table);
    else if (c.bytes == 16)
        copy_rows(c, 16, to_table);
    else if (c.bytes == 32)
        copy_rows(c, 32, to_table);
    else
        copy_rows(c, c.bytes, to_table);
}

static void gather(const fo_row_copy *copy) { copy_rows_of_any_size(*copy, false); }
static void scatter(const fo_row_copy *copy) { copy_rows_of_any_size(*copy, true); }

static void clear_totals(double *totals, ptrdiff_t length)
{
    for (ptrdiff_t i = 0; i < length; i++)
        totals[i] = -0.0;
}

static void round_totals(float *restrict out, const double *restrict totals, ptrdiff_t length)
{
    for (ptrdiff_t i = 0; i < length; i++)
        out[i] = (float)totals[i];
}

#if VECTOR_BYTES > 16
FO_INLINE void store_vector_with_terms(void *to, const void *from, vec totals, int size)
{
#if VECTOR_BYTES == 64
    const __mmask8 mask = _mm512_cmpneq_epi64_mask((__m512i)totals, _mm512_set1_epi64(FO_NO_TERMS));
    if (size == 4)
        _mm256_mask_storeu_ps(to, mask, _mm256_loadu_ps(from));
    else
        _mm512_mask_storeu_pd(to, mask, _mm512_loadu_pd(from));
#else
    const vec_mask mask = (vec_mask)totals != FO_NO_TERMS;
    if (size == 4)
        _mm_maskstore_ps(to, (__m128i) __builtin_convertvector(mask, LANES_OF(int32_t)),
                         _mm_loadu_ps(from));
    else
        _mm256_maskstore_pd(to, (__m256i)mask, _mm256_loadu_pd(from));
#endif
}

static void store_with_terms(char *to, const char *from, const double *totals, ptrdiff_t length,
                             int size)
{
    ptrdiff_t i = 0;
    for (; i + LANES <= length; i += LANES)
        store_vector_with_terms(to + i * size, from + i * size,
                                vec_load((const char *)totals, i, FO_FLOAT64), size);
    for (; i < length; i++)
        if (fo_has_terms(totals[i]))
            memcpy(to + i * size, from + i * size, size);
}
#else
#define store_with_terms NULL
#endif

/* What a copy of the summing loop is compiled for. */
typedef struct {
    fo_format from, to;
    bool weighted;
} variant;

enum { MOST_VECTORS = 8, MOST_FETCHED_BYTES = 512 };
#define EACH_VECTOR(i) _Pragma("GCC unroll 8") for (int i = 0; i < vectors; i++)

FO_INLINE int size_of(fo_format format)
{
    return format == FO_FLOAT64 ? 8 : format == FO_FLOAT32 ? 4 : 2;
}

FO_INLINE const char *term_row(variant v, const fo_term_lists *l, ptrdiff_t term)
{
    return l->values + l->sources[term] * l->width * size_of(v.from);
}

FO_INLINE void fetch_later_term(variant v, const fo_term_lists *l, ptrdiff_t term, ptrdiff_t bytes)
{
    if (!bytes)
        return;
    const char *const row = term_row(v, l, term + FO_TERMS_AHEAD);
    for (ptrdiff_t at = 0; at < bytes; at += CACHE_LINE)
        prefetch(row, at);
    prefetch(row, bytes - 1);
}

FO_INLINE void store_sum(variant v, char *out, ptrdiff_t at, vec sum)
{
    const vec_f32 narrow = __builtin_convertvector(sum, vec_f32);
    if (v.to == FO_FLOAT32)
        memcpy(out + 4 * at, &narrow, sizeof narrow);
    else
        memcpy(out + 8 * at, &sum, sizeof sum);
}

/* Sums `vectors` vectors of one row, from column `at`, in registers. */
FO_INLINE void sum_vectors(variant v, const fo_term_lists *l, ptrdiff_t begin, ptrdiff_t end,
                           ptrdiff_t at, int vectors, ptrdiff_t fetched, char *out)
{
    vec sums[MOST_VECTORS] = {0};
    for (ptrdiff_t term = begin; term < end; term++) {
        fetch_later_term(v, l, term, at ? 0 : fetched);
        const char *const row = term_row(v, l, term);
        EACH_VECTOR (i) {
            const vec x = vec_load(row, at + i * LANES, v.from);
            sums[i] += v.weighted ? x * l->weights[term] : x;
        }
    }
    EACH_VECTOR (i)
        store_sum(v, out, at + i * LANES, sums[i]);
}

FO_INLINE void sum_short_row(variant v, const fo_term_lists *l, ptrdiff_t begin, ptrdiff_t end,
                             ptrdiff_t columns, ptrdiff_t fetched, char *out)
{
    vec sum = {0};
    vec_tail tail;
    for (ptrdiff_t term = begin; term < end; term++) {
        fetch_later_term(v, l, term, fetched);
        tail_read(&tail, term_row(v, l, term), columns * size_of(v.from));
        const vec x = vec_load(tail.bytes, 0, v.from);
        sum += v.weighted ? x * l->weights[term] : x;
    }
    store_sum(v, tail.bytes, 0, sum);
    tail_write(&tail, out, columns * size_of(v.to));
}

FO_INLINE void sum_rows(variant v, fo_term_lists l, fo_row_block b, char *out)
{
    const ptrdiff_t bytes = b.columns * size_of(v.from);
    const ptrdiff_t fetched = l.prefetches ? smaller(bytes, MOST_FETCHED_BYTES) : 0;
    l.values += b.column * size_of(v.from);
    for (ptrdiff_t k = b.row; k < b.row + b.rows; k++, out += b.columns * size_of(v.to)) {
        const ptrdiff_t begin = l.starts[k], end = l.starts[k + 1];
        /* For a short row the copy would save less than this branch costs when it is mispredicted.
         */
        if (!v.weighted && v.from == v.to && b.columns > 2 * LANES && end - begin == 1) {
            fetch_later_term(v, &l, begin, fetched);
            copy_bytes(out, term_row(v, &l, begin), bytes);
            continue;
        }
        if (b.columns < LANES) {
            sum_short_row(v, &l, begin, end, b.columns, fetched, out);
            continue;
        }
        ptrdiff_t at = 0;
        for (; at + MOST_VECTORS * LANES <= b.columns; at += MOST_VECTORS * LANES)
            sum_vectors(v, &l, begin, end, at, MOST_VECTORS, fetched, out);
        for (; at + 2 * LANES <= b.columns; at += 2 * LANES)
            sum_vectors(v, &l, begin, end, at, 2, fetched, out);
        for (; at < b.columns; at += LANES) /* The last vector may overlap the one before. */
            sum_vectors(v, &l, begin, end, smaller(at, b.columns - LANES), 1, fetched, out);
    }
}

static void sum_terms(const fo_term_lists *l, fo_row_block block, char *out, fo_format format)
{
#define TRY(both, is_weighted)                                                                     \
    if (l->format == both && format == both && !!l->weights == is_weighted)                        \
    return sum_rows((variant){both, both, is_weighted}, *l, block, out)
    TRY(FO_FLOAT32, false);
    TRY(FO_FLOAT32, true);
    TRY(FO_FLOAT64, false);
    sum_rows((variant){l->format, format, l->weights}, *l, block, out);
}

/* In every format the exponent lies in an element's highest 16 bits, so one loop serves all. */
static int exponent_above(const char *x, fo_format format, ptrdiff_t length)
{
    typedef int16_t halves __attribute__((vector_size(VECTOR_BYTES)));
    const fo_format_info *f = &fo_formats[format];
    const int infinite = (1 << f->exponent_bits) - 1, shift = 15 - f->exponent_bits;
    const int per_element = f->size / 2;
    const ptrdiff_t bytes = length * f->size;
    halves found[4] = {0}, bits; /* Each waits for its last comparison, so four take turns. */
#define KEEP_LARGER(largest, from)                                                                 \
    memcpy(&bits, from, sizeof bits);                                                              \
    bits &= 0x7fff;                                                                                \
    largest ^= (largest ^ bits) & (bits > largest)
    ptrdiff_t at = 0;
    while (at + 4 * VECTOR_BYTES <= bytes)
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++, at += VECTOR_BYTES) {
            prefetch(x, at + STREAM_AHEAD);
            KEEP_LARGER(found[k], x + at);
        }
    for (; at + VECTOR_BYTES <= bytes; at += VECTOR_BYTES) {
        KEEP_LARGER(found[0], x + at);
    }
    vec_tail tail;
    tail_read(&tail, x + at, bytes - at);
    KEEP_LARGER(found[1], tail.bytes);
    halves largest = found[0];
#pragma GCC unroll 3
    for (int k = 1; k < 4; k++) {
        KEEP_LARGER(largest, &found[k]);
    }

    int field = 0;
    for (int lane = per_element - 1; lane < VECTOR_BYTES / 2; lane += per_element)
        field = (int)larger(field, largest[lane] >> shift);
    return field == infinite ? FO_ANY_FINITE + 1 : field - infinite / 2 + 1;
}

const fo_row_kernels FO_FOR_ISA(fo_row_kernels) = {
    narrow_ids, find_in_range, rank_ids,     sum_terms,    exponent_above,
    gather,     scatter,       clear_totals, round_totals, store_with_terms};
