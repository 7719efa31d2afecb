"""The learning rates of a step. A schedule in Python would take as long as a small step does."""
cimport cython
from libc.math cimport INFINITY, M_PI, cos, floor, isinf, pow, sqrt
from libc.stdint cimport int64_t

from inspect import Parameter, Signature

from fastoptim import _checks

cdef enum:
    MAX_DEPTH = 64

cdef enum Formula:
    INVERSE_TIME, EXPONENTIAL, INVERSE_SQRT, LINEAR, COSINE, ONE_CYCLE, PIECEWISE, WARMUP

cdef dict FORMULAS = {
    "inverse_time": INVERSE_TIME, "exponential": EXPONENTIAL, "inverse_sqrt": INVERSE_SQRT,
    "linear": LINEAR, "cosine": COSINE, "one_cycle": ONE_CYCLE, "piecewise": PIECEWISE,
    "warmup": WARMUP,
}


@cython.final
cdef class BuiltInSchedule:
    """What `maker`, a function of `fastoptim.schedules`, returns for these checked arguments.

    It pickles and prints as that call.
    """

    cdef Formula formula
    cdef object maker
    cdef tuple arguments
    cdef double a, b, c  # the arguments, where they are numbers
    cdef int depth  # of warm-ups around other built-in schedules, whose calls use the C stack
    cdef object __weakref__
    cdef dict __dict__  # torch's LambdaLR saves the attributes of the object that it calls.

    def __cinit__(self, maker, *arguments):
        self.formula, self.maker, self.arguments = FORMULAS[maker.__name__], maker, arguments
        self.a, self.b, self.c = [
            x if isinstance(x, (int, float)) else 0 for x in (*arguments, 0, 0)[:3]]
        if type(arguments[0]) is BuiltInSchedule:
            self.depth = (<BuiltInSchedule>arguments[0]).depth + 1
        if self.depth > MAX_DEPTH:
            raise ValueError(f"warm-ups are nested more than {MAX_DEPTH} deep")

    def __call__(self, k):
        return self.at(_checks.integer("the step number", k, 0))

    @property
    def __signature__(self):
        """`inspect` cannot read that of a compiled `__call__`."""
        return Signature([Parameter("k", Parameter.POSITIONAL_OR_KEYWORD)])

    def __reduce__(self):
        return self.maker, self.arguments

    def __repr__(self):
        return f"{self.maker.__name__}({', '.join(map(repr, self.arguments))})"

    cdef double at(self, double k) except? -1:
        cdef double a = self.a, b = self.b, c = self.c, power
        if self.formula == INVERSE_TIME:
            return a / (1 + b * floor(k / c))
        if self.formula == EXPONENTIAL:
            power = pow(b, floor(k / c))
            if isinf(power):
                raise ValueError(f"the exponential schedule overflows at step {k:.0f}")
            return a * power
        if self.formula == INVERSE_SQRT:
            return a * b / sqrt(floor(k / c) + 1)
        if self.formula == LINEAR:
            return b if k >= c else a + (b - a) * (k / c)
        if self.formula == COSINE:
            return half_cosine(a, c, k, b)
        if self.formula == ONE_CYCLE:
            return one_cycle(a, b - 1, c * b - 1, min(k, b - 1))
        if self.formula == PIECEWISE:
            return piecewise(self.arguments[0], self.arguments[1], k)
        return value_at(self.arguments[0], max(k - b, 0)) * (k / b if k < b else 1)


cdef double half_cosine(double start, double end, double done, double span) noexcept:
    if done >= span:
        return end
    cdef double weight = (1 + cos(M_PI * done / span)) / 2
    return weight * start + (1 - weight) * end


cdef double one_cycle(double peak, double last, double top, double k) noexcept:
    if k <= top:
        return half_cosine(peak / 25, peak, k, top)
    return half_cosine(peak, peak / 25e4, k - top, last - top)


cdef double piecewise(tuple boundaries, tuple values, double k) except? -1:
    cdef Py_ssize_t low = 0, high = len(boundaries), middle
    while low < high:
        middle = (low + high) // 2
        if k < <double>boundaries[middle]:
            high = middle
        else:
            low = middle + 1
    return values[low]


def is_built_in(schedule):
    """Whether a schedule calls none of the user's functions."""
    return type(schedule) is BuiltInSchedule and all([
        is_built_in(x) for x in (<BuiltInSchedule>schedule).arguments if callable(x)])


cpdef double value_at(rate, double k) except? -1:
    """The value of a number or a schedule after `k` steps."""
    if type(rate) is BuiltInSchedule:
        value = (<BuiltInSchedule>rate).at(k)
    else:
        value = rate(int(k)) if callable(rate) else rate
    if type(value) is float and 0 <= <double>value < INFINITY:
        return value
    return _checks.non_negative(f"the lr that the schedule gives at step {k:.0f}", value)


@cython.final
cdef class StepRates:
    """Each profile's rate, which is its scale times `base_factor * base`, or times
    `own_factor * own` if it has a rate of its own. Each rate is a number or a schedule."""

    def __cinit__(self, base, double base_factor, tuple own_rates not None, double own_factor,
                  tuple own_scales not None):
        self.base, self.own_rates, self.own_scales = base, own_rates, own_scales
        self.base_factor, self.own_factor = base_factor, own_factor
        for rate in (base, *own_rates):
            if callable(rate):
                return
        self.fixed = self.at(0)

    cdef list at(self, int64_t k):
        cdef double base = self.base_factor * value_at(self.base, k), lr
        cdef list rates = []
        cdef Py_ssize_t i
        for i in range(len(self.own_rates)):
            own = self.own_rates[i]
            lr = base if own is None else self.own_factor * value_at(own, k)
            lr *= <double>self.own_scales[i]
            if not lr < INFINITY:
                _checks.non_negative("lr" if i == 0 else "a group's lr", lr)
            rates.append(lr)
        return rates
