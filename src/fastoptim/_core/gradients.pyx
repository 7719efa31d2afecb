"""What users pass as a gradient: its conversion to arrays that the C library can read in place, and
its description there. The message of each error here ends a sentence that names the gradient."""
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from fastoptim._core cimport library as lib
from fastoptim._core.arrays cimport ArrayInfo, as_tuple, is_loadable, read_ndarray, same_values
from fastoptim._core.tree cimport a_kind

import math

import numpy as np

from fastoptim import _row_lists
from fastoptim._core.factors import Identity, leaves, product
from fastoptim._gradients import Outer, Rows, Sum, add_arrays, as_rows, rows_of
from fastoptim._row_lists import RowList, flattened, integers, joined, plain_array, values_by_id

cnp.import_array()


cdef readable_gradient(gradient):
    """Returns a NumPy array or `Terms`. It may run any Python code."""
    if is_readable(gradient):
        return gradient
    if type(gradient) is Outer:
        a, b = gradient._a, gradient._b
        if type(a) is Identity:
            return readable_array(b)
        if is_float_matrix(a) and is_float_matrix(b) and len(a) == len(b):
            return product_terms(a, b, [a, b])
        if cnp.PyArray_CheckExact(a):
            return outer_terms((gradient,), None, None)
    if isinstance(gradient, Sum):
        return outer_terms(leaves(gradient._tree), gradient.rows, gradient.dense)
    rows = gradient if type(gradient) is Rows else as_rows(gradient)
    if rows is not None:
        return row_terms(rows)
    if isinstance(gradient, Outer):
        return outer_terms((gradient,), None, None)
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
        cdef const lib.fo_view *view = &tensor.view
        cdef int row_ndim = view.ndim - 1
        if row_ndim < 0:
            raise ValueError("is Rows but its parameter is 0-d")
        read_ndarray(self.values, values)
        read_ndarray(self.ids, &ids)
        if not (is_packed(values) and is_int64(&ids)):
            raise TypeError("has rows that cannot be read")
        tensor.gradient.kind = lib.FO_ROWS
        tensor.gradient.as_dense = self.as_dense
        tensor.gradient.row_ids = <const int64_t *>ids.data
        tensor.gradient.row_count = cnp.PyArray_SIZE(self.ids)
        if tensor.gradient.row_count > lib.FO_MAX_ROW_IDS:
            raise ValueError(f"has more than {lib.FO_MAX_ROW_IDS} ids")
        self.describe_bags(&tensor.gradient)

        if self.offsets is not None:  # The values have a row for each bag.
            ids.shape, ids.ndim = &tensor.gradient.bags.count, 1
        if self.height is not None and not (
                self.height == view.shape[0] and values.ndim == view.ndim
                and same_values(values.shape + 1, view.shape + 1, row_ndim)):
            shape = (self.height,) + as_tuple(values.shape + 1, values.ndim - 1)
            raise ValueError(f"has shape {shape} but its parameter has shape "
                             f"{as_tuple(view.shape, view.ndim)}")
        if not (values.ndim == ids.ndim + row_ndim
                and same_values(values.shape, ids.shape, ids.ndim)
                and same_values(values.shape + ids.ndim, view.shape + 1, row_ndim)):
            wanted = as_tuple(ids.shape, ids.ndim) + as_tuple(view.shape + 1, row_ndim)
            raise ValueError(f"has values of shape {as_tuple(values.shape, values.ndim)} but "
                             f"its ids and its parameter need shape {wanted}")
        return cnp.PyArray_SIZE(self.values)

    cdef int describe_bags(self, lib.fo_gradient *gradient) except -1:
        """The arrays were checked when they were converted, but may have been reshaped since."""
        cdef ArrayInfo info
        gradient.bags = lib.fo_bags(NULL, 0, lib.fo_array(NULL, NULL, 0, False))
        if self.offsets is None:
            return 0
        read_ndarray(self.offsets, &info)
        gradient.bags.offsets = <const int64_t *>info.data
        gradient.bags.count = cnp.PyArray_SIZE(self.offsets) - 1
        if not is_int64(&info) or gradient.bags.count < (gradient.row_count > 0):
            raise ValueError("has offsets that have changed")
        if self.weights is not None:
            read_ndarray(self.weights, &info)
            gradient.bags.weights = lib.fo_array(info.data, NULL, info.format, False)
            if not (is_packed(&info) and info.itemsize >= 4
                    and cnp.PyArray_SIZE(self.weights) == gradient.row_count):
                raise ValueError("has weights that have changed")
        return 0

    cdef as_list(self):
        return RowList(self.ids, self.values, self.offsets, self.weights, self.height)

    cdef RowTerms copied(self, int type_number):
        """A copy with values of that dtype, to keep while the caller refills its arrays."""
        with np.errstate(over="ignore"):
            values = self.values.astype(cnp.PyArray_DescrFromType(type_number))
        offsets = None if self.offsets is None else self.offsets.copy()
        weights = None if self.weights is None else self.weights.copy()
        return terms_of(self.ids.copy(), values, offsets, weights, self.height, self.as_dense)

    cdef int flatten(self, const lib.fo_view *view) except -1:
        """Checks the ids of a copy that `describe` has accepted, and gives them one axis."""
        cdef const int64_t *ids = <const int64_t *>cnp.PyArray_DATA(self.ids)
        cdef Py_ssize_t k, count = cnp.PyArray_SIZE(self.ids), height = view.shape[0]
        for k in range(count):
            if not 0 <= ids[k] < height:
                raise IndexError(f"has row id {ids[k]} but its parameter has {height} rows")
        self.height = None  # The parameter may grow while the rows are kept.
        if self.offsets is None:
            self.ids = self.ids.ravel()
            self.values = self.values.reshape((count,) + as_tuple(view.shape + 1, view.ndim - 1))
        return 0

    cdef tuple plain(self):
        """The ids of flattened rows, and a row of values for each."""
        values = values_by_id(self.as_list())
        return self.ids, values.astype(self.values.dtype, copy=False)

    cdef add_to(self, dense):
        """Adds flattened rows to an array."""
        _row_lists.add_to(dense, self.as_list())


