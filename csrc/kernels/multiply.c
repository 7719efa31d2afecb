/* The kernels of multiply.h, compiled once per instruction set and precision. */
#include "kernels/kernels.h"
#include "kernels/storage.h"

/* A micro-tile's sums take 24 of 32 registers, or 12 of 16. */
#if VECTOR_BYTES == 64 || !defined(X86)
enum { PANEL_VECTORS = 4 };
#else
enum { PANEL_VECTORS = 2 };
#endif
enum { PANEL_WIDTH = PANEL_VECTORS * LANES, B_ROWS_AHEAD = 16, PACKED_ROWS_AHEAD = 8 };
enum { COLUMNS_AT_ONCE = 8 };
_Static_assert(FO_WIDEST_PANEL % PANEL_WIDTH == 0, "tiles must start at a panel");

FO_INLINE vec load(const void *from)
{
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

/* The first `count` lanes of a vector. Memory past them is neither read nor written. */
#if VECTOR_BYTES == 64
FO_INLINE vec load_first(const char *from, int count)
{
    return X86(maskz_loadu)((1u << count) - 1, from);
}

FO_INLINE void store_first(char *to, vec x, int count)
{
    X86(mask_storeu)(to, (1u << count) - 1, x);
}
#elif VECTOR_BYTES == 32
FO_INLINE __m256i first_lanes(int count)
{
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count * sizeof(real)),
                              _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
}

FO_INLINE vec load_first(const char *from, int count)
{
    return X86(maskload)((const real *)from, first_lanes(count));
}

FO_INLINE void store_first(char *to, vec x, int count)
{
    X86(maskstore)((real *)to, first_lanes(count), x);
}
#else
FO_INLINE vec load_first(const char *from, int count)
{
    vec x = {0};
#pragma GCC unroll 4
    for (int lane = 0; lane < LANES; lane++)
        x[lane] = ((const real *)from)[lane < count ? lane : 0];
    return x;
}

FO_INLINE void store_first(char *to, vec x, int count)
{
#pragma GCC unroll 4
    for (int lane = 0; lane < LANES; lane++)
        if (lane < count)
            ((real *)to)[lane] = x[lane];
}
#endif

typedef vec tile_sums[FO_MICRO_ROWS][PANEL_VECTORS];

/* The size of a micro-tile. The kernel is compiled for each number of rows and of vectors. */
typedef struct {
    int rows, vectors;
    bool is_edge;   /* whether its last vector may be cut short, */
    int last_lanes; /* to this many lanes */
} shape;

FO_INLINE vec load_vector(const char *row, shape n, int v)
{
    row += v * VECTOR_BYTES;
    return n.is_edge && v == n.vectors - 1 ? load_first(row, n.last_lanes) : load(row);
}

FO_INLINE void add_products(tile_sums sums, shape n, const char *const a[], ptrdiff_t at,
                            const char *b)
{
    vec row[PANEL_VECTORS];
#pragma GCC unroll 4
    for (int v = 0; v < n.vectors; v++)
        row[v] = load_vector(b, n, v);
#pragma GCC unroll 6
    for (int i = 0; i < n.rows; i++) {
        const vec x = vec_splat(*(const real *)(a[i] + at));
#pragma GCC unroll 4
        for (int v = 0; v < n.vectors; v++)
            sums[i][v] = multiply_add(x, row[v], sums[i][v]);
    }
}

FO_INLINE void clear(tile_sums sums)
{
#pragma GCC unroll 6
    for (int i = 0; i < FO_MICRO_ROWS; i++)
#pragma GCC unroll 4
        for (int v = 0; v < PANEL_VECTORS; v++)
            sums[i][v] = vec_splat(0);
}

FO_INLINE void prefetch_b(shape n, const char *b, ptrdiff_t ahead)
{
#pragma GCC unroll 4
    for (int line = 0; line < n.vectors * VECTOR_BYTES; line += CACHE_LINE)
        prefetch(b, ahead + line);
}

