/* The product A^T B of two factors, formed a tile at a time. */
#ifndef FO_PRODUCT_H
#define FO_PRODUCT_H

#include "integers.h"
#include "kernels/kernels.h"
#include "threads/tasks.h"

/* A tile starts at a multiple of FO_MICRO_ROWS and of FO_WIDEST_PANEL. One that is no larger than
 * this fits in FO_TILE_BYTES. */
enum { FO_TILE_ROWS = 48, FO_TILE_COLUMNS = 256, FO_TILE_BYTES = 128 * 1024 };

/* The sum over k is taken this many terms at a time, and those partial sums are added in order. */
enum { FO_PARTIAL_DEPTH = 256 };

typedef struct {
    fo_matrix a, b; /* depth x rows, and depth x columns */
    ptrdiff_t depth, rows, columns;
    fo_format precision;
    bool copies_b; /* Pack B even if it could be read in place. */
    /* Set by fo_pack_product. A factor that is read in place has NULL. */
    const fo_product_kernels *kernels;
    char *packed_a, *packed_b;
} fo_product;

static inline const fo_product_kernels *fo_product_kernels_for(const fo_product *product)
{
    return fo_in_precision(fo_current_kernels(), product->precision)->product;
}

/* The memory that packing needs, which follows the factors' sizes. */
size_t fo_packed_bytes(const fo_product *product);
void fo_pack_product(fo_product *product, char *memory, const fo_threads *threads);

typedef struct {
    ptrdiff_t row, rows, column, columns;
    char *data;
    ptrdiff_t row_step;
    bool adds; /* whether the product is added to what `data` holds */
} fo_tile;

/* Sets the tile's `row_step` if that is 0, and fills its `data`. If `upper`, it may leave out what
 * lies below the product's diagonal. `next` is NULL, or holds flat arrays of the product's shape.
 * Their elements at the tile's place are prefetched during the arithmetic. */
void fo_form_tile(const fo_product *product, fo_tile *tile, bool upper, const fo_view *next);

/* As many threads as the product's multiply-adds justify. */
fo_threads fo_threads_for_product(const fo_threads *threads, const fo_product *product);

#endif
