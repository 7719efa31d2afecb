/* A product that is formed before its step. */
#include "product/matmul.h"

fo_outcome fo_multiply_factors(char *out, const fo_gradient *g, ptrdiff_t rows, ptrdiff_t columns)
{
    const fo_format precision = g->a.format == FO_FLOAT64 ? FO_FLOAT64 : g->b.format;
    const fo_product product = {g->a, g->b, g->batch, rows, columns, .precision = precision};
    const fo_executor executor = fo_pool_executor();
    const fo_threads threads = {&executor, executor.size, .user_mode = enter_kernel_mode()};
    fo_outcome outcome = FO_NO_MEMORY;
    if (fo_store_product(product, out, &threads))
        outcome = fo_current_kernels()->all_below(out, precision, rows * columns, FO_ANY_FINITE)
                      ? FO_OK
                      : FO_NONFINITE;
    set_fp_mode(threads.user_mode);
    return outcome;
}
