/* Transposes tiles of 4-byte and 8-byte elements, compiled once per instruction set. */
#include "kernels/kernels.h"
#include "simd.h"

/* A strip holds 16 bytes from each of PIECES columns. A wider one would read more columns at once
 * than a cache set has ways, and columns a power of two apart all fall in one set. */
#if VECTOR_BYTES >= 32
enum { PIECES = 2 };
typedef __m256 strip;

FO_INLINE strip load_strip(const char *first, ptrdiff_t step)
{
    const __m128 low = _mm_loadu_ps((const void *)first);
    return _mm256_insertf128_ps(_mm256_castps128_ps256(low),
                                _mm_loadu_ps((const void *)(first + step)), 1);
}

#define ZIP(a, b, i, j, k, l) _mm256_shuffle_ps(a, b, _MM_SHUFFLE(l, k, j, i))
#else
enum { PIECES = 1 };
typedef uint32_t strip __attribute__((vector_size(16)));

FO_INLINE strip load_strip(const char *first, ptrdiff_t step)
{
    (void)step;
    strip x;
    memcpy(&x, first, sizeof x);
    return x;
}

/* Words i and j of a, then k and l of b. */
#ifdef __clang__
#define ZIP(a, b, i, j, k, l) __builtin_shufflevector(a, b, i, j, 4 + k, 4 + l)
#else
#define ZIP(a, b, i, j, k, l) __builtin_shuffle(a, b, (strip){i, j, 4 + k, 4 + l})
#endif
#endif

/* Transposes PIECES squares, side by side, whose sides are 16 bytes. */
FO_INLINE void transpose_squares(char *to, ptrdiff_t row_step, const char *from,
                                 ptrdiff_t column_step, int size)
{
    const int side = 16 / size;
    strip in[4], out[4];
    for (int k = 0; k < side; k++)
        in[k] = load_strip(from + k * column_step, side * column_step);
    for (int k = 0; k < side; k += 2) {
        out[k] = ZIP(in[k], in[k + 1], 0, 1, 0, 1);
        out[k + 1] = ZIP(in[k], in[k + 1], 2, 3, 2, 3);
    }
    if (size == 4) {
        const strip a = out[0], b = out[1], c = out[2], d = out[3];
        out[0] = ZIP(a, c, 0, 2, 0, 2);
        out[1] = ZIP(a, c, 1, 3, 1, 3);
        out[2] = ZIP(b, d, 0, 2, 0, 2);
        out[3] = ZIP(b, d, 1, 3, 1, 3);
    }
    for (int k = 0; k < side; k++)
        memcpy(to + k * row_step, &out[k], sizeof(strip));
}

/* The columns are too short, and too far apart, for the hardware's prefetcher. */
FO_INLINE void prefetch_ahead(const char *from, ptrdiff_t column_step, int columns)
{
    enum { AHEAD = 16 };
    for (int k = 0; k < columns; k++)
        __builtin_prefetch((const void *)((uintptr_t)from + (AHEAD + k) * column_step), 0, 2);
}

FO_INLINE void transpose(char *to, ptrdiff_t row_step, const char *from, ptrdiff_t column_step,
                         int size, ptrdiff_t columns, ptrdiff_t rows)
{
    const int side = 16 / size, width = PIECES * side;
    for (ptrdiff_t column = 0; column < columns && rows; column += width) {
        const char *source = from + column * column_step;
        for (ptrdiff_t row = 0; row < rows; row += side) {
            if (row * size % 64 == 0)
                prefetch_ahead(source + row * size, column_step, width);
            transpose_squares(to + row * row_step + column * size, row_step, source + row * size,
                              column_step, size);
        }
        prefetch_ahead(source + rows * size - 1, column_step, width);
    }
}

void FO_FOR_ISA(fo_transpose)(char *to, ptrdiff_t row_step, const char *from, ptrdiff_t column_step,
                              int size, ptrdiff_t columns, ptrdiff_t rows)
{
    if (size == 4)
        transpose(to, row_step, from, column_step, 4, columns, rows);
    else
        transpose(to, row_step, from, column_step, 8, columns, rows);
}
