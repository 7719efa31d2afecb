/* Reads and writes floats or doubles as vectors of doubles. */
#ifndef FO_SPAN_H
#define FO_SPAN_H

#include "simd.h"

typedef vec_f32 __attribute__((may_alias, aligned(4))) unaligned_f32;
typedef vec __attribute__((may_alias, aligned(4))) unaligned_f64;

/* Floats or doubles. All `length` may be touched, so most rows need no special code for their end:
 * a vector may reach into the next row, which is written later. */
typedef struct {
    char *data;
    ptrdiff_t length;
    bool single;
} span;

FO_INLINE span span_of(const char *data, bool single, ptrdiff_t first, ptrdiff_t end)
{
    return (span){(char *)data + first * (single ? 4 : 8), end - first, single};
}

/* These two take a vector that lies within the span. */
FO_INLINE vec load(span x, ptrdiff_t i)
{
    if (x.single)
        return vec_from_f32(*(const unaligned_f32 *)((float *)x.data + i));
    return *(const unaligned_f64 *)((double *)x.data + i);
}

FO_INLINE void store(span x, ptrdiff_t i, vec value)
{
    if (x.single)
        *(unaligned_f32 *)((float *)x.data + i) = __builtin_convertvector(value, vec_f32);
    else
        *(unaligned_f64 *)((double *)x.data + i) = value;
}

/* These two take one that may reach past its end. */
FO_INLINE vec load_some(span x, ptrdiff_t i)
{
    if (i + LANES <= x.length)
        return load(x, i);
    const int size = x.single ? 4 : 8;
    vec_tail tail;
    tail_read(&tail, x.data + i * size, (x.length - i) * size);
    return load((span){tail.bytes, LANES, x.single}, 0);
}

FO_INLINE void store_some(span x, ptrdiff_t i, vec value)
{
    const int size = x.single ? 4 : 8;
    vec_tail tail;
    if (i + LANES <= x.length) {
        store(x, i, value);
    } else {
        store((span){tail.bytes, LANES, x.single}, 0, value);
        tail_write(&tail, x.data + i * size, (x.length - i) * size);
    }
}

FO_INLINE double element(span x, ptrdiff_t i)
{
    return x.single ? ((float *)x.data)[i] : ((double *)x.data)[i];
}

#endif
