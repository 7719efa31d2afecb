"""The front end for the NumPy classes: it matches a container of parameters and one of gradients to
records that last from step to step."""
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from fastoptim._core cimport library as lib
from fastoptim._core.binder cimport refusal, why_not_an_array
from fastoptim._core.engine cimport (Engine, checked_scale, converted_gradient, in_use, try_lock,
                                     unlock)
from fastoptim._core.gradients cimport RowTerms, as_pairs, gradient_as_pairs, is_readable
from fastoptim._core.overlap_search cimport check_overlaps
from fastoptim._core.rates cimport StepRates
from fastoptim._core.records cimport Record, Settings, StepOptions
from fastoptim._core.sums cimport LastBatch, MicroBatches, Sums
from fastoptim._core.tree cimport Node, Tree, collect, subject

import numpy as np

from fastoptim._core.records import CLOCK_KEY
from fastoptim._table import Table
from fastoptim._types import Norms

cnp.import_array()

# A record must have settings, and gets its own just before each step.
cdef Settings NOT_YET_SET = Settings("sum", {"overwrite": False}, ())


@cython.final
cdef class TreeRecord(Record):
    """The record of one leaf of the container.

    Attributes:
        leaf: What the container held when it was last read.
        array: That leaf, or a `Table`'s own array. It is the `weight` too, unless it is complex.
        dtype, shape, precision: The dtype of `array`, the shape of `weight`, and the dtype of the
            arithmetic, none of which may change.
        profile: The index of the settings that it shares with parameters of the same groups, rank
            and dtype.
        has_rule_state: False for a frozen parameter that has never been updated.
        slots: The slots that this parameter keeps.
        sum: Its pending micro-batches.
    """

    cdef readonly object leaf, array, dtype, shape, precision
    cdef readonly bint is_complex
    cdef public Py_ssize_t profile
    cdef public bint frozen, has_rule_state
    cdef public tuple slots
    cdef readonly MicroBatches sum

    cpdef restart_averages(self, kept=()):
        """Starts the slots that remember past weights from the present ones, unless `kept`.

        It runs no Python code, so that an interrupt cannot leave an average of other weights.
        """
        for slot in self.slots:
            if slot.remembers_weights and slot.name not in kept:
                self.state[slot.name][...] = self.weight if slot.initial == "weights" else 0
        self.average_steps = 0
        self.state.pop(CLOCK_KEY, None)

    cdef inline int set_leaf(self, leaf) except -1:
        if self.waiting is not None and leaf is not self.leaf:
            self.waiting.catch_up()  # The state's rows have waited with the old table's.
        self.leaf, self.waiting = leaf, None if cnp.PyArray_Check(leaf) else leaf._waiting
        self.weight = self.array = array_of(leaf)
        if self.is_complex:
            self.weight = as_pairs(self.array)
        return 0