FO_INLINE void write_sums(const fo_micro_tile *m, tile_sums sums, shape n, char *c)
{
    const ptrdiff_t c_step = m->c_step;
    const bool adds = m->adds, has_last_row = m->rows == n.rows;
#pragma GCC unroll 6
    for (int i = 0; i < n.rows; i++) {
        if (i == n.rows - 1 && !has_last_row)
            break;
#pragma GCC unroll 4
        for (int v = 0; v < n.vectors; v++) {
            char *const row = c + i * c_step;
            const vec x = adds ? load_vector(row, n, v) + sums[i][v] : sums[i][v];
            if (n.is_edge && v == n.vectors - 1)
                store_first(row + v * VECTOR_BYTES, x, n.last_lanes);
            else
                store_real(row, v * LANES, x);
        }
    }
}

FO_INLINE void multiply_panel(const fo_micro_tile *m, shape n, ptrdiff_t column,
                              const char *const a[], ptrdiff_t at, const char *b, char *c)
{
    tile_sums sums;
    clear(sums);
    const ptrdiff_t depth = m->depth, a_step = m->a.row_step, b_step = m->b_step;
    const ptrdiff_t fetches = m->fetch_count < depth ? m->fetch_count : depth;
    ptrdiff_t k = 0;
    /* Prefetching one row at each k keeps the memory busy without filling its queue. */
    for (; k < fetches; k++, at += a_step, b += b_step) {
        const uintptr_t row = (uintptr_t)m->fetch[k].data + column * m->fetch[k].size;
#pragma GCC unroll 4
        for (int line = 0; line < n.vectors * VECTOR_BYTES; line += CACHE_LINE)
            __builtin_prefetch((const void *)(row + line), 1, 2);
        add_products(sums, n, a, at, b);
    }
#pragma GCC unroll 2
    for (; k < depth; k++, at += a_step, b += b_step) {
        prefetch_b(n, b, B_ROWS_AHEAD * b_step);
        add_products(sums, n, a, at, b);
    }
    write_sums(m, sums, n, c);
}

/* A single row has too few sums to hide the latency of a multiply-add, so k is dealt to four. */
FO_INLINE void multiply_vector(const fo_micro_tile *m, shape n, const char *b, char *c)
{
    tile_sums sums;
    clear(sums);
    const ptrdiff_t depth = m->depth, a_step = m->a.row_step, b_step = m->b_step;
    const char *const a[] = {m->a.data};
    ptrdiff_t k = 0, at = 0;
    for (; k + 4 <= depth; k += 4)
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++, at += a_step, b += b_step)
            add_products(sums + i, n, a, at, b);
    for (; k < depth; k++, at += a_step, b += b_step)
        add_products(sums, n, a, at, b);
#pragma GCC unroll 4
    for (int v = 0; v < n.vectors; v++)
        sums[0][v] = (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]);
    write_sums(m, sums, n, c);
}

/* An odd number of rows is rounded up, by computing the last row twice. */
FO_INLINE void multiply_as(const fo_micro_tile *m, shape n, ptrdiff_t column, const char *b)
{
    char *c = m->c + column * sizeof(real);
    if (n.rows == 1) {
        multiply_vector(m, n, b, c);
        return;
    }
    const char *a[FO_MICRO_ROWS];
#pragma GCC unroll 6
    for (int i = 0; i < n.rows; i++)
        a[i] = m->a.data + (i == n.rows - 1 ? m->rows - 1 : i) * m->a.column_step;
    for (ptrdiff_t k = 0; k < m->count; k++)
        multiply_panel(m, n, column, a, k * m->a_tile_step, b, c + k * FO_MICRO_ROWS * m->c_step);
}

FO_INLINE void multiply_rows(const fo_micro_tile *m, int rows)
{
    const char *b = m->b;
    ptrdiff_t column = 0;
    for (; m->columns - column >= PANEL_WIDTH; column += PANEL_WIDTH, b += m->panel_step)
        multiply_as(m, (shape){rows, PANEL_VECTORS, .is_edge = false}, column, b);
    const int left = (int)(m->columns - column), last_lanes = (left - 1) % LANES + 1;
    if (PANEL_VECTORS > 2 && left > 3 * LANES)
        multiply_as(m, (shape){rows, PANEL_VECTORS, true, last_lanes}, column, b);
    else if (PANEL_VECTORS > 2 && left > 2 * LANES)
        multiply_as(m, (shape){rows, PANEL_VECTORS - 1, true, last_lanes}, column, b);
    else if (left > LANES)
        multiply_as(m, (shape){rows, 2, true, last_lanes}, column, b);
    else if (left)
        multiply_as(m, (shape){rows, 1, true, last_lanes}, column, b);
}

