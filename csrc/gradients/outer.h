/* A gradient that is a product of two factors, with at most a dense term and some rows added. */
#ifndef FO_OUTER_H
#define FO_OUTER_H

#include "gradients/merge_rows.h"
#include "gradients/source.h"
#include "product/product.h"

typedef struct {
    fo_product product;
    bool transposed; /* whether its tiles are those of B^T A, for weights in Fortran order */
    bool is_stored;  /* whether the whole gradient is in `stored`, and no tiles are formed */
    fo_array stored;
    fo_memory *memory; /* for the packed factors or the stored product */
    fo_rows *rows;     /* the rows that are added, in ascending order; may be NULL */
} fo_outer;

static inline bool fo_has_other_terms(const fo_tensor *tensor)
{
    return tensor->gradient.row_ids || tensor->view.arrays[FO_GRADIENT].data;
}

/* outer.c. Packs the factors in this precision, or stores their product. Returns false if there is
 * no memory. */
bool fo_pack_outer(fo_source *source, fo_format precision);

/* outer_tiles.c */
fo_walk_source fo_walk_outer;
/* Adds the dense term and the rows to a stored product. Returns false if there is no memory. */
bool fo_add_outer_terms(const fo_source *source);

/* outer_bounds.c */
/* Whether the factors give the norm of a product sooner than storing it would. */
bool fo_has_quick_norm(double rows, double columns, double batch);
int fo_outer_exponent(const fo_source *source);
double fo_outer_sum_squares(const fo_source *source);
bool fo_sharpen_outer(fo_source *source, double sum_squares, fo_result *result);

#endif
