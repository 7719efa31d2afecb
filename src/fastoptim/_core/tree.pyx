"""Trees of lists, tuples, dicts, namedtuples and dataclasses: the names of their leaves, and
matching one tree to another."""
cimport cython

import dataclasses
from collections.abc import Mapping

cdef enum:
    MAX_DEPTH = 64
    MAX_NODES = 1000000


cpdef str subject(noun, name):
    """How a message refers to a leaf. A lone array has the empty name."""
    return f"{noun} {name!r}" if name else f"the {noun}"


cpdef str a_kind(value):
    name = type(value).__name__
    return f"an {name}" if name.lower().startswith(tuple("aeio")) else f"a {name}"


cdef str joined(str path, key):
    return str(key) if path is None else f"{path}/{key!s}"


cdef tuple fields_of(value):
    """The field names of a namedtuple or a dataclass instance, and else None."""
    kind = type(value)
    if isinstance(value, tuple):
        return tuple(kind._fields) if hasattr(kind, "_fields") else None
    if hasattr(kind, "__array__") or not hasattr(kind, "__dataclass_fields__"):
        return None
    return tuple([field.name for field in dataclasses.fields(kind)])


cdef children_by_key(value):
    """A mapping, namedtuple or dataclass as a mapping, and else None."""
    if type(value) is list or type(value) is tuple:
        return None
    if isinstance(value, Mapping):
        return value
    fields = fields_of(value)
    return None if fields is None else {field: getattr(value, field) for field in fields}


@cython.final
@cython.no_gc
cdef class Node:
    pass


@cython.final
cdef class Tree:
    """The structure of nested containers. A None in it is an absent leaf, and has no name."""

    def __cinit__(self, tree):
        names = {}
        self.root = self.read(tree, None, set(), names)
        self.names = tuple(names)

    cdef Node read(self, tree, str path, set ancestors, dict names):
        cdef Node node = Node()
        cdef Py_ssize_t names_before = len(names)
        node.path = path
        self.node_count += 1
        if self.node_count > MAX_NODES:
            raise ValueError(f"more than {MAX_NODES:,} arrays and containers; use larger arrays")
        keyed = children_by_key(tree)
        if keyed is not None:
            node.kind = dict if keyed is tree else type(tree)
            node.keys = tuple(keyed)
            items = zip(node.keys, map(keyed.__getitem__, node.keys))
        elif isinstance(tree, (list, tuple)):
            node.kind = tuple if isinstance(tree, tuple) else list
            items = enumerate(tree)
        elif tree is None:
            node.children = ()
            return node
        else:
            name = path or ""
            if name in names:
                raise ValueError(f"two leaves are both named {name!r}; rename one")
            names[name] = None
            node.leaf_count = 1
            return node

        if id(tree) in ancestors:
            raise ValueError(f"{subject('container', path)} contains itself")
        if len(ancestors) == MAX_DEPTH:
            raise ValueError(f"containers are nested more than {MAX_DEPTH} deep; flatten them")
        ancestors.add(id(tree))
        node.children = tuple([self.read(child, joined(path, key), ancestors, names)
                               for key, child in items])
        ancestors.remove(id(tree))
        node.leaf_count = len(names) - names_before
        return node

    @property
    def positional_names(self):
        """`names` with each field's position in place of its name, as in checkpoint format 1."""
        cdef list names = []
        name_by_position(self.root, None, names)
        return tuple(names)

    cpdef list leaves(self, tree, str noun):
        """The leaves of a tree with this structure, in the order of `names`.

        Containers match by key or field where both have them, and else by position; a dict has no
        positions. None in place of an inner container stands for all of its leaves.
        """
        cdef list found = []
        collect(self.root, tree, noun, found)
        return found

    cdef Node ignoring(self, list ignored):
        """A root for `collect` that passes over each leaf whose flag is true."""
        return marked(self.root, iter(ignored))

    def rebuild(self, leaves):
        """A tree of these leaves. Namedtuples and dataclasses keep their types."""
        return rebuilt(self.root, iter(leaves))


cdef Node marked(Node node, flags):
    cdef Node child, copy = Node()
    copy.path, copy.kind, copy.keys = node.path, node.kind, node.keys
    copy.leaf_count = node.leaf_count
    if node.children is None:
        copy.ignored = next(flags)
    else:
        copy.children = tuple([marked(child, flags) for child in node.children])
        copy.ignored = node.leaf_count and all(
            [child.ignored or not child.leaf_count for child in copy.children])
    return copy


