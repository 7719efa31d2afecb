"""The engines."""
cimport numpy as cnp

from fastoptim._core.arrays cimport *
from fastoptim._core.gradients cimport *
from fastoptim._core.spans cimport *
from fastoptim._core.tree cimport *

from fastoptim._gradients import Rows
from fastoptim._tensors import is_tensor, is_truncated

cnp.import_array()

cdef inline bint is_complex_parameter(array) noexcept:
    return cnp.PyArray_Check(array) and (cnp.PyArray_TYPE(array) == cnp.NPY_CFLOAT
                                         or cnp.PyArray_TYPE(array) == cnp.NPY_CDOUBLE)

include "settings.pxi"
include "tensors.pxi"
include "table.pxi"
include "gradient_table.pxi"
include "processes.pxi"
include "engine.pxi"
include "accumulator.pxi"
include "tree_engine.pxi"
include "averaged.pxi"
include "array_engine.pxi"
include "list_engine.pxi"
include "list_averaged.pxi"
