"""Turns records into the C library's tensors, and checks each array on the way."""
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memset

from fastoptim._core cimport library as lib
from fastoptim._core.arrays cimport (NO_FORMAT, ArrayInfo, as_tuple, format_name, is_masked,
                                     read_ndarray, same_values, why_not_writable)
from fastoptim._core.gradients cimport Terms
from fastoptim._core.records cimport FULL_PRECISION, UNUSED, Record, Settings
from fastoptim._core.spans cimport Span, reduced_shape, span_of, span_of_reduced
from fastoptim._core.tree cimport a_kind, subject

from collections.abc import Iterator
from numbers import Number

import numpy as np

from fastoptim._core.records import AVERAGE_KEY, CLOCK_KEY
from fastoptim._tensors import is_tensor

cnp.import_array()

cdef lib.fo_array NO_ARRAY = lib.fo_array(NULL, NULL, 0, False)


cdef refusal(kind, str culprit, problem):
    return kind(f"{culprit} {problem}; nothing was updated")


cdef str why_not_an_array(value):
    """None if a step can update it in place. It may run Python code, so it comes before binding."""
    if cnp.PyArray_Check(value):
        return "is a masked array (use its .data)" if is_masked(value) else None
    if isinstance(value, (Number, np.number)):
        remedy = "wrap a number as np.array(x), a 0-d array"
    elif is_tensor(value) or hasattr(value, "parameters"):
        remedy = "for torch, use fastoptim.torch"
    elif isinstance(value, Iterator):
        remedy = "for a torch model's parameters, use fastoptim.torch; put NumPy arrays in a list"
    elif hasattr(value, "__array__"):
        remedy = "copy it with np.array(x)"
    else:
        remedy = "use NumPy arrays, in lists, tuples and dicts; leave out what is not a parameter"
    return f"is {a_kind(value)}, which cannot be updated in place ({remedy})"


@cython.final
cdef class Binder:
    """Has an `fo_tensor` for each record, and remembers from step to step where its arrays lay.

    Args:
        reader: Reads the records' arrays, unless they are NumPy's.
        owns_state: Whether the records stay the same, with weights of one shape and dtype, and
            state that nobody else can reach. Such state is checked only once.
    """

    def __cinit__(self, TensorReader reader, bint owns_state):
        self.reader, self.owns_state = reader, owns_state

    def __dealloc__(self):
        free_tensors(self)
        free(self.spans)

    cdef int set_records(self, list records) except -1:
        if len(records) != self.size or self.tensors == NULL:
            free_tensors(self)
            self.entries = <Entry *>calloc(len(records) + 1, sizeof(Entry))
            if self.entries != NULL:
                self.tensors = <lib.fo_tensor *>calloc(len(records) + 1, sizeof(lib.fo_tensor))
            if self.tensors == NULL:
                raise MemoryError()
            self.size, self.written_moved = len(records), True
        self.records, self.has_tables, self.has_averages = records, False, False
        if self.reader is not None:
            self.held = []
        return 0

    cdef void release(self) noexcept:
        self.records = self.held = self.name_of = None

    @cython.boundscheck(False)
    @cython.wraparound(False)
    cdef int bind(self, Py_ssize_t i) except -1:
        """Raises TypeError or ValueError for a record that the C library cannot take as it is."""
        cdef Record record = <Record?>self.records[i]
        cdef lib.fo_tensor *tensor = &self.tensors[i]
        cdef Entry *entry = &self.entries[i]
        tensor.settings, tensor.history = NULL, NULL
        if record.weight is None:
            return leave_out(self, i)
        self.bind_weight(i, record.weight)
        self.has_tables |= record.waiting is not None
        if record.gradient is not None:
            bind_gradient(self, i, record.gradient)
            tensor.gradient.as_dense |= record.waiting is not None
            if not entry.slots_stay_bound:
                bind_slots(self, i, record.settings, arrays_of(record))
                entry.slots_stay_bound = self.owns_state
            bind_count(self, i, record)
            tensor.settings = &record.settings.c
        elif not self.owns_state:
            for slot in range(lib.FO_MAX_SLOTS):
                unbind_slot(self, i, slot, UNUSED)
        if record.settings.has_average:
            bind_average(self, i, record)
            self.has_averages = True
        elif tensor.view.arrays[lib.FO_AVERAGE].data:
            tensor.view.arrays[lib.FO_AVERAGE], self.written_moved = NO_ARRAY, True
        tensor.key, tensor.replicas = record.rounding_key, record.replicas
        return 0

    cdef int bind_weight(self, Py_ssize_t i, array) except -1:
        cdef ArrayInfo info
        cdef int built_for = self.tensors[i].view.arrays[lib.FO_WEIGHT].format
        cdef bint is_new = self.entries[i].dims == NULL
        read(self, i, lib.FO_WEIGHT, array, &info)
        if self.owns_state and not is_new:
            if info.format != built_for:
                raise self.refusal(TypeError, i, lib.FO_WEIGHT,
                                   f"has dtype {array.dtype} but the optimizer was built for "
                                   f"{format_name(built_for)} (convert it back)")
        elif info.format == NO_FORMAT or not lib.fo_formats[info.format].storable:
            remedy = "convert it to float32 or float64"
            if info.format == lib.FO_FLOAT16:
                remedy = ("its range is too small to train in: keep the weights in float32 or "
                          "bfloat16; gradients may stay float16")
            raise self.refusal(TypeError, i, lib.FO_WEIGHT, f"has dtype {array.dtype} ({remedy})")
        elif is_new or not has_shape(&self.tensors[i].view, &info):
            set_shape(self, i, &info)
        if self.reader is not None and self.reader.is_lazy(array):
            raise self.refusal(TypeError, i, lib.FO_WEIGHT, "is a lazily negated view")
        return bind_written(self, i, lib.FO_WEIGHT, array, &info)

    cdef str describe(self, Py_ssize_t i, int role):
        cdef Record record = self.records[i]
        name = record.name if self.name_of is None else self.name_of(record.name)
        if role == lib.FO_GRADIENT:
            return subject("gradient", name)
        if role == lib.FO_WEIGHT:
            return subject("parameter", name)
        key = (AVERAGE_KEY if role == AVERAGE_ROLE else record.settings.count_key
               if role == COUNT_ROLE else record.settings.keys[role - lib.FO_STATE])
        return f"state {key!r} of {subject('parameter', name)}"

    cdef refusal(self, kind, Py_ssize_t i, int role, problem):
        return refusal(kind, self.describe(i, role), problem)


