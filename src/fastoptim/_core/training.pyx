"""The compiled parts of the averages and of `fastoptim.training`."""
cimport cython
cimport numpy as cnp
from libc.math cimport expm1, isfinite, log
from libc.stdint cimport int64_t

from fastoptim._core cimport library as lib
from fastoptim._core.tree cimport Tree, subject

import numpy as np

cnp.import_array()

cdef extern from "fastoptim_training.h" nogil:
    ctypedef struct fo_loss_batch:
        ptrdiff_t rows, classes
        int format
        const char *logits
        char *gradient
        const int64_t *labels
        const int64_t *ignored_label
        const char *probabilities
        int probability_format

    enum:
        FO_LOSS_DONE, FO_LOSS_BAD_LABEL, FO_LOSS_NO_MEMORY

    int fo_cross_entropy(const fo_loss_batch *batch, double *loss)
    void fo_ewma(double *series, ptrdiff_t outer, ptrdiff_t length, ptrdiff_t inner, double beta,
                 bint bias_correction, double *scratch)
    void fo_copy(char *target, const char *source, ptrdiff_t size)
    bint fo_all_finite(const char *x, int format, ptrdiff_t length)
    void fo_move_mean(double *mean, const char *x, int format, ptrdiff_t length, double gain)


cdef cnp.ndarray as_floats(cnp.ndarray array, int layout=cnp.NPY_ARRAY_C_CONTIGUOUS):
    """The array or a copy in that layout, in float32 if that holds it, and else in float64."""
    cdef bint narrow = cnp.PyArray_ITEMSIZE(array) < 4 or cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT
    return cnp.PyArray_FROM_OTF(array, cnp.NPY_FLOAT if narrow else cnp.NPY_DOUBLE,
                                layout | cnp.NPY_ARRAY_ALIGNED | cnp.NPY_ARRAY_FORCECAST)


cdef inline int format_of(cnp.ndarray floats) noexcept:
    return lib.FO_FLOAT32 if cnp.PyArray_TYPE(floats) == cnp.NPY_FLOAT else lib.FO_FLOAT64


