# The tensors of a step in the core's form. Each array is checked as it is entered.
cimport core
cimport dlpack
cimport numpy as cnp
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport calloc, free, malloc

# Gradients move at every step, and asking torch about each one's storage would add a tenth to a
# step over small tensors. Without storage a view's address is its bare offset, and so is low.
cdef uintptr_t LOW_ADDRESSES = 1ULL << 40


cdef struct Scalar:  # a caller's float32 or float64
    char *data
    int format


cdef struct Entry:
    ptrdiff_t *dims  # our own copy of the shape, then of the strides for each role
    ptrdiff_t gradient_size
    bint gradient_moved
    Scalar count, running  # where the caller keeps these, if it does


cdef class Table:
    cdef core.fo_tensor *tensors
    cdef Entry *entries
    cdef Py_ssize_t count
    cdef Span *spans  # of the callers' arrays that a step writes
    cdef Py_ssize_t span_count
    cdef int last_foreign_role
    cdef bint written_moved
    cdef str noun
    cdef object tensor_type  # the last that was looked up, and its interface
    cdef const dlpack.DLExchange *exchange

    def __dealloc__(self):
        self.release_table()

    cdef void release_table(self) noexcept:
        cdef Py_ssize_t i
        for i in range(self.count):
            free(self.entries[i].dims)
        free(self.tensors)
        free(self.entries)
        free(self.spans)
        self.tensors, self.entries, self.spans = NULL, NULL, NULL
        self.count = self.span_count = 0

    cdef int make_table(self, Py_ssize_t count) except -1:
        self.release_table()
        self.tensors = <core.fo_tensor *>calloc(count + 1, sizeof(core.fo_tensor))
        self.entries = <Entry *>calloc(count + 1, sizeof(Entry))
        self.spans = <Span *>calloc(count * self.last_foreign_role + 1, sizeof(Span))
        if self.tensors == NULL or self.entries == NULL or self.spans == NULL:
            raise MemoryError()
        self.count = count
        self.written_moved = True
        return 0

    cdef str name(self, Py_ssize_t i):
        raise NotImplementedError

    cdef str slot_name(self, Py_ssize_t i, int slot):
        return str(slot)

    cdef str describe(self, Py_ssize_t i, int role):
        if role == core.FO_GRADIENT:
            return subject(self.noun, self.name(i))
        parameter = subject("parameter", self.name(i))
        if role == core.FO_WEIGHT:
            return parameter
        return f"state {self.slot_name(i, role - core.FO_STATE)!r} of {parameter}"

    cdef refusal(self, kind, Py_ssize_t i, int role, problem):
        return kind(f"{self.describe(i, role)} {problem}; nothing was updated")

    cdef inline int read(self, Py_ssize_t i, int role, array, Source *out) except -1:
        cdef bint known = self.exchange != NULL and PyObject_TypeCheck(
            array, <PyTypeObject *>self.tensor_type)
        if not known and cnp.PyArray_Check(array):
            read_ndarray(<cnp.ndarray>array, out)
            return 0
        try:
            if not known:
                self.exchange = exchange_of(type(array))
                self.tensor_type = type(array)
            return read_tensor(self.exchange, array, out)
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
            raise self.unusable(i, role, error) from error

    cdef unusable(self, Py_ssize_t i, int role, cause):
        first_line = str(cause).partition("\n")[0]
        return self.refusal(TypeError, i, role, f"cannot be used in place ({first_line})")

    cdef int check_tensor(self, Py_ssize_t i, int role, tensor, Span span) except -1:
        if span.low == span.high or cnp.PyArray_Check(tensor):
            return 0
        try:
            cause = why_unsound(tensor, span.low, span.high)
        except RuntimeError as error:
            cause = error
        if cause is not None:
            raise self.unusable(i, role, cause)
        return 0

    cdef int check_bound(self, Py_ssize_t i, int role, array, ptrdiff_t size) except -1:
        """Checks an array that has just moved. If it fails, it counts as moved next time too."""
        cdef core.fo_view *view = &self.tensors[i].view
        cdef Span span = span_of(view, role, size)
        cdef char *data = view.arrays[role].data
        view.arrays[role].data = NULL
        self.check_tensor(i, role, array, span)
        view.arrays[role].data = data
        return 0

    cdef int check_kind(self, Py_ssize_t i, int role, array) except -1:
        """Checks that a step may write to this kind of object. May run Python code."""
        if not cnp.PyArray_Check(array):
            remedy = ("wrap a number as np.array(x), a 0-d array" if np.isscalar(array)
                      else "for tensors, use fastoptim.torch" if is_tensor(array)
                      else "use NumPy arrays, in lists, tuples and dicts")
            raise self.refusal(TypeError, i, role,
                               f"is {a_kind(array)}, which cannot be updated in place ({remedy})")
        if is_masked(array):
            raise self.refusal(TypeError, i, role, "is a masked array (use its .data)")
        return 0

    cdef inline bint has_shape(self, Py_ssize_t i, const Source *array) noexcept:
        cdef const core.fo_view *view = &self.tensors[i].view
        return view.ndim == array.ndim and same_values(view.shape, array.shape, view.ndim)

    cdef wrong_shape(self, Py_ssize_t i, int role, const Source *array):
        cdef const core.fo_view *view = &self.tensors[i].view
        other = ("the earlier values had" if self.noun != "gradient"
                 else "the optimizer was built for" if role == core.FO_WEIGHT
                 else "its parameter has")
        return self.refusal(ValueError, i, role, f"has shape {as_tuple(array.shape, array.ndim)} "
                                                 f"but {other} shape "
                                                 f"{as_tuple(view.shape, view.ndim)}")

    cdef int set_shape(self, Py_ssize_t i, const Source *array) except -1:
        cdef core.fo_view *view = &self.tensors[i].view
        cdef ptrdiff_t *dims = <ptrdiff_t *>malloc(
            ((1 + core.FO_ROLES) * array.ndim + 1) * sizeof(ptrdiff_t))
        cdef int d, role
        if dims == NULL:
            raise MemoryError()
        free(self.entries[i].dims)
        view.shape = self.entries[i].dims = dims
        view.ndim = array.ndim
        view.size = 1
        for d in range(array.ndim):
            dims[d] = array.shape[d]
            view.size *= dims[d]
        for role in range(core.FO_ROLES):
            view.arrays[role] = core.fo_array(NULL, NULL, 0, 0, False)
        return 0

    cdef inline bint bind(self, Py_ssize_t i, int role, const Source *array) noexcept:
        """Returns whether the array covers other memory than at the last step."""
        cdef core.fo_view *view = &self.tensors[i].view
        cdef core.fo_array *bound = &view.arrays[role]
        cdef ptrdiff_t *strides = NULL
        cdef int d
        cdef bint moved = (bound.data != array.data or bound.format != array.format
                           or bound.itemsize != array.itemsize or bound.swapped != array.swapped
                           or (bound.strides == NULL) != (array.strides == NULL))
        if array.strides != NULL:
            strides = self.entries[i].dims + (1 + role) * view.ndim
            for d in range(view.ndim):
                moved = moved or strides[d] != array.strides[d] * array.stride_unit
                strides[d] = array.strides[d] * array.stride_unit
        if moved:  # An unchanged entry stays in the other threads' caches.
            bound[0] = core.fo_array(array.data, strides, array.format, array.itemsize,
                                     array.swapped)
        return moved

    cdef inline int bind_written(self, Py_ssize_t i, int role, array,
                                 const Source *source) except -1:
        if not self.has_shape(i, source):
            raise self.wrong_shape(i, role, source)
        problem = why_not_writable(source)
        if problem is not None:
            raise self.refusal(ValueError, i, role, problem)
        if self.bind(i, role, source):
            self.written_moved = True
            self.check_bound(i, role, array, self.tensors[i].view.size)
        return 0

    cdef inline int check_weight_format(self, Py_ssize_t i, array, const Source *source) except -1:
        if source.format > core.FO_BFLOAT16:
            remedy = "convert it to float32 or float64"
            if source.format == core.FO_FLOAT16:
                remedy = ("its range is too small to train in: keep the weights in float32 or "
                          "bfloat16; gradients may stay float16")
            raise self.refusal(TypeError, i, core.FO_WEIGHT, f"has dtype {array.dtype} ({remedy})")
        return 0

    cdef int ready_gradients(self, list gradients) except -1:
        cdef Py_ssize_t i
        for i in range(self.count):
            gradient = gradients[i]
            if gradient is None or is_ready(gradient):
                continue
            try:
                gradients[i] = (ready_tensor(gradient) if type(gradient) is self.tensor_type
                                else ready_gradient(gradient))
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise self.refusal(kind, i, core.FO_GRADIENT, error) from error.__cause__
        return 0

    cdef inline int bind_gradient(self, Py_ssize_t i, gradient) except -1:
        cdef core.fo_tensor *tensor = &self.tensors[i]
        cdef Entry *entry = &self.entries[i]
        cdef Source source
        cdef ptrdiff_t size = tensor.view.size
        if type(gradient) is ReadyRows:
            size = self.read_rows(i, <ReadyRows>gradient, &source)
            gradient = (<ReadyRows>gradient).values
        else:
            tensor.row_ids = NULL
            self.read(i, core.FO_GRADIENT, gradient, &source)
            if source.format == NO_FORMAT:
                raise self.refusal(TypeError, i, core.FO_GRADIENT,
                                   f"has dtype {gradient.dtype} (it must hold real numbers)")
            if not self.has_shape(i, &source):
                raise self.wrong_shape(i, core.FO_GRADIENT, &source)
        if self.bind(i, core.FO_GRADIENT, &source) or entry.gradient_size != size:
            entry.gradient_moved = True
            entry.gradient_size = size
            if <uintptr_t>source.data < LOW_ADDRESSES:
                self.check_bound(i, core.FO_GRADIENT, gradient, size)
        return 0

    cdef ptrdiff_t read_rows(self, Py_ssize_t i, ReadyRows rows, Source *values) except -1:
        """Returns the number of elements in the values."""
        cdef core.fo_tensor *tensor = &self.tensors[i]
        cdef Source ids
        cdef int row_ndim = tensor.view.ndim - 1
        if row_ndim < 0:
            raise self.refusal(ValueError, i, core.FO_GRADIENT, "is Rows but its parameter is 0-d")
        self.read(i, core.FO_GRADIENT, rows.values, values)
        read_ndarray(rows.ids, &ids)
        if (values.strides != NULL or values.swapped or values.format > core.FO_FLOAT16
                or ids.strides != NULL or ids.itemsize != 8):
            raise self.refusal(TypeError, i, core.FO_GRADIENT, "has rows that cannot be read")
        if not (values.ndim == ids.ndim + row_ndim
                and same_values(values.shape, ids.shape, ids.ndim)
                and same_values(values.shape + ids.ndim, tensor.view.shape + 1, row_ndim)):
            wanted = as_tuple(ids.shape, ids.ndim) + as_tuple(tensor.view.shape + 1, row_ndim)
            raise self.refusal(ValueError, i, core.FO_GRADIENT,
                               f"has values of shape {as_tuple(values.shape, values.ndim)} but "
                               f"its ids and its parameter need shape {wanted}")
        tensor.row_ids = <const int64_t *>ids.data
        tensor.row_count = cnp.PyArray_SIZE(rows.ids)
        if not tensor.view.size:
            return 0
        return tensor.row_count * (tensor.view.size // tensor.view.shape[0])