cdef void free_tensors(Binder self) noexcept:
    cdef Py_ssize_t i
    for i in range(self.size):
        free(self.entries[i].dims)
    free(self.tensors)
    free(self.entries)
    self.tensors, self.entries, self.size = NULL, NULL, 0


cdef int leave_out(Binder self, Py_ssize_t i) except -1:
    self.written_moved |= self.entries[i].dims != NULL
    free(self.entries[i].dims)
    memset(&self.entries[i], 0, sizeof(Entry))
    memset(&self.tensors[i], 0, sizeof(lib.fo_tensor))
    return 0


# Any array

cdef inline arrays_of(Record record):
    return record.state if record.arrays is None else record.arrays


cdef inline look_up(state, key):
    return (<dict>state).get(key) if type(state) is dict else state.get(key)


cdef inline int read(Binder self, Py_ssize_t i, int role, array, ArrayInfo *info) except -1:
    if self.reader is None and cnp.PyArray_Check(array):
        read_ndarray(<cnp.ndarray>array, info)
        return 0
    return read_tensor(self, i, role, array, info)


cdef int read_tensor(Binder self, Py_ssize_t i, int role, array, ArrayInfo *info) except -1:
    if array is None or self.reader is None:
        raise self.refusal(TypeError, i, role, "is needed with these options but is missing")
    try:
        self.reader.read(array, info)
    except (BufferError, RuntimeError) as error:
        raise unusable(self, i, role, error) from error
    self.held.append(array)
    return 0


cdef inline int check_storage(Binder self, Py_ssize_t i, int role, array, Span span,
                              const ArrayInfo *info) except -1:
    if self.reader is None or span.low == span.high:
        return 0
    if role not in (lib.FO_WEIGHT, lib.FO_GRADIENT) and (<Record>self.records[i]).has_new_state:
        return 0
    try:
        return self.reader.check_storage(array, span, info.itemsize)
    except (BufferError, RuntimeError) as error:
        raise unusable(self, i, role, error) from error


