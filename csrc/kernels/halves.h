/* Vectors of 16-bit lanes. One holds a half of each float32 in a pair of vectors, so work on
 * bfloat16 takes half the instructions here that it takes in 32-bit lanes. */
#ifndef FO_HALVES_H
#define FO_HALVES_H

#include "kernels/simd.h"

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

/* The two halves of the 32-bit product, joined by exclusive or. */
FO_INLINE pair_u16 folded_product(pair_u16 x, uint16_t factor)
{
#ifdef X86_INT
    return x * factor ^ X86_INT(mulhi_epu16, x, pair_splat(factor));
#elif LANES == 4
    const halves product = split_pair((vec_u32)vmull_n_u16(vget_low_u16((uint16x8_t)x), factor),
                                      (vec_u32)vmull_high_n_u16((uint16x8_t)x, factor));
    return product.low ^ product.high;
#else
    const PAIR_OF(uint32_t) product = __builtin_convertvector(x, PAIR_OF(uint32_t)) * factor;
    return __builtin_convertvector(product ^ product >> 16, pair_u16);
#endif
}

/* The high halves of floats, plus one where the low half is over the threshold. From the largest
 * bfloat16 on nothing is added, since a carry would make an infinity or spoil a NaN. */
FO_INLINE pair_u16 round_to_high_halves(halves x, pair_u16 threshold)
{
    const pair_u16 size = x.high & 0x7fff, largest = pair_splat(0x7f7f);
#if LANES == 16
    const __mmask32 room = _mm512_cmplt_epu16_mask((__m512i)size, (__m512i)largest);
    const __mmask32 up = _mm512_mask_cmpgt_epu16_mask(room, (__m512i)x.low, (__m512i)threshold);
    return (pair_u16)_mm512_mask_sub_epi16((__m512i)x.high, up, (__m512i)x.high,
                                           _mm512_set1_epi16(-1));
#elif defined(X86_INT)
    const pair_u16 down = (pair_u16)(X86_INT(subs_epu16, x.low, threshold) == 0);
    return x.high - (~down & X86_INT(cmpgt_epi16, largest, size));
#else
    return x.high - (pair_u16)((x.low > threshold) & (size < largest));
#endif
}

#endif
