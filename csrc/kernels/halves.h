/* Vectors of 16-bit lanes. One such vector holds the high, or the low, halves of two vectors of
 * float32, so work on bfloat16 takes half the instructions here that it takes in 32-bit lanes. */
#ifndef FO_HALVES_H
#define FO_HALVES_H

#include "simd.h"

#define PAIR_OF(type) type __attribute__((vector_size(2 * LANES * sizeof(type))))

typedef PAIR_OF(uint16_t) pair_u16;
typedef PAIR_OF(int16_t) pair_i16;

/* X86_INT(operation, a, b) is the intrinsic of that name for a pair_u16's width. */
#if LANES == 16
#define X86_INT(operation, a, b) ((pair_u16)_mm512_##operation((__m512i)(a), (__m512i)(b)))
#elif LANES == 8
#define X86_INT(operation, a, b) ((pair_u16)_mm256_##operation((__m256i)(a), (__m256i)(b)))
#elif LANES == 4 && defined(X86)
#define X86_INT(operation, a, b) ((pair_u16)_mm_##operation((__m128i)(a), (__m128i)(b)))
#endif

FO_INLINE pair_u16 pair_splat(uint16_t x) { return x + (pair_u16){0}; }

FO_INLINE pair_u16 pair_lane_numbers(void)
{
    static const uint16_t numbers[] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10,
                                       11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21,
                                       22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
    pair_u16 lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    return lanes;
}

typedef struct {
    pair_u16 low, high;
} halves;

/* The lanes come in the order that is quickest to reach. `in_element_order` sorts them. */
FO_INLINE halves split_pair(vec_u32 a, vec_u32 b)
{
#if LANES == 16
    const __m512i even = (__m512i)(2 * pair_lane_numbers()), odd = (__m512i)((pair_u16)even + 1);
    return (halves){(pair_u16)_mm512_permutex2var_epi16((__m512i)a, even, (__m512i)b),
                    (pair_u16)_mm512_permutex2var_epi16((__m512i)a, odd, (__m512i)b)};
#elif LANES == 8
    const int64_t even = 0x0d0c090805040100, odd = 0x0f0e0b0a07060302;
    const __m256i order = _mm256_setr_epi64x(even, odd, even, odd);
    const pair_u16 x = X86_INT(shuffle_epi8, a, order), y = X86_INT(shuffle_epi8, b, order);
    return (halves){X86_INT(unpacklo_epi64, x, y), X86_INT(unpackhi_epi64, x, y)};
#elif defined(X86_INT)
    typedef LANES_OF(int32_t) vec_i32;
    return (halves){X86_INT(packs_epi32, (vec_i32)(a << 16) >> 16, (vec_i32)(b << 16) >> 16),
                    X86_INT(packs_epi32, (vec_i32)a >> 16, (vec_i32)b >> 16)};
#elif LANES == 4
    return (halves){(pair_u16)vuzp1q_u16((uint16x8_t)a, (uint16x8_t)b),
                    (pair_u16)vuzp2q_u16((uint16x8_t)a, (uint16x8_t)b)};
#else
    const pair_u16 x = (pair_u16)a, y = (pair_u16)b;
    return (halves){{x[0], x[2], y[0], y[2]}, {x[1], x[3], y[1], y[3]}};
#endif
}

FO_INLINE pair_u16 in_element_order(pair_u16 x)
{
#if LANES == 8
    return (pair_u16)_mm256_permute4x64_epi64((__m256i)x, _MM_SHUFFLE(3, 1, 2, 0));
#else
    return x;
#endif
}

/* The high half of the 32-bit product. */
FO_INLINE pair_u16 high_product(pair_u16 x, uint16_t factor)
{
#ifdef X86_INT
    return X86_INT(mulhi_epu16, x, pair_splat(factor));
#elif LANES == 4
    return split_pair((vec_u32)vmull_n_u16(vget_low_u16((uint16x8_t)x), factor),
                      (vec_u32)vmull_high_n_u16((uint16x8_t)x, factor))
        .high;
#else
    const PAIR_OF(uint32_t) product = __builtin_convertvector(x, PAIR_OF(uint32_t)) * factor;
    return __builtin_convertvector(product >> 16, pair_u16);
#endif
}

/* Each bit of the result depends on bits above and below it. */
FO_INLINE pair_u16 folded_product(pair_u16 x, uint16_t factor)
{
    return x * factor ^ high_product(x, factor);
}

/* Rounds floats to bfloat16: the high half, plus one where the low half is over the threshold.
 * Nothing is added to the largest bfloat16, an infinity or a NaN, since the carry would change it
 * into another of those. */
FO_INLINE pair_u16 round_to_high_halves(halves x, pair_u16 threshold)
{
    const pair_u16 size = x.high & 0x7fff, largest = pair_splat(0x7f7f);
#if LANES == 16
    const __mmask32 room = _mm512_cmplt_epu16_mask((__m512i)size, (__m512i)largest);
    const __mmask32 up = _mm512_mask_cmpgt_epu16_mask(room, (__m512i)x.low, (__m512i)threshold);
    return (pair_u16)_mm512_mask_sub_epi16((__m512i)x.high, up, (__m512i)x.high,
                                           _mm512_set1_epi16(-1));
#elif LANES == 8
    const pair_u16 room = X86_INT(subs_epu16, largest, size);
    const pair_u16 excess = X86_INT(subs_epu16, x.low, threshold);
    return x.high + X86_INT(min_epu16, X86_INT(min_epu16, room, pair_splat(1)), excess);
#else
    return x.high - (pair_u16)((x.low > threshold) & (size < largest));
#endif
}

