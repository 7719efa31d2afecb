/* Gathers one instruction set's kernels. */
#include "kernels/kernels.h"
#include "kernels/rows.h"
#include "simd.h"

#define STRING_(x) #x
#define STRING(x) STRING_(x)

fo_plan_kernel FO_FOR_ISA(fo_plan_32), FO_FOR_ISA(fo_plan_64);
fo_catch_up_kernel FO_FOR_ISA(fo_catch_up_32), FO_FOR_ISA(fo_catch_up_64);
extern const fo_product_kernels FO_FOR_ISA(fo_product_kernels_32),
    FO_FOR_ISA(fo_product_kernels_64);
fo_sum_squares_kernel FO_FOR_ISA(fo_sum_squares);
fo_all_below_kernel FO_FOR_ISA(fo_all_below);
extern const fo_row_kernels FO_FOR_ISA(fo_row_kernels);
fo_transpose_kernel FO_FOR_ISA(fo_transpose);
fo_decode_int8_kernel FO_FOR_ISA(fo_decode_int8);
fo_encode_int8_kernel FO_FOR_ISA(fo_encode_int8);

const fo_kernels FO_FOR_ISA(fo_kernels) = {
    .name = STRING(FO_ISA),
    .float32 = {FO_FOR_ISA(fo_plan_32), FO_FOR_ISA(fo_catch_up_32),
                &FO_FOR_ISA(fo_product_kernels_32)},
    .float64 = {FO_FOR_ISA(fo_plan_64), FO_FOR_ISA(fo_catch_up_64),
                &FO_FOR_ISA(fo_product_kernels_64)},
    .sum_squares = FO_FOR_ISA(fo_sum_squares),
    .all_below = FO_FOR_ISA(fo_all_below),
    .rows = &FO_FOR_ISA(fo_row_kernels),
    .decode_int8 = FO_FOR_ISA(fo_decode_int8),
    .encode_int8 = FO_FOR_ISA(fo_encode_int8),
    .transpose = FO_FOR_ISA(fo_transpose)};