cdef unusable(Binder self, Py_ssize_t i, int role, cause):
    first_line = str(cause).partition("\n")[0]
    return self.refusal(TypeError, i, role, f"cannot be used in place ({first_line})")


cdef wrong_shape(Binder self, Py_ssize_t i, int role, const ArrayInfo *info):
    cdef const lib.fo_view *view = &self.tensors[i].view
    other = "the optimizer was built for" if role == lib.FO_WEIGHT else "its parameter has"
    return self.refusal(ValueError, i, role,
                        f"has shape {as_tuple(info.shape, info.ndim)} but {other} shape "
                        f"{as_tuple(view.shape, view.ndim)}")


cdef inline bint has_shape(const lib.fo_view *view, const ArrayInfo *info) noexcept:
    return view.ndim == info.ndim and same_values(view.shape, info.shape, view.ndim)


cdef int set_shape(Binder self, Py_ssize_t i, const ArrayInfo *info) except -1:
    cdef lib.fo_view *view = &self.tensors[i].view
    cdef ptrdiff_t *dims = <ptrdiff_t *>malloc(
        ((1 + lib.FO_OPERANDS) * info.ndim + 1) * sizeof(ptrdiff_t))
    cdef int d
    if dims == NULL:
        raise MemoryError()
    leave_out(self, i)
    view.shape = self.entries[i].dims = dims
    view.ndim, view.size = info.ndim, 1
    for d in range(info.ndim):
        dims[d] = info.shape[d]
        view.size *= dims[d]
    view.int8 = lib.fo_int8_layout_of(view.size, dims[0] if info.ndim else 1)
    return 0


cdef inline bint set_operand(Binder self, Py_ssize_t i, int operand,
                             const ArrayInfo *info) noexcept:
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
    if moved:  # A needless write would evict this struct from the other threads' caches.
        bound[0] = lib.fo_array(info.data, strides, info.format, info.swapped)
    return moved


cdef inline int bind_written(Binder self, Py_ssize_t i, int operand, array,
                             const ArrayInfo *info) except -1:
    cdef lib.fo_view *view = &self.tensors[i].view
    cdef int role = role_of(operand)
    cdef bint is_int8 = info.format == lib.FO_INT8_BLOCKS
    cdef Span span
    if is_int8:
        length = lib.fo_int8_bytes(view.int8)
        if info.ndim != 1 or info.shape[0] != length or info.strides != NULL:
            raise self.refusal(ValueError, i, role,
                               f"is int8, so it must be a contiguous vector of length {length}")
    elif not has_shape(view, info):
        raise wrong_shape(self, i, role, info)
    problem = why_not_writable(info)
    if problem is not None:
        raise self.refusal(ValueError, i, role, problem)
    if set_operand(self, i, operand, info):
        self.written_moved = True
        span = span_of(view, operand, view.size) if view.size else Span(0, 0)
        view.arrays[operand].data = NULL  # so that a refused array is checked next time too
        check_storage(self, i, role, array, span, info)
        if is_int8 and self.reader is not None and self.reader.is_shared(array):
            raise self.refusal(ValueError, i, role, "is int8 in shared memory, where processes "
                               "would spoil each other's blocks (use bfloat16 state)")
        view.arrays[operand].data = info.data
    return 0


cdef inline int bind_gradient(Binder self, Py_ssize_t i, gradient) except -1:
    cdef lib.fo_tensor *tensor = &self.tensors[i]
    cdef Entry *entry = &self.entries[i]
    cdef ArrayInfo info
    cdef ptrdiff_t size = tensor.view.size
    cdef bint is_dense = cnp.PyArray_CheckExact(gradient) or not isinstance(gradient, Terms)
    if is_dense:
        tensor.gradient.kind = lib.FO_DENSE
        read(self, i, lib.FO_GRADIENT, gradient, &info)
        if info.format == NO_FORMAT:
            raise self.refusal(TypeError, i, lib.FO_GRADIENT,
                               f"has dtype {gradient.dtype} (it must hold real numbers)")
        if not has_shape(&tensor.view, &info):
            raise wrong_shape(self, i, lib.FO_GRADIENT, &info)
    else:
        try:
            size = (<Terms>gradient).describe(tensor, &info)
        except (TypeError, ValueError) as error:
            raise self.refusal(type(error), i, lib.FO_GRADIENT, error) from None
    if set_operand(self, i, lib.FO_GRADIENT, &info) or entry.gradient_size != size:
        entry.gradient_moved, entry.gradient_size = True, size
    # A new gradient often has the last one's address, so its storage is checked at every step.
    if self.reader is not None and is_dense and size:
        check_storage(self, i, lib.FO_GRADIENT, gradient,
                      span_of(&tensor.view, lib.FO_GRADIENT, size), &info)
    return 0


