# Reading the address, shape and format of a NumPy array or a torch tensor.
cimport core
cimport dlpack
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport uintptr_t
from libc.string cimport strcmp

import numpy as np

cnp.import_array()

cdef enum:
    NO_FORMAT = 255

FORMAT_NAMES = ("float32", "float64", "bfloat16", "float16")

# Where an empty tensor points, since NULL means an array that is not in use.
cdef char nowhere


# Its pointers are the array's own, and last only until Python code runs.
cdef struct Source:
    char *data
    const ptrdiff_t *shape
    const ptrdiff_t *strides  # NULL: C-contiguous
    ptrdiff_t stride_unit
    int ndim, format, itemsize
    bint swapped, aligned, writable


cdef inline int arithmetic_format(int weight_format) noexcept:
    return core.FO_FLOAT64 if weight_format == core.FO_FLOAT64 else core.FO_FLOAT32


cdef int ndarray_format(cnp.ndarray array) noexcept:
    cdef int number = cnp.PyArray_TYPE(array)
    if number == cnp.NPY_FLOAT:
        return core.FO_FLOAT32
    if number == cnp.NPY_DOUBLE:
        return core.FO_FLOAT64
    if number == cnp.NPY_FLOAT16:
        return core.FO_FLOAT16
    if number == cnp.NPY_LONGDOUBLE:
        return core.FO_LONG_DOUBLE
    if number == cnp.NPY_BOOL:
        return core.FO_BOOL
    if cnp.PyTypeNum_ISINTEGER(number):
        return core.FO_SIGNED if cnp.PyTypeNum_ISSIGNED(number) else core.FO_UNSIGNED
    if strcmp((<cnp.dtype>cnp.PyArray_DESCR(array)).typeobj.tp_name, "ml_dtypes.bfloat16") == 0:
        return core.FO_BFLOAT16
    return NO_FORMAT


cdef inline void read_ndarray(cnp.ndarray array, Source *out) noexcept:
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


cdef int tensor_format(const dlpack.DLTensor *tensor) noexcept:
    if tensor.lanes != 1 or tensor.bits not in (8, 16, 32, 64):
        return NO_FORMAT
    if tensor.code == dlpack.DL_FLOAT and tensor.bits > 8:
        return (core.FO_FLOAT32 if tensor.bits == 32
                else core.FO_FLOAT64 if tensor.bits == 64 else core.FO_FLOAT16)
    if tensor.code == dlpack.DL_BFLOAT and tensor.bits == 16:
        return core.FO_BFLOAT16
    if tensor.code == dlpack.DL_INT:
        return core.FO_SIGNED
    if tensor.code == dlpack.DL_UINT:
        return core.FO_UNSIGNED
    return core.FO_BOOL if tensor.code == dlpack.DL_BOOL else NO_FORMAT


cdef const dlpack.DLExchange *exchange_of(kind) except NULL:
    cdef const dlpack.DLExchange *exchange = <dlpack.DLExchange *>PyCapsule_GetPointer(
        kind.__dlpack_c_exchange_api__, "dlpack_exchange_api")
    if exchange.major != 1 or exchange.describe == NULL:
        raise BufferError("it does not offer DLPack 1")
    return exchange


cdef int read_tensor(const dlpack.DLExchange *exchange, tensor, Source *out) except -1:
    cdef dlpack.DLTensor dl
    cdef ptrdiff_t size = 1
    cdef bint contiguous = True
    cdef int d
    exchange.describe(tensor, &dl)
    if dl.device_type != dlpack.DL_CPU:
        raise BufferError("it is not on the CPU")
    if dl.ndim > core.FO_MAX_DIMS:
        raise BufferError(f"it has more than {core.FO_MAX_DIMS} dimensions")
    for d in range(dl.ndim - 1, -1, -1):
        contiguous &= dl.strides == NULL or dl.shape[d] == 1 or dl.strides[d] == size
        size *= dl.shape[d]
    if size and dl.data == NULL:
        raise BufferError("it has no memory of its own")
    out.data = <char *>dl.data + dl.byte_offset if size else &nowhere
    out.ndim = dl.ndim
    out.shape = <const ptrdiff_t *>dl.shape
    out.strides = NULL if contiguous or not size else <ptrdiff_t *>dl.strides
    out.format = tensor_format(&dl)
    out.stride_unit = out.itemsize = dl.bits // 8
    out.swapped = False
    out.aligned = out.writable = True
    return 0


cdef inline bint is_tensor(array) except -1:
    """Whether it is torch's. Other libraries' arrays go through NumPy."""
    kind = type(array)
    return hasattr(kind, "__dlpack_c_exchange_api__") and hasattr(kind, "untyped_storage")


cdef str why_unsound(tensor, uintptr_t low, uintptr_t high):
    """What DLPack does not show. torch lets a storage shrink, or vanish, under its tensors."""
    if tensor.is_neg():
        return "it is a lazily negated view"
    storage = tensor.untyped_storage()
    cdef uintptr_t start = storage.data_ptr(), size = storage.nbytes()
    if not start or low < start or high > start + size:
        return "its storage is missing, or shorter than its shape"
    return None


cdef bint is_masked(array) except -1:
    return (not cnp.PyArray_CheckExact(array) and hasattr(array, "mask")
            and isinstance(array, np.ma.MaskedArray))


cdef tuple as_tuple(const ptrdiff_t *values, int count):
    return tuple([values[d] for d in range(count)])


cdef inline bint same_values(const ptrdiff_t *a, const ptrdiff_t *b, int count) noexcept:
    cdef int d
    for d in range(count):
        if a[d] != b[d]:
            return False
    return True


cdef bint overlaps_itself(const Source *array) noexcept:
    """Slicing and transposing always leave each stride longer than all shorter ones reach."""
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


cdef inline str why_not_writable(const Source *array):
    if not array.writable:
        return "is read-only (use a writable copy, or open the file with mode 'r+')"
    if array.swapped:
        return "is byte-swapped (convert it with .astype(a.dtype.newbyteorder('=')))"
    if not array.aligned:
        return "is unaligned (use a copy)"
    if array.strides != NULL and overlaps_itself(array):
        return "has strides that may make its elements share memory (use a copy)"
    return None
