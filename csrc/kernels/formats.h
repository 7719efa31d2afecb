/* Loading and storing a `vec` in each storage format, with stochastic rounding to bfloat16. */
#ifndef FO_FORMATS_H
#define FO_FORMATS_H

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

/* A hash of each lane's position in its tensor, under a key for the seed, step and tensor. */
typedef struct {
    vec_u32 counter;
    uint32_t advance, key;
} dice;

FO_INLINE dice dice_start(uint64_t key, uint32_t index, uint32_t index_step)
{
    static const uint32_t lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const uint32_t golden = 0x9e3779b9;
    vec_u32 lane;
    memcpy(&lane, lane_numbers, sizeof lane);
    return (dice){.counter = lane * (index_step * golden) + (index * golden + (uint32_t)key),
                  .advance = LANES * index_step * golden,
                  .key = (uint32_t)(key >> 32)};
}

FO_INLINE vec_u32 dice_roll(dice *d)
{
    vec_u32 x = d->counter;
    d->counter += d->advance;
    x = (x ^ x >> 16 ^ d->key) * 0x7feb352d;
    return x ^ x >> 15;
}

/* The hash's last round has a multiplier for each role, so one roll serves them all. */
FO_INLINE vec_u32 sixteen_random_bits(vec_u32 roll, int role)
{
    static const uint32_t multipliers[FO_MAX_SLOTS + 1] = {0x846ca68b, 0x85ebca6b, 0xc2b2ae35,
                                                           0x735a2d97};
    return roll * multipliers[role - FO_WEIGHT] >> 16;
}

/* Stores x as `real` or as bfloat16, and returns what was stored. */
FO_INLINE vec vec_store(char *data, ptrdiff_t at, fo_format format, vec x, vec_u32 roll, int role)
{
    if (format != FO_BFLOAT16) {
        memcpy(data + sizeof(real) * at, &x, sizeof x);
        return x;
    }
#if FO_BITS == 64
    x = vec_select(vec_is_finite(x), vec_min(vec_splat(FLT_MAX), vec_max(vec_splat(-FLT_MAX), x)),
                   x);
#endif
    /* Adding uniform bits below the cut and truncating rounds up with the right chance. From the
     * largest bfloat16 on nothing is added, since a carry would make an infinity or spoil a NaN. */
    const vec_u32 exact = (vec_u32) __builtin_convertvector(x, vec_f32);
    const vec_u32 bits = add_bits_below(exact, sixteen_random_bits(roll, role), 0x7f7f0000);
    const vec_u16 narrow = high_halves(bits);
    memcpy(data + 2 * at, &narrow, sizeof narrow);
    return vec_from_f32((vec_f32)(bits & 0xffff0000));
}

#endif
