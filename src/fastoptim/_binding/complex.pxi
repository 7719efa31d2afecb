# Complex parameters and their gradients as pairs of reals, along one more axis.
# Needs arrays.pxi and gradients.pxi.
cimport numpy as cnp

import numpy as np

from fastoptim._gradients import Rows


cdef inline bint is_complex_parameter(array) noexcept:
    return cnp.PyArray_Check(array) and (cnp.PyArray_TYPE(array) == cnp.NPY_CFLOAT
                                         or cnp.PyArray_TYPE(array) == cnp.NPY_CDOUBLE)


cdef as_pairs(array):
    """A view, for any strides."""
    plain = cnp.PyArray_FROM_OF(array, cnp.NPY_ARRAY_ENSUREARRAY)
    return plain[..., None].view(plain.real.dtype)


cdef complex_array(value):
    """A real gradient is a complex one without an imaginary part."""
    if is_masked(value) and np.ma.is_masked(value):
        raise TypeError("has masked elements (fill them, as with .filled(0))")
    array = np.asarray(value)
    if array.dtype.kind == "c":
        return array
    array = readable_array(array)
    return array.astype(np.complex64 if np.can_cast(array.dtype, np.float32) else np.complex128)


cdef gradient_as_pairs(gradient, tuple shape):
    """May run any Python code. Its errors continue a sentence that names the gradient."""
    if isinstance(gradient, Rows):
        if not shape:
            raise ValueError("is Rows but its parameter is 0-d")
        return Rows(gradient.ids, as_pairs(complex_array(gradient.values)), copy=False)
    array = complex_array(gradient)
    if array.shape != shape:
        raise ValueError(f"has shape {array.shape} but its parameter has shape {shape}")
    return as_pairs(array)
