# The address, shape and format of a NumPy array, and whether a step may write to it. A step calls
# these for every array, so all are inline. A module that uses them must call cnp.import_array().
cimport numpy as cnp
from libc.string cimport strcmp

from fastoptim._core cimport library as lib

cdef enum:
    NO_FORMAT = 255


# The pointers in it belong to the array, so they are valid only until Python code next runs.
cdef struct ArrayInfo:
    char *data
    const ptrdiff_t *shape
    const ptrdiff_t *strides  # NULL: C-contiguous
    ptrdiff_t stride_unit
    int ndim, format, itemsize
    bint swapped, aligned, writable


cdef inline str format_name(int format):
    return lib.fo_formats[format].name.decode()


cdef inline bint is_loadable(int format) noexcept:
    return format != NO_FORMAT and lib.fo_formats[format].loadable


cdef inline int integer_format(bint is_signed, int size) noexcept:
    if size == 1:
        return lib.FO_INT8 if is_signed else lib.FO_UINT8
    if size == 2:
        return lib.FO_INT16 if is_signed else lib.FO_UINT16
    if size == 4:
        return lib.FO_INT32 if is_signed else lib.FO_UINT32
    return lib.FO_INT64 if is_signed else lib.FO_UINT64


cdef inline bint is_bfloat16(cnp.ndarray array) noexcept:
    """ml_dtypes names the type without its module up to version 0.5.0."""
    cdef const char *name = (<cnp.dtype>cnp.PyArray_DESCR(array)).typeobj.tp_name
    return (cnp.PyTypeNum_ISUSERDEF(cnp.PyArray_TYPE(array)) and cnp.PyArray_ITEMSIZE(array) == 2
            and (strcmp(name, "ml_dtypes.bfloat16") == 0 or strcmp(name, "bfloat16") == 0))


cdef inline int ndarray_format(cnp.ndarray array) noexcept:
    cdef int number = cnp.PyArray_TYPE(array)
    if number == cnp.NPY_FLOAT:
        return lib.FO_FLOAT32
    if number == cnp.NPY_DOUBLE:
        return lib.FO_FLOAT64
    if number == cnp.NPY_FLOAT16:
        return lib.FO_FLOAT16
    if number == cnp.NPY_LONGDOUBLE:
        return lib.FO_LONG_DOUBLE
    if number == cnp.NPY_BOOL:
        return lib.FO_BOOL
    if cnp.PyTypeNum_ISINTEGER(number):
        return integer_format(cnp.PyTypeNum_ISSIGNED(number), cnp.PyArray_ITEMSIZE(array))
    return lib.FO_BFLOAT16 if is_bfloat16(array) else NO_FORMAT


cdef inline void read_ndarray(cnp.ndarray array, ArrayInfo *out) noexcept:
    cdef int flags = cnp.PyArray_FLAGS(array)
    out.data = cnp.PyArray_BYTES(array)
    out.ndim = cnp.PyArray_NDIM(array)
    out.shape = <const ptrdiff_t *>cnp.PyArray_DIMS(array)
    out.strides = NULL
    if not flags & cnp.NPY_ARRAY_C_CONTIGUOUS:
        out.strides = <const ptrdiff_t *>cnp.PyArray_STRIDES(array)
    out.stride_unit = 1
    out.format = ndarray_format(array)
    out.itemsize = cnp.PyArray_ITEMSIZE(array)
    out.swapped = cnp.PyArray_ISBYTESWAPPED(array)
    out.aligned = flags & cnp.NPY_ARRAY_ALIGNED
    out.writable = flags & cnp.NPY_ARRAY_WRITEABLE


cdef inline bint is_masked(array) except -1:
    if cnp.PyArray_CheckExact(array) or not hasattr(array, "mask"):
        return False
    from numpy.ma import MaskedArray
    return isinstance(array, MaskedArray)


cdef inline tuple as_tuple(const ptrdiff_t *values, int count):
    cdef int d
    return tuple([values[d] for d in range(count)])


cdef inline bint same_values(const ptrdiff_t *a, const ptrdiff_t *b, int count) noexcept:
    cdef int d
    for d in range(count):
        if a[d] != b[d]:
            return False
    return True


cdef inline bint overlaps_itself(const ArrayInfo *array) noexcept:
    """After slicing and transposing, each stride is longer than the reach of all shorter ones. An
    array of which that is not true may hold one element at two indices."""
    cdef int d, e
    cdef ptrdiff_t stride, other, reach
    for d in range(array.ndim):
        stride = abs(array.strides[d]) * array.stride_unit
        reach = array.itemsize
        for e in range(array.ndim):
            other = abs(array.strides[e]) * array.stride_unit
            if other < stride or (other == stride and e < d):
                reach += other * (array.shape[e] - 1)
        if array.shape[d] > 1 and reach > stride:
            return True
    return False


cdef inline str why_not_writable(const ArrayInfo *array):
    if not array.writable:
        return "is read-only (copy it with np.array(x), or open the file with mode 'r+')"
    if array.swapped:
        return "is byte-swapped (convert it with .astype(a.dtype.newbyteorder('=')))"
    if not array.aligned:
        return "is unaligned (use a copy)"
    if array.strides != NULL and overlaps_itself(array):
        return "has strides that may make its elements share memory (use a copy)"
    return None
