"""The quasi-Newton solver on one flat vector, and the loop that every interface runs it with."""
cimport cython
cimport numpy as cnp
from libc.stdint cimport uintptr_t

from fastoptim._core cimport arrays
from fastoptim._core cimport library as lib
from fastoptim._core.binder cimport why_not_an_array

import threading

import numpy as np

from fastoptim._core.runtime import uninterrupted

cnp.import_array()

cdef extern from "fastoptim_quasi_newton.h" nogil:
    enum:
        FO_MAX_HISTORY, FO_MAX_DENSE_SIZE

    ctypedef struct fo_solver_config:
        ptrdiff_t size
        int format, history
        bint dense, self_scaling, bounded
        double epsilon

    ctypedef struct fo_progress:
        double loss, gradient_norm, weight_norm
        double first_loss, first_gradient_norm, first_weight_norm
        double decrease, step_norm, earlier_step_norm, scale, curvature, updates, stalls, pending

    ctypedef struct fo_search_options:
        double first_step, sufficient_decrease, flattening
        int max_trials
        bint raises_scale

    ctypedef struct fo_solver:
        fo_solver_config config
        fo_search_options options
        lib.fo_executor executor
        fo_progress progress
        char *trial
        char *trial_gradient
        char *point
        char *gradient
        char *direction
        char *lower
        char *upper
        char **steps
        char **changes
        int count
        double *triangle

    ctypedef enum fo_solver_status:
        FO_EVALUATE, FO_ACCEPTED, FO_STATIONARY, FO_NOISE, FO_NO_DESCENT, FO_NOT_FINITE

    size_t fo_solver_bytes(const fo_solver_config *config)
    fo_solver *fo_solver_init(void *memory, const fo_solver_config *config)
    size_t fo_solver_wanted_bytes(const fo_solver *solver)
    void fo_solver_give(fo_solver *solver, void *memory)
    fo_solver_status fo_solver_start(fo_solver *solver, double loss)
    fo_solver_status fo_solver_begin(fo_solver *solver)
    fo_solver_status fo_solver_judge(fo_solver *solver, double loss)
    void fo_solver_retreat(fo_solver *solver)
    double fo_solver_measure(fo_solver *solver)
    double fo_solver_fixed_step(fo_solver *solver, double step, double least_product)
    void fo_solver_push(fo_solver *solver)
    void fo_solver_flush(fo_solver *solver, bint fold)
    ptrdiff_t fo_triangle_offset(ptrdiff_t row)

MAX_HISTORY = FO_MAX_HISTORY
MAX_DENSE_SIZE = FO_MAX_DENSE_SIZE

# A run ends with one of these statuses, which are SciPy's, and a reason.
CONVERGED, LIMIT, FAILED, BAD_START, STOPPED = 0, 1, 2, 3, 99
RESTART = (-1, "the weights were edited")
BY_CALLBACK = (STOPPED, "the callback stopped the run")
OUT_OF_STEPS = (LIMIT, "the limit on steps was reached")
OUT_OF_EVALUATIONS = (LIMIT, "the limit on evaluations was reached")
NOT_FINITE_AT_START = (BAD_START, "the loss, a gradient or a weight is not finite at the start")
NOT_FINITE_AHEAD = (FAILED, "the loss or its gradient is NaN or infinite just beyond these weights")
cdef dict ENDS = {
    FO_STATIONARY: (CONVERGED, "the gradient is zero, but for what the bounds hold"),
    FO_NOISE: (CONVERGED, "any further gain is below the rounding or the noise of the loss"),
    FO_NO_DESCENT: (FAILED, "the loss does not fall as its gradient says: the gradient is wrong, "
                            "or the loss is noisy or not smooth"),
    FO_NOT_FINITE: NOT_FINITE_AHEAD,
}


def why_not_weights(value):
    return why_not_an_array(value)


def why_not_writable(cnp.ndarray array not None):
    cdef arrays.ArrayInfo info
    arrays.read_ndarray(array, &info)
    return arrays.why_not_writable(&info) if cnp.PyArray_SIZE(array) else None