def cross_entropy(cnp.ndarray logits not None, cnp.ndarray labels not None, ignore_index):
    """The loss and its gradient, or None if a label is not valid.

    `labels` holds a class for each row, or as many probabilities as there are logits.
    """
    cdef Py_ssize_t size = cnp.PyArray_SIZE(logits), classes = np.shape(logits)[-1]
    cdef fo_loss_batch batch = fo_loss_batch(0, classes, 0, NULL, NULL, NULL, NULL, NULL, 0)
    cdef int64_t ignored = ignore_index or 0
    cdef double loss = 0
    cdef int status
    if not size or cnp.PyArray_SIZE(labels) not in (size, size // classes):
        raise ValueError("the labels do not fit the logits")
    if cnp.PyArray_SIZE(labels) == size:
        labels = as_floats(labels)
        batch.probabilities, batch.probability_format = labels.data, format_of(labels)
    else:
        labels = cnp.PyArray_FROM_OTF(labels, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY)
        batch.labels = <int64_t *>labels.data
        batch.ignored_label = NULL if ignore_index is None else &ignored
    logits = as_floats(logits)
    cdef cnp.ndarray gradient = cnp.PyArray_EMPTY(
        cnp.PyArray_NDIM(logits), cnp.PyArray_DIMS(logits), cnp.PyArray_TYPE(logits), 0)
    batch.rows, batch.format = size // classes, format_of(logits)
    batch.logits, batch.gradient = logits.data, gradient.data
    with nogil:
        status = fo_cross_entropy(&batch, &loss)
    if status == FO_LOSS_NO_MEMORY:
        raise MemoryError()
    if status == FO_LOSS_BAD_LABEL:
        return None
    return np.float32(<float>loss) if batch.format == lib.FO_FLOAT32 else np.float64(loss), gradient


def ewma(series, double beta, bint bias_correction):
    """Averages a 3-d array along its middle axis, into a new float64 array."""
    cdef cnp.ndarray result = np.array(series, np.float64, order="C")
    cdef ptrdiff_t outer, length, inner
    outer, length, inner = np.shape(result)
    cdef cnp.ndarray room = np.empty(2 * inner)
    cdef double *data = <double *>cnp.PyArray_DATA(result)
    cdef double *scratch = <double *>cnp.PyArray_DATA(room)
    if cnp.PyArray_SIZE(result):
        with nogil:
            fo_ewma(data, outer, length, inner, beta, bias_correction, scratch)
    return result


def average_dtype(cnp.ndarray x not None):
    return np.float32 if x.dtype.kind not in "biu" and x.itemsize <= 4 else np.float64


@cython.final
cdef class Stream:
    """The state of an `EMA`. No Python code runs while it changes, so no interrupt can tear it."""

    cdef double beta, log_beta
    cdef bint corrected
    cdef double *number  # the mean, if the values are single numbers
    cdef readonly int64_t count
    cdef readonly Tree tree
    cdef readonly tuple means, dtypes  # for each leaf, a contiguous float64 array and its own dtype

    def __cinit__(self, double beta, bint corrected, int64_t count=0, means=None, dtypes=()):
        self.beta, self.log_beta, self.corrected, self.count = beta, log(beta), corrected, count
        tree = Tree(means)
        self.keep(tree, tuple([np.array(mean, float, order="A")
                               for mean in tree.leaves(means, "value")]), tuple(dtypes))

    cdef int keep(self, Tree tree, tuple means, tuple dtypes) except -1:
        self.tree, self.means, self.dtypes, self.number = tree, means, dtypes, NULL
        if tree.root.children is None and not cnp.PyArray_NDIM(means[0]):
            self.number = <double *>cnp.PyArray_DATA(means[0])
        return 0

    def state(self):
        return {"_beta": self.beta, "_corrected": self.corrected, "_count": self.count,
                "_mean": self.tree.rebuild(self.means), "_dtypes": self.dtypes}

    cdef double gain(self) noexcept:
        """The next value's share of the average."""
        if not self.corrected or not self.beta:
            return 1 - self.beta
        return (1 - self.beta) / -expm1((self.count + 1) * self.log_beta) if self.count else 1

    def update(self, x):
        cdef double number
        cdef cnp.ndarray mean, value
        if self.number and (type(x) is float or type(x) in NUMBERS):
            number = x
            if isfinite(number):
                fo_move_mean(self.number, <char *>&number, lib.FO_FLOAT64, 1, self.gain())
                self.count += 1
                return
        if x is None:
            raise TypeError("the value is None; nothing was updated")
        cdef Tree tree = self.tree if self.count else Tree(x)
        cdef tuple means = self.means, dtypes = self.dtypes
        cdef list values = [real_array(leaf, name)
                            for leaf, name in zip(tree.leaves(x, "value"), tree.names)]
        if not self.count:
            means = tuple([np.zeros(v.shape, order="F" if v.flags.fnc else "C") for v in values])
            dtypes = tuple(map(average_dtype, values))
        values = [checked(values[i], means[i], tree.names[i]) for i in range(len(values))]
        for mean, value in zip(means, values):
            fo_move_mean(<double *>mean.data, value.data, format_of(value), cnp.PyArray_SIZE(mean),
                         self.gain())
        self.keep(tree, means, dtypes)
        self.count += 1


cdef tuple NUMBERS = (np.float32, np.float64)


cdef cnp.ndarray real_array(value, name):
    if cnp.PyArray_CheckExact(value) and cnp.PyArray_ISFLOAT(<cnp.ndarray>value):
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{subject('value', name)} is not an array ({error}); nothing was updated") from error
    if value is None:
        problem = "is None"
    elif isinstance(value, cnp.ndarray) and np.ma.is_masked(value):
        problem = "has masked elements"
    elif not (cnp.PyArray_ISFLOAT(array) or np.can_cast(array.dtype, np.longdouble)):
        problem = f"has dtype {array.dtype} (it must hold real numbers)"
    else:
        return array
    raise TypeError(f"{subject('value', name)} {problem}; nothing was updated")


cdef cnp.ndarray checked(cnp.ndarray value, cnp.ndarray mean, name):
    """The value as finite floats in the layout of its mean."""
    if not cnp.PyArray_SAMESHAPE(value, mean):
        raise ValueError(f"{subject('value', name)} has shape {np.shape(value)} but the earlier "
                         f"values had shape {np.shape(mean)}; nothing was updated")
    value = as_floats(value, cnp.NPY_ARRAY_C_CONTIGUOUS if cnp.PyArray_IS_C_CONTIGUOUS(mean)
                      else cnp.NPY_ARRAY_F_CONTIGUOUS)
    if not fo_all_finite(value.data, format_of(value), cnp.PyArray_SIZE(value)):
        raise FloatingPointError(
            f"{subject('value', name)} has elements that are NaN or infinite; nothing was updated")
    return value


def copy_all(list targets not None, list sources not None, commit=None):
    """Copies each source into its target. Returns False, and does nothing, unless each target is a
    writable array with the shape and dtype of its source. The two share no memory.

    No Python code runs from the first write to the end of `commit`, a built-in function. So an
    interrupt finds all of this done, or none.
    """
    cdef cnp.ndarray target, source
    cdef Py_ssize_t i
    if len(targets) != len(sources):
        return False
    for i in range(len(targets)):
        if not (cnp.PyArray_Check(targets[i]) and cnp.PyArray_Check(sources[i])):
            return False
        target, source = targets[i], sources[i]
        if not (cnp.PyArray_ISWRITEABLE(target) and cnp.PyArray_SAMESHAPE(target, source)
                and cnp.PyArray_EquivArrTypes(target, source)):
            return False
    for i in range(len(targets)):
        target, source = targets[i], sources[i]
        if (cnp.PyArray_ISNUMBER(target) and cnp.PyArray_IS_C_CONTIGUOUS(target)
                and cnp.PyArray_IS_C_CONTIGUOUS(source)):
            fo_copy(target.data, source.data, cnp.PyArray_NBYTES(target))
        else:
            cnp.PyArray_CopyInto(target, source)
    if commit is not None:
        commit()
    return True
