"""Finds the bound arrays whose address ranges cross. `overlap.py` then decides exactly."""
cimport numpy as cnp
from libc.stdint cimport uintptr_t
from libc.stdlib cimport realloc

from fastoptim._core cimport library as lib
from fastoptim._core.arrays cimport ArrayInfo, as_tuple, read_ndarray
from fastoptim._core.binder cimport Binder, Entry, role_of
from fastoptim._core.gradients cimport Terms
from fastoptim._core.records cimport Record
from fastoptim._core.spans cimport (Span, merge_spans, span_of, span_of_elements, span_of_reduced,
                                    touches)

from fastoptim._core.overlap import Region, refuse_overlap

cnp.import_array()


cdef int check_overlaps(Binder binder) except -1:
    """Refuses a written array that shares memory with any other. It looks again only at the arrays
    that have moved since it last passed."""
    cdef Py_ssize_t i
    cdef Entry *entry
    cdef lib.fo_tensor *tensor
    cdef list suspects = None  # regions that the step reads
    if binder.written_moved:
        index_written(binder)
    for i in range(binder.size):
        entry, tensor = &binder.entries[i], &binder.tensors[i]
        if tensor.settings == NULL:
            continue
        if entry.gradient_moved and entry.gradient_size and touches(
                binder.spans, binder.span_count,
                span_of(&tensor.view, lib.FO_GRADIENT, entry.gradient_size)):
            suspects = suspects or []
            suspects.append(region(binder, i, lib.FO_GRADIENT))
        else:
            entry.gradient_moved = False
        if tensor.gradient.kind != lib.FO_DENSE:
            suspects = with_borrowed(suspects, binder, i)
    if suspects or (binder.written_moved and binder.written_interleave):
        refuse_overlap(written_regions(binder), suspects or [])
        for i in range(binder.size):
            binder.entries[i].gradient_moved &= binder.tensors[i].settings == NULL
    binder.written_moved = False
    return 0


cdef inline bint is_callers(Binder binder, Py_ssize_t i, int operand) noexcept:
    """Whether the operand is in use, and could overlap another. The optimizer's own cannot."""
    cdef const lib.fo_view *view = &binder.tensors[i].view
    return (view.size and view.arrays[operand].data != NULL
            and (operand == lib.FO_WEIGHT or not binder.owns_state))


cdef inline bint is_callers_reduced(Binder binder, Py_ssize_t i, int slot) noexcept:
    """The same, for a slot with a value for each row or column."""
    cdef const lib.fo_reduced_slot *reduced = &binder.tensors[i].reduced[slot]
    return (reduced.data != NULL and reduced.extent != lib.FO_PER_TENSOR
            and binder.tensors[i].view.size and not binder.owns_state)


cdef int index_written(Binder binder) except -1:
    cdef Py_ssize_t i, found = 0
    cdef int operand, slot
    cdef Span *spans = <Span *>realloc(
        binder.spans, (binder.size * (lib.FO_MAX_SLOTS + 2) + 1) * sizeof(Span))
    if spans == NULL:
        raise MemoryError()
    binder.spans = spans
    for i in range(binder.size):
        binder.entries[i].gradient_moved = True
        for operand in range(lib.FO_WEIGHT, lib.FO_OPERANDS):
            if is_callers(binder, i, operand):
                spans[found] = span_of(&binder.tensors[i].view, operand,
                                       binder.tensors[i].view.size)
                found += 1
        for slot in range(lib.FO_MAX_SLOTS):
            if is_callers_reduced(binder, i, slot):
                spans[found] = span_of_reduced(&binder.tensors[i], slot)
                found += 1
    binder.span_count = merge_spans(spans, found)
    binder.written_interleave = binder.span_count < found
    return 0


cdef region(Binder binder, Py_ssize_t i, int operand):
    cdef const lib.fo_view *view = &binder.tensors[i].view
    cdef const lib.fo_array *array = &view.arrays[operand]
    cdef int itemsize = lib.fo_formats[array.format].size
    if array.strides != NULL:
        shape, strides = as_tuple(view.shape, view.ndim), as_tuple(array.strides, view.ndim)
    else:
        size = binder.entries[i].gradient_size if operand == lib.FO_GRADIENT else view.size
        if array.format == lib.FO_INT8_BLOCKS:
            size = lib.fo_int8_bytes(view.int8)
        shape, strides = (size,), (itemsize,)
    return Region(binder.describe(i, role_of(operand)), <uintptr_t>array.data, shape, strides,
                  itemsize)


cdef list written_regions(Binder binder):
    cdef Span span
    cdef list regions = [region(binder, i, operand) for i in range(binder.size)
                         for operand in range(lib.FO_WEIGHT, lib.FO_OPERANDS)
                         if is_callers(binder, i, operand)]
    for i in range(binder.size):
        for slot in range(lib.FO_MAX_SLOTS):
            if is_callers_reduced(binder, i, slot):
                span = span_of_reduced(&binder.tensors[i], slot)
                regions.append(Region(binder.describe(i, lib.FO_STATE + slot), span.low,
                                      (span.high - span.low,), (1,), 1))
    return regions


cdef list with_borrowed(list suspects, Binder binder, Py_ssize_t i):
    """Adds those of a gradient's other arrays, such as its factors, that touch a written one."""
    cdef cnp.ndarray array
    cdef ArrayInfo info
    cdef ptrdiff_t size
    for array in (<Terms>(<Record>binder.records[i]).gradient).borrowed or ():
        read_ndarray(array, &info)
        size = cnp.PyArray_SIZE(array)
        if size and touches(binder.spans, binder.span_count, span_of_elements(
                info.data, info.shape, info.strides, info.ndim, size, info.itemsize)):
            suspects = suspects or []
            suspects.append(Region(f"a factor of {binder.describe(i, lib.FO_GRADIENT)}",
                                   <uintptr_t>info.data, (<object>array).shape,
                                   (<object>array).strides, info.itemsize))
    return suspects
