/* How elements are stored. Code looks a format's properties up here, and never relies on the
 * formats' order. */
#ifndef FASTOPTIM_FORMATS_H
#define FASTOPTIM_FORMATS_H

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    FO_FLOAT32,
    FO_FLOAT64,
    FO_BFLOAT16,
    FO_FLOAT16,
    FO_LONG_DOUBLE,
    FO_INT8,
    FO_INT16,
    FO_INT32,
    FO_INT64,
    FO_UINT8,
    FO_UINT16,
    FO_UINT32,
    FO_UINT64,
    FO_BOOL,
    FO_INT8_BLOCKS, /* state only, and C-contiguous: see fastoptim_int8.h */
    FO_FORMAT_COUNT
} fo_format;

typedef struct {
    const char *name;
    uint8_t size;
    uint8_t exponent_bits, mantissa_bits; /* of a loadable format; typical bits for int8 blocks */
    bool loadable;   /* kernels read it; any other is converted to float64 first */
    bool storable;   /* kernels write it, so weights and state may have it */
    bool stochastic; /* it is rounded stochastically when written */
} fo_format_info;

static const fo_format_info fo_formats[FO_FORMAT_COUNT] = {
    [FO_FLOAT32] = {"float32", 4, 8, 23, .loadable = true, .storable = true},
    [FO_FLOAT64] = {"float64", 8, 11, 52, .loadable = true, .storable = true},
    [FO_BFLOAT16] = {"bfloat16", 2, 8, 7, .loadable = true, .storable = true, .stochastic = true},
    [FO_FLOAT16] = {"float16", 2, 5, 10, .loadable = true},
    [FO_LONG_DOUBLE] = {"long double", .size = sizeof(long double)},
    [FO_INT8] = {"int8", .size = 1},
    [FO_INT16] = {"int16", .size = 2},
    [FO_INT32] = {"int32", .size = 4},
    [FO_INT64] = {"int64", .size = 8},
    [FO_UINT8] = {"uint8", .size = 1},
    [FO_UINT16] = {"uint16", .size = 2},
    [FO_UINT32] = {"uint32", .size = 4},
    [FO_UINT64] = {"uint64", .size = 8},
    [FO_BOOL] = {"bool", .size = 1},
    [FO_INT8_BLOCKS] = {"int8", .size = 1, .mantissa_bits = 3, .stochastic = true}};

static inline int fo_format_size(fo_format format) { return fo_formats[format].size; }

/* The format that a step computes in, for weights of the given one. */
static inline fo_format fo_arithmetic_format(fo_format weight)
{
    return weight == FO_FLOAT64 ? FO_FLOAT64 : FO_FLOAT32;
}

#endif
