/* Polynomials in the Gram matrix R = X X^T are symmetric, so only half of each is computed. If X is
 * wide enough, several steps are taken on the smaller R alone, and X is multiplied once. */
#include "whole_rules/newton_schulz.h"
#include "integers.h"
#include "product/matmul.h"

/* Rounding gives R small negative eigenvalues, which grow twelvefold in a step. So R is formed
 * again from X after at most this many steps. */
enum { MOST_STEPS_ON_GRAM = 3 };

enum { SQUARES = 4 };

static size_t aligned_bytes(ptrdiff_t elements, fo_format format)
{
    return round_up(elements * fo_format_size(format), 64);
}

static fo_product gram_of(fo_wide_matrix x)
{
    const ptrdiff_t size = fo_format_size(x.format);
    const fo_matrix transposed = {x.data, size, x.columns * size, x.format};
    return (fo_product){transposed, transposed, x.columns, x.rows, x.rows, .precision = x.format};
}

/* square @ y, where `square` is symmetric. */
static fo_product product_of(const char *square, fo_wide_matrix y)
{
    const ptrdiff_t size = fo_format_size(y.format);
    return (fo_product){{square, size, y.rows * size, y.format},
                        {y.data, y.columns * size, size, y.format},
                        y.rows,
                        y.rows,
                        y.columns,
                        .precision = y.format,
                        .copies_b = true};
}

size_t fo_newton_schulz_bytes(fo_wide_matrix x)
{
    const fo_product gram = gram_of(x), last = product_of(NULL, x);
    const size_t for_gram = fo_packed_bytes(&gram), for_last = fo_packed_bytes(&last);
    const size_t packed = for_gram > for_last ? for_gram : for_last;
    return SQUARES * aligned_bytes(x.rows * x.rows, x.format) + round_up(packed, 64);
}

typedef struct {
    fo_wide_matrix x;
    const double *coefficients;
    char *squares[SQUARES], *packed;
    const fo_threads *threads;
} iteration;

static void multiply_squares(const iteration *it, const char *left, char *right,
                             fo_matmul_result result)
{
    result.symmetric = true;
    fo_matmul(product_of(left, (fo_wide_matrix){right, it->x.rows, it->x.rows, it->x.format}),
              result, it->packed, it->threads);
}

/* Takes `steps` steps from gain * X. */
static void iterate_on_gram(const iteration *it, int steps, double gain)
{
    char *const r = it->squares[0], *const q = it->squares[1], *const temporary = it->squares[3];
    const double *k = it->coefficients;
    fo_matmul(gram_of(it->x), (fo_matmul_result){r, .gain = gain * gain, .symmetric = true},
              it->packed, it->threads);
    for (int step = 0; step < steps; step++) {
        char *const p = step ? it->squares[2] : q; /* q is the product of every p so far. */
        multiply_squares(it, r, r,
                         (fo_matmul_result){p, r, .gain = k[2], .keep = k[1], .diagonal = k[0]});
        if (step)
            multiply_squares(it, p, q, (fo_matmul_result){q, .gain = 1});
        if (step + 1 < steps) {
            multiply_squares(it, p, r, (fo_matmul_result){temporary, .gain = 1});
            multiply_squares(it, p, temporary, (fo_matmul_result){r, .gain = 1});
        }
    }
    fo_matmul(product_of(q, it->x), (fo_matmul_result){it->x.data, .gain = gain}, it->packed,
              it->threads);
}

void fo_newton_schulz(fo_wide_matrix x, double norm, const double coefficients[3], int steps,
                      char *spare, const fo_threads *threads)
{
    iteration it = {x, coefficients, .packed = spare, .threads = threads};
    for (int k = 0; k < SQUARES; k++) {
        it.squares[k] = it.packed;
        it.packed += aligned_bytes(x.rows * x.rows, x.format);
    }
    double gain = 1 / norm;
    /* The first product includes the division by the norm at no cost. If the squares in that
     * product might overflow or underflow, X is divided beforehand. */
    if (!steps || !(norm > 0x1p-30 && norm < 0x1p30)) {
        fo_in_precision(fo_current_kernels(), x.format)
            ->product->combine(x.data, gain, x.data, 0, NULL, x.rows * x.columns);
        gain = 1;
    }
    const int most = 4 * x.columns >= 5 * x.rows ? MOST_STEPS_ON_GRAM : 1;
    for (int rounds = (steps + most - 1) / most; rounds; rounds--, gain = 1) {
        iterate_on_gram(&it, steps / rounds, gain);
        steps -= steps / rounds;
    }
}