/* The sums of multiply_vector for `count` columns, whose four chains are now the lanes of a short
 * vector. So B needs no transposing. If there are fewer columns, the last one is repeated. */
FO_INLINE void multiply_some_columns(const fo_micro_tile *m, ptrdiff_t column, int count)
{
    const ptrdiff_t depth = m->depth, last = m->columns - column - 1;
    const real *const a = (const real *)m->a.data, *b[COLUMNS_AT_ONCE];
#pragma GCC unroll 8
    for (int i = 0; i < count; i++)
        b[i] = (const real *)(m->b + (column + (i < last ? i : last)) * m->panel_step);
    four sums[COLUMNS_AT_ONCE] = {{0}};
    ptrdiff_t k = 0;
    for (; k + 4 <= depth; k += 4) {
        four x, y;
        memcpy(&x, a + k, sizeof x);
#pragma GCC unroll 8
        for (int i = 0; i < count; i++) {
            memcpy(&y, b[i] + k, sizeof y);
            four_multiply_add(&sums[i], &x, &y);
        }
    }
    for (; k < depth; k++)
#pragma GCC unroll 8
        for (int i = 0; i < count; i++)
            four_multiply_add(&sums[i], &(four){a[k]}, &(four){b[i][k]});
    real *const c = (real *)m->c + column;
#pragma GCC unroll 8
    for (int i = 0; i < count; i++) {
        if (i > last)
            break;
        const real sum = (sums[i][0] + sums[i][1]) + (sums[i][2] + sums[i][3]);
        c[i] = m->adds ? c[i] + sum : sum;
    }
}

static void multiply_columns(const fo_micro_tile *m)
{
    ptrdiff_t column = 0;
    for (; m->columns - column > COLUMNS_AT_ONCE / 2; column += COLUMNS_AT_ONCE)
        multiply_some_columns(m, column, COLUMNS_AT_ONCE);
    if (column < m->columns)
        multiply_some_columns(m, column, COLUMNS_AT_ONCE / 2);
}

static void multiply(const fo_micro_tile *m)
{
    if (m->by_columns)
        multiply_columns(m);
    else if (m->rows > 4)
        multiply_rows(m, 6);
    else if (m->rows > 2)
        multiply_rows(m, 4);
    else if (!m->is_vector)
        multiply_rows(m, 2);
    else
        multiply_rows(m, 1);
}

FO_INLINE real read_element(const char *from, fo_format format)
{
    return format == FO_FLOAT32 ? *(const float *)from : (real) * (const double *)from;
}

/* Row by row, for a matrix whose rows are contiguous. */
FO_INLINE void pack_whole_panels(real *panels, int width, fo_matrix from, ptrdiff_t rows,
                                 ptrdiff_t count)
{
    for (ptrdiff_t row = 0; row < rows; row++) {
        for (ptrdiff_t at = 0; at < count * width; at += CACHE_LINE / sizeof(real))
            prefetch(from.data, (row + PACKED_ROWS_AHEAD) * from.row_step + at * sizeof(real));
        for (ptrdiff_t panel = 0; panel < count; panel++)
            memcpy(panels + (panel * rows + row) * width,
                   from.data + row * from.row_step + panel * width * sizeof(real),
                   width * sizeof(real));
    }
}

FO_INLINE void pack_last_panel(real *panel, int width, fo_matrix from, ptrdiff_t rows,
                               ptrdiff_t columns)
{
    const ptrdiff_t whole = columns - columns % LANES;
    for (ptrdiff_t row = 0; row < rows; row++, panel += width, from.data += from.row_step) {
#pragma GCC unroll 4
        for (int at = 0; at < PANEL_WIDTH - LANES; at += LANES)
            if (at < whole)
                store_real((char *)panel, at, vec_load(from.data, at, REAL_FORMAT));
        if (whole < columns)
            store_real((char *)panel, whole,
                       load_first(from.data + whole * sizeof(real), columns - whole));
    }
}

FO_INLINE void pack_any(real *panel, int width, fo_matrix from, fo_format format,
                        ptrdiff_t first_row, ptrdiff_t rows, ptrdiff_t columns)
{
    for (ptrdiff_t row = first_row; row < rows; row++) {
        const char *const source = from.data + row * from.row_step;
        for (ptrdiff_t column = 0; column < columns; column++)
            panel[row * width + column] = read_element(source + column * from.column_step, format);
    }
}

