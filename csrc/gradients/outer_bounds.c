/* A bound on an outer gradient's elements, and its norm, found from the factors alone. */
#include <math.h>
#include <stdlib.h>

#include "gradients/outer.h"
#include "product/matmul.h"

/* The product is a sum of one term for each row of the batch. Those terms count as cancelling if
 * the product's sum of squares is below this share of the sum of theirs. */
static const double CANCELLED = 0x1p-12;

typedef struct {
    double largest, sum_squares;
} magnitudes;

static void add_line(magnitudes *m, const char *x, fo_format format, ptrdiff_t length, bool squares)
{
    const fo_kernels *kernels = fo_current_kernels();
    if (squares) {
        m->sum_squares += kernels->sum_squares(x, format, length, 1);
        return;
    }
    const double largest = fo_in_precision(kernels, format)->product->largest(x, length);
    m->largest = largest > m->largest || isnan(largest) ? largest : m->largest;
}

static magnitudes measure(fo_matrix x, ptrdiff_t rows, ptrdiff_t columns, bool squares)
{
    const ptrdiff_t size = fo_format_size(x.format);
    magnitudes m = {0};
    if (x.column_step != size && x.row_step == size)
        return measure((fo_matrix){x.data, x.column_step, size, x.format}, columns, rows, squares);
    if (x.column_step == size && x.row_step == columns * size)
        columns *= rows, rows = 1;
    const ptrdiff_t length = x.column_step == size ? columns : 1;
    for (ptrdiff_t row = 0; row < rows; row++)
        for (ptrdiff_t column = 0; column < columns; column += length)
            add_line(&m, x.data + row * x.row_step + column * x.column_step, x.format, length,
                     squares);
    return m;
}

int fo_outer_exponent(const fo_source *source)
{
    const fo_outer *outer = source->data;
    const fo_product *p = &outer->product;
    const fo_matrix stored = {outer->stored.data, 0, fo_format_size(p->precision), p->precision};
    const bool is_smaller = source->size <= p->depth * (p->rows + p->columns);
    double bound = outer->is_stored && is_smaller && !fo_has_other_terms(source->tensor)
                       ? measure(stored, 1, source->size, false).largest
                       : measure(p->a, p->depth, p->rows, false).largest *
                             measure(p->b, p->depth, p->columns, false).largest * p->depth;
    if (outer->rows)
        bound += ldexp(1, fo_rows_exponent(outer->rows, source->threads));
    /* One more bit than the bound needs covers the product's rounding errors. */
    return !isfinite(bound) ? FO_ANY_FINITE + 2 : bound > 0 ? ilogb(bound) + 2 : -FO_ANY_FINITE;
}

/* A factor's Gram matrix: the inner products of its rows with each other. */
static fo_product gram_of(fo_matrix x, ptrdiff_t depth, ptrdiff_t columns)
{
    const fo_matrix t = {x.data, x.column_step, x.row_step, x.format};
    return (fo_product){t, t, columns, depth, depth, .precision = FO_FLOAT64};
}

bool fo_has_quick_norm(double rows, double columns, double batch)
{
    /* Both are counted in multiply-adds. Packing a row for a Gram matrix costs as much as a hundred
     * more rows would. */
    const double of_grams = batch * (batch + 100) * (rows + columns);
    return of_grams < fmin(batch, 16) * rows * columns;
}

/* The sum of squares of A^T B is the sum of (A A^T) * (B B^T), element by element. */
double fo_outer_sum_squares(const fo_source *source)
{
    const fo_outer *outer = source->data;
    const fo_product *p = &outer->product;
    const ptrdiff_t depth = p->depth;
    if (outer->is_stored || fo_has_other_terms(source->tensor) ||
        !fo_has_quick_norm(p->rows, p->columns, depth))
        return NAN;
    const fo_product of_a = gram_of(p->a, depth, p->rows), of_b = gram_of(p->b, depth, p->columns);
    const size_t for_a = fo_packed_bytes(&of_a), for_b = fo_packed_bytes(&of_b);
    double *const x = malloc(2 * depth * depth * sizeof *x + (for_a > for_b ? for_a : for_b));
    if (!x)
        return NAN;
    double *const y = x + depth * depth;
    char *const memory = (char *)(y + depth * depth);
    fo_matmul(of_a, (fo_matmul_result){(char *)x, .gain = 1, .symmetric = true}, memory,
              source->threads);
    fo_matmul(of_b, (fo_matmul_result){(char *)y, .gain = 1, .symmetric = true}, memory,
              source->threads);
    double sum = 0, terms = 0;
    for (ptrdiff_t i = 0; i < depth * depth; i++)
        sum += x[i] * y[i];
    for (ptrdiff_t i = 0; i < depth * depth; i += depth + 1)
        terms += x[i] * y[i];
    free(x);
    /* Squares of float64 factors may have underflowed. Those of float32 factors fit in a double. */
    const bool in_range =
        (p->a.format == FO_FLOAT32 && p->b.format == FO_FLOAT32) || terms > 0x1p-500;
    return in_range && sum >= CANCELLED * terms && sum < INFINITY ? sum : NAN;
}

/* Switches to float64 if the terms cancel, since a float32 product is then mostly error. */
bool fo_sharpen_outer(fo_source *source, double sum_squares, fo_result *result)
{
    const fo_product *p = &((const fo_outer *)source->data)->product;
    if (p->precision == FO_FLOAT64 || !p->depth)
        return false;
    /* A narrow product costs no more than reading its factors, so only their first rows are read.
     */
    const double share = (double)p->rows * p->columns / (p->rows + p->columns + 1) / 64;
    const ptrdiff_t read = smaller(p->depth, 16 + share * p->depth);
    const double terms = measure(p->a, read, p->rows, true).sum_squares / read *
                         measure(p->b, read, p->columns, true).sum_squares / read * p->depth;
    if (!(sum_squares < CANCELLED * terms))
        return false;
    if (!fo_pack_outer(source, FO_FLOAT64))
        result->outcome = FO_NO_MEMORY;
    return true;
}
