# The weights and state of a step in the core's form. Each array is checked as it is bound.
from fastoptim._core cimport library as lib
from fastoptim._core cimport dlpack
cimport numpy as cnp
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free, malloc

import numpy as np

cdef lib.fo_array NO_ARRAY = lib.fo_array(NULL, NULL, 0, False)


# What the binding keeps beside each fo_tensor.
cdef struct Entry:
    ptrdiff_t *dims  # our own copy of the shape, then of the strides for each operand
    ptrdiff_t gradient_size
    bint gradient_moved  # since the last search for overlap


cdef class Table:
    """Messages name an array by a tensor's index and a place: an operand, or FO_STATE + a slot."""

    cdef lib.fo_tensor *tensors
    cdef Entry *entries
    cdef Py_ssize_t tensor_count
    cdef bint written_moved  # whether a weight or slot has moved since the last search for overlap
    cdef object tensor_type  # the last that was looked up, and its interface
    cdef const dlpack.DLExchange *exchange

    def __dealloc__(self):
        self.release_table()

    cdef void release_table(self) noexcept:
        cdef Py_ssize_t i
        for i in range(self.tensor_count):
            free(self.entries[i].dims)
        free(self.tensors)
        free(self.entries)
        self.tensors, self.entries, self.tensor_count = NULL, NULL, 0

    cdef int make_table(self, Py_ssize_t tensor_count) except -1:
        self.release_table()
        self.tensors = <lib.fo_tensor *>calloc(tensor_count + 1, sizeof(lib.fo_tensor))
        self.entries = <Entry *>calloc(tensor_count + 1, sizeof(Entry))
        if self.tensors == NULL or self.entries == NULL:
            raise MemoryError()
        self.tensor_count = tensor_count
        self.written_moved = True
        return 0

    # Messages

    cdef str name(self, Py_ssize_t i):
        raise NotImplementedError

    cdef str slot_name(self, Py_ssize_t i, int slot):
        return str(slot)

    cdef str describe(self, Py_ssize_t i, int place):
        if place == lib.FO_GRADIENT:
            return subject("gradient", self.name(i))
        parameter = subject("parameter", self.name(i))
        if place == lib.FO_WEIGHT:
            return parameter
        return f"state {self.slot_name(i, place - lib.FO_STATE)!r} of {parameter}"

    cdef refusal(self, kind, Py_ssize_t i, int place, problem):
        return kind(f"{self.describe(i, place)} {problem}; nothing was updated")

    cdef unusable(self, Py_ssize_t i, int place, cause):
        first_line = str(cause).partition("\n")[0]
        return self.refusal(TypeError, i, place, f"cannot be used in place ({first_line})")

    cdef wrong_shape(self, Py_ssize_t i, int place, const ArrayInfo *info):
        cdef const lib.fo_view *view = &self.tensors[i].view
        other = "the optimizer was built for" if place == lib.FO_WEIGHT else "its parameter has"
        return self.refusal(ValueError, i, place,
                            f"has shape {as_tuple(info.shape, info.ndim)} but {other} shape "
                            f"{as_tuple(view.shape, view.ndim)}")

    # Any array

    cdef inline int read(self, Py_ssize_t i, int place, array, ArrayInfo *info) except -1:
        cdef bint known = self.exchange != NULL and PyObject_TypeCheck(
            array, <PyTypeObject *>self.tensor_type)
        if not known and cnp.PyArray_Check(array):
            read_ndarray(<cnp.ndarray>array, info)
            return 0
        try:
            if not known:
                self.exchange = exchange_of(type(array))
                self.tensor_type = type(array)
            return read_tensor(self.exchange, array, info)
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
            raise self.unusable(i, place, error) from error

    cdef inline int check_memory(self, Py_ssize_t i, int place, array, Span span) except -1:
        if span.low == span.high or cnp.PyArray_Check(array):
            return 0
        try:
            return check_storage(array, span, place != lib.FO_GRADIENT)
        except (BufferError, RuntimeError) as error:
            raise self.unusable(i, place, error) from error

    cdef inline bint has_shape(self, Py_ssize_t i, const ArrayInfo *info) noexcept:
        cdef const lib.fo_view *view = &self.tensors[i].view
        return view.ndim == info.ndim and same_values(view.shape, info.shape, view.ndim)

    cdef int set_shape(self, Py_ssize_t i, const ArrayInfo *info) except -1:
        cdef lib.fo_view *view = &self.tensors[i].view
        cdef ptrdiff_t *dims = <ptrdiff_t *>malloc(
            ((1 + lib.FO_OPERANDS) * info.ndim + 1) * sizeof(ptrdiff_t))
        cdef int d, operand
        if dims == NULL:
            raise MemoryError()
        free(self.entries[i].dims)
        view.shape = self.entries[i].dims = dims
        view.ndim = info.ndim
        view.size = 1
        for d in range(info.ndim):
            dims[d] = info.shape[d]
            view.size *= dims[d]
        view.int8 = lib.fo_int8_layout_of(view.size, dims[0] if info.ndim else 1)
        for operand in range(lib.FO_OPERANDS):
            view.arrays[operand] = NO_ARRAY
        return 0

    cdef inline bint bind(self, Py_ssize_t i, int operand, const ArrayInfo *info) noexcept:
        """Returns whether the array covers other memory than at the last step."""
        cdef lib.fo_view *view = &self.tensors[i].view
        cdef lib.fo_array *bound = &view.arrays[operand]
        cdef ptrdiff_t *strides = NULL
        cdef int d
        cdef bint moved = (bound.data != info.data or bound.format != info.format
                           or bound.swapped != info.swapped
                           or (bound.strides == NULL) != (info.strides == NULL))
        if info.strides != NULL:
            strides = self.entries[i].dims + (1 + operand) * view.ndim
            for d in range(view.ndim):
                moved = moved or strides[d] != info.strides[d] * info.stride_unit
                strides[d] = info.strides[d] * info.stride_unit
        if moved:  # An unchanged entry stays in the other threads' caches.
            bound[0] = lib.fo_array(info.data, strides, info.format, info.swapped)
        return moved

    # Weights and state

    cdef int check_ndarray(self, Py_ssize_t i, int place, array) except -1:
        """Checks that it is a NumPy array that a step may write to. May run Python code."""
        if not cnp.PyArray_Check(array):
            remedy = ("wrap a number as np.array(x), a 0-d array" if np.isscalar(array)
                      else "for tensors, use fastoptim.torch" if is_tensor(array)
                      else "use NumPy arrays, in lists, tuples and dicts")
            raise self.refusal(TypeError, i, place,
                               f"is {a_kind(array)}, which cannot be updated in place ({remedy})")
        if is_masked(array):
            raise self.refusal(TypeError, i, place, "is a masked array (use its .data)")
        return 0

    cdef inline int check_weight_format(self, Py_ssize_t i, array, const ArrayInfo *info) except -1:
        if info.format == NO_FORMAT or not lib.fo_formats[info.format].storable:
            remedy = "convert it to float32 or float64"
            if info.format == lib.FO_FLOAT16:
                remedy = ("its range is too small to train in: keep the weights in float32 or "
                          "bfloat16; gradients may stay float16")
            raise self.refusal(TypeError, i, lib.FO_WEIGHT, f"has dtype {array.dtype} ({remedy})")
        return 0

    cdef int check_int8(self, Py_ssize_t i, int operand, const ArrayInfo *info) except -1:
        cdef ptrdiff_t length = lib.fo_int8_bytes(self.tensors[i].view.int8)
        if info.ndim != 1 or info.shape[0] != length or info.strides != NULL:
            raise self.refusal(ValueError, i, operand,
                               f"is int8, so it must be a contiguous vector of length {length}")
        return 0

    cdef inline int bind_written(self, Py_ssize_t i, int operand, array,
                                 const ArrayInfo *info) except -1:
        cdef lib.fo_view *view = &self.tensors[i].view
        cdef Span span
        if info.format == lib.FO_INT8_BLOCKS:
            self.check_int8(i, operand, info)
        elif not self.has_shape(i, info):
            raise self.wrong_shape(i, operand, info)
        problem = why_not_writable(info)
        if problem is not None:
            raise self.refusal(ValueError, i, operand, problem)
        if self.bind(i, operand, info):
            self.written_moved = True
            span = span_of(view, operand, view.size)
            view.arrays[operand].data = NULL  # If it is refused, it counts as moved next time too.
            self.check_memory(i, operand, array, span)
            view.arrays[operand].data = info.data
        return 0

    cdef inline int bind_weight(self, Py_ssize_t i, array) except -1:
        """Takes a weight of any shape, for callers who own the state."""
        cdef ArrayInfo info
        self.read(i, lib.FO_WEIGHT, array, &info)
        self.check_weight_format(i, array, &info)
        if self.entries[i].dims == NULL or not self.has_shape(i, &info):
            self.set_shape(i, &info)
        return self.bind_written(i, lib.FO_WEIGHT, array, &info)

    cdef inline int bind_slots(self, Py_ssize_t i, Settings settings, tuple arrays,
                               Py_ssize_t first, int bfloat16_as) except -1:
        """Binds `arrays[first:]` as the settings' slots. A per-tensor slot may be None.

        Arrays of the format `bfloat16_as` hold bfloat16 state; -1 admits no narrow state.
        """
        cdef lib.fo_tensor *tensor = &self.tensors[i]
        cdef ArrayInfo info
        cdef int slot, extent
        for slot in range(lib.FO_MAX_SLOTS):
            extent = settings.extents[slot]
            array = arrays[first + slot] if first + slot < len(arrays) else None
            if array is None and extent not in (UNUSED, lib.FO_PER_TENSOR):
                raise self.refusal(TypeError, i, lib.FO_STATE + slot,
                                   "is needed with these options but is missing")
            if extent == lib.FO_PER_ELEMENT:
                self.read(i, lib.FO_STATE + slot, array, &info)
                if settings.follows_state_dtype[slot]:
                    self.bind_element_slot(i, slot, array, &info, bfloat16_as)
                else:
                    self.check_full_precision(i, slot, array, &info)
                    self.bind_written(i, lib.FO_STATE + slot, array, &info)
            elif slot < lib.FO_MAX_ELEMENT_SLOTS and tensor.view.arrays[lib.FO_STATE + slot].data:
                tensor.view.arrays[lib.FO_STATE + slot] = NO_ARRAY
                self.written_moved = True
            if extent == lib.FO_PER_TENSOR and array is not None:
                self.bind_scalar(i, lib.FO_STATE + slot, array, &tensor.reduced[slot])
            elif extent not in (UNUSED, lib.FO_PER_ELEMENT, lib.FO_PER_TENSOR):
                self.bind_reduced(i, slot, extent, array)
            elif tensor.reduced[slot].data:
                tensor.reduced[slot].data = NULL
                self.written_moved = True
        return 0

    cdef inline int bind_element_slot(self, Py_ssize_t i, int slot, array, ArrayInfo *info,
                                      int bfloat16_as) except -1:
        """The first slot sets the format of the others."""
        cdef const lib.fo_array *bound = self.tensors[i].view.arrays
        cdef int wanted = lib.fo_arithmetic_format(bound[lib.FO_WEIGHT].format)
        if info.format == bfloat16_as:
            info.format = lib.FO_BFLOAT16
            wanted = wanted if slot else info.format
        elif info.format == lib.FO_INT8 and bfloat16_as != -1:
            info.format = lib.FO_INT8_BLOCKS
            wanted = wanted if slot else info.format
        if slot and bound[lib.FO_STATE].data:
            wanted = bound[lib.FO_STATE].format
        if info.format != wanted:
            raise self.refusal(TypeError, i, lib.FO_STATE + slot,
                               f"has dtype {array.dtype} but must have {format_name(wanted)}")
        return self.bind_written(i, lib.FO_STATE + slot, array, info)

    cdef int check_full_precision(self, Py_ssize_t i, int slot, array,
                                  const ArrayInfo *info) except -1:
        cdef int full = lib.fo_arithmetic_format(
            self.tensors[i].view.arrays[lib.FO_WEIGHT].format)
        if info.format != full:
            raise self.refusal(TypeError, i, lib.FO_STATE + slot,
                               f"has dtype {array.dtype} but must have {format_name(full)}")
        return 0

    cdef int bind_reduced(self, Py_ssize_t i, int slot, int extent, array) except -1:
        """Binds a slot with a value for each row or column."""
        cdef lib.fo_tensor *tensor = &self.tensors[i]
        cdef lib.fo_reduced_slot *bound = &tensor.reduced[slot]
        cdef ArrayInfo info
        cdef ptrdiff_t shape[lib.FO_MAX_DIMS]
        cdef int place = lib.FO_STATE + slot, ndim = reduced_shape(&tensor.view, extent, shape)
        if tensor.view.ndim < 2:
            raise self.refusal(ValueError, i, place, "is for parameters with two axes or more")
        self.read(i, place, array, &info)
        self.check_full_precision(i, slot, array, &info)
        if info.ndim != ndim or not same_values(info.shape, shape, ndim):
            raise self.refusal(ValueError, i, place, f"has shape {as_tuple(info.shape, info.ndim)} "
                                                     f"but must have {as_tuple(shape, ndim)}")
        problem = why_not_writable(&info)
        if info.strides != NULL or <uintptr_t>info.data % info.itemsize and tensor.view.size:
            problem = "is not contiguous and aligned (use a copy)"
        if problem is not None:
            raise self.refusal(ValueError, i, place, problem)
        self.written_moved |= bound.data != info.data
        bound[0] = lib.fo_reduced_slot(info.data, info.format, extent)
        return self.check_memory(i, place, array, span_of_reduced(tensor, slot))

    cdef int bind_scalar(self, Py_ssize_t i, int place, array,
                         lib.fo_reduced_slot *bound) except -1:
        cdef ArrayInfo info
        cdef int d
        self.read(i, place, array, &info)
        cdef bint usable = (info.format in (lib.FO_FLOAT32, lib.FO_FLOAT64) and info.writable
                            and info.aligned and not info.swapped)
        for d in range(info.ndim):
            usable &= info.shape[d] == 1
        if not usable:
            raise self.refusal(TypeError, i, place,
                               "has a step count or scalar state that is not one float")
        cdef uintptr_t address = <uintptr_t>info.data
        if (bound.data != info.data or bound.format != info.format
                or bound.extent != lib.FO_PER_TENSOR):
            self.check_memory(i, place, array, Span(address, address + info.itemsize))
            bound[0] = lib.fo_reduced_slot(info.data, info.format, lib.FO_PER_TENSOR)
        return 0
