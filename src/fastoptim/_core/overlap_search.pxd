from fastoptim._core.binder cimport Binder


cdef int check_overlaps(Binder binder) except -1
cdef region(Binder binder, Py_ssize_t i, int operand)
