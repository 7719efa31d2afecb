/* The read that comes before every checked step. It works on bits, so one loop serves all formats.
 */
#include "kernels/kernels.h"
#include "simd.h"

typedef LANES_OF(uint64_t) vec_u64;

/* Adding `excess` to an element's size carries into its sign bit if it is at or over the limit. */
typedef struct {
    uint64_t signs, excess;
} limit;

static limit limit_of(fo_format format, int exponent)
{
    const fo_format_info *f = &fo_formats[format];
    const int infinite = (1 << f->exponent_bits) - 1, biased = exponent + infinite / 2;
    const uint64_t field = biased < 0 ? 0 : biased > infinite ? infinite : biased;
    const uint64_t ones = f->size == 8 ? 1 : f->size == 4 ? 0x100000001 : 0x1000100010001;
    const uint64_t sign = (uint64_t)1 << (8 * f->size - 1);
    return (limit){sign * ones, (sign - (field << f->mantissa_bits)) * ones};
}

FO_INLINE vec_u64 carries(const char *x, limit l)
{
    vec_u64 bits;
    memcpy(&bits, x, sizeof bits);
    return (bits & ~l.signs) + l.excess;
}

bool FO_FOR_ISA(fo_all_below)(const char *x, fo_format format, ptrdiff_t length, int exponent)
{
    const limit l = limit_of(format, exponent);
    const ptrdiff_t bytes = length * fo_format_size(format);
    vec_u64 found = {0};
    ptrdiff_t at = 0;
    for (; at + CACHE_LINE <= bytes; at += CACHE_LINE) {
        prefetch(x, at + STREAM_AHEAD);
#pragma GCC unroll 4
        for (int k = 0; k < CACHE_LINE; k += VECTOR_BYTES)
            found |= carries(x + at + k, l);
    }
    for (; at + VECTOR_BYTES <= bytes; at += VECTOR_BYTES)
        found |= carries(x + at, l);
    if (at < bytes) {
        vec_tail tail;
        tail_read(&tail, x + at, bytes - at);
        found |= carries(tail.bytes, l);
    }
    uint64_t any = 0;
    for (int lane = 0; lane < LANES; lane++)
        any |= found[lane];
    return !(any & l.signs);
}
