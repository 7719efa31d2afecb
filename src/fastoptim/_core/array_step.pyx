"""The front end for `fastoptim.kernels`: one update of one array whose caller owns the state."""
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from fastoptim._core.binder cimport refusal, why_not_an_array
from fastoptim._core.engine cimport Engine, checked_scale, converted_gradient, try_lock, unlock
from fastoptim._core.gradients cimport is_readable
from fastoptim._core.records cimport Record, Settings, StepOptions

cnp.import_array()

# Making an engine takes longer than a small update, so callers share one while it is free.
cdef Engine spare_engine = Engine()


def update_array(Settings settings not None, StepOptions options not None, double lr,
                 int64_t count, grad_scale, tuple keys not None, tuple arrays not None):
    """`arrays` are the weight, the gradient, and the slots of those `keys`. `count` is the number
    of earlier updates."""
    cdef double scale = checked_scale(grad_scale)
    cdef Py_ssize_t k
    if not 0 <= lr < INFINITY:
        raise ValueError(f"lr must be finite and at least 0, not {lr!r}")
    if not 0 <= count <= 2LL ** 53:
        raise ValueError(f"step must be from 1 to 2**53, not {count + 1}")
    p, g, state = arrays[0], arrays[1], {}
    if g is None:
        return
    if not is_readable(g):
        g = converted_gradient("p", g)
    require_array(p, None)
    for k in range(2, len(arrays)):
        if arrays[k] is not None:
            require_array(arrays[k], keys[k - 2])
            state[keys[k - 2]] = arrays[k]
    cdef Record record = Record.__new__(Record, "p", p, g, state, settings.with_rate(lr))
    record.count = count

    cdef Engine engine = spare_engine if try_lock(spare_engine) else Engine()
    try:
        if cnp.PyTypeNum_ISUSERDEF(cnp.PyArray_TYPE(p)):
            raise refusal(TypeError, "parameter 'p'",
                          f"has dtype {p.dtype} (bfloat16 weights need an optimizer class)")
        engine.bind_all([record])
        engine.run(options, scale, NULL, None)
    finally:
        unlock(engine)


cdef inline int require_array(value, key) except -1:
    problem = None if cnp.PyArray_CheckExact(value) else why_not_an_array(value)
    if problem is not None:
        owner = "" if key is None else f"state {key!r} of "
        raise refusal(TypeError, f"{owner}parameter 'p'", problem)
    return 0