@cython.final
cdef class Solver:
    """L-BFGS with `history` pairs, or BFGS if that is None. Its arrays are views of its memory.

    `epsilon` is the rounding unit of the weights, if they are coarser than `dtype`.
    """

    cdef fo_solver *c
    cdef list memory
    cdef int number  # NumPy's, of the dtype
    cdef int threads
    cdef uintptr_t gomp_parallel, omp_get_thread_num
    cdef readonly object lock  # held during a run
    cdef readonly bint running, searching

    def __cinit__(self, Py_ssize_t size, dtype, history, bint self_scaling=True, bint bounded=False,
                  double epsilon=0):
        cdef bint dense = history is None
        cdef bint single = not dense and np.dtype(dtype) == np.float32
        if not 0 < size < 2**48:
            raise ValueError(f"there are {max(size, 0):,} weights to optimize")
        if dense and size > FO_MAX_DENSE_SIZE:
            raise ValueError(
                f"BFGS takes at most {MAX_DENSE_SIZE:,} weights, and its matrix for {size:,} would "
                f"need {4e-9 * size * size:,.1f} GB; use LBFGS")
        if not dense and not 1 <= history <= MAX_HISTORY:
            raise ValueError(f"the history must hold 1 to {MAX_HISTORY:,} steps, not {history}")
        self.number = cnp.NPY_FLOAT if single else cnp.NPY_DOUBLE
        cdef fo_solver_config config = fo_solver_config(
            size, lib.FO_FLOAT32 if single else lib.FO_FLOAT64, 1 if dense else history, dense,
            self_scaling, bounded, max(epsilon, 2.0**-23 if single else 2.0**-52))
        self.memory, self.lock = [], threading.RLock()
        self.c = fo_solver_init(self.allocate(fo_solver_bytes(&config)), &config)

    cdef void *allocate(self, size_t size) except NULL:
        cdef cnp.ndarray block = np.zeros(size, np.uint8)
        self.memory.append(block)
        return cnp.PyArray_DATA(block)

    cdef int prepare(self) except -1:
        """Gives the solver its threads, and room for a pair. The caller holds the lock."""
        cdef size_t wanted = fo_solver_wanted_bytes(self.c)
        if wanted:
            fo_solver_give(self.c, self.allocate(wanted))
        self.c.executor = lib.fo_pool_executor()
        if self.threads:
            self.c.executor.size = self.threads
        if self.gomp_parallel:
            self.c.executor = lib.fo_openmp_executor(
                self.gomp_parallel, self.omp_get_thread_num, self.c.executor.size)
        return 0

    cdef view(self, void *data, cnp.npy_intp size=-1):
        if data == NULL:
            return None
        if size < 0:
            size = self.c.config.size
        array = cnp.PyArray_SimpleNewFromData(1, &size, self.number, data)
        cnp.set_array_base(array, self)
        return array

    def use_threads(self, int threads, openmp):
        """`openmp` is (GOMP_parallel, omp_get_thread_num), or None for our own pool."""
        with self.lock:
            self.threads = max(1, min(threads, lib.FO_MAX_THREADS))
            self.gomp_parallel, self.omp_get_thread_num = openmp or (0, 0)

    def set_search(self, double first_step=1, double c1=1e-4, double c2=0.9, int max_trials=30,
                   bint raises_scale=False):
        self.c.options = fo_search_options(first_step, c1, c2, max_trials, raises_scale)

    @property
    def trial(self):
        return self.view(self.c.trial)

    @property
    def trial_gradient(self):
        return self.view(self.c.trial_gradient)

    @property
    def point(self):
        return self.view(self.c.point)

    @property
    def gradient(self):
        return self.view(self.c.gradient)

    @property
    def direction(self):
        return self.view(self.c.direction)

    @property
    def lower(self):
        return self.view(self.c.lower)

    @property
    def upper(self):
        return self.view(self.c.upper)

    @property
    def progress(self):
        return self.c.progress

    @progress.setter
    def progress(self, fo_progress progress):
        self.c.progress = progress

    def pairs(self):
        """Each step with its change of the gradient, oldest first. A later step reuses them."""
        with self.lock:
            return [(self.view(self.c.steps[k]), self.view(self.c.changes[k]))
                    for k in reversed(range(self.c.count))]

    def add_pair(self):
        """Returns the arrays of a new newest pair, for the caller to fill in."""
        with self.lock:
            self.refuse_if_running("load")
            self.prepare()
            fo_solver_push(self.c)
            return self.view(self.c.steps[0]), self.view(self.c.changes[0])

    def triangle(self, bint with_pair=False):
        """BFGS's packed inverse Hessian, or None. `with_pair` first moves the pair into it."""
        if not self.c.config.dense:
            return None
        with self.lock:
            self.prepare()
            with nogil:
                fo_solver_flush(self.c, with_pair)
        return self.view(self.c.triangle, fo_triangle_offset((self.c.config.size + 7) // 8 * 8))

    def triangle_rows(self):
        """Views of that matrix's rows, each a little past the diagonal, with the pair taken in."""
        cdef Py_ssize_t i, size = self.c.config.size
        packed = self.triangle(with_pair=True)
        return [packed[fo_triangle_offset(i):][:min(size, i // 8 * 8 + 8)] for i in range(size)]

    def refuse_if_running(self, action):
        if self.running:
            raise RuntimeError(f"cannot {action} while the optimizer is taking a step")

    def measure(self):
        """The norm of `trial_gradient`, which is infinite if an element is not finite."""
        cdef double norm = 0
        with self.lock:
            self.prepare()
            with nogil:
                norm = fo_solver_measure(self.c)
        return norm

    def fixed_step(self, double step, double least_product):
        """After `measure`, puts the next iterate in `trial` with no search. Returns the slope."""
        cdef double slope = 0
        if self.c.config.dense or self.c.config.bounded:
            raise ValueError("only L-BFGS without bounds takes fixed steps")
        with self.lock:
            self.prepare()
            with nogil:
                slope = fo_solver_fixed_step(self.c, step, least_product)
        return slope

    def retreat(self):
        """Puts the current point in `trial`."""
        with self.lock:
            fo_solver_retreat(self.c)

    def run(self, problem, stop, max_steps, max_evaluations, least_steps=0):
        """Minimizes, and returns the loss, the steps, the evaluations, a status and a reason.

        `problem.start()` fills in `trial` and `trial_gradient` at the weights, and returns the
        loss. `problem.write()` copies `trial` to the weights, and `problem.evaluate()` then fills
        in the gradient and returns the loss. `stop(steps, evaluations)` is called at the start and
        after each step, and may return a status with a reason. The first `least_steps` steps may
        pass the limit on evaluations. However the run ends, the weights are the best accepted.
        """
        with self.lock:
            self.refuse_if_running("start a step")
            self.running = True
            try:
                return self.iterate(problem, stop, max_steps, max_evaluations, least_steps)
            finally:
                self.running = False
                if self.searching:
                    self.searching = False
                    fo_solver_retreat(self.c)
                    put_back(problem.write)

    cdef iterate(self, problem, stop, double max_steps, double max_evaluations, int least_steps):
        cdef Py_ssize_t steps = 0, evaluations = 0
        cdef fo_solver_status status
        cdef double loss
        write, evaluate, end = problem.write, problem.evaluate, RESTART
        while end is None or end is RESTART:
            if end is RESTART:
                loss = problem.start()
                evaluations += 1
                self.prepare()
                with nogil:
                    status = fo_solver_start(self.c, loss)
                if status != FO_ACCEPTED:
                    return (loss, steps, evaluations, *NOT_FINITE_AT_START)
            end = stop(steps, evaluations)
            if end is not None:
                continue
            if steps >= max_steps:
                end = OUT_OF_STEPS
                break
            self.prepare()
            self.searching = True
            with nogil:
                status = fo_solver_begin(self.c)
            while status == FO_EVALUATE and (evaluations < max_evaluations or steps < least_steps):
                write()
                loss = evaluate()
                evaluations += 1
                with nogil:
                    status = fo_solver_judge(self.c, loss)
            if status == FO_ACCEPTED:
                self.searching = False
                steps += 1
            else:
                end = ENDS.get(status, OUT_OF_EVALUATIONS)
        return (self.c.progress.loss, steps, evaluations, *end)


cdef put_back(write):
    """Finishes the write even if Ctrl-C arrives meanwhile."""
    try:
        write()
    except BaseException:
        uninterrupted(write)
        raise
