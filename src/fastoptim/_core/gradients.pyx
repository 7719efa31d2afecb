"""What users pass as a gradient: its conversion to arrays that the C library can read in place, and
its description there. The message of each error here ends a sentence that names the gradient."""
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from fastoptim._core cimport library as lib
from fastoptim._core.arrays cimport (ArrayInfo, as_tuple, is_loadable, is_masked, read_ndarray,
                                     same_values)
from fastoptim._core.tree cimport a_kind

import math

import numpy as np

from fastoptim._gradients import Outer, Rows, Sum
from fastoptim._tensors import as_ndarray, is_tensor

cnp.import_array()


cdef readable_gradient(gradient):
    """Returns a NumPy array or `Terms`. It may run any Python code."""
    if is_readable(gradient):
        return gradient
    if isinstance(gradient, Rows):
        return row_terms(gradient)
    if isinstance(gradient, Outer):
        return outer_terms((gradient,), None, None)
    if isinstance(gradient, Sum):
        return outer_terms(gradient.outers, gradient.rows, gradient.dense)
    return readable_array(gradient)


cdef cnp.ndarray readable_array(value):
    if is_readable(value):
        return value
    if isinstance(value, (Rows, Outer, Sum)):
        raise TypeError("has a term or factor that is not an array")
    array = plain_array(value)
    if is_readable(array):
        return array
    if np.can_cast(array.dtype, np.float32):
        return array.astype(np.float32)  # ml_dtypes' 8-bit and 4-bit types
    boxed = array.dtype == object and not array.ndim
    kind = f"is {a_kind(value)}" if boxed else f"has dtype {array.dtype}"
    raise TypeError(f"{kind} (it must be an array of real numbers)")


cdef plain_array(value):
    if is_tensor(value):
        return as_ndarray(value)
    if is_masked(value) and np.ma.is_masked(value):
        raise TypeError("has masked elements (fill them, as with .filled(0))")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"is not an array ({error})") from error


cdef class Terms:
    """A gradient that is not one array of its parameter's shape."""

    cdef ptrdiff_t describe(self, lib.fo_tensor *tensor, ArrayInfo *stored) except -1:
        """Checks the terms against the tensor's shape, and fills in its `gradient`.

        `stored` becomes the array for the FO_GRADIENT operand, with NULL data if there is none.
        Returns that array's number of elements. It must run no Python code unless it fails.
        """
        raise NotImplementedError


# Rows

@cython.final
cdef class RowTerms(Terms):
    cdef ptrdiff_t describe(self, lib.fo_tensor *tensor, ArrayInfo *values) except -1:
        cdef ArrayInfo ids
        cdef int row_ndim = tensor.view.ndim - 1
        if row_ndim < 0:
            raise ValueError("is Rows but its parameter is 0-d")
        read_ndarray(self.values, values)
        read_ndarray(self.ids, &ids)
        if (values.strides != NULL or values.swapped or not is_loadable(values.format)
                or ids.strides != NULL or ids.itemsize != 8):
            raise TypeError("has rows that cannot be read")
        if not (values.ndim == ids.ndim + row_ndim
                and same_values(values.shape, ids.shape, ids.ndim)
                and same_values(values.shape + ids.ndim, tensor.view.shape + 1, row_ndim)):
            wanted = as_tuple(ids.shape, ids.ndim) + as_tuple(tensor.view.shape + 1, row_ndim)
            raise ValueError(f"has values of shape {as_tuple(values.shape, values.ndim)} but "
                             f"its ids and its parameter need shape {wanted}")
        tensor.gradient.kind = lib.FO_ROWS
        tensor.gradient.row_ids = <const int64_t *>ids.data
        tensor.gradient.row_count = cnp.PyArray_SIZE(self.ids)
        return cnp.PyArray_SIZE(self.values)

    cdef RowTerms copied(self, int type_number):
        """A copy with values of that dtype, to keep while the caller refills its arrays."""
        cdef RowTerms rows = RowTerms()
        rows.ids = self.ids.copy()
        with np.errstate(over="ignore"):
            rows.values = self.values.astype(cnp.PyArray_DescrFromType(type_number))
        return rows

    cdef int flatten(self, const lib.fo_view *view) except -1:
        """Checks the ids of a copy that `describe` has accepted, and gives them one axis."""
        cdef const int64_t *ids = <const int64_t *>cnp.PyArray_DATA(self.ids)
        cdef Py_ssize_t k, count = cnp.PyArray_SIZE(self.ids), height = view.shape[0]
        for k in range(count):
            if not 0 <= ids[k] < height:
                raise IndexError(f"has row id {ids[k]} but its parameter has {height} rows")
        self.ids = self.ids.ravel()
        self.values = self.values.reshape((count,) + as_tuple(view.shape + 1, view.ndim - 1))
        return 0


cdef RowTerms row_terms(rows):
    cdef RowTerms result = RowTerms()
    cdef ArrayInfo info
    cdef cnp.ndarray ids = cnp.PyArray_FROM_O(rows.ids)
    if is_masked(ids) or not cnp.PyArray_ISINTEGER(ids) and cnp.PyArray_SIZE(ids):
        raise TypeError(f"has ids of dtype {ids.dtype} (they must be plain integers)")
    result.ids = cnp.PyArray_FROM_OTF(
        ids, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST)

    values = rows.values
    if isinstance(values, (Rows, Outer, Sum)):
        raise TypeError(f"has {type(values).__name__} as its values (they must be an array)")
    result.values = readable_array(values)
    read_ndarray(result.values, &info)
    if info.swapped or not is_loadable(info.format):
        result.values = result.values.astype(np.float64, order="C")
    elif info.strides != NULL:
        result.values = result.values.copy()
    return result