fo_transpose_kernel FO_FOR_ISA(fo_transpose);

/* For contiguous columns. It copies whole strips, of which the last may overlap the one before, and
 * returns the number of rows that it has done. */
static ptrdiff_t pack_by_strips(real *panel, int width, fo_matrix from, ptrdiff_t rows,
                                ptrdiff_t columns)
{
    const ptrdiff_t size = sizeof(real), strip = FO_STRIP_WIDTH / size;
    if (columns < strip)
        return 0;
    rows -= rows % (FO_STRIP_HEIGHT / size);
    for (ptrdiff_t next = 0; next < columns; next += strip) {
        const ptrdiff_t column = next + strip < columns ? next : columns - strip;
        FO_FOR_ISA(fo_transpose)((char *)(panel + column), width * size,
                                 from.data + column * from.column_step, from.column_step, size,
                                 strip, rows);
    }
    return rows;
}

static void pack(char *to, int width, fo_matrix from, ptrdiff_t rows, ptrdiff_t columns)
{
    real *const panels = (real *)to;
    const bool same_format = from.format == REAL_FORMAT, is_b = width != FO_MICRO_ROWS;
    const bool has_contiguous_rows = same_format && from.column_step == sizeof(real);
    ptrdiff_t done = 0;
    if (has_contiguous_rows && (width == PANEL_WIDTH || !is_b)) {
        done = columns / width * width;
        if (is_b)
            pack_whole_panels(panels, PANEL_WIDTH, from, rows, columns / width);
        else
            pack_whole_panels(panels, FO_MICRO_ROWS, from, rows, columns / width);
    }
    for (; done < columns; done += width) {
        const ptrdiff_t count = columns - done < width ? columns - done : width;
        real *const panel = panels + done * rows;
        fo_matrix part = from;
        part.data += done * from.column_step;
        if (has_contiguous_rows && is_b) {
            pack_last_panel(panel, width, part, rows, count);
            continue;
        }
        const bool in_strips = same_format && from.row_step == sizeof(real) && is_b;
        const ptrdiff_t row = in_strips ? pack_by_strips(panel, width, part, rows, count) : 0;
        if (from.format == FO_FLOAT32)
            pack_any(panel, width, part, FO_FLOAT32, row, rows, count);
        else
            pack_any(panel, width, part, FO_FLOAT64, row, rows, count);
    }
}

/* Magnitudes are compared by their bits, which puts NaN above infinity. */
static double largest(const char *x, ptrdiff_t length)
{
    const real_bits size_bits = ~((vec_mask)vec_splat(-0.0))[0];
    real_bits most = 0;
    for (ptrdiff_t i = 0; i < length; i++) {
        real_bits bits;
        memcpy(&bits, x + i * sizeof bits, sizeof bits);
        most = (bits & size_bits) > most ? bits & size_bits : most;
    }
    real value;
    memcpy(&value, &most, sizeof value);
    return value;
}

FO_INLINE void add_as(char *sums, const char *x, fo_format format, ptrdiff_t length)
{
    ptrdiff_t at = 0;
    for (; at + LANES <= length; at += LANES)
        store_real(sums, at, vec_load(sums, at, REAL_FORMAT) + vec_load(x, at, format));
    if (at < length) {
        vec_tail tail;
        tail_read(&tail, x + at * fo_format_size(format), (length - at) * fo_format_size(format));
        const vec last = vec_load(tail.bytes, 0, format);
        for (int lane = 0; at + lane < length; lane++)
            ((real *)sums)[at + lane] += last[lane];
    }
}

static void add(char *sums, const char *x, fo_format format, ptrdiff_t length)
{
    if (format == REAL_FORMAT)
        add_as(sums, x, REAL_FORMAT, length);
    else
        add_as(sums, x, format, length);
}

static void combine(char *out, double gain, const char *x, double keep, const char *y,
                    ptrdiff_t length)
{
    const real g = gain, k = keep;
    for (ptrdiff_t i = 0; i < length; i++)
        ((real *)out)[i] =
            y ? g * ((const real *)x)[i] + k * ((const real *)y)[i] : g * ((const real *)x)[i];
}

const fo_product_kernels FO_FOR_PRECISION(fo_product_kernels) = {PANEL_WIDTH, multiply, pack,
                                                                 largest,     add,      combine};
