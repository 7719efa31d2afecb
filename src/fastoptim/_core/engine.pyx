"""The one engine that steps records, whichever front end they come from. It has the step lock and
the counts, makes the native call, and writes each record's progress back."""
cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from libc.math cimport NAN, fabs, isfinite, isnan

from fastoptim._core cimport library as lib
from fastoptim._core.binder cimport Binder, refusal
from fastoptim._core.gradients cimport Terms, readable_gradient
from fastoptim._core.overlap_search cimport check_overlaps
from fastoptim._core.processes cimport (ANOTHER_PROCESS, FAILED, SHARED_VALUES, put_result,
                                        take_result)
from fastoptim._core.records cimport ELEMENTS_TO_RELEASE_GIL, Record, StepOptions
from fastoptim._core.tensors cimport TensorReader
from fastoptim._core.tree cimport a_kind, subject
from fastoptim._core.waiting cimport begin_waiting, end_waiting

from numbers import Number

import numpy as np

from fastoptim._core.records import CLOCK_KEY

cnp.import_array()


@cython.final
cdef class Engine:
    """`with engine:` holds the step lock. The arguments are `Binder`'s."""

    def __cinit__(self, TensorReader reader=None, bint owns_state=False):
        self.binder = Binder(reader, owns_state)

    def __enter__(self):
        self.lock()

    def __exit__(self, *_):
        unlock(self)

    @property
    def grad_norm(self):
        return self.norm if self.has_norm else None

    def take_over(self, Engine earlier not None):
        """Takes the counts of another engine, which then refuses every call."""
        self.step_count, self.skipped_steps = earlier.step_count, earlier.skipped_steps
        self.norm, self.has_norm = earlier.norm, earlier.has_norm
        earlier.retired = True

    cdef int lock(self) except -1:
        if not try_lock(self):
            raise in_use()
        if self.retired:
            unlock(self)
            raise RuntimeError("the optimizer's params or groups were assigned after this call "
                               "began; nothing was updated")
        return 0

    cpdef refuse_while_averaged(self, str action):
        if self.in_averaged:
            raise RuntimeError(f"cannot {action} inside `with optimizer.averaged():`, where the "
                               "parameters hold their averages")

    def step(self, list records not None, StepOptions options not None, commits, name_of,
             bint may_repair=False):
        """Steps the records of a front end whose arrays the engine's `reader` reads.

        `commits` are called if the step has written. They must be built-in functions, since in
        Python code a signal's handler could run, and leave half a step. `name_of` turns a record's
        `name` into the one for messages.

        With `may_repair`, a record that cannot be bound is no error. Nothing is written then, and
        the indices of all such records are returned.
        """
        cdef Py_ssize_t i
        cdef Record record
        cdef list rejected = []
        cdef PyTypeObject *tensor_type = <PyTypeObject *>self.binder.reader.tensor_type
        for record in records:
            if not (record.gradient is None or isinstance(record.gradient, Terms)
                    or PyObject_TypeCheck(record.gradient, tensor_type)):
                record.gradient = converted_gradient(name_of(record.name), record.gradient)
        self.lock()
        try:
            self.refuse_while_averaged("step")
            self.binder.set_records(records)
            self.binder.name_of = name_of
            for i in range(len(records)):
                try:
                    self.binder.bind(i)
                except (TypeError, ValueError):
                    if not may_repair:
                        raise
                    rejected.append(i)
            if not rejected and self.run(options, 1, NULL, None):
                for commit in commits:
                    commit()
            return rejected
        finally:
            unlock(self)

    cdef int bind_all(self, list records) except -1:
        cdef Py_ssize_t i
        self.binder.set_records(records)
        for i in range(self.binder.size):
            self.binder.bind(i)
        return 0

    cdef bint run(self, StepOptions options, double grad_scale, lib.fo_report *reports,
                  before_reading) except -1:
        """Steps what is bound. Returns False if the step was skipped. An error wrote nothing.

        `before_reading` is None, or is called once the step has all its memory, and may still
        change the values of dense gradients.
        """
        cdef Binder binder = self.binder
        cdef lib.fo_step_options c = options.c
        cdef lib.fo_result result
        check_overlaps(binder)
        cdef double work = checked_work(binder)
        cdef list tables = begin_waiting(binder, options) if binder.has_tables else None
        cdef bint has_written = False
        c.grad_scale, c.reports, c.executor = grad_scale, reports, options.executor()
        try:
            if binder.has_averages:
                catch_up_under_last_ema(binder)
            if options.all_reduce is not None or before_reading is not None:
                result = run_in_phases(self, &c, before_reading, options.all_reduce)
            elif work < ELEMENTS_TO_RELEASE_GIL:
                result = lib.fo_run_step(binder.tensors, binder.size, &c)
            else:
                with nogil:
                    result = lib.fo_run_step(binder.tensors, binder.size, &c)
            has_written = result.outcome == lib.FO_OK
        finally:
            if tables is not None:
                end_waiting(tables, has_written)
        self.has_norm = result.has_norm
        if result.has_norm:
            self.norm = result.norm.root * fabs(grad_scale) / result.norm.factor
        if result.outcome == lib.FO_OK:
            self.step_count += 1
            store_progress(binder)
            return True
        if result.outcome == lib.FO_NONFINITE and c.nonfinite == lib.FO_SKIP:
            self.skipped_steps += 1
            return False
        raise error_for(binder, &result)

    cpdef share_failure(self, StepOptions options, size_t reductions):
        """Call this when a step has raised, with the value of `reductions` at its start. If the
        step did not reach `all_reduce`, the other processes are waiting there, and must fail too.
        """
        if options.all_reduce is not None and self.reductions == reductions:
            values = np.zeros(SHARED_VALUES)
            values[<int>FAILED] = 1
            options.all_reduce(values)


