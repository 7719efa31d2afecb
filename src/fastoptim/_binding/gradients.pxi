# Turning what users pass as a gradient into something that can be read in place.
cimport core
cimport cython
cimport numpy as cnp

import numpy as np

from fastoptim._binding.gradients import Rows


@cython.final
@cython.internal
cdef class ReadyRows:
    cdef cnp.ndarray ids  # C-contiguous int64
    cdef object values  # C-contiguous, in a format that the kernels read


cdef inline bint is_ready(gradient) noexcept:
    return cnp.PyArray_CheckExact(gradient) and ndarray_format(<cnp.ndarray>gradient) != NO_FORMAT


cdef inline ready_tensor(gradient):
    # DLPack cannot express torch's lazy negation.
    return gradient.resolve_neg() if gradient.is_neg() else gradient


cdef ready_gradient(gradient):
    """May run any Python code. Its errors continue a sentence that names the gradient."""
    if is_ready(gradient):
        return gradient
    if isinstance(gradient, Rows):
        return ready_rows(gradient)
    if is_tensor(gradient):
        return ready_tensor(gradient)
    if is_masked(gradient) and np.ma.is_masked(gradient):
        raise TypeError("has masked elements (fill them, as with .filled(0))")
    try:
        array = np.asarray(gradient)
    except ValueError as error:
        raise ValueError(f"is not an array ({error})") from error
    if is_ready(array):
        return array
    if np.can_cast(array.dtype, np.float32):
        return array.astype(np.float32)  # ml_dtypes' 8-bit and 4-bit types
    boxed = array.dtype == object and not array.ndim
    kind = f"is {a_kind(gradient)}" if boxed else f"has dtype {array.dtype}"
    raise TypeError(f"{kind} (it must be an array of real numbers)")


cdef ReadyRows ready_rows(rows):
    cdef ReadyRows ready = ReadyRows()
    cdef Source source
    cdef cnp.ndarray ids = cnp.PyArray_FROM_O(rows.ids)
    if is_masked(ids) or not cnp.PyArray_ISINTEGER(ids) and cnp.PyArray_SIZE(ids):
        raise TypeError(f"has ids of dtype {ids.dtype} (they must be plain integers)")
    ready.ids = cnp.PyArray_FROM_OTF(
        ids, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST)

    values = rows.values
    if isinstance(values, Rows):
        raise TypeError("has Rows as its values (they must be an array)")
    values = ready_gradient(values)
    if cnp.PyArray_Check(values):
        read_ndarray(values, &source)
        if source.strides != NULL or source.swapped or source.format > core.FO_FLOAT16:
            values = values.astype(np.float64, order="C")
    else:
        values = (values if values.is_floating_point() else values.double()).contiguous()
    ready.values = values
    return ready