/* The rest is for int8 state, which is converted in full-width float32 vectors only. */
#if FO_BITS == 32

typedef uint8_t quad_u8 __attribute__((vector_size(VECTOR_BYTES)));

#ifdef X86
FO_INLINE pair_u16 min_i16(pair_u16 a, pair_u16 b) { return X86_INT(min_epi16, a, b); }
FO_INLINE pair_u16 max_i16(pair_u16 a, pair_u16 b) { return X86_INT(max_epi16, a, b); }
FO_INLINE pair_u16 subtract_to_zero(pair_u16 a, pair_u16 b) { return X86_INT(subs_epu16, a, b); }

/* As with split_pair, the lanes are sorted later: by `bytes_in_element_order`. */
FO_INLINE quad_u8 saturated_u8(pair_u16 a, pair_u16 b)
{
    return (quad_u8)X86_INT(packus_epi16, a, b);
}
FO_INLINE quad_u8 saturated_i8(pair_u16 a, pair_u16 b)
{
    return (quad_u8)X86_INT(packs_epi16, a, b);
}
#else
FO_INLINE pair_u16 min_i16(pair_u16 a, pair_u16 b)
{
    return (pair_u16)vminq_s16((int16x8_t)a, (int16x8_t)b);
}
FO_INLINE pair_u16 max_i16(pair_u16 a, pair_u16 b)
{
    return (pair_u16)vmaxq_s16((int16x8_t)a, (int16x8_t)b);
}
FO_INLINE pair_u16 subtract_to_zero(pair_u16 a, pair_u16 b)
{
    return (pair_u16)vqsubq_u16((uint16x8_t)a, (uint16x8_t)b);
}

FO_INLINE quad_u8 saturated_u8(pair_u16 a, pair_u16 b)
{
    return (quad_u8)vqmovun_high_s16(vqmovun_s16((int16x8_t)a), (int16x8_t)b);
}

FO_INLINE quad_u8 saturated_i8(pair_u16 a, pair_u16 b)
{
    return (quad_u8)vqmovn_high_s16(vqmovn_s16((int16x8_t)a), (int16x8_t)b);
}
#endif

FO_INLINE quad_u8 bytes_in_element_order(quad_u8 x)
{
#if LANES == 16
    return (quad_u8)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), (__m512i)x);
#else
    return (quad_u8)in_element_order((pair_u16)x);
#endif
}

FO_INLINE pair_u16 sign_extended(const char *bytes)
{
#if LANES == 16
    return (pair_u16)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)bytes));
#elif LANES == 8
    return (pair_u16)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)bytes));
#elif defined(X86)
    const __m128i x = _mm_loadl_epi64((const void *)bytes);
    return (pair_u16)((pair_i16)X86_INT(unpacklo_epi8, x, x) >> 8);
#else
    return (pair_u16)vmovl_s8(vld1_s8((const int8_t *)bytes));
#endif
}

FO_INLINE pair_u16 add_where_nonzero(pair_u16 x, pair_u16 addend, pair_u16 condition)
{
#if LANES == 16
    const __mmask32 nonzero = _mm512_test_epi16_mask((__m512i)condition, (__m512i)condition);
    return (pair_u16)_mm512_mask_add_epi16((__m512i)x, nonzero, (__m512i)x, (__m512i)addend);
#else
    return x + (addend & ~(pair_u16)(condition == 0));
#endif
}

FO_INLINE bool any_negative(pair_u16 x)
{
#if LANES == 16
    return _mm512_movepi16_mask((__m512i)x);
#elif LANES == 8
    return _mm256_movemask_epi8((__m256i)x) & 0xaaaaaaaa;
#elif defined(X86)
    return _mm_movemask_epi8((__m128i)x) & 0xaaaa;
#else
    return vminvq_s16((int16x8_t)x) < 0;
#endif
}

/* The least lane, as a signed number. */
FO_INLINE int lowest_i16(pair_u16 x)
{
#if LANES >= 8
#if LANES == 16
    const __m256i half = _mm256_min_epi16(_mm512_castsi512_si256((__m512i)x),
                                          _mm512_extracti64x4_epi64((__m512i)x, 1));
#else
    const __m256i half = (__m256i)x;
#endif
    const __m128i least =
        _mm_min_epi16(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    const __m128i as_unsigned = _mm_xor_si128(least, _mm_set1_epi16(INT16_MIN));
    return (_mm_cvtsi128_si32(_mm_minpos_epu16(as_unsigned)) & 0xffff) + INT16_MIN;
#elif defined(X86)
    x = min_i16(x, (pair_u16)_mm_srli_si128((__m128i)x, 8));
    x = min_i16(x, (pair_u16)_mm_srli_si128((__m128i)x, 4));
    return (int16_t)min_i16(x, (pair_u16)_mm_srli_si128((__m128i)x, 2))[0];
#else
    return vminvq_s16((int16x8_t)x);
#endif
}

#endif
#endif
