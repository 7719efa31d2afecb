/* The micro-kernel of matrix products, and the packing that feeds it.
 *
 * A product C[i][j] is the sum over k of A[k][i] * B[k][j]. The micro-kernel forms a micro-tile of
 * FO_MICRO_ROWS rows of C from a panel of B, whose width depends on the instruction set. Each
 * element is one chain of fused multiply-adds in the order of k, or four chains if C is a
 * vector. So the width changes no bit. */
#ifndef FO_MULTIPLY_H
#define FO_MULTIPLY_H

#include "fastoptim.h"

enum { FO_MICRO_ROWS = 6, FO_NARROWEST_PANEL = 16, FO_WIDEST_PANEL = 64 };

/* Pointers and steps are in bytes, and all values have the kernel's precision. */
typedef struct {
    ptrdiff_t depth, columns;
    int rows;                     /* up to FO_MICRO_ROWS */
    ptrdiff_t count, a_tile_step; /* micro-tiles, each below the last, and A's step between them */
    fo_matrix a;                  /* from the first k and row */
    const char *b;                /* the first panel, at the first k */
    ptrdiff_t b_step, panel_step; /* from k to k + 1, and from panel to panel */
    char *c;
    ptrdiff_t c_step;
    bool adds;      /* to what C holds */
    bool is_vector; /* whether all of C is one row */
    /* Only for a vector: A and each column of B are contiguous, and a panel is one column. */
    bool by_columns;
    /* Rows that the caller will read next, to be fetched during the arithmetic. */
    int fetch_count;
    struct {
        const char *data;
        int size; /* of an element */
    } fetch[FO_MICRO_ROWS * (FO_OPERANDS - 1)];
} fo_micro_tile;

typedef void fo_multiply_kernel(const fo_micro_tile *micro);

/* Copies `columns` columns of a matrix into panels of `width` columns, each stored row after row.
 * The width is FO_MICRO_ROWS, the kernel's, or a smaller multiple of FO_NARROWEST_PANEL. */
typedef void fo_pack_kernel(char *panels, int width, fo_matrix from, ptrdiff_t rows,
                            ptrdiff_t columns);

/* The largest size among contiguous values, or NaN if there is one. */
typedef double fo_largest_kernel(const char *x, ptrdiff_t length);

/* sums += x, where x has any loadable format. */
typedef void fo_add_kernel(char *sums, const char *x, fo_format format, ptrdiff_t length);

/* out = gain * x + keep * y, where y may be NULL. */
typedef void fo_combine_kernel(char *out, double gain, const char *x, double keep, const char *y,
                               ptrdiff_t length);

typedef struct {
    int panel_width;
    fo_multiply_kernel *multiply;
    fo_pack_kernel *pack;
    fo_largest_kernel *largest;
    fo_add_kernel *add;
    fo_combine_kernel *combine;
} fo_product_kernels;

#endif
