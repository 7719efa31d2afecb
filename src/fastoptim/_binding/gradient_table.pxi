# Binding each kind of gradient to its tensor: dense, rows or factors.
# Needs arrays.pxi, spans.pxi, tensors.pxi, gradients.pxi and table.pxi.
cimport core
cimport numpy as cnp
from libc.stdint cimport int64_t


cdef class GradientTable(Table):
    cdef list factors  # (index, arrays) for each Outer that is bound; None without any

    cdef inline convert_gradient(self, Py_ssize_t i, gradient):
        """May run any Python code, so it comes before any array is bound."""
        if gradient is None or is_readable(gradient):
            return gradient
        try:
            return (readable_tensor(gradient) if type(gradient) is self.tensor_type
                    else readable_gradient(gradient))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise self.refusal(kind, i, core.FO_GRADIENT, error) from error.__cause__

    cdef inline int bind_gradient(self, Py_ssize_t i, gradient) except -1:
        """Takes what `convert_gradient` returned."""
        cdef ArrayInfo info
        cdef ptrdiff_t size
        if type(gradient) is ReadableRows:
            size = self.read_rows(i, <ReadableRows>gradient, &info)
            self.tensors[i].gradient.kind = core.FO_ROWS
            return self.bind_stored(i, (<ReadableRows>gradient).values, &info, size)
        if type(gradient) is ReadableOuter:
            return self.bind_outer(i, <ReadableOuter>gradient)
        self.tensors[i].gradient.kind = core.FO_DENSE
        return self.bind_dense(i, gradient)

    cdef inline int bind_dense(self, Py_ssize_t i, array) except -1:
        cdef ArrayInfo info
        self.read(i, core.FO_GRADIENT, array, &info)
        if info.format == NO_FORMAT:
            raise self.refusal(TypeError, i, core.FO_GRADIENT,
                               f"has dtype {array.dtype} (it must hold real numbers)")
        if not self.has_shape(i, &info):
            raise self.wrong_shape(i, core.FO_GRADIENT, &info)
        return self.bind_stored(i, array, &info, self.tensors[i].view.size)

    cdef inline int bind_stored(self, Py_ssize_t i, array, const ArrayInfo *info,
                                ptrdiff_t size) except -1:
        cdef Entry *entry = &self.entries[i]
        if self.bind(i, core.FO_GRADIENT, info) or entry.gradient_size != size:
            entry.gradient_moved = True
            entry.gradient_size = size
        # A new gradient often has the last one's address, so each is checked.
        if size and not cnp.PyArray_CheckExact(array):
            self.check_memory(i, core.FO_GRADIENT, array,
                              span_of(&self.tensors[i].view, core.FO_GRADIENT, size))
        return 0

    cdef int bind_outer(self, Py_ssize_t i, ReadableOuter outer) except -1:
        cdef core.fo_tensor *tensor = &self.tensors[i]
        cdef ArrayInfo info
        cdef ptrdiff_t a_shape[2]
        cdef ptrdiff_t b_shape[2]
        if not (read_factor(outer.a, &tensor.gradient.a, a_shape)
                and read_factor(outer.b, &tensor.gradient.b, b_shape) and a_shape[0] == b_shape[0]):
            raise self.refusal(ValueError, i, core.FO_GRADIENT, "has factors that have changed")
        a_shape[0], a_shape[1], tensor.gradient.batch = a_shape[1], b_shape[1], b_shape[0]
        info.shape, info.ndim = a_shape, 2
        if not self.has_shape(i, &info):
            raise self.wrong_shape(i, core.FO_GRADIENT, &info)

        tensor.gradient.kind = core.FO_OUTER
        tensor.gradient.row_ids = NULL
        if outer.rows is not None:
            self.read_rows(i, outer.rows, &info)
            tensor.gradient.row_values = core.fo_array(info.data, NULL, info.format, False)
        if outer.dense is not None:
            self.bind_dense(i, outer.dense)
        else:
            tensor.view.arrays[core.FO_GRADIENT] = NO_ARRAY
            self.entries[i].gradient_size = 0
        if self.factors is None:
            self.factors = []
        self.factors.append((i, outer.given))
        return 0

    cdef ptrdiff_t read_rows(self, Py_ssize_t i, ReadableRows rows, ArrayInfo *values) except -1:
        """Returns the number of elements in the values."""
        cdef core.fo_tensor *tensor = &self.tensors[i]
        cdef ArrayInfo ids
        cdef int row_ndim = tensor.view.ndim - 1
        if row_ndim < 0:
            raise self.refusal(ValueError, i, core.FO_GRADIENT, "is Rows but its parameter is 0-d")
        self.read(i, core.FO_GRADIENT, rows.values, values)
        read_ndarray(rows.ids, &ids)
        if (values.strides != NULL or values.swapped or not is_loadable(values.format)
                or ids.strides != NULL or ids.itemsize != 8):
            raise self.refusal(TypeError, i, core.FO_GRADIENT, "has rows that cannot be read")
        if not (values.ndim == ids.ndim + row_ndim
                and same_values(values.shape, ids.shape, ids.ndim)
                and same_values(values.shape + ids.ndim, tensor.view.shape + 1, row_ndim)):
            wanted = as_tuple(ids.shape, ids.ndim) + as_tuple(tensor.view.shape + 1, row_ndim)
            raise self.refusal(ValueError, i, core.FO_GRADIENT,
                               f"has values of shape {as_tuple(values.shape, values.ndim)} but "
                               f"its ids and its parameter need shape {wanted}")
        tensor.gradient.row_ids = <const int64_t *>ids.data
        tensor.gradient.row_count = cnp.PyArray_SIZE(rows.ids)
        if not tensor.view.size:
            return 0
        return tensor.gradient.row_count * (tensor.view.size // tensor.view.shape[0])
