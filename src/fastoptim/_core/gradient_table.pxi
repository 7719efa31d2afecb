# Binding each kind of gradient to its tensor.


cdef class GradientTable(Table):
    cdef list factors  # (index, arrays) for each Outer that is bound; None without any
    cdef int last_shared_operand

    cdef inline convert_gradient(self, Py_ssize_t i, gradient):
        """May run any Python code, so it comes before any array is bound."""
        if gradient is None or is_readable(gradient):
            return gradient
        try:
            return (gradient if self.last_shared_operand == lib.FO_AVERAGE and is_tensor(gradient)
                    else readable_gradient(gradient))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise self.refusal(kind, i, lib.FO_GRADIENT, error) from error.__cause__

    cdef inline int bind_gradient(self, Py_ssize_t i, gradient) except -1:
        cdef ArrayInfo info
        cdef Entry *entry = &self.entries[i]
        cdef ptrdiff_t size = self.tensors[i].view.size
        if isinstance(gradient, Terms):
            try:
                size = (<Terms>gradient).describe(&self.tensors[i], &info)
            except (TypeError, ValueError) as error:
                raise self.refusal(type(error), i, lib.FO_GRADIENT, error) from None
            if (<Terms>gradient).borrowed:
                if self.factors is None:
                    self.factors = []
                self.factors.append((i, (<Terms>gradient).borrowed))
        else:
            self.tensors[i].gradient.kind = lib.FO_DENSE
            self.read(i, lib.FO_GRADIENT, gradient, &info)
            if info.format == NO_FORMAT:
                raise self.refusal(TypeError, i, lib.FO_GRADIENT,
                                   f"has dtype {gradient.dtype} (it must hold real numbers)")
            if not self.has_shape(i, &info):
                raise self.wrong_shape(i, lib.FO_GRADIENT, &info)
        if self.bind(i, lib.FO_GRADIENT, &info) or entry.gradient_size != size:
            entry.gradient_moved = True
            entry.gradient_size = size
        if size and not cnp.PyArray_CheckExact(gradient) and not isinstance(gradient, Terms):
            self.check_memory(i, lib.FO_GRADIENT, gradient,
                              span_of(&self.tensors[i].view, lib.FO_GRADIENT, size))
        return 0