# State

cdef inline int bind_slots(Binder self, Py_ssize_t i, Settings settings, state) except -1:
    cdef ArrayInfo info
    cdef int slot, extent
    for slot in range(lib.FO_MAX_SLOTS):
        extent = settings.slots[slot].extent
        unbind_slot(self, i, slot, extent)
        if extent == UNUSED:
            continue
        array = look_up(state, settings.keys[slot])
        if extent == lib.FO_PER_TENSOR:
            bind_scalar(self, i, lib.FO_STATE + slot, array, &self.tensors[i].reduced[slot])
            continue
        read_state(self, i, lib.FO_STATE + slot, array, settings.slots[slot].format, &info)
        if extent == lib.FO_PER_ELEMENT:
            bind_written(self, i, lib.FO_STATE + slot, array, &info)
        else:
            bind_reduced(self, i, slot, extent, array, &info)
    return 0


cdef inline void unbind_slot(Binder self, Py_ssize_t i, int slot, int new_extent) noexcept:
    """Drops what an earlier record left in this slot, unless one of `new_extent` replaces it."""
    cdef lib.fo_tensor *tensor = &self.tensors[i]
    if (new_extent != lib.FO_PER_ELEMENT and slot < lib.FO_MAX_ELEMENT_SLOTS
            and tensor.view.arrays[lib.FO_STATE + slot].data):
        tensor.view.arrays[lib.FO_STATE + slot], self.written_moved = NO_ARRAY, True
    if tensor.reduced[slot].data and tensor.reduced[slot].extent != new_extent:
        tensor.reduced[slot].data, self.written_moved = NULL, True


cdef inline int read_state(Binder self, Py_ssize_t i, int role, array, int format,
                           ArrayInfo *info) except -1:
    if format == FULL_PRECISION:
        format = lib.fo_arithmetic_format(self.tensors[i].view.arrays[lib.FO_WEIGHT].format)
    read(self, i, role, array, info)
    # NumPy has no bfloat16, so the optimizer's own state holds its bits as uint16.
    if ((format == lib.FO_BFLOAT16 and info.format == lib.FO_UINT16 and self.reader is None)
            or (format == lib.FO_INT8_BLOCKS and info.format == lib.FO_INT8)):
        info.format = format
    if info.format != format:
        raise self.refusal(TypeError, i, role,
                           f"has dtype {array.dtype} but must have {format_name(format)}")
    return 0


cdef int bind_reduced(Binder self, Py_ssize_t i, int slot, int extent, array,
                      const ArrayInfo *info) except -1:
    """Binds a slot with a value for each row or column."""
    cdef lib.fo_tensor *tensor = &self.tensors[i]
    cdef ptrdiff_t shape[lib.FO_MAX_DIMS]
    cdef int role = lib.FO_STATE + slot, ndim = reduced_shape(&tensor.view, extent, shape)
    problem = why_not_writable(info)
    if tensor.view.ndim < 2:
        problem = "is for parameters with two axes or more"
    elif info.ndim != ndim or not same_values(info.shape, shape, ndim):
        problem = (f"has shape {as_tuple(info.shape, info.ndim)} but must have "
                   f"{as_tuple(shape, ndim)}")
    elif info.strides != NULL or <uintptr_t>info.data % info.itemsize and tensor.view.size:
        problem = "is not contiguous and aligned (use a copy)"
    if problem is not None:
        raise self.refusal(ValueError, i, role, problem)
    self.written_moved |= tensor.reduced[slot].data != info.data
    tensor.reduced[slot] = lib.fo_reduced_slot(info.data, info.format, extent)
    return check_storage(self, i, role, array, span_of_reduced(tensor, slot), info)


