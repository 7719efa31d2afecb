# The engine of the torch adapter: it reads the optimizer's tensors afresh at every step.
from fastoptim._core cimport library as lib
cimport cython
from fastoptim._core cimport dlpack
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from functools import partial
from operator import setitem

from fastoptim._gradients import Rows

cdef enum:  # the fields of a job
    SETTINGS, WEIGHT, GRADIENT, UPDATES, AVERAGE, FIRST_SLOT

cdef dict NO_STATE = {}


@cython.final
cdef class ListGroup:
    """A parameter group, for one step.

    `general_job(position, p, grad)` deals with a parameter whose tensors are not all plain. It
    returns None to leave it out, or (settings, weight, gradient, updates, average, *slots).
    `updates` is the number so far: an int, None if it is not kept, or a 0-d float tensor that the
    step advances. `average` is (average, until) if the group has `ema_steps`, and otherwise None.

    A group without settings is left out. `vector_settings` are for parameters of fewer than two
    axes. Unless `state` is empty, all parameters take their count and per-tensor slots from it.
    Without `takes_rows`, every sparse gradient goes to `general_job`.
    """

    cdef object params, general_job, ema_steps
    cdef Settings settings, vector_settings
    cdef dict state
    cdef list keys  # of the slots, in a parameter's state
    cdef bint narrow, int8, takes_rows

    def __cinit__(self, params, Settings settings=None, state_dtype=None, general_job=None,
                  ema_steps=None, Settings vector_settings=None, dict state=None,
                  bint takes_rows=False):
        self.params, self.settings, self.general_job = params, settings, general_job
        self.ema_steps, self.vector_settings = ema_steps, vector_settings or settings
        self.state, self.takes_rows = state, takes_rows
        if settings is not None:
            slots = [a or b for a, b in zip(settings.slots, self.vector_settings.slots)]
            self.keys = [slot and slot.name for slot in slots]
        self.narrow, self.int8 = state_dtype is not None, state_dtype == "int8"


