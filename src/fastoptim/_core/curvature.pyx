"""The parts of `fastoptim.curvature` that run between two gradients, where Python would cost as
much as a small gradient does: the weights as one float64 vector, and MINRES."""
cimport cython
cimport numpy as cnp
from libc.float cimport DBL_EPSILON, FLT_EPSILON
from libc.math cimport INFINITY, hypot, isfinite, sqrt
from libc.string cimport memcmp

from fastoptim._core.tree cimport Tree, subject

import dataclasses
import numbers
import warnings
from collections.abc import Mapping
from functools import partial

import numpy as np

from fastoptim._core.runtime import uninterrupted

cnp.import_array()


cdef double *doubles(cnp.ndarray vector, cnp.npy_intp size) except NULL:
    if (vector is None or cnp.PyArray_TYPE(vector) != cnp.NPY_DOUBLE
            or not cnp.PyArray_ISCARRAY_RO(vector) or cnp.PyArray_SIZE(vector) != size):
        raise ValueError(f"expected {size} contiguous float64 values")
    return <double *>vector.data


cpdef cnp.ndarray plus(cnp.ndarray a, double factor, cnp.ndarray b, double scale=1):
    """`(a + factor*b) * scale`, in a new vector."""
    cdef cnp.npy_intp i, size = len(a)
    cdef cnp.ndarray result = cnp.PyArray_EMPTY(1, &size, cnp.NPY_DOUBLE, 0)
    cdef double *out = <double *>result.data
    cdef const double *first = doubles(a, size)
    cdef const double *second = doubles(b, size)
    for i in range(size):
        out[i] = (first[i] + factor * second[i]) * scale
    return result


