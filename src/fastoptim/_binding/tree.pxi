# Nested lists, tuples and dicts: their leaves' names, and matching one nest to another.
cimport cython

from collections.abc import Mapping

cdef enum:
    MAX_DEPTH = 64
    MAX_NODES = 1000000


cpdef str subject(noun, name):
    """How a message refers to a leaf. A lone array has the empty name."""
    return f"{noun} {name!r}" if name else f"the {noun}"


cdef str a_kind(value):
    name = type(value).__name__
    return f"an {name}" if name.lower().startswith(tuple("aeio")) else f"a {name}"


cdef str joined(str path, key):
    return str(key) if path is None else f"{path}/{key!s}"


@cython.final
@cython.internal
@cython.no_gc
cdef class Node:
    cdef str path  # None at the root
    cdef tuple children  # None for a leaf
    cdef tuple keys  # None unless a mapping
    cdef bint is_tuple
    cdef Py_ssize_t leaf_count


@cython.final
cdef class Tree:
    """The structure of a nest of containers."""

    cdef Node root
    cdef Py_ssize_t node_count
    cdef readonly tuple names

    def __cinit__(self, nest):
        names = {}
        self.root = self.read(nest, None, set(), names)
        self.names = tuple(names)

    cdef Node read(self, nest, str path, set ancestors, dict names):
        cdef Node node = Node()
        cdef Py_ssize_t names_before = len(names)
        node.path = path
        self.node_count += 1
        if self.node_count > MAX_NODES:
            raise ValueError(f"more than {MAX_NODES:,} arrays and containers; use larger arrays")
        if isinstance(nest, Mapping):
            node.keys = tuple(nest)
            items = zip(node.keys, map(nest.__getitem__, node.keys))
        elif isinstance(nest, (list, tuple)):
            node.is_tuple = isinstance(nest, tuple)
            items = enumerate(nest)
        else:
            name = path or ""
            if name in names:
                raise ValueError(f"two leaves are both named {name!r}; rename one")
            names[name] = None
            node.leaf_count = 1
            return node

        if id(nest) in ancestors:
            raise ValueError(f"{subject('container', path)} contains itself")
        if len(ancestors) == MAX_DEPTH:
            raise ValueError(f"containers are nested more than {MAX_DEPTH} deep; flatten them")
        ancestors.add(id(nest))
        node.children = tuple([self.read(child, joined(path, key), ancestors, names)
                               for key, child in items])
        ancestors.remove(id(nest))
        node.leaf_count = len(names) - names_before
        return node

    cpdef list leaves(self, nest, str noun):
        """The leaves of a nest with this structure, in the order of `names`.

        None in place of an inner container stands for all of its leaves.
        """
        cdef list found = []
        collect(self.root, nest, noun, found)
        return found

    def rebuild(self, leaves):
        """A nest of plain dicts, lists and tuples with this structure."""
        return rebuilt(self.root, iter(leaves))


cdef int collect(Node node, nest, str noun, list found) except -1:
    cdef Py_ssize_t i
    cdef Node child
    if node.children is None:
        found.append(nest)
        return 0
    if nest is None and node.path is not None:
        found.extend([None] * node.leaf_count)
        return 0
    if not fits(node, nest):
        raise mismatch(node, nest, noun)
    for i in range(len(node.children)):
        child = <Node>node.children[i]
        if node.keys is None:
            value = nest[i]
        else:
            try:
                value = (<dict>nest)[node.keys[i]] if type(nest) is dict else nest[node.keys[i]]
            except KeyError:
                raise mismatch(node, nest, noun) from None
        if child.children is None:
            found.append(value)
        else:
            collect(child, value, noun, found)
    return 0


cdef bint fits(Node node, nest) except -1:
    if node.keys is None:
        return isinstance(nest, (list, tuple)) and len(nest) == len(node.children)
    if type(nest) is dict:
        return len(<dict>nest) == len(node.keys)
    # Ask before reading, or a defaultdict would invent what is missing.
    return isinstance(nest, Mapping) and set(nest) == set(node.keys)


cdef mismatch(Node node, nest, str noun):
    where = f"the {noun}s" if node.path is None else f"the {noun}s at {node.path!r}"
    expected = "a list or tuple" if node.keys is None else "a dict"
    if not isinstance(nest, (list, tuple) if node.keys is None else Mapping):
        return TypeError(f"{where} should be {expected}, not {type(nest).__name__}; "
                         "nothing was updated")
    keys = range(len(node.children)) if node.keys is None else dict.fromkeys(node.keys)
    given = range(len(nest)) if node.keys is None else dict.fromkeys(nest)
    problems = [f"{noun} {joined(node.path, key)!r} is missing" for key in keys if key not in given]
    problems[3:] = [f"{noun} {joined(node.path, key)!r} is not expected"
                    for key in given if key not in keys][:3]
    return ValueError(f"{', '.join(problems) or where + ' changed while being read'}: {where} "
                      f"should be {expected} of {len(keys)}, as when first given; "
                      "nothing was updated")


cdef rebuilt(Node node, leaves):
    if node.children is None:
        return next(leaves)
    children = [rebuilt(child, leaves) for child in node.children]
    if node.keys is not None:
        return dict(zip(node.keys, children))
    return tuple(children) if node.is_tuple else children