cdef inline bint is_packed(const ArrayInfo *array) noexcept:
    """Whether the kernels can read it as one run."""
    return array.strides == NULL and not array.swapped and is_loadable(array.format)


cdef inline bint is_int64(const ArrayInfo *array) noexcept:
    return array.format == lib.FO_INT64 and array.strides == NULL and array.aligned


cdef cnp.ndarray packed_integers(value):
    if not (cnp.PyArray_CheckExact(value) and cnp.PyArray_ISINTEGER(value)):
        value = integers(value, "ids")
    return cnp.PyArray_FROM_OTF(
        value, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST)


cdef cnp.ndarray packed_floats(value, int least_itemsize):
    cdef ArrayInfo info
    cdef cnp.ndarray array = readable_array(value)
    read_ndarray(array, &info)
    if info.swapped or not is_loadable(info.format) or info.itemsize < least_itemsize:
        return array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else np.float64, "C")
    return array if info.strides == NULL else array.copy()


cdef RowTerms terms_of(ids, values, offsets, weights, height, bint as_dense):
    cdef RowTerms rows = RowTerms.__new__(RowTerms)
    rows.ids, rows.values = packed_integers(ids), packed_floats(values, 2)
    rows.offsets = None if offsets is None else packed_integers(offsets)
    rows.weights = None if weights is None else packed_floats(weights, 4)
    rows.height, rows.as_dense = height, as_dense
    return rows


cdef RowTerms row_terms(rows):
    tree = rows._tree
    if type(tree) is RowList and is_simple(<tuple>tree):
        return terms_of((<tuple>tree)[0], (<tuple>tree)[1], None, None, (<tuple>tree)[4],
                        rows._as_dense)
    parts = [flattened(part) for part in leaves(tree)]
    ids, values, offsets, weights, height = parts[0] if len(parts) == 1 else joined(parts)
    return terms_of(ids, values, offsets, weights, height, rows._as_dense)


