/* The vector operations that the solver rests on, compiled for each instruction set and precision.
 * Every vector is aligned to FO_LINE bytes, and every length is a multiple of that, in bytes. */
#ifndef FO_VECTORS_H
#define FO_VECTORS_H

#include "kernels/kernels.h"

enum { FO_LINE = 64 };

/* The path x + t*d, which stops in each element at its bounds. Without bounds, `lower` is NULL. */
typedef struct {
    const char *x, *d, *lower, *upper;
    double t;
} fo_ray;

/* H = factor*H + s*a' + a*s', and then H times each of two vectors. */
typedef struct {
    double *triangle;
    double factor;
    const double *s, *a, *vectors[2];
} fo_triangle_pass;

typedef struct {
    /* Adds row i's product with `a` to sums[i] and, unless `b` is NULL, that with `b` to
     * sums[count + i]. `offset` applies to the rows alone. */
    void (*dots)(double *sums, char *const *rows, int count, ptrdiff_t offset, ptrdiff_t bytes,
                 const char *a, const char *b);
    /* out = factor*base + the sum of weights[i]*rows[i]. `out` may be `base`. */
    void (*combine)(char *out, double factor, const char *base, char *const *rows,
                    const double *weights, int count, ptrdiff_t offset, ptrdiff_t bytes);
    void (*multiply)(char *out, const char *a, const char *b, ptrdiff_t bytes);
    /* change = new - old, and then old = new. */
    void (*replace)(char *change, char *old, const char *new, ptrdiff_t bytes);
    /* The largest element's size; infinite if one is NaN. */
    double (*largest)(const char *x, ptrdiff_t bytes);
    /* The ray's end. Returns its largest element's size as `largest` does, or -1 if it is x. */
    double (*move)(char *out, fo_ray ray, ptrdiff_t bytes);
    /* The ray's end less x. */
    void (*displacement)(char *out, fo_ray ray, ptrdiff_t bytes);
    /* 1 where the ray could go on past its end, and 0 where a bound stops it. t may be -0. */
    void (*unblocked)(char *out, fo_ray ray, ptrdiff_t bytes);
    /* Float64 only. Takes rows `first` to `end`, multiples of 8, and adds to `products`. */
    void (*triangle_rows)(const fo_triangle_pass *pass, ptrdiff_t first, ptrdiff_t end,
                          double *const products[2]);
} fo_vector_kernels;
FO_DECLARE_KERNELS(fo_vector_kernels)

#endif
