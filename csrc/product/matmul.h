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

/* store.c. Stores the product in C order. The memory that it borrows does not grow with the depth.
 * Returns false if there is none. */
bool fo_store_product(fo_product product, char *out, const fo_threads *threads);

#endif