cdef inline int bind_scalar(Binder self, Py_ssize_t i, int role, array,
                            lib.fo_reduced_slot *bound) except -1:
    cdef ArrayInfo info
    cdef int d
    read(self, i, role, array, &info)
    cdef uintptr_t address = <uintptr_t>info.data
    cdef bint usable = (info.format in (lib.FO_FLOAT32, lib.FO_FLOAT64) and info.writable
                        and not info.swapped and not address & (info.itemsize - 1))
    for d in range(info.ndim):
        usable &= info.shape[d] == 1
    if not usable:
        raise self.refusal(TypeError, i, role, "is not one float")
    if bound.data != info.data or bound.format != info.format:
        check_storage(self, i, role, array, Span(address, address + info.itemsize), &info)
        bound[0] = lib.fo_reduced_slot(info.data, info.format, lib.FO_PER_TENSOR)
    return 0


cdef inline int bind_count(Binder self, Py_ssize_t i, Record record) except -1:
    cdef lib.fo_tensor *tensor = &self.tensors[i]
    cdef lib.fo_reduced_slot *bound = &self.entries[i].count
    cdef double count, limit = 2.0 ** 53
    if record.settings.count_key is None:
        tensor.updates, bound.data = record.count, NULL
        return 0
    value = look_up(arrays_of(record), record.settings.count_key)
    cdef int weight_format = tensor.view.arrays[lib.FO_WEIGHT].format
    if type(value) is int:
        count, bound.data = value, NULL
    elif value is None and not (record.settings.needs_count
                                or lib.fo_formats[weight_format].stochastic):
        count, bound.data = 1, NULL
    else:
        bind_scalar(self, i, COUNT_ROLE, value, bound)
        if bound.format == lib.FO_FLOAT64:
            count = (<double *>bound.data)[0]
        else:  # From 2^24 on, adding 1 does not change a float32.
            count, limit = (<float *>bound.data)[0], 2.0 ** 24 - 1
    if not 0 <= count <= limit:
        raise self.refusal(ValueError, i, lib.FO_WEIGHT, f"has a step count of {count}")
    tensor.updates = <int64_t>count
    return 0


cdef int bind_average(Binder self, Py_ssize_t i, Record record) except -1:
    cdef lib.fo_tensor *tensor = &self.tensors[i]
    cdef ArrayInfo info
    cdef int64_t steps = record.average_steps
    cdef bint fits = 0 <= steps < 2 ** 62
    cdef bint has_rows = tensor.settings != NULL and not lib.fo_steps_every_row(tensor)
    if not (self.owns_state and tensor.view.arrays[lib.FO_AVERAGE].data):
        average = look_up(arrays_of(record), AVERAGE_KEY)
        read_state(self, i, AVERAGE_ROLE, average, FULL_PRECISION, &info)
        bind_written(self, i, lib.FO_AVERAGE, average, &info)

    tensor.average.steps, tensor.average.until, tensor.average.row_until = steps, steps, NULL
    until, record.new_clock = look_up(record.state, CLOCK_KEY), None
    if has_rows and self.owns_state and (until is None or type(until) is int):
        until = record.new_clock = cnp.PyArray_Repeat(
            np.array(steps if until is None else until, np.int64), tensor.view.shape[0], 0)
    if until is None or type(until) is int:
        fits &= not has_rows and (until is None or 0 <= until <= steps)
        if fits and until is not None:
            tensor.average.until = until
    else:
        read(self, i, AVERAGE_ROLE, until, &info)
        fits &= (info.format == lib.FO_INT64 and info.ndim == 1 and tensor.view.ndim > 0
                 and info.shape[0] == tensor.view.shape[0] and info.strides == NULL
                 and not <uintptr_t>info.data % sizeof(int64_t))
        if fits:
            check_storage(self, i, AVERAGE_ROLE, until, Span(
                <uintptr_t>info.data, <uintptr_t>info.data + info.shape[0] * info.itemsize), &info)
            tensor.average.row_until = <int64_t *>info.data
    if not fits:
        raise self.refusal(ValueError, i, AVERAGE_ROLE,
                           f"has an {CLOCK_KEY!r} that does not fit it, or its number of steps")
    return 0
