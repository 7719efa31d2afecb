# Sorted address ranges. Arrays whose ranges are apart need no closer look for overlap.
from libc.stdint cimport uintptr_t
from libc.stdlib cimport qsort

from fastoptim._core cimport library as lib


cdef struct Span:
    uintptr_t low, high


cdef inline Span span_of_elements(const char *data, const ptrdiff_t *shape,
                                  const ptrdiff_t *strides, int ndim, ptrdiff_t size,
                                  int itemsize) noexcept:
    cdef Span span = Span(<uintptr_t>data, <uintptr_t>data)
    cdef ptrdiff_t reach
    cdef int d
    if strides == NULL:
        span.high += size * itemsize
        return span
    span.high += itemsize
    for d in range(ndim):
        reach = strides[d] * (shape[d] - 1)
        span.low += min(reach, 0)
        span.high += max(reach, 0)
    return span


cdef inline Span span_of(const lib.fo_view *view, int operand, ptrdiff_t size) noexcept:
    cdef const lib.fo_array *array = &view.arrays[operand]
    if array.format == lib.FO_INT8_BLOCKS:
        size = lib.fo_int8_bytes(view.int8)
    return span_of_elements(array.data, view.shape, array.strides, view.ndim, size,
                            lib.fo_formats[array.format].size)


cdef inline int compare_spans(const void *a, const void *b) noexcept nogil:
    return ((<Span *>a).low > (<Span *>b).low) - ((<Span *>a).low < (<Span *>b).low)


cdef inline Py_ssize_t merge_spans(Span *spans, Py_ssize_t count) noexcept:
    """Sorts, joins those that overlap, and returns how many are left."""
    cdef Py_ssize_t i, kept = 0
    qsort(spans, count, sizeof(Span), compare_spans)
    for i in range(count):
        if kept and spans[i].low < spans[kept - 1].high:
            spans[kept - 1].high = max(spans[kept - 1].high, spans[i].high)
        else:
            spans[kept] = spans[i]
            kept += 1
    return kept


cdef inline bint touches(const Span *spans, Py_ssize_t count, Span span) noexcept:
    if not count:
        return False
    while count > 1:
        spans += count // 2 if spans[count // 2].low < span.high else 0
        count -= count // 2
    return spans.low < span.high and span.low < spans.high


cdef inline int reduced_shape(const lib.fo_view *view, int extent, ptrdiff_t *shape) noexcept:
    """Fills in the shape of a slot with this extent, and returns its number of axes."""
    cdef int d, summed = view.ndim - (1 if extent == lib.FO_PER_MATRIX_ROW else 2)
    if extent == lib.FO_PER_TENSOR or not view.ndim:
        return 0
    if extent == lib.FO_PER_ROW:
        shape[0] = view.shape[0]
        return 1
    for d in range(view.ndim):
        shape[d] = 1 if d == summed else view.shape[d]
    return view.ndim


cdef inline Span span_of_reduced(const lib.fo_tensor *tensor, int slot) noexcept:
    cdef const lib.fo_reduced_slot *reduced = &tensor.reduced[slot]
    cdef ptrdiff_t shape[lib.FO_MAX_DIMS]
    cdef ptrdiff_t size = lib.fo_formats[reduced.format].size
    cdef int d
    for d in range(reduced_shape(&tensor.view, reduced.extent, shape)):
        size *= shape[d]
    return Span(<uintptr_t>reduced.data, <uintptr_t>reduced.data + size)
