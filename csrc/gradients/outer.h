/* A gradient that is a product of two factors, with at most a dense term and some rows added. */
#ifndef FO_OUTER_H
#define FO_OUTER_H

#include "gradients/merge_rows.h"
#include "gradients/source.h"
#include "product/product.h"

typedef struct {
    fo_product product;
    bool transposed; /* whether it is formed as B^T A, for Fortran order or few columns */
    bool is_stored;  /* whether the whole product is in `stored`, and no tiles are formed */
    fo_array stored;
    ptrdiff_t stored_strides[2];
    fo_memory *memory; /* for the packed factors and the stored product */
    fo_rows *rows;     /* the rows that are added, in ascending order; may be NULL */
} fo_outer;

/* outer.c. Packs the factors in this precision, or stores their product. Returns false if there is
 * no memory. */
bool fo_pack_outer(fo_source *source, fo_format precision);

/* outer_tiles.c */
fo_walk_source fo_walk_outer;

/* outer_bounds.c */
/* Whether the factors give the norm of a product sooner than storing it would. */
bool fo_has_quick_norm(double rows, double columns, double batch);
int fo_outer_exponent(const fo_source *source);
double fo_outer_sum_squares(const fo_source *source);
bool fo_sharpen_outer(fo_source *source, double sum_squares, fo_result *result);

#endif
