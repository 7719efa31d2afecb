# Turning what users pass as a gradient into something that can be read in place.
# Needs tree.pxi, arrays.pxi and tensors.pxi.
cimport cython
cimport numpy as cnp

import numpy as np

from fastoptim._binding.gradients import Rows


@cython.final
@cython.internal
cdef class ReadableRows:
    cdef cnp.ndarray ids  # C-contiguous int64
    cdef object values  # C-contiguous, in a format that the kernels read


cdef inline bint is_readable(gradient) noexcept:
    return cnp.PyArray_CheckExact(gradient) and ndarray_format(<cnp.ndarray>gradient) != NO_FORMAT


cdef readable_gradient(gradient):
    """May run any Python code. Its errors continue a sentence that names the gradient."""
    if is_readable(gradient):
        return gradient
    if isinstance(gradient, Rows):
        return readable_rows(gradient)
    if is_tensor(gradient):
        return readable_tensor(gradient)
    if is_masked(gradient) and np.ma.is_masked(gradient):
        raise TypeError("has masked elements (fill them, as with .filled(0))")
    try:
        array = np.asarray(gradient)
    except ValueError as error:
        raise ValueError(f"is not an array ({error})") from error
    if is_readable(array):
        return array
    if np.can_cast(array.dtype, np.float32):
        return array.astype(np.float32)  # ml_dtypes' 8-bit and 4-bit types
    boxed = array.dtype == object and not array.ndim
    kind = f"is {a_kind(gradient)}" if boxed else f"has dtype {array.dtype}"
    raise TypeError(f"{kind} (it must be an array of real numbers)")


cdef ReadableRows readable_rows(rows):
    cdef ReadableRows result = ReadableRows()
    cdef ArrayInfo info
    cdef cnp.ndarray ids = cnp.PyArray_FROM_O(rows.ids)
    if is_masked(ids) or not cnp.PyArray_ISINTEGER(ids) and cnp.PyArray_SIZE(ids):
        raise TypeError(f"has ids of dtype {ids.dtype} (they must be plain integers)")
    result.ids = cnp.PyArray_FROM_OTF(
        ids, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST)

    values = rows.values
    if isinstance(values, Rows):
        raise TypeError("has Rows as its values (they must be an array)")
    values = readable_gradient(values)
    if cnp.PyArray_Check(values):
        read_ndarray(values, &info)
        if info.strides != NULL or info.swapped or not is_loadable(info.format):
            values = values.astype(np.float64, order="C")
    else:
        values = contiguous_float_tensor(values)
    result.values = values
    return result
