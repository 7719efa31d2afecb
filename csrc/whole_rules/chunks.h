/* The kernels of whole rules work on chunks: short arrays in the arithmetic's format, which stay in
 * the first-level cache from one kernel to the next. */
#ifndef FO_CHUNKS_H
#define FO_CHUNKS_H

#include "kernels/kernels.h"

enum { FO_CHUNK = 2048 };

/* A chunk has room for the zeros that pad it to a multiple of FO_PARTIALS. */
typedef struct {
    _Alignas(64) char bytes[(FO_CHUNK + FO_PARTIALS) * sizeof(double)];
} fo_chunk;

/* A kernel may overwrite this many chunks at its argument `spare`. */
enum { FO_SPARE_CHUNKS = 2 + FO_MAX_ELEMENT_SLOTS };

/* A chunk's worth of gradients: `scale` times these values, in the arithmetic's format. */
typedef struct {
    const char *values;
    double scale;
} fo_scaled;

/* Where the elements of a run lie among matrices of `rows` by `columns`, in C order. */
typedef struct {
    ptrdiff_t position, length, rows, columns;
} fo_matrix_span;

/* Adds the squares of the run's weights to sums[0], and the squares of the move that the plan would
 * make to sums[1]. It writes nothing to the run. */
typedef void fo_measure_kernel(const fo_plan *plan, const fo_run *run, double sums[2],
                               fo_chunk *spare);

typedef struct {
    /* The run's gradient as the plan's rule would receive it: in place, or in `buffer`. */
    fo_scaled (*gradient)(const fo_plan *plan, const fo_run *run, fo_chunk *buffer,
                          fo_chunk *spare);
    /* Adds `gain` times each row's squares to its entry in `by_row`, and each column's squares to
     * `by_column` unless that is NULL. Both arrays have the arithmetic's format, and cover all the
     * tensor's matrices. */
    void (*add_squares)(fo_scaled g, fo_matrix_span span, double gain, char *by_row,
                        char *by_column);
} fo_chunk_kernels;
FO_DECLARE_KERNELS(fo_chunk_kernels)

#endif
