cimport cython


cpdef str subject(noun, name)
cpdef str a_kind(value)


@cython.final
cdef class Node:
    cdef str path  # None at the root
    cdef object kind  # dict, list, tuple, the namedtuple's or dataclass's type, or None if absent
    cdef tuple children  # None for a leaf
    cdef tuple keys  # a mapping's keys or the field names, and else None
    cdef Py_ssize_t leaf_count
    cdef bint ignored  # whatever is in its place, or nothing, stands for None at each leaf


@cython.final
cdef class Tree:
    cdef Node root
    cdef Py_ssize_t node_count
    cdef readonly tuple names

    cdef Node read(self, tree, str path, set ancestors, dict names)
    cpdef list leaves(self, tree, str noun)
    cdef Node ignoring(self, list ignored)


cdef int collect(Node node, tree, str noun, list found) except -1