cdef double dot(a, b) except? -1:
    cdef cnp.ndarray left = cnp.PyArray_FROM_OTF(a, cnp.NPY_DOUBLE, cnp.NPY_ARRAY_IN_ARRAY)
    cdef cnp.npy_intp i, k, size = cnp.PyArray_SIZE(left)
    cdef const double *first = <double *>left.data
    cdef const double *second = first if b is a else doubles(b, size)
    cdef double[4] sums = [0, 0, 0, 0]  # With one, each addition would wait for the last.
    for i in range(size // 4):
        for k in range(4):
            sums[k] += first[4 * i + k] * second[4 * i + k]
    for i in range(size - size % 4, size):
        sums[0] += first[i] * second[i]
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


cpdef double norm(vector) except? -1:
    """The Euclidean norm, also where its square is out of range."""
    cdef double peak, size = sqrt(dot(vector, vector))
    if 1e-140 < size < 1e140:
        return size
    peak = abs(vector).max()
    return peak * norm(vector / peak) if 0 < peak < INFINITY else peak


def least_magnitude(cnp.ndarray vector not None):
    cdef cnp.npy_intp i, size = len(vector)
    cdef const double *values = doubles(vector, size)
    cdef double least = INFINITY
    for i in range(size):
        least = min(least, abs(values[i]))
    return least


def minres(matvec, cnp.ndarray b not None, double noise):
    """Paige and Saunders' iterates for `A x = b`, each with the norm of its residual.

    They end when `A` shrinks the residual to `noise` times its size. SciPy's MINRES has no such
    test, and does not give the residual. `matvec` gets unit vectors, and `b` itself if it is one.
    """
    cdef double alpha, gamma, delta, diagonal, beta = norm(b)
    cdef double left = beta, cos = -1, sin = 0, above = 0, far_above = 0
    x = w = w_old = v_old = np.zeros(b.size)
    v = b
    yield x, left
    while beta:
        if abs(beta - 1) > 4 * DBL_EPSILON:
            v = v / beta
        product = plus(matvec(v), -beta, v_old)
        alpha = dot(v, product)
        product = plus(product, -alpha, v)
        beta = norm(product)
        delta, diagonal = cos * above + sin * alpha, sin * above - cos * alpha
        if not hypot(diagonal, cos * beta) > noise:
            return
        gamma = hypot(diagonal, beta)
        w_old, w = w, plus(plus(v, -far_above, w_old), -delta, w, 1 / gamma)
        far_above, above = sin * beta, -cos * beta
        cos, sin = diagonal / gamma, beta / gamma
        x, left, v_old, v = plus(x, cos * left, w), sin * left, v, product
        yield x, left


@cython.final
cdef class Weights:
    """`vector` is a copy of the weights. `flat` and `tree` copy too, so nothing is shared."""

    cdef object given
    cdef Tree structure
    cdef list models  # a copy of each array as it was given, for its shape, dtype and values
    cdef list writable  # the user's own arrays, each with its model
    cdef cnp.npy_intp size
    cdef readonly cnp.ndarray vector
    cdef readonly double eps  # the rounding unit of the coarsest array that has been flattened

    def __cinit__(self, tree, str noun="weight"):
        self.structure, self.given = Tree(tree), tree
        if is_matrix(tree):
            self.given = np.array(tree)
            self.structure = Tree(self.given)
        self.models, self.writable = [], []
        leaves = self.structure.leaves(self.given, noun)
        for leaf, array in zip(leaves, self.arrays(self.given, noun)):
            self.models.append(model := cnp.PyArray_NewCopy(array, cnp.NPY_CORDER))
            self.size += cnp.PyArray_SIZE(model)
            if cnp.PyArray_Check(leaf) and cnp.PyArray_ISWRITEABLE(leaf):
                self.writable.append((leaf, model))
        if not self.size:
            raise ValueError(f"there are no {noun}s: every array is empty")
        self.vector = self.finite(self.given, noun)

    cdef list arrays(self, tree, str noun):
        cdef list arrays = self.structure.leaves(tree, noun)
        for i, leaf in enumerate(arrays):
            if cnp.PyArray_CheckExact(leaf) and cnp.PyArray_ISFLOAT(leaf):
                continue
            arrays[i] = array = np.asarray(leaf)
            if not np.can_cast(array.dtype, np.longdouble) or np.ma.is_masked(leaf):
                kind = array.dtype if type(leaf) is np.ndarray else type(leaf).__name__
                raise TypeError(
                    f"{subject(noun, self.structure.names[i])} must hold real numbers, not {kind}")
        return arrays

    cpdef cnp.ndarray flat(self, tree, str noun):
        cdef cnp.ndarray array, model, vector = cnp.PyArray_EMPTY(1, &self.size, cnp.NPY_DOUBLE, 0)
        cdef double *end = <double *>vector.data
        for i, array in enumerate(self.arrays(tree, noun)):
            model = self.models[i]
            if not cnp.PyArray_SAMESHAPE(array, model):
                raise ValueError(f"{subject(noun, self.structure.names[i])} has shape "
                                 f"{np.shape(array)} but should have shape {np.shape(model)}")
            if noun != "direction":
                self.eps = max(self.eps, FLT_EPSILON if is_single(array) else DBL_EPSILON)
            cnp.PyArray_CopyInto(doubles_like(model, end), array)
            end += cnp.PyArray_SIZE(model)
        return vector

    cpdef cnp.ndarray finite(self, tree, str noun):
        cdef cnp.ndarray vector = self.flat(tree, noun)
        cdef Py_ssize_t i
        for i in range(self.size):
            if not isfinite((<double *>vector.data)[i]):
                ends = np.cumsum([model.size for model in self.models])
                name = self.structure.names[np.searchsorted(ends, i, side="right")]
                raise ValueError(f"{subject(noun, name)} holds a NaN or an infinity")
        return vector

    cpdef tree(self, cnp.ndarray vector):
        """Float32 for a weight that has up to 32 bits of float, and else float64."""
        cdef cnp.ndarray model
        cdef double *end = doubles(vector, self.size)
        cdef list leaves = []
        for model in self.models:
            leaf = cnp.PyArray_Cast(doubles_like(model, end),
                                    cnp.NPY_FLOAT if is_single(model) else cnp.NPY_DOUBLE)
            leaves.append(leaf if cnp.PyArray_NDIM(model) else leaf[()])
            end += cnp.PyArray_SIZE(model)
        return self.structure.rebuild(leaves)

    def slope(self, grad_fn, cnp.ndarray x not None, cnp.ndarray g, cnp.ndarray v, double step):
        """`(grad_fn(x + step*v) - g) / step`, as a vector."""
        return plus(self.flat(grad_fn(self.tree(plus(x, step, v))), "gradient"), -1, g, 1 / step)

    def rounded(self, vector):
        """The values that `tree` gives to a function."""
        return self.flat(self.tree(vector), "weight")

    def without_loss(self, result):
        """The result of `grad_fn`, unless it is a loss together with the gradients."""
        if isinstance(result, (tuple, list)) and len(result) == 2:
            for loss, gradients in (result, result[::-1]):
                is_number = isinstance(loss, numbers.Real) or getattr(loss, "shape", None) == ()
                if is_number and self.fits(gradients) and not self.fits(result):
                    raise TypeError(
                        "grad_fn returned a loss together with the gradients; it must return the "
                        "gradients alone, as in `lambda x: loss_and_grads(x)[1]`")
        return result

    cdef bint fits(self, tree) except -1:
        try:
            self.flat(tree, "direction")
        except (TypeError, ValueError):
            return False
        return True

    def preserved(self, work):
        """Calls `work`, then undoes what it did to the user's arrays and containers."""
        cdef list resets = []
        add_resets(self.given, resets)
        try:
            result = work()
            self.restore(resets)
        except BaseException:
            uninterrupted(partial(self.restore, resets))
            raise
        return result

    def restore(self, list resets not None):
        cdef cnp.ndarray array, model
        for reset in resets:
            reset()
        for array, model in self.writable:
            # An array that is unchanged is not written, which spares the file behind a memmap.
            now = cnp.PyArray_GETCONTIGUOUS(array)
            if (cnp.PyArray_NBYTES(now) != cnp.PyArray_NBYTES(model)
                    or memcmp(cnp.PyArray_DATA(now), model.data, cnp.PyArray_NBYTES(model))):
                cnp.PyArray_CopyInto(array, model)

    def refuse_if_read_directly(self, name, call):
        """For a function that its argument did not affect: is it constant, or a closure?"""

        def call_with_moved_weights():
            rng = np.random.default_rng(0)
            for array, _ in self.writable:
                array[...] = array + rng.uniform(1, 2, array.shape) * (1 + abs(array) / 64)
            return call()

        if not np.array_equal(call(), self.preserved(call_with_moved_weights)):
            raise ValueError(f"{name} ignores its argument and reads the weights directly; "
                             "compute from the argument, which is a moved copy of them")


def warn_constant(name):
    warnings.warn(f"{name} returned the same at every point tried; unless it is really constant "
                  "there, it ignores its argument")


cdef cnp.ndarray doubles_like(cnp.ndarray model, double *data):
    """A view that does not keep `data` alive."""
    return cnp.PyArray_SimpleNewFromData(cnp.PyArray_NDIM(model), cnp.PyArray_DIMS(model),
                                         cnp.NPY_DOUBLE, data)


cdef bint is_single(cnp.ndarray array) noexcept:
    whole = cnp.PyArray_ISINTEGER(array) or cnp.PyArray_ISBOOL(array)
    return not whole and cnp.PyArray_ITEMSIZE(array) <= 4


cdef bint is_matrix(tree) except -1:
    """Whether these are plain numbers in lists or tuples, nested as evenly as an array."""
    if not isinstance(tree, (list, tuple)) or hasattr(tree, "_fields"):
        return False
    if all([isinstance(item, numbers.Real) for item in tree]):
        return True
    return all([is_matrix(item) for item in tree]) and len({np.shape(item) for item in tree}) == 1


cdef int add_resets(tree, list resets) except -1:
    """Adds, for each mutable container, a function that puts its present items back."""
    if cnp.PyArray_Check(tree):
        return 0
    if isinstance(tree, Mapping):
        children = list(tree.values())
        if isinstance(tree, dict):
            resets.append(partial(tree.update, dict(tree)))
    elif isinstance(tree, (list, tuple)):
        children = list(tree)
        if isinstance(tree, list):
            resets.append(partial(tree.__setitem__, slice(None), children))
    else:
        fields = dataclasses.fields(tree) if dataclasses.is_dataclass(tree) else ()
        children = [getattr(tree, field.name) for field in fields]
        for field, child in zip(fields, children):
            resets.append(partial(object.__setattr__, tree, field.name, child))
    for child in children:
        add_resets(child, resets)
    return 0