cdef int collect(Node node, tree, str noun, list found) except -1:
    cdef Py_ssize_t i
    cdef Node child
    if node.ignored:
        found.extend([None] * node.leaf_count)
        return 0
    if node.children is None:
        found.append(tree)
        return 0
    if tree is None and (node.path is not None or node.kind is None):
        found.extend([None] * node.leaf_count)
        return 0
    cdef bint by_key = (type(tree) is dict and node.keys is not None
                        and len(<dict>tree) == len(node.keys))
    cdef bint by_position = (type(tree) is list and node.keys is None and node.kind is not None
                             and len(<list>tree) == len(node.children))
    values = tree if by_key or by_position else in_order(node, tree, noun)
    for i in range(len(node.children)):
        child = <Node>node.children[i]
        if by_position:
            value = (<list>values)[i]
        elif by_key:
            try:
                value = (<dict>values)[node.keys[i]]
            except KeyError:
                raise mismatch(node, tree, noun) from None
        else:
            value = values[i]
        if child.children is None:
            found.append(None if child.ignored else value)
        else:
            collect(child, value, noun, found)
    return 0


cdef in_order(Node node, tree, str noun):
    """The container's items as a sequence, in the order of the node's children."""
    keyed = None
    if node.keys is not None:
        if type(tree) is node.kind and node.kind is not dict:
            return [getattr(tree, field) for field in node.keys]
        keyed = children_by_key(tree)
    if keyed is None:
        if has_positions(node, tree) and len(tree) == len(node.children):
            return tree
    else:
        given = set(keyed)  # Ask before reading, or a defaultdict would invent what is missing.
        if given.issuperset(required_keys(node)) and given.issubset(node.keys):
            return [keyed[key] if key in given else None for key in node.keys]
    raise mismatch(node, tree, noun)


cdef inline bint has_positions(Node node, tree) except -1:
    return isinstance(tree, (list, tuple)) and node.kind is not dict and node.kind is not None


cdef list required_keys(Node node):
    cdef Node child
    return [key for key, child in zip(node.keys, node.children)
            if not child.ignored and (child.kind is not None or child.children is None)]


cdef mismatch(Node node, tree, str noun):
    if node.kind is None:
        return ValueError(f"{subject(noun, node.path)} is not expected: its place held None when "
                          "first given; nothing was updated")
    where = f"the {noun}s" if node.path is None else f"the {noun}s at {node.path!r}"
    expected = ("a list or tuple" if node.keys is None else "a dict" if node.kind is dict
                else f"a {node.kind.__name__}, dict or tuple")
    keyed = None if node.keys is None else children_by_key(tree)
    keys = range(len(node.children)) if node.keys is None else node.keys
    if keyed is not None:
        given, known = dict.fromkeys(keyed), set(keys)
        missing = [key for key in required_keys(node) if key not in given]
        extra = [key for key in given if key not in known]
    elif has_positions(node, tree):
        missing, extra = keys[len(tree):], range(len(keys), len(tree))
    else:
        return TypeError(f"{where} should be {expected}, not {type(tree).__name__}; "
                         "nothing was updated")
    problems = [f"{noun} {joined(node.path, key)!r} is missing" for key in missing[:3]]
    problems += [f"{noun} {joined(node.path, key)!r} is not expected" for key in extra[:3]]
    return ValueError(f"{', '.join(problems) or where + ' changed while being read'}: {where} "
                      f"should be {expected} of {len(keys)}, as when first given; "
                      "nothing was updated")


cdef int name_by_position(Node node, str path, list names) except -1:
    if node.children is None:
        names.append(path or "")
        return 0
    for i, child in enumerate(node.children):
        name_by_position(child, joined(path, node.keys[i] if node.kind is dict else i), names)
    return 0


cdef rebuilt(Node node, leaves):
    if node.children is None:
        return next(leaves)
    if node.kind is None:
        return None
    children = [rebuilt(child, leaves) for child in node.children]
    if node.keys is None:
        return node.kind(children)
    if node.kind is dict:
        return dict(zip(node.keys, children))
    # The constructor is not called: it may take other arguments, or change the values.
    if issubclass(node.kind, tuple):
        return tuple.__new__(node.kind, children)
    record = object.__new__(node.kind)
    for field, child in zip(node.keys, children):
        object.__setattr__(record, field, child)
    return record
