/* `real` is float or double, as FO_BITS says, and `vec` is the widest vector of them. Operators
 * act on each lane. This file and halves.h hold what differs between instruction sets. */
#ifndef FO_SIMD_H
#define FO_SIMD_H

#include <float.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define FO_INLINE static inline __attribute__((always_inline))
#define FO_JOIN_(a, b) a##b
#define FO_JOIN(a, b) FO_JOIN_(a, b)
#define FO_FOR_ISA(name) FO_JOIN(FO_JOIN(name, _), FO_ISA)
#define FO_FOR_PRECISION(name) FO_FOR_ISA(FO_JOIN(FO_JOIN(name, _), FO_BITS))

#if FO_BITS == 32
typedef float real;
typedef int32_t real_bits;
#define REAL_MIN FLT_MIN
#define REAL_MAX FLT_MAX
#define REAL_EPSILON FLT_EPSILON
#define REAL_FORMAT FO_FLOAT32
#define X86_SUFFIX _ps
#define NEON(operation) operation##q_f32
#else
typedef double real;
typedef int64_t real_bits;
#define REAL_MIN DBL_MIN
#define REAL_MAX DBL_MAX
#define REAL_EPSILON DBL_EPSILON
#define REAL_FORMAT FO_FLOAT64
#define X86_SUFFIX _pd
#define NEON(operation) operation##q_f64
#endif

#if defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define VECTOR_BYTES 64
#define X86(operation) FO_JOIN(_mm512_##operation, X86_SUFFIX)
#elif defined(__AVX2__) && defined(__F16C__)
#define VECTOR_BYTES 32
#define X86(operation) FO_JOIN(_mm256_##operation, X86_SUFFIX)
#elif defined(__x86_64__)
#define VECTOR_BYTES 16
#define X86(operation) FO_JOIN(_mm_##operation, X86_SUFFIX)
#elif defined(__aarch64__)
#define VECTOR_BYTES 16
#else
#error "fastoptim needs an x86-64 or a 64-bit Arm CPU"
#endif

#ifdef X86
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

/* The hardware's prefetchers stop at each page's end, so a stream is fetched some way ahead. */
enum { CACHE_LINE = 64, STREAM_AHEAD = 2048 };

/* The address may lie beyond its array, so it is not formed as a pointer. */
FO_INLINE void prefetch(const void *data, ptrdiff_t bytes)
{
    __builtin_prefetch((const void *)((uintptr_t)data + bytes));
}

#define LANES (VECTOR_BYTES * 8 / FO_BITS)
#define LANES_OF(type) type __attribute__((vector_size(LANES * sizeof(type))))

typedef LANES_OF(real) vec;
typedef LANES_OF(real_bits) vec_mask; /* what a comparison gives: all ones or zero */
typedef LANES_OF(double) vec_f64;
typedef LANES_OF(float) vec_f32;
typedef LANES_OF(uint32_t) vec_u32;
typedef LANES_OF(uint16_t) vec_u16;

FO_INLINE vec vec_splat(real x) { return x - (vec){0}; }

FO_INLINE vec vec_select(vec_mask mask, vec yes, vec no)
{
    return (vec)((mask & (vec_mask)yes) | (~mask & (vec_mask)no));
}

FO_INLINE vec vec_abs(vec x) { return (vec)((vec_mask)x & ~(vec_mask)vec_splat(-0.0)); }

/* vec_max and vec_min give b when either side is NaN. */
#ifdef X86
FO_INLINE vec vec_sqrt(vec x) { return X86(sqrt)(x); }
FO_INLINE vec vec_max(vec a, vec b) { return X86(max)(a, b); }
FO_INLINE vec vec_min(vec a, vec b) { return X86(min)(a, b); }
#else
FO_INLINE vec vec_sqrt(vec x) { return NEON(vsqrt)(x); }
FO_INLINE vec vec_max(vec a, vec b) { return vec_select((vec_mask)(a > b), a, b); }
FO_INLINE vec vec_min(vec a, vec b) { return vec_select((vec_mask)(a < b), a, b); }
#endif

/* SSE2 has no fused form, so there the last bits differ unless the product is exact. */
FO_INLINE vec multiply_add(vec a, vec b, vec c)
{
#if !defined(X86)
    return NEON(vfma)(c, a, b);
#elif VECTOR_BYTES > 16
    return X86(fmadd)(a, b, c);
#else
    return a * b + c;
#endif
}

/* Four lanes on every instruction set. Without AVX, four doubles must be passed by address. */
typedef real four __attribute__((vector_size(4 * sizeof(real))));

