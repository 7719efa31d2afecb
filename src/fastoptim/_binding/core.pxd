from libc.stdint cimport int64_t, uint8_t, uint64_t, uintptr_t


cdef extern from "fastoptim.h" nogil:
    enum:
        FO_MAX_DIMS, FO_MAX_OPTIONS, FO_MAX_SLOTS, FO_MAX_THREADS
    enum:
        FO_FLOAT32, FO_FLOAT64, FO_BFLOAT16, FO_FLOAT16
        FO_SIGNED, FO_UNSIGNED, FO_BOOL, FO_LONG_DOUBLE
    enum:
        FO_GRADIENT, FO_WEIGHT, FO_STATE, FO_AVERAGE, FO_ROLES

    ctypedef struct fo_array:
        char *data
        const ptrdiff_t *strides
        uint8_t format, itemsize
        bint swapped

    ctypedef struct fo_view:
        const ptrdiff_t *shape
        ptrdiff_t size
        int ndim
        fo_array arrays[FO_ROLES]

    int fo_rule_count()
    const char *fo_rule_name(int rule)
    const char *fo_rule_options(int rule)

    ctypedef struct fo_settings:
        int rule
        double options[FO_MAX_OPTIONS]
        double lr, weight_decay, clip_value, ema
        bint decoupled, maximize

    ctypedef struct fo_executor:
        int size

    fo_executor fo_pool_executor()
    fo_executor fo_openmp_executor(uintptr_t gomp_parallel, uintptr_t omp_get_thread_num, int size)
    int fastoptim_get_num_threads()
    void fastoptim_set_num_threads(int threads)

    ctypedef struct fo_tensor:
        fo_view view
        const fo_settings *settings
        int64_t count
        double running
        uint64_t key
        const int64_t *row_ids
        ptrdiff_t row_count
        int64_t *averaged_until

    ctypedef enum fo_nonfinite:
        FO_RAISE, FO_SKIP, FO_PROPAGATE

    ctypedef struct fo_step_options:
        double grad_scale, clip_norm
        fo_nonfinite nonfinite
        uint64_t seed
        fo_executor executor

    ctypedef enum fo_outcome:
        FO_DONE, FO_DONE_EXCEPT_NONFINITE, FO_NONFINITE, FO_BAD_ROW, FO_NO_MEMORY

    ctypedef struct fo_result:
        fo_outcome outcome
        ptrdiff_t culprit
        int64_t bad_row
        bint has_norm
        double norm

    fo_result fo_step(fo_tensor *tensors, ptrdiff_t count, const fo_step_options *options)
    void fo_ewma(double *series, ptrdiff_t outer, ptrdiff_t length, ptrdiff_t inner, double beta,
                 bint bias_correction, double *weights)

    int fo_isa_count()
    const char *fo_isa_name(int isa)
    int fo_get_isa()
    void fo_set_isa(int isa)
