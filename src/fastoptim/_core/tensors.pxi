# Reading a torch tensor through DLPack's C exchange interface, and checking its storage.
from fastoptim._core cimport library as lib
from fastoptim._core cimport dlpack
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport uintptr_t

# Where an empty tensor points, since NULL means an array that is not in use.
cdef char nowhere


cdef int tensor_format(const dlpack.DLTensor *tensor) noexcept:
    if tensor.lanes != 1 or tensor.bits not in (8, 16, 32, 64):
        return NO_FORMAT
    if tensor.code == dlpack.DL_FLOAT and tensor.bits > 8:
        return (lib.FO_FLOAT32 if tensor.bits == 32
                else lib.FO_FLOAT64 if tensor.bits == 64 else lib.FO_FLOAT16)
    if tensor.code == dlpack.DL_BFLOAT and tensor.bits == 16:
        return lib.FO_BFLOAT16
    if tensor.code in (dlpack.DL_INT, dlpack.DL_UINT):
        return integer_format(tensor.code == dlpack.DL_INT, tensor.bits // 8)
    return lib.FO_BOOL if tensor.code == dlpack.DL_BOOL else NO_FORMAT


cdef const dlpack.DLExchange *exchange_of(kind) except NULL:
    cdef const dlpack.DLExchange *exchange = <dlpack.DLExchange *>PyCapsule_GetPointer(
        kind.__dlpack_c_exchange_api__, "dlpack_exchange_api")
    if exchange.major != 1 or exchange.describe == NULL:
        raise BufferError("it does not offer DLPack 1")
    return exchange


cdef int read_tensor(const dlpack.DLExchange *exchange, tensor, ArrayInfo *out) except -1:
    cdef dlpack.DLTensor dl
    cdef ptrdiff_t size = 1
    cdef bint contiguous = True
    cdef int d
    exchange.describe(tensor, &dl)
    if dl.device_type != dlpack.DL_CPU:
        raise BufferError("it is not on the CPU")
    if dl.ndim > lib.FO_MAX_DIMS:
        raise BufferError(f"it has more than {lib.FO_MAX_DIMS} dimensions")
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
    # Weights mapped from a safetensors file may lie at any address, and the kernels take that.
    out.aligned = out.writable = True
    return 0


cdef inline bint fits_storage(tensor, Span span, int itemsize) except -1:
    """torch lets a storage shrink or vanish under its tensors. Its strides are never negative."""
    cdef uintptr_t offset = tensor.storage_offset()
    cdef uintptr_t start = span.low - offset * itemsize
    return start and span.high - start <= <uintptr_t>tensor.untyped_storage().nbytes()


cdef int check_storage(tensor, Span span, bint written) except -1:
    """Checks what DLPack does not show."""
    if written and tensor.is_neg():
        raise BufferError("it is a lazily negated view")
    if not fits_storage(tensor, span, tensor.itemsize):
        raise BufferError("its storage is missing, or shorter than its shape")
    return 0
