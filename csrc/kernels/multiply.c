/* The kernels of multiply.h, compiled once per instruction set and precision. */
#include "kernels/kernels.h"
#include "kernels/storage.h"

/* A micro-tile's sums take 24 of 32 registers, or 12 of 16. */
#if VECTOR_BYTES == 64 || !defined(X86)
enum { PANEL_VECTORS = 4 };
#else
enum { PANEL_VECTORS = 2 };
#endif
enum { PANEL_WIDTH = PANEL_VECTORS * LANES, B_ROWS_AHEAD = 16 };
_Static_assert(FO_WIDEST_PANEL % PANEL_WIDTH == 0, "tiles must start at a panel");

FO_INLINE vec load(const void *from)
{
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

typedef vec tile_sums[FO_MICRO_ROWS][PANEL_VECTORS];

/* The size of the micro-tile that a copy of the kernel is compiled for. */
typedef struct {
    int rows, vectors;
} shape;

FO_INLINE void add_products(tile_sums sums, shape n, const char *const a[], ptrdiff_t at,
                            const char *b)
{
    vec row[PANEL_VECTORS];
#pragma GCC unroll 4
    for (int v = 0; v < n.vectors; v++)
        row[v] = load(b + v * VECTOR_BYTES);
#pragma GCC unroll 6
    for (int i = 0; i < n.rows; i++) {
        const vec x = vec_splat(*(const real *)(a[i] + at));
#pragma GCC unroll 4
        for (int v = 0; v < n.vectors; v++)
            sums[i][v] = multiply_add(x, row[v], sums[i][v]);
    }
}

FO_INLINE void multiply_panel(const fo_micro_tile *m, shape n, ptrdiff_t column, const char *b)
{
    tile_sums sums;
    const char *a[FO_MICRO_ROWS];
#pragma GCC unroll 6
    for (int i = 0; i < n.rows; i++) {
        a[i] = m->a.data + (i == n.rows - 1 ? m->rows - 1 : i) * m->a.column_step;
#pragma GCC unroll 4
        for (int v = 0; v < n.vectors; v++)
            sums[i][v] = vec_splat(0);
    }
    const ptrdiff_t depth = m->depth, a_step = m->a.row_step, b_step = m->b_step;
    const ptrdiff_t fetches = m->fetch_count < depth ? m->fetch_count : depth;
    ptrdiff_t k = 0, at = 0;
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
#pragma GCC unroll 4
        for (int line = 0; line < n.vectors * VECTOR_BYTES; line += CACHE_LINE)
            prefetch(b, B_ROWS_AHEAD * b_step + line);
        add_products(sums, n, a, at, b);
    }

    char *const c = m->c + column * sizeof(real);
    const ptrdiff_t c_step = m->c_step;
    const bool adds = m->adds;
#pragma GCC unroll 6
    for (int i = 0; i < n.rows; i++)
#pragma GCC unroll 4
        for (int v = 0; v < n.vectors; v++) {
            char *const to = c + i * c_step + v * VECTOR_BYTES;
            const vec x = adds ? load(to) + sums[i][v] : sums[i][v];
            memcpy(to, &x, sizeof x);
        }
}

FO_INLINE void multiply_rows(const fo_micro_tile *m, int rows)
{
    const char *b = m->b;
    ptrdiff_t column = 0;
    for (; m->columns - column > PANEL_WIDTH - LANES; column += PANEL_WIDTH, b += m->panel_step)
        multiply_panel(m, (shape){rows, PANEL_VECTORS}, column, b);
    if (PANEL_VECTORS > 2 && m->columns - column > LANES) {
        multiply_panel(m, (shape){rows, 2}, column, b);
        column += 2 * LANES, b += 2 * VECTOR_BYTES;
    }
    if (column < m->columns)
        multiply_panel(m, (shape){rows, 1}, column, b);
}

