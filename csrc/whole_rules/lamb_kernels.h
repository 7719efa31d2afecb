/* The kernels of LAMB. */
#ifndef FO_LAMB_KERNELS_H
#define FO_LAMB_KERNELS_H

#include "whole_rules/chunks.h"

typedef struct {
    fo_measure_kernel *measure_adam;
} fo_lamb_kernels;
FO_DECLARE_KERNELS(fo_lamb_kernels)

#endif
