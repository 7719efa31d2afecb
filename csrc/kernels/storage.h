/* Loading and storing a `vec` in each format, with stochastic rounding to bfloat16. */
#ifndef FO_STORAGE_H
#define FO_STORAGE_H

#include "fastoptim.h"
#include "kernels/halves.h"

FO_INLINE vec vec_load(const char *data, ptrdiff_t at, fo_format format)
{
    if (format == FO_FLOAT32) {
        vec_f32 x;
        memcpy(&x, data + 4 * at, sizeof x);
        return vec_from_f32(x);
    }
    if (format == FO_FLOAT64) {
        vec_f64 x;
        memcpy(&x, data + 8 * at, sizeof x);
        return __builtin_convertvector(x, vec);
    }
    vec_u16 x;
    memcpy(&x, data + 2 * at, sizeof x);
    return vec_from_f32(format == FO_BFLOAT16 ? (vec_f32)as_high_halves(x) : f32_from_f16(x));
}

FO_INLINE vec_u32 float32_bits(vec x) { return (vec_u32) __builtin_convertvector(x, vec_f32); }

/* A counter-based generator: it hashes each element's position under its tensor's key. */
typedef struct {
    vec_u32 counter;
    uint32_t advance;
} rng;

FO_INLINE rng rng_start(uint64_t key, uint32_t position, uint32_t position_step)
{
    static const uint32_t lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const uint32_t golden = 0x9e3779b9;
    vec_u32 lane;
    memcpy(&lane, lane_numbers, sizeof lane);
    return (rng){.counter = lane * (position_step * golden) + (position * golden + (uint32_t)key),
                 .advance = LANES * position_step * golden};
}

/* The weight and the gradient are added to the counter, so that the draws still vary if a key is
 * used again. */
FO_INLINE vec_u32 rng_next(rng *r, vec p, vec g)
{
    const vec_u32 x = r->counter + float32_bits(p) + float32_bits(g);
    r->counter += r->advance;
    return x;
}

/* Sixteen random bits for each element of a pair of vectors. The counters start from a random key,
 * so this cheap hash is enough to make them uniform. */
FO_INLINE pair_u16 hash_pair(vec_u32 first, vec_u32 second)
{
    const halves x = split_pair(first, second);
    return folded_product(x.low ^ x.high, 0xa3b5) ^ x.low;
}

/* One hash gives the random bits of all operands. The multipliers are powers of one number, chosen
 * so that the draws of any two operands are spread evenly. */
FO_INLINE pair_u16 random_bits(pair_u16 hash, int operand)
{
    static const uint16_t multipliers[] = {0xbb67, 0xa371, 0x4d77, 0x17e1};
    _Static_assert(sizeof multipliers / sizeof *multipliers == 1 + FO_MAX_ELEMENT_SLOTS,
                   "the weight and each slot need a multiplier");
    return hash * multipliers[operand - FO_WEIGHT];
}

/* The bits of x as a float32. A finite double is clamped so that it stays finite. */
FO_INLINE vec_u32 clamped_float32_bits(vec x)
{
#if FO_BITS == 64
    x = vec_select(vec_is_finite(x), vec_min(vec_splat(FLT_MAX), vec_max(vec_splat(-FLT_MAX), x)),
                   x);
#endif
    return float32_bits(x);
}

/* A value rounds up if the bits that are cut off exceed the random ones. */
FO_INLINE void store_bfloat16_pair(char *data, ptrdiff_t at, vec first, vec second, pair_u16 random)
{
    const halves x = split_pair(clamped_float32_bits(first), clamped_float32_bits(second));
    const pair_u16 narrow = in_element_order(round_to_high_halves(x, random));
    memcpy(data + 2 * at, &narrow, sizeof narrow);
}

FO_INLINE vec store_real(char *data, ptrdiff_t at, vec x)
{
    memcpy(data + sizeof(real) * at, &x, sizeof x);
    return x;
}

FO_INLINE void vec_store_nearest(char *data, ptrdiff_t at, fo_format format, vec x)
{
    if (format == FO_BFLOAT16) {
        const halves h = split_pair(clamped_float32_bits(x), (vec_u32){0});
        const pair_u16 narrow = in_element_order(round_to_high_halves(h, 0x8000 - (h.high & 1)));
        memcpy(data + 2 * at, &narrow, sizeof(vec_u16));
    } else {
        store_real(data, at, x);
    }
}

#endif