/* sum += a * b, rounded as multiply_add rounds it. */
FO_INLINE void four_multiply_add(four *sum, const four *a, const four *b)
{
#if VECTOR_BYTES == 16
    for (int part = 0; part < 4 / LANES; part++)
        ((vec *)sum)[part] =
            multiply_add(((const vec *)a)[part], ((const vec *)b)[part], ((vec *)sum)[part]);
#elif FO_BITS == 32
    *sum = _mm_fmadd_ps(*a, *b, *sum);
#else
    *sum = _mm256_fmadd_pd(*a, *b, *sum);
#endif
}

FO_INLINE vec_mask vec_is_finite(vec x) { return (vec_mask)(vec_abs(x) <= REAL_MAX); }

FO_INLINE bool vec_any(vec_mask mask)
{
#if VECTOR_BYTES == 64
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(X86)
    return X86(movemask)((vec)mask);
#else
    return vmaxvq_u32((uint32x4_t)mask);
#endif
}

/* The compilers' own conversions split wide vectors, hence the intrinsics. */
FO_INLINE vec_u32 widen_u16(vec_u16 x)
{
#if LANES == 16
    return (vec_u32)_mm512_cvtepu16_epi32((__m256i)x);
#elif LANES == 8
    return (vec_u32)_mm256_cvtepu16_epi32((__m128i)x);
#else
    return __builtin_convertvector(x, vec_u32);
#endif
}

FO_INLINE vec_u32 as_high_halves(vec_u16 x)
{
#if LANES == 16
    const vec_u32 order = (vec_u32){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    return (vec_u32)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)order,
                                                   _mm512_castsi256_si512((__m256i)x));
#elif LANES == 8
    const __m256i order =
        (__m256i)(((vec_u32){0, 1, 2, 3, 4, 5, 6, 7} * 0x0202 << 16) + 0x01008080);
    return (vec_u32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)x), order);
#elif LANES == 4 && !defined(X86)
    return (vec_u32)vshll_n_u16((uint16x4_t)x, 16);
#else
    return widen_u16(x) << 16;
#endif
}

FO_INLINE vec vec_from_f32(vec_f32 x)
{
#if FO_BITS == 64 && LANES == 8
    return _mm512_cvtps_pd(x);
#elif FO_BITS == 64 && LANES == 4
    return _mm256_cvtps_pd(x);
#else
    return __builtin_convertvector(x, vec);
#endif
}

FO_INLINE vec_f32 f32_from_f16(vec_u16 half)
{
#if LANES == 16
    return _mm512_cvtph_ps((__m256i)half);
#elif LANES == 8
    return _mm256_cvtph_ps((__m128i)half);
#else
    /* Move the exponent's bias. A subnormal half gets a leading one, which is then subtracted, so
     * no subnormal float appears: it would be read as zero. */
    const vec_u32 bits = widen_u16(half), exponent = bits & 0x7c00;
    const vec_u32 tiny = (vec_u32)(exponent == 0), special = (vec_u32)(exponent == 0x7c00);
    const vec_u32 bias = (112 << 23) + (special & 112 << 23) + (tiny & 1 << 23);
    const vec_f32 size = (vec_f32)(((bits & 0x7fff) << 13) + bias) - (vec_f32)(tiny & 113 << 23);
    return (vec_f32)((vec_u32)size | (bits & 0x8000) << 16);
#endif
}

/* The end of a run, padded with zeros. Nothing past the run is read or written. */
typedef struct {
    _Alignas(VECTOR_BYTES) char bytes[2 * VECTOR_BYTES];
} vec_tail;

#if VECTOR_BYTES == 64
FO_INLINE __mmask64 first_bytes(size_t count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }
#endif

/* Copies bytes to the start of an aligned buffer of zeros. */
FO_INLINE void read_bytes(char *buffer, const char *from, size_t bytes)
{
#if VECTOR_BYTES == 64
    for (size_t i = 0; i < bytes; i += 64)
        _mm512_store_si512(buffer + i, _mm512_maskz_loadu_epi8(first_bytes(bytes - i), from + i));
#else
    memcpy(buffer, from, bytes);
#endif
}

FO_INLINE void write_bytes(const char *buffer, char *to, size_t bytes)
{
#if VECTOR_BYTES == 64
    for (size_t i = 0; i < bytes; i += 64)
        _mm512_mask_storeu_epi8(to + i, first_bytes(bytes - i), _mm512_load_si512(buffer + i));
#else
    memcpy(to, buffer, bytes);
#endif
}

FO_INLINE void tail_read(vec_tail *tail, const char *from, size_t bytes)
{
    *tail = (vec_tail){0};
    read_bytes(tail->bytes, from, bytes);
}

FO_INLINE void tail_write(const vec_tail *tail, char *to, size_t bytes)
{
    write_bytes(tail->bytes, to, bytes);
}

#endif