@cython.final
cdef class ListEngine(Engine):
    """`count` and `gradients` are those of the adapter's `TorchSpec`.

    `plain_types` are Tensor and Parameter. `mark_written(params)` tells autograd of a step.
    `sparse_parts` are the functions that return a sparse tensor's indices and its values.
    """

    cdef public Py_ssize_t skipped_steps
    cdef object tensor_class, parameter_class, mark_written, indices_of, values_of
    cdef const dlpack.DLExchange *plain_exchange
    cdef bint always_counts, counts_in_ints, takes_dense, takes_sparse, in_averaged
    cdef lib.fo_reduced_slot *counters  # by tensor: where the caller keeps `updates`, if it does
    # For the length of a step:
    cdef list members  # by tensor: (group, position, parameter, gradient)
    cdef list held  # keeps alive whatever else is bound
    cdef list clocks  # the address of each average's `until`, unless it has one for each row
    cdef object name_of

    def __cinit__(self, count, gradients, plain_types, mark_written, sparse_parts):
        self.always_counts, self.counts_in_ints = count != "none", count == "int"
        self.takes_dense, self.takes_sparse = "dense" in gradients, "sparse" in gradients
        self.tensor_class, self.parameter_class = plain_types
        self.plain_exchange = exchange_of(self.tensor_class)
        self.mark_written = mark_written
        self.indices_of, self.values_of = sparse_parts
        self.last_shared_operand = lib.FO_AVERAGE
        self.make_table(0)

    def __dealloc__(self):
        free(self.counters)

    cdef str name(self, Py_ssize_t i):
        return self.name_of(self.members[i][1])

    cdef str slot_name(self, Py_ssize_t i, int slot):
        keys = (<ListGroup>self.members[i][0]).keys
        return keys[slot] if slot < len(keys) and keys[slot] else "average"

    def step(self, groups, states, name_of, StepOptions options not None, list commits not None,
             shard_of=None):
        """Steps the parameters that have a gradient. `name_of(position)` names one in messages.
        `groups` is read before the lock is taken, and other processes are told if that fails.

        `commits`, which `general_job` may add to, are called if the step has written. They must be
        built-in functions: in Python code a signal's handler could run, and leave half a step.

        `shard_of(p, grad)` returns this process's part of the weight, gradient and state, the
        number of processes that hold the same part, and that part's index.
        """
        cdef size_t reductions = self.reductions
        try:
            self.take_step(list(groups), states, name_of, options, commits, shard_of)
        except Exception:
            self.share_refusal(options, reductions)
            raise

    cdef take_step(self, groups, states, name_of, StepOptions options, list commits, shard_of):
        cdef Py_ssize_t i
        cdef ListGroup group
        cdef int replicas = 1
        cdef unsigned int shard = 0
        self.lock()
        try:
            if self.in_averaged:
                raise RuntimeError(
                    "cannot step inside `with optimizer.averaged():`; nothing was updated")
            self.name_of, self.held, self.clocks = name_of, [], []
            params = self.list_members(groups)
            for i in range(self.tensor_count):
                group, position, p, grad = <tuple>self.members[i]
                if shard_of is None:
                    weight, gradient, state = p, grad, states.get(p, NO_STATE)
                else:
                    weight, gradient, state, replicas, shard = shard_of(p, grad)
                if not self.bind_plain(i, group, weight, gradient, state):
                    self.bind_job(i, group, group.general_job(position, p, grad))
                elif self.counts_in_ints and type(state["step"]) is int:
                    commits.append(partial(setitem, states[p], "step", state["step"] + 1))
                self.tensors[i].key = <uint64_t>position + (<uint64_t>shard << 32)
                self.tensors[i].replicas = replicas
            if not self.run(options, 1.0):
                self.skipped_steps += 1
                return
            for i in range(self.tensor_count):
                store_count(self.counters[i], self.tensors[i].updates)
            for i, address in self.clocks:
                (<int64_t *><uintptr_t>address)[0] = self.tensors[i].average.until
            for commit in commits:
                commit()
            self.mark_written(params)
        finally:
            self.members = self.held = self.clocks = self.name_of = None
            self.unlock()

    cdef list list_members(self, groups):
        """Gives each parameter with a gradient a place in the table, and returns them."""
        cdef list params = []
        cdef Py_ssize_t position = 0
        cdef ListGroup group
        self.members = []
        for group in groups:
            for p in group.params:
                grad = p.grad
                if grad is not None and group.settings is not None:
                    self.members.append((group, position, p, grad))
                    params.append(p)
                position += 1
        if len(params) != self.tensor_count or self.counters == NULL:
            free(self.counters)
            self.counters = NULL
            self.make_table(len(params))
            self.counters = <lib.fo_reduced_slot *>calloc(len(params) + 1,
                                                           sizeof(lib.fo_reduced_slot))
            if self.counters == NULL:
                raise MemoryError()
        return params

    # The general path

    cdef int bind_job(self, Py_ssize_t i, ListGroup group, tuple job) except -1:
        if job is None:
            return self.leave_out(i)
        gradient = self.convert_gradient(i, job[GRADIENT])
        self.held.append((job, gradient))
        self.bind_weight(i, job[WEIGHT])
        self.bind_slots(i, <Settings?>job[SETTINGS], job, FIRST_SLOT, lib.FO_BFLOAT16)
        self.bind_gradient(i, gradient)
        if job[AVERAGE] is not None:
            self.bind_clocked_average(i, group, job[AVERAGE][0], job[AVERAGE][1])
        elif self.tensors[i].view.arrays[lib.FO_AVERAGE].data:
            self.tensors[i].view.arrays[lib.FO_AVERAGE] = NO_ARRAY
            self.written_moved = True
        self.tensors[i].settings = &(<Settings>job[SETTINGS]).c
        updates = job[UPDATES]
        if updates is None or isinstance(updates, int):
            return self.set_uncounted(i, updates)
        self.bind_scalar(i, lib.FO_WEIGHT, updates, &self.counters[i])
        return self.set_updates(i, load_count(self.counters[i]))

    cdef int leave_out(self, Py_ssize_t i) except -1:
        if self.entries[i].dims:
            self.written_moved = True
        free(self.entries[i].dims)
        memset(&self.entries[i], 0, sizeof(Entry))
        memset(&self.tensors[i], 0, sizeof(lib.fo_tensor))
        self.counters[i].data = NULL
        return 0

    cdef int bind_clocked_average(self, Py_ssize_t i, ListGroup group, average, until) except -1:
        self.held.append((average, until))
        cdef int64_t *clock = bind_average(self, i, group.ema_steps, average, until)
        if not self.tensors[i].average.row_until:
            if self.tensors[i].gradient.kind == lib.FO_ROWS:
                raise self.refusal(ValueError, i, lib.FO_AVERAGE, "has no clock for each row")
            self.clocks.append((i, <uintptr_t>clock))
        return 0

    cdef int set_uncounted(self, Py_ssize_t i, updates) except -1:
        """A rule that keeps no count asks only whether an update is the first. The adapter deals
        with that one."""
        self.counters[i].data = NULL
        return self.set_updates(i, 1 if updates is None else updates)

    cdef inline int set_updates(self, Py_ssize_t i, double updates) except -1:
        if not 0 <= updates <= 2.0 ** 53:
            raise self.refusal(ValueError, i, lib.FO_WEIGHT, f"has a step count of {updates}")
        self.tensors[i].updates = <int64_t>updates
        return 0

    # The fast path. Each method returns False if its tensors need the general one.

    cdef bint bind_plain(self, Py_ssize_t i, ListGroup group, p, grad, state) except -1:
        """For real tensors of torch's own classes, with all their state in its dtype."""
        cdef ArrayInfo info
        if not (self.is_plain(p) and self.is_plain(grad)) or p.is_neg() or grad.is_neg():
            return False
        cdef bint sparse = self.takes_sparse and grad.is_sparse
        if not (group.takes_rows if sparse else self.takes_dense):
            return False
        cdef int weight_format = self.read_plain(p, &info)
        if weight_format == NO_FORMAT or not lib.fo_formats[weight_format].storable:
            return False
        if self.entries[i].dims == NULL or not self.has_shape(i, &info):
            self.set_shape(i, &info)
        self.bind_written(i, lib.FO_WEIGHT, p, &info)
        cdef Settings settings = group.vector_settings if info.ndim < 2 else group.settings
        self.tensors[i].settings = &settings.c

        cdef bint rounds = group.narrow or weight_format == lib.FO_BFLOAT16
        count = (group.state or state).get("step")
        return (self.bind_plain_count(i, count, self.always_counts or rounds)
                and self.bind_plain_slots(i, group, settings, state, weight_format)
                and (self.bind_plain_rows(i, p, grad) if sparse
                     else self.bind_plain_gradient(i, grad))
                and self.bind_plain_average(i, group, state, weight_format))

    cdef inline bint is_plain(self, tensor) noexcept:
        return type(tensor) is self.tensor_class or type(tensor) is self.parameter_class

    cdef inline int read_plain(self, tensor, ArrayInfo *info) except -1:
        """Returns the format: NO_FORMAT for another class, and where DLPack has no description."""
        if not self.is_plain(tensor):
            return NO_FORMAT
        try:
            read_tensor(self.plain_exchange, tensor, info)
        except (BufferError, RuntimeError):
            return NO_FORMAT
        return info.format

    cdef inline bint bind_plain_scalar(self, Py_ssize_t i, int place, scalar,
                                       lib.fo_reduced_slot *bound) except -1:
        cdef ArrayInfo info
        if self.read_plain(scalar, &info) not in (lib.FO_FLOAT32, lib.FO_FLOAT64):
            return False
        if <uintptr_t>info.data % info.itemsize:  # Unlike arrays, scalars must be aligned.
            return False
        if info.ndim or info.data != bound.data or info.format != bound.format:
            self.bind_scalar(i, place, scalar, bound)
        self.held.append(scalar)
        return True

    cdef inline bint bind_plain_count(self, Py_ssize_t i, count, bint needed) except -1:
        if count is None:
            self.set_uncounted(i, None)
            return not needed
        if self.counts_in_ints and type(count) is int:
            self.set_uncounted(i, count)
            return True
        if not self.bind_plain_scalar(i, lib.FO_WEIGHT, count, &self.counters[i]):
            return False
        cdef double updates = load_count(self.counters[i])
        self.set_updates(i, updates)
        # From 2^24 on, adding 1 does not change a float32.
        return updates < 2.0 ** 24 or self.counters[i].format == lib.FO_FLOAT64

    cdef inline bint bind_plain_slots(self, Py_ssize_t i, ListGroup group, Settings settings, state,
                                      int weight_format) except -1:
        cdef lib.fo_tensor *tensor = &self.tensors[i]
        cdef ArrayInfo info
        cdef int slot, extent, operand
        cdef int full = lib.fo_arithmetic_format(weight_format)
        cdef int wanted = lib.FO_INT8 if group.int8 else lib.FO_BFLOAT16 if group.narrow else full
        for slot in range(lib.FO_MAX_SLOTS):
            extent, operand = settings.extents[slot], lib.FO_STATE + slot
            # The general path also unbinds what another parameter or option has left here.
            if (extent != lib.FO_PER_ELEMENT and slot < lib.FO_MAX_ELEMENT_SLOTS
                    and tensor.view.arrays[operand].data):
                return False
            if extent in (UNUSED, lib.FO_PER_ELEMENT) and tensor.reduced[slot].data:
                return False
            if extent == lib.FO_PER_TENSOR:
                scalar = (group.state or state).get(group.keys[slot])
                if not self.bind_plain_scalar(i, operand, scalar, &tensor.reduced[slot]):
                    return False
            elif extent != UNUSED:
                array = state.get(group.keys[slot])
                if self.read_plain(array, &info) != (
                        wanted if settings.follows_state_dtype[slot] else full):
                    return False
                self.held.append(array)
                if info.format == lib.FO_INT8:
                    info.format = lib.FO_INT8_BLOCKS
                if extent == lib.FO_PER_ELEMENT:
                    self.bind_written(i, operand, array, &info)
                elif info.strides == NULL:
                    self.bind_reduced(i, slot, extent, array)
                else:
                    return False
        return True

    cdef inline bint bind_plain_average(self, Py_ssize_t i, ListGroup group, state,
                                        int weight_format) except -1:
        cdef ArrayInfo info
        if group.ema_steps is None:
            return self.tensors[i].view.arrays[lib.FO_AVERAGE].data == NULL
        average, until = state.get("average"), state.get("average_until")
        if (self.read_plain(average, &info) != lib.fo_arithmetic_format(weight_format)
                or self.read_plain(until, &info) != lib.FO_INT64
                or (self.tensors[i].gradient.kind == lib.FO_ROWS and not info.ndim)):
            return False
        self.bind_clocked_average(i, group, average, until)
        return True

    cdef inline bint bind_plain_gradient(self, Py_ssize_t i, grad) except -1:
        cdef lib.fo_tensor *tensor = &self.tensors[i]
        cdef Entry *entry = &self.entries[i]
        cdef ArrayInfo info
        if self.read_plain(grad, &info) == NO_FORMAT or not self.has_shape(i, &info):
            return False
        tensor.gradient.kind = lib.FO_DENSE
        if self.bind(i, lib.FO_GRADIENT, &info) or entry.gradient_size != tensor.view.size:
            entry.gradient_moved = True
            entry.gradient_size = tensor.view.size
        # A new gradient often has the last one's address, so each is checked.
        return not tensor.view.size or fits_storage(
            grad, span_of(&tensor.view, lib.FO_GRADIENT, tensor.view.size), info.itemsize)

    cdef bint bind_plain_rows(self, Py_ssize_t i, p, grad) except -1:
        cdef ArrayInfo info
        if grad.sparse_dim() != 1 or grad.shape != p.shape:
            return False
        ids, values = self.indices_of(grad), self.values_of(grad)
        if self.read_plain(values, &info) == NO_FORMAT or is_truncated(values) or is_truncated(ids):
            return False
        rows = self.convert_gradient(i, Rows(ids.numpy()[0], values, copy=False))
        self.held.append(rows)
        self.bind_gradient(i, rows)
        return True


