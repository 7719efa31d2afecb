"""What `Rows`, `Outer` and their sums keep of their arguments: copies, or a small product."""
cimport numpy as cnp
from libc.string cimport memcpy

from fastoptim._core cimport library as lib
from fastoptim._core.arrays cimport ndarray_format

import numpy as np

from fastoptim._core.training import copy_all
from fastoptim._row_lists import copy_of_sparse, is_sparse
from fastoptim._tensors import is_tensor, is_truncated

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewLikeArray(cnp.ndarray, cnp.NPY_ORDER, cnp.PyArray_Descr *, bint subok)

cdef enum:
    THREADED_COPY = 1 << 19  # bytes
    MULTIPLY_ADDS_TO_RELEASE_GIL = 1 << 18
    CACHED_ELEMENTS = 1 << 17  # A step would store a product of this size anyway, to add to it.

cdef enum Wanted:
    ANY
    SMALL  # finite, and no larger than its factors
    CACHED  # finite, and of at most CACHED_ELEMENTS


class Identity:
    """The left factor of an `Outer` whose right factor is its product, already formed."""

    def __repr__(self):
        return "identity"


cdef object IDENTITY = Identity()


def kept_factors(a, b):
    """Two read-only factors of `a.T @ b` that no later write to `a` or `b` changes.

    Copying a long batch takes as long as multiplying it, so its product is kept instead. One that
    overflows is left to the step, which can turn to float64.
    """
    formed = multiplied(a, b, SMALL)
    if formed is not None:
        return IDENTITY, read_only(formed, None)
    return read_only(snapshot(a, "K"), a), read_only(snapshot(b, "K"), b)


def product(a, b):
    """`a.T @ b` in a new array. None unless both are plain float arrays with the same batch."""
    return b.copy() if type(a) is Identity else multiplied(a, b, ANY)


def small_sum(a, b, dense):
    """`a.T @ b + dense` in a new array, where that is quicker than keeping a copy of `dense`.
    Otherwise None."""
    if not (cnp.PyArray_CheckExact(dense)
            and cnp.PyArray_TYPE(dense) in (cnp.NPY_FLOAT, cnp.NPY_DOUBLE)):
        return None
    if type(a) is not Identity:
        b = multiplied(a, b, CACHED) if cnp.PyArray_SIZE(dense) <= CACHED_ELEMENTS else None
    return b + dense if b is not None and cnp.PyArray_SAMESHAPE(b, dense) else None


cdef inline read_only(copied, original):
    """Sums and multiples of a product share its factors, so a write to them is refused."""
    if copied is not original and cnp.PyArray_CheckExact(copied):
        cnp.PyArray_CLEARFLAGS(copied, cnp.NPY_ARRAY_WRITEABLE)
    return copied


cdef bint read_matrix(cnp.ndarray x, int batch_axes, lib.fo_matrix *matrix) noexcept:
    """Returns False unless the kernels can read it in place, as one row for each of the batch."""
    cdef int ndim = cnp.PyArray_NDIM(x), size = cnp.PyArray_ITEMSIZE(x)
    cdef const cnp.npy_intp *steps = cnp.PyArray_STRIDES(x)
    matrix[0] = lib.fo_matrix(cnp.PyArray_BYTES(x), size, size, ndarray_format(x))
    if cnp.PyArray_IS_C_CONTIGUOUS(x):
        matrix.row_step *= cnp.PyArray_DIM(x, batch_axes) if ndim > batch_axes else 1
    elif batch_axes == 1 and steps[0]:  # A broadcast batch could be endless, yet take no memory.
        matrix.row_step, matrix.column_step = steps[0], steps[1] if ndim == 2 else size
    else:
        return False
    return matrix.format in (lib.FO_FLOAT32, lib.FO_FLOAT64) and cnp.PyArray_ISBEHAVED_RO(x)


cdef multiplied(a, b, Wanted wanted):
    if not (cnp.PyArray_CheckExact(a) and cnp.PyArray_CheckExact(b)):
        return None
    cdef int d, batch_axes = cnp.PyArray_NDIM(a) - 1, ndim = cnp.PyArray_NDIM(b) - batch_axes + 1
    if batch_axes < 1 or ndim not in (1, 2):
        return None
    cdef lib.fo_gradient g
    g.batch = 1
    for d in range(batch_axes):
        if cnp.PyArray_DIM(a, d) != cnp.PyArray_DIM(b, d):
            return None
        g.batch *= cnp.PyArray_DIM(a, d)
    cdef cnp.npy_intp shape[2]
    shape[0] = cnp.PyArray_DIM(a, batch_axes)
    shape[1] = cnp.PyArray_DIM(b, batch_axes) if ndim == 2 else 1
    cdef double size = <double>shape[0] * shape[1]
    cdef double factors = <double>g.batch * (shape[0] + shape[1])
    if not size or (wanted != ANY and size > (factors if wanted == SMALL else CACHED_ELEMENTS)):
        return None
    if not (read_matrix(a, batch_axes, &g.a) and read_matrix(b, batch_axes, &g.b)):
        return None

    cdef bint is_wide = lib.FO_FLOAT64 in (g.a.format, g.b.format)
    formed = cnp.PyArray_EMPTY(ndim, shape, cnp.NPY_DOUBLE if is_wide else cnp.NPY_FLOAT, False)
    cdef char *out = cnp.PyArray_BYTES(formed)
    cdef lib.fo_outcome outcome
    if size * g.batch < MULTIPLY_ADDS_TO_RELEASE_GIL:
        outcome = lib.fo_multiply_factors(out, &g, shape[0], shape[1])
    else:
        with nogil:
            outcome = lib.fo_multiply_factors(out, &g, shape[0], shape[1])
    if outcome == lib.FO_NO_MEMORY:
        raise MemoryError("no memory for the product's scratch space")
    return None if wanted != ANY and outcome != lib.FO_OK else formed


cpdef snapshot(value, str order):
    """A copy. Anything but an array is returned as it is, for the step to refuse."""
    if cnp.PyArray_CheckExact(value):
        return copy_of_ndarray(value, order)
    if getattr(value, "_is_term", False):
        return value
    try:
        if is_tensor(value):  # NumPy may lack its dtype.
            return value if is_truncated(value) else value.detach().clone()
        if is_sparse(value):
            return copy_of_sparse(value)
        array = np.asanyarray(value)
    except (TypeError, ValueError, RuntimeError):
        return value
    return value if array.dtype.kind == "O" else array.copy(order)


cdef copy_of_ndarray(value, str order):
    cdef Py_ssize_t nbytes = cnp.PyArray_NBYTES(value)
    if cnp.PyArray_IS_C_CONTIGUOUS(value) and cnp.PyArray_ISNUMBER(value):
        copied = PyArray_NewLikeArray(value, cnp.NPY_CORDER, NULL, False)
        if nbytes < THREADED_COPY:
            memcpy(cnp.PyArray_DATA(copied), cnp.PyArray_DATA(value), nbytes)
        else:
            copy_all([copied], [value])
        return copied
    if 0 in value.strides and not value.flags.c_contiguous:
        # A broadcast array repeats its elements without storing them, and so does its copy.
        stored = value[tuple([slice(None) if step else slice(1) for step in value.strides])]
        return np.broadcast_to(stored.copy(order), value.shape)
    return value.copy(order)


def leaves(tree):
    """What nested tuples hold, in order. A long sum nests too deeply for recursion."""
    cdef list found = [], pending = [tree]
    while pending:
        node = pending.pop()
        if type(node) is tuple:
            for child in reversed(<tuple>node):
                pending.append(child)
        else:
            found.append(node)
    return found