cdef bint is_simple(tuple row_list) except -1:
    """Whether it needs no flattening: it has no bags, and its values are not broadcast."""
    values = row_list[1]
    if cnp.PyArray_CheckExact(values):
        return row_list[2] is None and cnp.PyArray_IS_C_CONTIGUOUS(values)
    if isinstance(values, (Rows, Outer, Sum)):
        raise TypeError(f"has {type(values).__name__} as its values (they must be an array)")
    return row_list[2] is None


cdef RowTerms joined_rows(list parts):
    """The sum of flattened rows."""
    cdef RowTerms rows
    ids, values, offsets, weights, height = joined([rows.as_list() for rows in parts])
    return terms_of(ids, values, offsets, weights, height, any([rows.as_dense for rows in parts]))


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


cdef inline bint has_plain_floats(cnp.ndarray array) noexcept:
    return (cnp.PyArray_TYPE(array) in (cnp.NPY_FLOAT, cnp.NPY_DOUBLE)
            and cnp.PyArray_ISBEHAVED_RO(array))


cdef inline bint is_float_matrix(x) noexcept:
    return (cnp.PyArray_CheckExact(x) and cnp.PyArray_NDIM(<cnp.ndarray>x) == 2
            and has_plain_floats(<cnp.ndarray>x))


cdef cnp.ndarray as_factor(cnp.ndarray array):
    if not has_plain_floats(array):
        array = array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else np.float64)
    if array.ndim == 2:
        return array
    shape = as_tuple(<const ptrdiff_t *>array.shape, array.ndim)
    return array.reshape(math.prod(shape[:-1]), shape[-1])


cdef OuterTerms product_terms(a, b, list borrowed):
    cdef OuterTerms terms = OuterTerms.__new__(OuterTerms)
    terms.a, terms.b, terms.borrowed = a, b, borrowed
    return terms


cdef outer_terms(outers, rows, dense):
    """Several products become one, whose batch is all of theirs. Those that are already formed are
    added to the dense term."""
    cdef cnp.ndarray a, b
    cdef list lefts = [], rights = [], borrowed = []
    for outer in outers:
        if type(outer._a) is Identity:
            dense = outer._b if dense is None else add_arrays(dense, outer._b)
            continue
        a, b = readable_array(outer._a), readable_array(outer._b)
        if b.ndim and a.ndim == b.ndim + 1:
            # The gradient of a vector is no larger than a row of `a`, so it is stored.
            if (formed := product(a, b)) is None and np.shape(a)[:-1] == np.shape(b):
                formed = np.asarray(outer)
            if formed is not None:
                dense = formed if dense is None else add_arrays(dense, formed)
                continue
        if not (a.ndim and a.ndim == b.ndim and same_values(
                <const ptrdiff_t *>a.shape, <const ptrdiff_t *>b.shape, a.ndim - 1)):
            raise ValueError(f"has factors of shapes {np.shape(a)} and {np.shape(b)} (all but "
                             "their last axes are the batch, and must agree)")
        borrowed += a, b
        lefts.append(as_factor(a))
        rights.append(as_factor(b))
    if not lefts:
        if rows is None or dense.ndim != 2:
            return readable_array(dense if rows is None else dense + rows)
        # The step adds rows only to a product, so it gets one with an empty batch.
        lefts, rights = [as_factor(dense.T[:0])], [as_factor(dense[:0])]
    cdef OuterTerms result = product_terms(lefts[0], rights[0], borrowed)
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
    rows = as_rows(gradient)
    if rows is not None:
        if not shape:
            raise ValueError("is Rows but its parameter is 0-d")
        flat = joined([flattened(part) for part in leaves(rows._tree)])
        values = as_pairs(complex_array(values_by_id(flat)))
        return rows_of(RowList(flat.ids, values, height=flat.height), rows._as_dense)
    array = complex_array(gradient)
    if array.shape != shape:
        raise ValueError(f"has shape {array.shape} but its parameter has shape {shape}")
    return as_pairs(array)
