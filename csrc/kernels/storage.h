/* Loading and storing a `vec` in each format, with stochastic rounding to bfloat16. */
#ifndef FO_STORAGE_H
#define FO_STORAGE_H

#include "fastoptim.h"
#include "kernels/simd.h"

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
    uint32_t advance, key;
} rng;

FO_INLINE rng rng_start(uint64_t key, uint32_t position, uint32_t position_step)
{
    static const uint32_t lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const uint32_t golden = 0x9e3779b9;
    vec_u32 lane;
    memcpy(&lane, lane_numbers, sizeof lane);
    return (rng){.counter = lane * (position_step * golden) + (position * golden + (uint32_t)key),
                 .advance = LANES * position_step * golden,
                 .key = (uint32_t)(key >> 32)};
}

/* The weight and gradient join in, so that elements which differ draw apart under any key. */
FO_INLINE vec_u32 rng_next(rng *r, vec p, vec g)
{
    vec_u32 x = r->counter + float32_bits(p) + float32_bits(g);
    r->counter += r->advance;
    x = (x ^ x >> 16 ^ r->key) * 0x7feb352d;
    return x ^ x >> 15;
}

/* The hash's last round has a multiplier for each operand, so one hash serves them all. */
FO_INLINE vec_u32 sixteen_random_bits(vec_u32 hash, int operand)
{
    static const uint32_t multipliers[] = {0x846ca68b, 0x85ebca6b, 0xc2b2ae35, 0x735a2d97};
    _Static_assert(sizeof multipliers / sizeof *multipliers == 1 + FO_MAX_ELEMENT_SLOTS,
                   "the weight and each slot need a multiplier");
    return hash * multipliers[operand - FO_WEIGHT] >> 16;
}

/* Adds `rounding` below the 16 bits that are kept, and truncates. From the largest bfloat16 on
 * nothing is added, since a carry would make an infinity or spoil a NaN. */
FO_INLINE vec store_bfloat16(char *data, ptrdiff_t at, vec x, vec_u32 rounding)
{
#if FO_BITS == 64
    x = vec_select(vec_is_finite(x), vec_min(vec_splat(FLT_MAX), vec_max(vec_splat(-FLT_MAX), x)),
                   x);
#endif
    const vec_u32 bits = add_bits_below(float32_bits(x), rounding, 0x7f7f0000);
    const vec_u16 narrow = high_halves(bits);
    memcpy(data + 2 * at, &narrow, sizeof narrow);
    return vec_from_f32((vec_f32)(bits & 0xffff0000));
}

FO_INLINE vec store_real(char *data, ptrdiff_t at, vec x)
{
    memcpy(data + sizeof(real) * at, &x, sizeof x);
    return x;
}

/* Returns what was stored. Uniform bits below the cut round up with the right chance. */
FO_INLINE vec vec_store(char *data, ptrdiff_t at, fo_format format, vec x, vec_u32 hash,
                        int operand)
{
    return format == FO_BFLOAT16 ? store_bfloat16(data, at, x, sixteen_random_bits(hash, operand))
                                 : store_real(data, at, x);
}

FO_INLINE void vec_store_nearest(char *data, ptrdiff_t at, fo_format format, vec x)
{
    if (format == FO_BFLOAT16)
        store_bfloat16(data, at, x, 0x7fff + (float32_bits(x) >> 16 & 1));
    else
        store_real(data, at, x);
}

#endif
