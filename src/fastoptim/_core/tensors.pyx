"""Reading another library's tensors through DLPack's C exchange interface."""
cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport uintptr_t

from fastoptim._core cimport dlpack
from fastoptim._core cimport library as lib
from fastoptim._core.arrays cimport NO_FORMAT, ArrayInfo, integer_format, same_values
from fastoptim._core.spans cimport Span

# An empty tensor points here, since NULL means an array that is not in use.
cdef double nowhere


@cython.final
cdef class TensorReader:
    """The library supplies functions for what DLPack does not show. A step calls them for every
    tensor, so they should be built-in ones.

    Args:
        is_plain: Whether the tensors of a subclass of `tensor_type` hold their values in memory.
        is_lazy: Whether a tensor's values are other than those in its memory.
        is_shared: Whether other processes may be writing to a tensor.
        offset_of: The number of elements between the start of its storage and a tensor.
        storage_of, size_of: A tensor's storage, and a storage's size in bytes.
    """

    def __cinit__(self, tensor_type, *, is_plain, is_lazy, is_shared, offset_of, storage_of,
                  size_of):
        self.exchange = <dlpack.DLExchange *>PyCapsule_GetPointer(
            tensor_type.__dlpack_c_exchange_api__, "dlpack_exchange_api")
        if self.exchange.major != 1 or self.exchange.describe == NULL:
            raise BufferError(f"{tensor_type} does not offer DLPack 1")
        self.tensor_type, self.plain_types = tensor_type, set()
        self.is_plain, self.is_lazy, self.is_shared = is_plain, is_lazy, is_shared
        self.offset_of, self.storage_of, self.size_of = offset_of, storage_of, size_of

    def is_intact(self, tensor):
        """Whether it is of `tensor_type` itself, and can be used in place."""
        cdef ArrayInfo info
        return read_intact(self, tensor, &info)

    def are_like(self, weight, state, keys):
        """Whether these entries of `state` are of `tensor_type` itself, can be used in place, and
        have the weight's shape, strides and dtype, which must be float32 or float64."""
        cdef ArrayInfo ours, theirs
        for key in keys:
            if not read_intact(self, state.get(key), &ours):
                return False
            try:
                self.read(weight, &theirs)
            except (BufferError, RuntimeError):
                return False
            if not is_laid_out_as(&ours, &theirs):
                return False
        return True

    def group_by_dtype(self, list tensors not None, tuple types not None, ptrdiff_t size_limit):
        """For each dtype, the positions of the readable tensors of these exact types that have
        fewer elements than the limit."""
        cdef ArrayInfo info
        cdef dict groups = {}
        cdef double size
        cdef int d
        for i, tensor in enumerate(tensors):
            if type(tensor) not in types:
                continue
            try:
                self.read(tensor, &info)
            except (BufferError, RuntimeError):
                continue
            size = 1
            for d in range(info.ndim):
                size *= info.shape[d]
            if size < size_limit and info.format != NO_FORMAT:
                groups.setdefault(info.format, []).append(i)
        return list(groups.values())

    def are_counts(self, state, keys):
        """Whether these entries of `state` are 0-d float32 tensors from 0 to below 2^24."""
        cdef ArrayInfo info
        for key in keys:
            if not (read_intact(self, state.get(key), &info) and not info.ndim
                    and info.format == lib.FO_FLOAT32 and not <uintptr_t>info.data % 4
                    and 0 <= (<float *>info.data)[0] < 1 << 24):
                return False
        return True

    cdef int read(self, tensor, ArrayInfo *out) except -1:
        cdef dlpack.DLTensor dl
        cdef ptrdiff_t size = 1
        cdef bint contiguous = True
        cdef int d
        kind = type(tensor)
        if kind is not self.tensor_type and kind not in self.plain_types:
            if not (issubclass(kind, self.tensor_type) and self.is_plain(kind)):
                raise BufferError("it is not a plain tensor")
            self.plain_types.add(kind)
        self.exchange.describe(tensor, &dl)
        if dl.device_type != dlpack.DL_CPU:
            raise BufferError("it is not on the CPU")
        if dl.ndim > lib.FO_MAX_DIMS:
            raise BufferError(f"it has more than {lib.FO_MAX_DIMS} dimensions")
        for d in range(dl.ndim - 1, -1, -1):
            contiguous &= dl.strides == NULL or dl.shape[d] == 1 or dl.strides[d] == size
            size *= dl.shape[d]
        if size and dl.data == NULL:
            raise BufferError("it has no memory of its own")
        out.data = <char *>dl.data + dl.byte_offset if size else <char *>&nowhere
        out.ndim = dl.ndim
        out.shape = <const ptrdiff_t *>dl.shape
        out.strides = NULL if contiguous or not size else <ptrdiff_t *>dl.strides
        out.format = format_of(&dl)
        out.stride_unit = out.itemsize = dl.bits // 8
        out.swapped = False
        # Weights mapped from a safetensors file may lie at any address, and the kernels take that.
        out.aligned = out.writable = True
        return 0

    cdef int check_storage(self, tensor, Span span, int itemsize) except -1:
        """A storage may shrink or vanish under its tensors. Their strides are never negative."""
        cdef uintptr_t offset = self.offset_of(tensor)
        cdef uintptr_t start = span.low - offset * itemsize
        if self.is_lazy(tensor):
            raise BufferError("it is a lazily negated view")
        if not start or span.high - start > <uintptr_t>self.size_of(self.storage_of(tensor)):
            raise BufferError("its storage is missing, or shorter than its shape")
        return 0


cdef bint is_laid_out_as(const ArrayInfo *x, const ArrayInfo *y) noexcept:
    if x.format != y.format or x.format not in (lib.FO_FLOAT32, lib.FO_FLOAT64):
        return False
    if x.ndim != y.ndim or not same_values(x.shape, y.shape, x.ndim):
        return False
    if x.strides == NULL or y.strides == NULL:
        return x.strides == y.strides
    return same_values(x.strides, y.strides, x.ndim)


cdef bint read_intact(TensorReader reader, tensor, ArrayInfo *info) except -1:
    """Reads a tensor and checks its storage. Returns False in place of an error."""
    cdef ptrdiff_t size = 1, reach = 1  # in elements
    cdef int d
    if type(tensor) is not reader.tensor_type:
        return False
    try:
        reader.read(tensor, info)
        for d in range(info.ndim):
            size *= info.shape[d]
            reach += (info.shape[d] - 1) * info.strides[d] if info.strides else 0
        end = <uintptr_t>info.data + (reach if info.strides else size) * info.itemsize
        if size:
            reader.check_storage(tensor, Span(<uintptr_t>info.data, end), info.itemsize)
    except (BufferError, RuntimeError):
        return False
    return True


cdef int format_of(const dlpack.DLTensor *tensor) noexcept:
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
