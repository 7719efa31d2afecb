# Turning what users pass as a gradient into something that can be read in place.
# Needs tree.pxi, arrays.pxi and tensors.pxi.
cimport core
cimport cython
cimport numpy as cnp

import math

import numpy as np

from fastoptim._gradients import Outer, Rows, Sum


@cython.final
@cython.internal
cdef class ReadableRows:
    cdef cnp.ndarray ids  # C-contiguous int64
    cdef object values  # C-contiguous, in a format that the kernels read


@cython.final
@cython.internal
cdef class ReadableOuter:
    cdef cnp.ndarray a, b  # aligned matrices of float32 or float64
    cdef object dense
    cdef ReadableRows rows
    cdef list given  # the caller's own factors, of which those may be copies


cdef inline bint is_readable(gradient) noexcept:
    return cnp.PyArray_CheckExact(gradient) and ndarray_format(<cnp.ndarray>gradient) != NO_FORMAT


cdef readable_gradient(gradient):
    """May run any Python code. Its errors continue a sentence that names the gradient."""
    if is_readable(gradient):
        return gradient
    if isinstance(gradient, Rows):
        return readable_rows(gradient)
    if isinstance(gradient, Outer):
        return readable_outer((gradient,), None, None)
    if isinstance(gradient, Sum):
        return readable_outer(gradient.outers, gradient.rows, gradient.dense)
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
    if isinstance(values, (Rows, Outer, Sum)):
        raise TypeError(f"has {type(values).__name__} as its values (they must be an array)")
    values = readable_gradient(values)
    if cnp.PyArray_Check(values):
        read_ndarray(values, &info)
        if info.strides != NULL or info.swapped or not is_loadable(info.format):
            values = values.astype(np.float64, order="C")
    else:
        values = contiguous_float_tensor(values)
    result.values = values
    return result


cdef cnp.ndarray readable_array(value):
    value = readable_gradient(value)
    if cnp.PyArray_Check(value):
        return value
    if is_tensor(value):
        return tensor_as_ndarray(value)
    raise TypeError("has a term or factor that is not an array")


cdef cnp.ndarray as_factor(cnp.ndarray array):
    cdef ArrayInfo info
    read_ndarray(array, &info)
    if info.format not in (core.FO_FLOAT32, core.FO_FLOAT64) or info.swapped or not info.aligned:
        array = array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else np.float64)
    if info.ndim == 2:
        return array
    shape = as_tuple(<const ptrdiff_t *>array.shape, array.ndim)
    return array.reshape(math.prod(shape[:-1]), shape[-1])


cdef ReadableOuter readable_outer(outers, rows, dense):
    """Several products are one, over all of their batches."""
    cdef ReadableOuter result = ReadableOuter()
    cdef cnp.ndarray a, b
    cdef list lefts = [], rights = []
    result.given = []
    for outer in outers:
        a, b = readable_array(outer.a), readable_array(outer.b)
        if not (a.ndim and a.ndim == b.ndim and same_values(
                <const ptrdiff_t *>a.shape, <const ptrdiff_t *>b.shape, a.ndim - 1)):
            raise ValueError(f"has factors of shapes {np.shape(a)} and {np.shape(b)} (all but "
                             "their last axes are the batch, and must agree)")
        result.given += a, b
        lefts.append(as_factor(a))
        rights.append(as_factor(b))
    result.a, result.b = lefts[0], rights[0]
    if len(lefts) > 1:
        shapes = {(x.shape[1], y.shape[1]) for x, y in zip(lefts, rights)}
        if len(shapes) > 1:
            raise ValueError(f"adds products of different shapes, {sorted(shapes)}")
        result.a, result.b = np.concatenate(lefts), np.concatenate(rights)
    if dense is not None:
        result.dense = readable_array(dense)
    if rows is not None:
        result.rows = readable_rows(rows)
        result.rows.values = readable_array(result.rows.values)
        result.given.append(result.rows.values)
    return result


cdef bint read_factor(cnp.ndarray array, core.fo_matrix *matrix, ptrdiff_t *shape) noexcept:
    """Returns False if it is no longer what `as_factor` returned."""
    cdef ArrayInfo info
    read_ndarray(array, &info)
    if info.ndim != 2 or info.format not in (core.FO_FLOAT32, core.FO_FLOAT64) or info.swapped:
        return False
    shape[0], shape[1] = info.shape[0], info.shape[1]
    matrix[0] = core.fo_matrix(info.data, shape[1] * info.itemsize, info.itemsize, info.format)
    if info.strides != NULL:
        matrix.row_step, matrix.column_step = info.strides[0], info.strides[1]
    return True