cdef inline double checked_work(Binder binder) except -1:
    """Refuses a tensor that its rule cannot step. Returns about how many elements will be read."""
    cdef Py_ssize_t i
    cdef const lib.fo_tensor *tensor
    cdef const char *problem
    cdef double work = 0
    for i in range(binder.size):
        tensor = &binder.tensors[i]
        if tensor.settings == NULL:
            continue
        problem = lib.fo_why_unfit(tensor)
        if problem:
            raise binder.refusal(ValueError, i, lib.FO_WEIGHT, problem.decode())
        work += binder.entries[i].gradient_size
        if tensor.gradient.kind == lib.FO_OUTER:
            work += tensor.view.size * (1 + tensor.gradient.batch / 16.0)
        elif tensor.gradient.kind == lib.FO_ROWS:
            work += (tensor.view.size if lib.fo_steps_every_row(tensor)
                     else tensor.gradient.row_count)
    return work


cdef lib.fo_result run_in_phases(Engine engine, const lib.fo_step_options *options, before_reading,
                                 all_reduce) except *:
    cdef lib.fo_result result
    cdef lib.fo_step *step
    cdef cnp.ndarray values
    with nogil:
        step = lib.fo_begin(engine.binder.tensors, engine.binder.size, options, &result)
    try:
        if step:
            if before_reading is not None:
                before_reading()
            with nogil:
                lib.fo_measure(step, &result)
        if all_reduce is not None:
            values = np.zeros(SHARED_VALUES)
            put_result(<double *>cnp.PyArray_DATA(values), result)
            engine.reductions += 1
            all_reduce(values[:])  # A view cannot be resized.
            take_result(&result, <double *>cnp.PyArray_DATA(values))
        if result.outcome == lib.FO_OK:
            with nogil:
                lib.fo_apply(step, result.norm)
    finally:
        if step:
            lib.fo_end(step)
    return result


cdef error_for(Binder binder, const lib.fo_result *result):
    if result.tensor == ANOTHER_PROCESS:
        if result.outcome != lib.FO_NONFINITE:
            return RuntimeError("the step failed in another process; nothing was updated")
        return FloatingPointError("a gradient in another process has elements that are NaN, "
                                  "infinite or too large; nothing was updated")
    if result.outcome == lib.FO_NO_MEMORY:
        return MemoryError("no memory for the step's scratch space; nothing was updated")
    if result.outcome == lib.FO_BAD_ROW:
        height = binder.tensors[result.tensor].view.shape[0]
        return binder.refusal(IndexError, result.tensor, lib.FO_GRADIENT,
                              f"has row id {result.bad_row} but its parameter has {height} rows")
    problem = "are NaN or infinite, or too large for the weights and state to stay finite"
    if result.limit:
        problem = (f"are past this rule's limit of about {result.limit:.0e} (clip or scale the "
                   "gradient)")
    return binder.refusal(FloatingPointError, result.tensor, lib.FO_GRADIENT,
                          f"has elements that {problem}")


