#include <string.h>

#include "kernels/kernels.h"
#include "layout/gather.h"

#define INLINE static inline __attribute__((always_inline))

static char *cell(fo_grid grid, ptrdiff_t column, ptrdiff_t row)
{
    return grid.data + column * grid.column_step + row * grid.row_step;
}

static fo_grid from_cell(fo_grid grid, ptrdiff_t column, ptrdiff_t row)
{
    return (fo_grid){cell(grid, column, row), grid.column_step, grid.row_step};
}

INLINE void copy_cells(fo_grid to, fo_grid from, int size, ptrdiff_t columns, ptrdiff_t rows)
{
    for (ptrdiff_t row = 0; row < rows; row++)
        for (ptrdiff_t column = 0; column < columns; column++)
            memcpy(cell(to, column, row), cell(from, column, row), size);
}

/* `to` is contiguous along its rows, and `from` along its columns. */
INLINE void transpose(fo_grid to, fo_grid from, int size, ptrdiff_t columns, ptrdiff_t rows)
{
    const ptrdiff_t whole_columns = columns - columns % (FO_STRIP_WIDTH / size);
    const ptrdiff_t whole_rows = rows - rows % (FO_STRIP_HEIGHT / size);
    fo_current_kernels()->transpose(to.data, to.row_step, from.data, from.column_step, size,
                                    whole_columns, whole_rows);
    if (whole_columns < columns)
        copy_cells(from_cell(to, whole_columns, 0), from_cell(from, whole_columns, 0), size,
                   columns - whole_columns, whole_rows);
    if (whole_rows < rows)
        copy_cells(from_cell(to, 0, whole_rows), from_cell(from, 0, whole_rows), size, columns,
                   rows - whole_rows);
}

static fo_grid flipped(fo_grid grid)
{
    return (fo_grid){grid.data, grid.row_step, grid.column_step};
}

INLINE void copy_sized(fo_grid to, fo_grid from, int size, ptrdiff_t columns, ptrdiff_t rows)
{
    if (size > 2 && to.column_step == size && from.row_step == size)
        transpose(to, from, size, columns, rows);
    else if (size > 2 && from.column_step == size && to.row_step == size)
        transpose(flipped(to), flipped(from), size, rows, columns);
    else
        copy_cells(to, from, size, columns, rows);
}

static void copy(fo_grid to, fo_grid from, int size, ptrdiff_t columns, ptrdiff_t rows)
{
    if (size == 4)
        copy_sized(to, from, 4, columns, rows);
    else if (size == 8)
        copy_sized(to, from, 8, columns, rows);
    else
        copy_sized(to, from, 2, columns, rows);
}

typedef union {
    char bytes[sizeof(long double)];
    int8_t i8;
    int16_t i16;
    int32_t i32;
    int64_t i64;
    uint64_t u64;
    long double wide;
} scalar;

INLINE double as_double(scalar x, fo_format format)
{
    switch (format) {
    case FO_INT8:
        return x.i8;
    case FO_INT16:
        return x.i16;
    case FO_INT32:
        return x.i32;
    case FO_UINT64:
        return (double)x.u64;
    case FO_BOOL:
        return x.u64 != 0;
    case FO_LONG_DOUBLE:
        return (double)x.wide;
    default: /* int64, or unsigned and zero beyond its size */
        return (double)x.i64;
    }
}

INLINE scalar reversed(scalar x, int size)
{
    if (size <= 8)
        return (scalar){.u64 = __builtin_bswap64(x.u64) >> (64 - 8 * size)};
    scalar y = x;
    for (int k = 0; k < size; k++)
        y.bytes[k] = x.bytes[size - 1 - k];
    return y;
}

/* Elements that a kernel can read keep their format, and the others become doubles. */
INLINE void convert(fo_grid buffer, fo_grid source, fo_format format, bool swapped,
                    ptrdiff_t columns, ptrdiff_t rows)
{
    const int size = fo_formats[format].size;
    /* A loadable format comes here only if it is swapped, so its loop needs no branch. */
    swapped = size > 1 && (swapped || fo_formats[format].loadable);
    for (ptrdiff_t row = 0; row < rows; row++)
#pragma GCC unroll 4
        for (ptrdiff_t column = 0; column < columns; column++) {
            scalar x = {.u64 = 0};
            memcpy(x.bytes, cell(source, column, row), size);
            x = swapped ? reversed(x, size) : x;
            if (fo_formats[format].loadable)
                memcpy(cell(buffer, column, row), x.bytes, size);
            else
                memcpy(cell(buffer, column, row), &(double){as_double(x, format)}, sizeof(double));
        }
}

void fo_gather(fo_grid buffer, fo_grid source, const fo_array *array, ptrdiff_t columns,
               ptrdiff_t rows)
{
    if (fo_is_loadable(array)) {
        copy(buffer, source, fo_format_size(array->format), columns, rows);
        return;
    }
    /* Each format gets its own loop, in which a conversion is an instruction or two. */
#define CASE(format)                                                                               \
    case format:                                                                                   \
        convert(buffer, source, format, array->swapped, columns, rows);                            \
        break
    switch (array->format) {
        CASE(FO_FLOAT32);
        CASE(FO_FLOAT64);
        CASE(FO_BFLOAT16);
        CASE(FO_FLOAT16);
        CASE(FO_LONG_DOUBLE);
        CASE(FO_INT8);
        CASE(FO_INT16);
        CASE(FO_INT32);
        CASE(FO_INT64);
        CASE(FO_UINT8);
        CASE(FO_UINT16);
        CASE(FO_UINT32);
        CASE(FO_UINT64);
        CASE(FO_BOOL);
    }
}

void fo_scatter(fo_grid target, fo_grid buffer, int itemsize, ptrdiff_t columns, ptrdiff_t rows)
{
    copy(target, buffer, itemsize, columns, rows);
}