cdef RowTerms joined_rows(list parts):
    """The sum of flattened rows."""
    cdef RowTerms rows, joined = RowTerms()
    joined.ids = cnp.PyArray_Concatenate([rows.ids for rows in parts], 0)
    joined.values = cnp.PyArray_Concatenate([rows.values for rows in parts], 0)
    return joined


# Products

@cython.final
@cython.internal
cdef class OuterTerms(Terms):
    cdef cnp.ndarray a, b  # aligned matrices of float32 or float64
    cdef cnp.ndarray dense  # added to the product, or None
    cdef RowTerms rows  # likewise

    cdef ptrdiff_t describe(self, lib.fo_tensor *tensor, ArrayInfo *stored) except -1:
        cdef ptrdiff_t a_shape[2]
        cdef ptrdiff_t b_shape[2]
        if not (read_factor(self.a, &tensor.gradient.a, a_shape)
                and read_factor(self.b, &tensor.gradient.b, b_shape) and a_shape[0] == b_shape[0]):
            raise ValueError("has factors that have changed")
        a_shape[0], a_shape[1], tensor.gradient.batch = a_shape[1], b_shape[1], b_shape[0]
        require_shape(&tensor.view, a_shape, 2)

        tensor.gradient.row_ids = NULL
        if self.rows is not None:
            self.rows.describe(tensor, stored)
            tensor.gradient.row_values = lib.fo_array(stored.data, NULL, stored.format, False)
        tensor.gradient.kind = lib.FO_OUTER
        if self.dense is None:
            stored[0] = ArrayInfo(NULL, NULL, NULL, 0, 0, 0, 0, False, False, False)
            return 0
        read_ndarray(self.dense, stored)
        require_shape(&tensor.view, stored.shape, stored.ndim)
        return tensor.view.size


cdef int require_shape(const lib.fo_view *view, const ptrdiff_t *shape, int ndim) except -1:
    if view.ndim != ndim or not same_values(view.shape, shape, ndim):
        raise ValueError(f"has shape {as_tuple(shape, ndim)} but its parameter has shape "
                         f"{as_tuple(view.shape, view.ndim)}")
    return 0


cdef cnp.ndarray as_factor(cnp.ndarray array):
    cdef ArrayInfo info
    read_ndarray(array, &info)
    if info.format not in (lib.FO_FLOAT32, lib.FO_FLOAT64) or info.swapped or not info.aligned:
        array = array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else np.float64)
    if info.ndim == 2:
        return array
    shape = as_tuple(<const ptrdiff_t *>array.shape, array.ndim)
    return array.reshape(math.prod(shape[:-1]), shape[-1])


cdef OuterTerms outer_terms(outers, rows, dense):
    """Several products become one, whose batch is all of theirs."""
    cdef OuterTerms result = OuterTerms()
    cdef cnp.ndarray a, b
    cdef list lefts = [], rights = []
    result.borrowed = []
    for outer in outers:
        a, b = readable_array(outer.a), readable_array(outer.b)
        if not (a.ndim and a.ndim == b.ndim and same_values(
                <const ptrdiff_t *>a.shape, <const ptrdiff_t *>b.shape, a.ndim - 1)):
            raise ValueError(f"has factors of shapes {np.shape(a)} and {np.shape(b)} (all but "
                             "their last axes are the batch, and must agree)")
        result.borrowed += a, b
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
        result.rows = row_terms(rows)
        result.borrowed.append(result.rows.values)
    return result


cdef bint read_factor(cnp.ndarray array, lib.fo_matrix *matrix, ptrdiff_t *shape) noexcept:
    """Returns False if the array has been changed since `as_factor` returned it."""
    cdef ArrayInfo info
    read_ndarray(array, &info)
    if info.ndim != 2 or info.format not in (lib.FO_FLOAT32, lib.FO_FLOAT64) or info.swapped:
        return False
    shape[0], shape[1] = info.shape[0], info.shape[1]
    matrix[0] = lib.fo_matrix(info.data, shape[1] * info.itemsize, info.itemsize, info.format)
    if info.strides != NULL:
        matrix.row_step, matrix.column_step = info.strides[0], info.strides[1]
    return True


# Complex numbers are stepped as pairs of reals, along one more axis.

cdef as_pairs(array):
    """A view, for any strides."""
    plain = cnp.PyArray_FROM_OF(array, cnp.NPY_ARRAY_ENSUREARRAY)
    return plain[..., None].view(plain.real.dtype)


cdef complex_array(value):
    """A real gradient is a complex one without an imaginary part."""
    array = plain_array(value)
    if array.dtype.kind == "c":
        return array
    array = readable_array(array)
    return array.astype(np.complex64 if np.can_cast(array.dtype, np.float32) else np.complex128)


cdef gradient_as_pairs(gradient, tuple shape):
    """The gradient of a complex parameter of that shape. It may run any Python code."""
    if isinstance(gradient, Rows):
        if not shape:
            raise ValueError("is Rows but its parameter is 0-d")
        return Rows(gradient.ids, as_pairs(complex_array(gradient.values)), copy=False)
    array = complex_array(gradient)
    if array.shape != shape:
        raise ValueError(f"has shape {array.shape} but its parameter has shape {shape}")
    return as_pairs(array)