# Counts and averages

@cython.boundscheck(False)
@cython.wraparound(False)
cdef inline int store_progress(Binder binder) except -1:
    """After a step that has written, advances each record's count and average."""
    cdef Py_ssize_t i
    cdef Record record
    cdef lib.fo_tensor *tensor
    cdef lib.fo_reduced_slot count
    for i in range(binder.size):
        record, tensor = <Record>binder.records[i], &binder.tensors[i]
        if tensor.settings != NULL:
            record.count, count = tensor.updates, binder.entries[i].count
            if count.data and count.format == lib.FO_FLOAT64:
                (<double *>count.data)[0] = tensor.updates
            elif count.data:
                (<float *>count.data)[0] = tensor.updates
            elif (key := record.settings.count_key) is not None and key in record.state:
                record.state[key] = tensor.updates
        if tensor.view.arrays[lib.FO_AVERAGE].data:
            store_average_clock(record, tensor)
    return 0


cdef int store_average_clock(Record record, lib.fo_tensor *tensor) except -1:
    """The user may edit an idle parameter at any time, so its average advances at every step. Only
    rows without a gradient let theirs fall behind, since a step must not cost the table's size."""
    record.average_steps, record.last_ema = tensor.average.steps, record.settings.c.ema
    if tensor.average.row_until and (tensor.settings == NULL or not lib.fo_steps_every_row(tensor)):
        if record.new_clock is not None:
            record.state[CLOCK_KEY] = record.new_clock
        return 0
    if tensor.settings == NULL and not catch_up(tensor, &record.settings.c):
        record.state[CLOCK_KEY] = tensor.average.until  # Out of memory: it stays behind.
    elif CLOCK_KEY in record.state:
        del record.state[CLOCK_KEY]
    return 0


cdef int catch_up_under_last_ema(Binder binder) except -1:
    """A new `ema` applies to later steps only, so those that were put off are taken first."""
    cdef Py_ssize_t i, row
    cdef Record record
    cdef lib.fo_tensor *tensor
    cdef lib.fo_settings earlier
    for i in range(binder.size):
        record, tensor = <Record>binder.records[i], &binder.tensors[i]
        if (tensor.view.arrays[lib.FO_AVERAGE].data == NULL or isnan(record.last_ema)
                or record.last_ema == record.settings.c.ema or CLOCK_KEY not in record.state):
            continue
        earlier = record.settings.c
        earlier.ema = record.last_ema
        if not catch_up(tensor, &earlier):
            raise MemoryError()
        if tensor.average.row_until == NULL or record.new_clock is not None:
            del record.state[CLOCK_KEY]
        for row in range(tensor.view.shape[0] if tensor.average.row_until else 0):
            tensor.average.row_until[row] = tensor.average.steps
    return 0


cdef bint catch_up(lib.fo_tensor *tensor, const lib.fo_settings *settings) noexcept:
    cdef const lib.fo_settings *before = tensor.settings
    cdef bint done
    tensor.settings = settings
    if tensor.view.size < ELEMENTS_TO_RELEASE_GIL:
        done = lib.fo_catch_up_average(tensor)
    else:
        with nogil:
            done = lib.fo_catch_up_average(tensor)
    tensor.settings = before
    return done


# For the front ends

cdef in_use():
    return RuntimeError("this optimizer is in use, by another thread or by a call that has not "
                        "returned; nothing was updated")


cdef converted_gradient(name, gradient):
    """May run any Python code, so it comes before the lock is taken."""
    try:
        return readable_gradient(gradient)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise refusal(kind, subject("gradient", name), error) from error.__cause__


cdef double checked_scale(grad_scale) except? -1:
    cdef double scale = NAN
    if type(grad_scale) is not float and not (
            isinstance(grad_scale, (Number, str)) or getattr(grad_scale, "ndim", None) == 0
            or grad_scale is None):
        raise TypeError(f"grad_scale must be a number, not {a_kind(grad_scale)} (write "
                        "opt.step(grads): the optimizer holds the parameters); nothing was updated")
    if type(grad_scale) is float or not np.iscomplexobj(grad_scale):
        try:
            scale = grad_scale
        except (TypeError, OverflowError):
            pass
    if not isfinite(scale):
        raise ValueError(f"grad_scale must be a finite number, not {grad_scale!r}; "
                         "nothing was updated")
    return scale