@cython.final
cdef class TreeStep:
    """The records of a container, with the engine that steps them."""

    cdef readonly object params
    cdef readonly Tree tree
    cdef readonly Engine engine
    cdef readonly list records
    cdef Sums sums
    cdef Node gradient_root  # the tree, less the frozen parameters
    cdef tuple settings  # by profile, as the records last got them

    def __cinit__(self, params):
        cdef TreeRecord record
        self.params, self.tree, self.records = params, Tree(params), []
        self.engine, self.gradient_root = Engine(owns_state=True), self.tree.root
        for name, array in zip(self.tree.names, self.tree.leaves(params, "parameter")):
            record = TreeRecord(name, None, None, {}, NOT_YET_SET)
            record.sum = MicroBatches(name, None, None, None, NOT_YET_SET)
            record.is_complex = is_complex(array_of(array))
            self.records.append(record)
        self.sums = Sums(self.records)
        with self.engine:
            self.weights()
        for record in self.records:
            record.dtype, record.shape = record.array.dtype, record.weight.shape
            record.precision = np.dtype(np.float64 if record.weight.itemsize == 8 else np.float32)

    def ignore_frozen_gradients(self):
        self.gradient_root = self.tree.ignoring([record.frozen for record in self.records])

    def weights(self):
        """Reads the container into the records, with a step's checks. The caller holds the lock.

        Returns their arrays, in which all rows are current.
        """
        cdef list leaves = self.read_parameters(), arrays = [array_of(leaf) for leaf in leaves]
        cdef Py_ssize_t i
        self.engine.binder.set_records(self.records)
        for i in range(len(arrays)):
            self.engine.binder.tensors[i].settings = NULL
            self.engine.binder.bind_weight(i, as_pairs(arrays[i]) if self.records[i].is_complex
                                           else arrays[i])
            (<TreeRecord>self.records[i]).set_leaf(leaves[i])
        check_overlaps(self.engine.binder)
        self.catch_up()
        return arrays

    def catch_up(self):
        """Brings all rows of the tables and of their state up to date."""
        cdef Record record
        for record in self.records:
            if record.waiting is not None:
                record.waiting.catch_up()

    def restart_averages(self):
        cdef TreeRecord record
        for record in self.records:
            record.restart_averages()

    # The two readers may run the user's code, or a signal handler that saves. So a step calls them
    # before it takes the lock.

    @cython.boundscheck(False)
    cdef list read_parameters(self):
        cdef list arrays = self.tree.leaves(self.params, "parameter")
        cdef bint is_replaced = False
        cdef Py_ssize_t i
        cdef TreeRecord record
        for i in range(len(arrays)):
            array, record = array_of(arrays[i]), <TreeRecord>self.records[i]
            problem = None if cnp.PyArray_CheckExact(array) else why_not_an_array(array)
            if problem is None and record.is_complex and not is_complex(array):
                problem = f"has dtype {array.dtype} but was complex"
            if problem is not None:
                raise refusal(TypeError, subject("parameter", record.name), problem)
            is_replaced |= arrays[i] is not record.leaf
        if is_replaced:
            self.refuse_moved(arrays)
        return arrays

    cdef int refuse_moved(self, list leaves) except -1:
        """An array that has moved within the container would get another one's state."""
        cdef TreeRecord record
        cdef dict left = {id(record.leaf): record.name for record, leaf in zip(self.records, leaves)
                          if leaf is not record.leaf}
        for record, leaf in zip(self.records, leaves):
            if id(leaf) in left:
                raise refusal(ValueError, subject("parameter", record.name),
                              f"was {left[id(leaf)]!r} (write opt.params = opt.params, and its "
                              "state goes with it)")
        return 0

    @cython.boundscheck(False)
    cdef list read_gradients(self, grads, bint copy_rows):
        """`copy_rows` copies rows, since the caller may refill their arrays before the step."""
        cdef list gradients = []
        cdef Py_ssize_t i
        cdef TreeRecord record
        collect(self.gradient_root, grads, "gradient", gradients)
        for i in range(len(gradients)):
            gradient, record = gradients[i], <TreeRecord>self.records[i]
            if gradient is None or (is_readable(gradient) and not record.is_complex):
                continue
            if record.is_complex:
                try:
                    gradient = gradient_as_pairs(gradient, record.shape[:-1])
                except (TypeError, ValueError) as error:
                    kind = TypeError if isinstance(error, TypeError) else ValueError
                    raise refusal(kind, subject("gradient", record.name), error) from None
            gradient = converted_gradient(record.name, gradient)
            if copy_rows and type(gradient) is RowTerms:
                gradient = (<RowTerms>gradient).copied(record.precision.num)
            gradients[i] = gradient
        return gradients

    @cython.boundscheck(False)
    cdef int bind_leaves(self, list arrays, list gradients, tuple settings) except -1:
        cdef Py_ssize_t i
        cdef TreeRecord record
        if settings is not self.settings:
            self.settings = None
            for i in range(len(arrays)):
                record = <TreeRecord>self.records[i]
                record.settings = settings.__getitem__(record.profile)
                self.engine.binder.entries[i].slots_stay_bound = False
            self.settings = settings
        self.engine.binder.set_records(self.records)
        for i in range(len(arrays)):
            record = <TreeRecord>self.records[i]
            record.gradient = gradients[i]
            if record.leaf is arrays[i] and not record.is_complex:
                self.engine.binder.bind(i)
                continue
            last_seen = record.leaf, record.array, record.weight, record.waiting
            try:
                record.set_leaf(arrays[i])
                self.engine.binder.bind(i)
            except BaseException:
                record.leaf, record.array, record.weight, record.waiting = last_seen
                raise
        return 0

    @cython.boundscheck(False)
    cdef void drop_gradients_and_unlock(self) noexcept:
        cdef Py_ssize_t i
        for i in range(self.engine.binder.size):
            (<Record>self.records[i]).gradient = None
        unlock(self.engine)

    def step(self, tuple settings not None, StepRates rates not None, StepOptions options not None,
             grads, grad_scale, report):
        """`settings` has one entry for each profile."""
        cdef size_t reductions = self.engine.reductions
        try:
            return self.take_step(grads, checked_scale(grad_scale), report, settings, rates,
                                  options)
        except Exception:
            # The other processes have used up their micro-batches in this step, so ours go too.
            if options.all_reduce is not None and try_lock(self.engine):
                self.sums.drop()
                unlock(self.engine)
            self.engine.share_failure(options, reductions)
            raise

    cdef inline take_step(self, grads, double scale, bint report, tuple settings,
                          StepRates rates, StepOptions options):
        cdef int64_t step_count = self.engine.step_count
        cdef bint pending = self.sums.are_pending(), scheduled = rates.fixed is None
        cdef lib.fo_report *reports = NULL
        cdef LastBatch last_batch = None
        cdef Node root = self.gradient_root
        cdef Py_ssize_t i
        if grads is None and not (pending or root.children is None or root.ignored):
            raise refusal(TypeError, "the gradients", "are None, and no micro-batch is pending")
        cdef list lrs = rates.at(step_count) if scheduled else rates.fixed
        cdef list gradients = ([None] * len(self.records) if pending and grads is None
                               else self.read_gradients(grads, pending))
        cdef list arrays = self.read_parameters()

        self.engine.lock()
        try:
            self.engine.refuse_while_averaged("step")
            if (self.sums.are_pending() != pending
                    or (scheduled and self.engine.step_count != step_count)):
                raise in_use()  # Another thread stepped or accumulated while we were reading.
            for i in range(len(settings)):
                (<Settings?>settings[i]).c.lr = lrs[i]
            self.bind_leaves(arrays, gradients, settings)
            if pending:
                self.check_batch()
                last_batch = LastBatch(self.sums, gradients)
                gradients = last_batch.totals
                self.bind_leaves(arrays, gradients, settings)
            if report:
                reports = <lib.fo_report *>calloc(len(arrays), sizeof(lib.fo_report))
                if reports == NULL:
                    raise MemoryError()
            if not self.engine.run(options, scale, reports, last_batch):
                return {} if report else None
            if report:
                return {
                    self.tree.names[i]: tuple.__new__(
                        Norms, (reports[i].gradient, reports[i].update, reports[i].weight))
                    for i in range(len(arrays)) if gradients[i] is not None
                }
        finally:
            free(reports)
            self.drop_gradients_and_unlock()

    def accumulate(self, grads, tuple settings not None):
        cdef list gradients = self.read_gradients(grads, True), arrays = self.read_parameters()
        self.engine.lock()
        try:
            self.bind_leaves(arrays, gradients, settings)
            self.check_batch()
            self.sums.add(gradients)
        finally:
            self.drop_gradients_and_unlock()

    cdef int check_batch(self) except -1:
        """Refuses now, in the bound gradients, what the step would refuse in their sums."""
        cdef const char *problem
        cdef Py_ssize_t i
        cdef lib.fo_tensor *tensor
        binder = self.engine.binder
        check_overlaps(binder)
        for i in range(binder.size):
            tensor, gradient = &binder.tensors[i], (<Record>self.records[i]).gradient
            if gradient is None:
                continue
            problem = lib.fo_why_unfit(tensor)
            if problem:
                raise binder.refusal(ValueError, i, lib.FO_WEIGHT, problem.decode())
            if type(gradient) is RowTerms:
                try:
                    (<RowTerms>gradient).flatten(&tensor.view)
                except IndexError as error:
                    raise binder.refusal(IndexError, i, lib.FO_GRADIENT, error) from None
        return 0


cdef inline array_of(leaf):
    return leaf if cnp.PyArray_Check(leaf) or not isinstance(leaf, Table) else leaf._array


cdef inline bint is_complex(array) noexcept:
    return cnp.PyArray_Check(array) and cnp.PyArray_TYPE(array) in (cnp.NPY_CFLOAT, cnp.NPY_CDOUBLE)
