# What both engines share: a table of checked tensors, the overlap check, and the native call.
cimport core
cimport dlpack
cimport numpy as cnp
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from libc.math cimport NAN, isfinite
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport calloc, free, malloc

from fastoptim._overlap import Region, refuse_overlap

cdef extern from "<stdatomic.h>" nogil:
    ctypedef int atomic_int
    int atomic_exchange(atomic_int *, int)

# Below this many elements a step is shorter than the wait to get the GIL back can be.
cdef enum:
    ELEMENTS_TO_RELEASE_GIL = 16384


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


cdef class Engine:
    """Steps a table of tensors, for one thread at a time: `with engine:` takes the turn."""

    cdef core.fo_tensor *tensors
    cdef Entry *entries
    cdef Py_ssize_t count
    cdef Span *spans  # of the callers' arrays that a step writes
    cdef Py_ssize_t span_count
    cdef int last_foreign_role
    cdef bint written_moved, written_interleave
    cdef atomic_int busy
    cdef double norm
    cdef bint has_norm
    cdef str noun
    cdef object tensor_type  # the last that was looked up, and its interface
    cdef const dlpack.DLExchange *exchange

    def __dealloc__(self):
        self.release_table()

    def __enter__(self):
        self.take_turn()

    def __exit__(self, *_):
        self.end_turn()

    @property
    def grad_norm(self):
        return self.norm if self.has_norm else None

    cdef int take_turn(self) except -1:
        if atomic_exchange(&self.busy, 1):
            raise RuntimeError("this optimizer is in use, by another thread or by a call that has "
                               "not returned; nothing was updated")
        return 0

    cdef void end_turn(self) noexcept:
        atomic_exchange(&self.busy, 0)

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

    cdef region(self, Py_ssize_t i, int role):
        cdef const core.fo_view *view = &self.tensors[i].view
        cdef const core.fo_array *array = &view.arrays[role]
        if array.strides != NULL:
            shape, strides = as_tuple(view.shape, view.ndim), as_tuple(array.strides, view.ndim)
        else:
            size = self.entries[i].gradient_size if role == core.FO_GRADIENT else view.size
            shape, strides = (size,), (array.itemsize,)
        return Region(self.describe(i, role), <uintptr_t>array.data, shape, strides, array.itemsize)

    cdef inline bint is_written(self, Py_ssize_t i, int role) noexcept:
        return self.tensors[i].view.size and self.tensors[i].view.arrays[role].data != NULL

    cdef void index_written(self) noexcept:
        cdef Py_ssize_t i, count = 0
        cdef int role
        for i in range(self.count):
            self.entries[i].gradient_moved = True
            for role in range(core.FO_WEIGHT, self.last_foreign_role + 1):
                if self.is_written(i, role):
                    self.spans[count] = span_of(&self.tensors[i].view, role,
                                                self.tensors[i].view.size)
                    count += 1
        self.span_count = merge_spans(self.spans, count)
        self.written_interleave = self.span_count < count

    cdef int check_overlaps(self) except -1:
        """Looks only at what has moved since it last passed."""
        cdef Py_ssize_t i
        cdef Entry *entry
        cdef list suspects = None
        if self.written_moved:
            self.index_written()
            if self.written_interleave:
                suspects = []
        for i in range(self.count):
            entry = &self.entries[i]
            if not entry.gradient_moved or self.tensors[i].settings == NULL:
                continue
            if entry.gradient_size and touches(
                    self.spans, self.span_count,
                    span_of(&self.tensors[i].view, core.FO_GRADIENT, entry.gradient_size)):
                suspects = suspects or []
                suspects.append(i)
            else:
                entry.gradient_moved = False
        if suspects is not None:
            refuse_overlap([self.region(i, role) for i in range(self.count)
                            for role in range(core.FO_WEIGHT, self.last_foreign_role + 1)
                            if self.is_written(i, role)],
                           [self.region(i, core.FO_GRADIENT) for i in suspects])
            for i in suspects:
                self.entries[i].gradient_moved = False
        self.written_moved = False
        return 0

    cdef core.fo_result run(self, Policy policy, double grad_scale) noexcept:
        cdef core.fo_step_options options = policy.c
        cdef core.fo_result result
        cdef Py_ssize_t i, size = 0
        options.grad_scale = grad_scale
        options.team = policy.team()
        for i in range(self.count):
            size += self.entries[i].gradient_size
        if size < ELEMENTS_TO_RELEASE_GIL:
            result = core.fo_step(self.tensors, self.count, &options)
        else:
            with nogil:
                result = core.fo_step(self.tensors, self.count, &options)
        self.has_norm = result.has_norm
        self.norm = result.norm if result.has_norm else NAN
        return result

    cdef int report(self, const core.fo_result *result, Policy policy) except -1:
        """Raises what the outcome calls for."""
        if result.outcome == core.FO_NO_MEMORY:
            raise MemoryError("no memory for the step's scratch space; nothing was updated")
        if result.outcome == core.FO_BAD_ROW:
            height = self.tensors[result.culprit].view.shape[0]
            raise self.refusal(IndexError, result.culprit, core.FO_GRADIENT,
                               f"has row id {result.bad_row} but its parameter has {height} rows")
        problem = "has elements that are NaN or infinite, or too large for the parameter's dtype"
        if result.outcome == core.FO_NONFINITE and policy.c.nonfinite != core.FO_SKIP:
            raise self.refusal(FloatingPointError, result.culprit, core.FO_GRADIENT, problem)
        if result.outcome == core.FO_DONE_EXCEPT_NONFINITE:
            raise FloatingPointError(
                f"{self.describe(result.culprit, core.FO_GRADIENT)} {problem}; all such elements "
                "kept their value and state, and the others were updated "
                "(nonfinite='skip' drops the whole step)")
        return 0


cdef double checked_scale(grad_scale) except? -1:
    cdef double scale = NAN
    if type(grad_scale) is float or not np.iscomplexobj(grad_scale):
        try:
            scale = grad_scale
        except (TypeError, OverflowError):
            pass
    if not isfinite(scale):
        raise ValueError(f"grad_scale must be a finite number, not {grad_scale!r}; "
                         "nothing was updated")
    return scale