cdef int64_t *bind_average(Table table, Py_ssize_t i, int64_t steps, average, until) except NULL:
    """Binds the average and its clock, and returns where `until` lies."""
    cdef lib.fo_tensor *tensor = &table.tensors[i]
    cdef ArrayInfo info
    table.read(i, lib.FO_AVERAGE, average, &info)
    if info.format != lib.fo_arithmetic_format(tensor.view.arrays[lib.FO_WEIGHT].format):
        raise table.refusal(TypeError, i, lib.FO_AVERAGE, f"has dtype {average.dtype}")
    table.bind_written(i, lib.FO_AVERAGE, average, &info)

    table.read(i, lib.FO_AVERAGE, until, &info)
    cdef int64_t *clock = <int64_t *>info.data
    cdef bint by_rows = (info.ndim == 1 and tensor.view.ndim > 0
                         and info.shape[0] == tensor.view.shape[0])
    if (info.format != lib.FO_INT64 or info.strides != NULL or is_truncated(until)
            or (<uintptr_t>clock % sizeof(int64_t) and clock != <int64_t *>&nowhere)
            or not 0 <= steps < 2 ** 62
            or not (by_rows or (info.ndim == 0 and 0 <= clock[0] <= steps))):
        raise table.refusal(ValueError, i, lib.FO_AVERAGE,
                            "has an 'average_until' that does not fit it, or 'ema_steps'")
    tensor.average.steps = steps
    tensor.average.until = 0 if by_rows else clock[0]
    tensor.average.row_until = clock if by_rows else NULL
    return clock


cdef inline double load_count(lib.fo_reduced_slot counter) noexcept:
    if counter.format == lib.FO_FLOAT64:
        return (<double *>counter.data)[0]
    return (<float *>counter.data)[0]


cdef inline void store_count(lib.fo_reduced_slot counter, int64_t updates) noexcept:
    if counter.data and counter.format == lib.FO_FLOAT64:
        (<double *>counter.data)[0] = updates
    elif counter.data:
        (<float *>counter.data)[0] = updates
