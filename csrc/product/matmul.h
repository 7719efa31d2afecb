/* A whole product, stored. */
#ifndef FO_MATMUL_H
#define FO_MATMUL_H

#include "product/product.h"

/* out = gain * product + keep * addend + diagonal * identity. The matrices are C-contiguous. */
typedef struct {
    char *out;
    const char *addend; /* may be NULL, or `out` unless symmetric */
    double gain, keep, diagonal;
    bool symmetric; /* only the upper half is computed, and then mirrored */
} fo_matmul_result;

/* `memory` is for fo_pack_product. `out` may be B, if the product copies it, but not A. Each thread
 * needs FO_TILE_BYTES of scratch space. */
void fo_matmul(fo_product product, fo_matmul_result result, char *memory,
               const fo_threads *threads);

static inline bool fo_is_deep_tile(const fo_product *p)
{
    return p->rows <= FO_TILE_ROWS && p->columns <= FO_TILE_COLUMNS && p->depth > FO_PARTIAL_DEPTH;
}

/* deep.c. Stores such a product in C order, with memory that does not grow with its depth. Returns
 * false if it cannot borrow that memory. */
bool fo_deep_matmul(fo_product product, char *out, const fo_threads *threads);

#endif
