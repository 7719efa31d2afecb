# The declarations of csrc/include/fastoptim.h that the binding uses.
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint64_t, uintptr_t


cdef extern from "fastoptim.h" nogil:
    enum:
        FO_MAX_DIMS, FO_MAX_OPTIONS, FO_MAX_SLOTS, FO_MAX_ELEMENT_SLOTS, FO_MAX_THREADS

    ctypedef enum fo_format:
        FO_FLOAT32, FO_FLOAT64, FO_BFLOAT16, FO_FLOAT16, FO_LONG_DOUBLE, FO_INT8, FO_INT16
        FO_INT32, FO_INT64, FO_UINT8, FO_UINT16, FO_UINT32, FO_UINT64, FO_BOOL, FO_INT8_BLOCKS
        FO_FORMAT_COUNT

    ctypedef struct fo_format_info:
        const char *name
        uint8_t size
        bint loadable, storable, stochastic

    const fo_format_info fo_formats[FO_FORMAT_COUNT]
    int fo_arithmetic_format(int weight)

    ctypedef struct fo_int8_layout:
        ptrdiff_t size

    fo_int8_layout fo_int8_layout_of(ptrdiff_t size, ptrdiff_t rows)
    ptrdiff_t fo_int8_bytes(fo_int8_layout layout)
    void fo_int8_to_bfloat16(uint16_t *values, const char *array, fo_int8_layout layout)
    void fo_int8_from_bfloat16(char *array, const uint16_t *values, fo_int8_layout layout)

    enum:
        FO_GRADIENT, FO_WEIGHT, FO_STATE, FO_AVERAGE, FO_OPERANDS

    ctypedef struct fo_array:
        char *data
        const ptrdiff_t *strides
        uint8_t format
        bint swapped

    ctypedef struct fo_view:
        const ptrdiff_t *shape
        ptrdiff_t size
        int ndim
        fo_array arrays[FO_OPERANDS]
        fo_int8_layout int8

    int fo_rule_count()
    const char *fo_rule_name(int rule)
    const char *fo_rule_options(int rule)

    ctypedef struct fo_settings:
        int rule
        double options[FO_MAX_OPTIONS]
        double lr, weight_decay, clip_value, ema, low, high
        bint decoupled, maximize

    ctypedef struct fo_executor:
        int size

    fo_executor fo_pool_executor()
    fo_executor fo_openmp_executor(uintptr_t gomp_parallel, uintptr_t omp_get_thread_num, int size)
    int fastoptim_get_num_threads()
    void fastoptim_set_num_threads(int threads)

    enum:
        FO_PER_ELEMENT, FO_PER_TENSOR, FO_PER_ROW, FO_PER_MATRIX_ROW, FO_PER_MATRIX_COLUMN

    ctypedef struct fo_reduced_slot:
        char *data
        uint8_t format, extent

    ctypedef struct fo_average_clock:
        int64_t steps, until
        int64_t *row_until

    ctypedef enum fo_gradient_kind:
        FO_DENSE, FO_ROWS, FO_OUTER

    ctypedef struct fo_matrix:
        const char *data
        ptrdiff_t row_step, column_step
        uint8_t format

    enum: FO_MAX_ROW_IDS

    ctypedef struct fo_bags:
        const int64_t *offsets
        ptrdiff_t count
        fo_array weights

    ctypedef struct fo_gradient:
        fo_gradient_kind kind
        const int64_t *row_ids
        ptrdiff_t row_count
        fo_bags bags
        bint as_dense
        fo_array row_values
        fo_matrix a, b
        ptrdiff_t batch

    ctypedef struct fo_history

    ctypedef struct fo_tensor:
        fo_view view
        const fo_settings *settings
        fo_gradient gradient
        int64_t updates
        uint64_t key
        int replicas
        fo_average_clock average
        fo_history *history
        fo_reduced_slot reduced[FO_MAX_SLOTS]

    const char *fo_why_unfit(const fo_tensor *tensor)
    bint fo_steps_every_row(const fo_tensor *tensor)

    ctypedef enum fo_nonfinite:
        FO_RAISE, FO_SKIP, FO_PROPAGATE

    ctypedef struct fo_report:
        double gradient, update, weight

    ctypedef struct fo_step_options:
        double grad_scale, clip_norm
        fo_nonfinite nonfinite
        uint64_t seed
        fo_executor executor
        fo_report *reports

    ctypedef enum fo_outcome:
        FO_OK, FO_NONFINITE, FO_BAD_ROW, FO_NO_MEMORY

    ctypedef struct fo_norm:
        double root, factor

    ctypedef struct fo_result:
        fo_outcome outcome
        ptrdiff_t tensor
        int64_t bad_row
        double limit
        bint has_norm
        fo_norm norm

    fo_outcome fo_multiply_factors(char *out, const fo_gradient *gradient, ptrdiff_t rows,
                                   ptrdiff_t columns)
    fo_result fo_run_step(fo_tensor *tensors, ptrdiff_t tensor_count,
                          const fo_step_options *options)
    ctypedef struct fo_step
    fo_step *fo_begin(fo_tensor *tensors, ptrdiff_t tensor_count, const fo_step_options *options,
                      fo_result *result)
    void fo_measure(fo_step *step, fo_result *result)
    void fo_apply(fo_step *step, fo_norm norm)
    void fo_end(fo_step *step)

    bint fo_rule_needs_whole_tensors(int rule)
    bint fo_rule_averages(int rule)
    bint fo_catch_up_average(fo_tensor *tensor)
    bint fo_copy_averages_to_weights(const fo_tensor *tensors, ptrdiff_t tensor_count)

    int fo_isa_count()
    const char *fo_isa_name(int isa)
    int fo_get_isa()
    void fo_set_isa(int isa)


cdef extern from "fastoptim_waiting.h" nogil:
    fo_history *fo_new_history()
    void fo_free_history(fo_history *history)
    bint fo_has_waiting_rows(const fo_history *history)
    void fo_catch_up_rows(fo_history *history, const int64_t *ids, ptrdiff_t count,
                          const fo_executor *executor)
