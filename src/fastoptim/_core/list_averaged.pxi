# The block in which a torch optimizer's parameters hold their averages. As in averaged.pxi, entry
# and exit run no Python code while they write.
from fastoptim._core cimport library as lib
cimport cython


@cython.final
cdef class ListAveraged(Table):
    """`prepare()` returns a job for each parameter that has an average: (name, parameter, a
    built-in function that returns its local tensor, that tensor, settings, weight, the group's
    steps, average, until).

    `drop_copies()` is called after each change, for hosts that keep copies of the weights.
    """

    cdef ListEngine engine
    cdef object prepare, drop_copies
    cdef list jobs, saved
    cdef bint entered

    def __cinit__(self, ListEngine engine not None, prepare, drop_copies):
        self.engine, self.prepare, self.drop_copies = engine, prepare, drop_copies

    cdef str name(self, Py_ssize_t i):
        return self.jobs[i][0]

    cdef str slot_name(self, Py_ssize_t i, int slot):
        return "average"

    cdef int bind_jobs(self) except -1:
        cdef Py_ssize_t i
        self.jobs = self.prepare()
        self.make_table(len(self.jobs))
        for i in range(self.tensor_count):
            settings, weight, steps, average, until = self.jobs[i][4:]
            self.bind_weight(i, weight)
            bind_average(self, i, steps, average, until)
            self.tensors[i].settings = &(<Settings?>settings).c
        return 0

    def catch_up(self):
        """Takes the steps that the averages have put off, and leaves the weights alone."""
        cdef Py_ssize_t i
        self.engine.lock()
        try:
            if self.engine.in_averaged:  # The step refuses this.
                return
            self.bind_jobs()
            for i in range(self.tensor_count):
                if not lib.fo_catch_up_average(&self.tensors[i]):
                    raise MemoryError()
                steps, _, until = self.jobs[i][6:]
                until.fill_(steps)
        finally:
            self.engine.unlock()

    def __enter__(self):
        cdef bint written
        self.engine.lock()
        try:
            if self.engine.in_averaged:
                raise RuntimeError("cannot use averaged() inside `with optimizer.averaged():`")
            self.drop_copies()
            self.bind_jobs()
            self.saved = [job[3].clone() for job in self.jobs]
            with nogil:
                written = lib.fo_copy_averages_to_weights(self.tensors, self.tensor_count)
            if not written:
                raise MemoryError()
            self.entered = self.engine.in_averaged = True
            self.engine.mark_written([job[1] for job in self.jobs])
        finally:
            self.engine.unlock()

    def __exit__(self, *_):
        self.restore()

    def __del__(self):
        """An interrupt can fall between a `with` statement's entry and its block."""
        self.restore()

    cdef int restore(self) except -1:
        if not self.entered:
            return 0
        jobs, saved, problems = self.jobs, self.saved, []
        self.jobs, self.saved, self.entered = None, None, False
        try:
            for job, weights in zip(jobs, saved):
                # The block may have given the parameter other memory, which then holds the average.
                name, _, get_local = job[:3]
                target = get_local().data
                if target.shape == weights.shape:
                    target.copy_(weights)
                else:
                    problems.append(subject("parameter", name))
            self.engine.mark_written([job[1] for job in jobs])
        finally:
            self.engine.in_averaged = False
        self.drop_copies()
        if problems:
            raise ValueError(f"{problems[0]} was changed inside `with optimizer.averaged():` to "
                             "something that cannot take its weights back")
        return 0