static void multiply(const fo_micro_tile *m)
{
    if (m->rows > 4)
        multiply_rows(m, 6);
    else if (m->rows > 2)
        multiply_rows(m, 4);
    else
        multiply_rows(m, 2);
}

FO_INLINE real read_element(const char *from, fo_format format)
{
    return format == FO_FLOAT32 ? *(const float *)from : (real) * (const double *)from;
}

/* Row by row, for a matrix whose rows are contiguous. */
FO_INLINE void pack_whole_panels(real *panels, int width, fo_matrix from, ptrdiff_t rows,
                                 ptrdiff_t count)
{
    for (ptrdiff_t row = 0; row < rows; row++)
        for (ptrdiff_t panel = 0; panel < count; panel++)
            memcpy(panels + (panel * rows + row) * width,
                   from.data + row * from.row_step + panel * width * sizeof(real),
                   width * sizeof(real));
}

FO_INLINE void pack_last_panel(real *panel, fo_matrix from, ptrdiff_t rows, ptrdiff_t columns)
{
    const ptrdiff_t whole = columns - columns % LANES;
    for (ptrdiff_t row = 0; row < rows; row++, panel += PANEL_WIDTH, from.data += from.row_step) {
#pragma GCC unroll 4
        for (int at = 0; at < PANEL_WIDTH - LANES; at += LANES)
            if (at < whole)
                store_real((char *)panel, at, vec_load(from.data, at, REAL_FORMAT));
        if (whole < columns) {
            vec_tail tail;
            tail_read(&tail, from.data + whole * sizeof(real), (columns - whole) * sizeof(real));
            store_real((char *)panel, whole, load(tail.bytes));
        }
    }
}

FO_INLINE void pack_any(real *panel, int width, fo_matrix from, fo_format format, ptrdiff_t rows,
                        ptrdiff_t columns, ptrdiff_t first_row)
{
    const ptrdiff_t whole = (columns + LANES - 1) / LANES * LANES;
    for (ptrdiff_t row = first_row; row < rows; row++) {
        const char *const source = from.data + row * from.row_step;
        for (ptrdiff_t column = 0; column < columns; column++)
            panel[row * width + column] = read_element(source + column * from.column_step, format);
        for (ptrdiff_t column = columns; column < whole && column < width; column++)
            panel[row * width + column] = 0;
    }
}

fo_transpose_kernel FO_FOR_ISA(fo_transpose);

static void pack(char *to, int width, fo_matrix from, ptrdiff_t rows, ptrdiff_t columns)
{
    real *const panels = (real *)to;
    const bool same_format = from.format == REAL_FORMAT;
    ptrdiff_t done = 0;
    if (same_format && from.column_step == sizeof(real)) {
        done = columns / width * width;
        if (width == PANEL_WIDTH)
            pack_whole_panels(panels, PANEL_WIDTH, from, rows, columns / width);
        else
            pack_whole_panels(panels, FO_MICRO_ROWS, from, rows, columns / width);
    }
    for (; done < columns; done += width) {
        const ptrdiff_t count = columns - done < width ? columns - done : width;
        real *const panel = panels + done * rows;
        fo_matrix part = from;
        part.data += done * from.column_step;
        ptrdiff_t row = 0;
        if (same_format && from.row_step == sizeof(real) && count == PANEL_WIDTH) {
            row = rows - rows % (FO_STRIP_HEIGHT / sizeof(real));
            FO_FOR_ISA(fo_transpose)((char *)panel, width * sizeof(real), part.data,
                                     from.column_step, sizeof(real), count, row);
        }
        if (same_format && from.column_step == sizeof(real) && width == PANEL_WIDTH)
            pack_last_panel(panel, part, rows, count);
        else if (from.format == FO_FLOAT32)
            pack_any(panel, width, part, FO_FLOAT32, rows, count, row);
        else
            pack_any(panel, width, part, FO_FLOAT64, rows, count, row);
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
