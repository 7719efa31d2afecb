/* Muon: the momentum of a matrix, made nearly orthogonal by a Newton-Schulz iteration. */
#include "integers.h"
#include "whole_rules/newton_schulz.h"
#include "whole_rules/whole_rule.h"

/* `output_axes` and `input_axes` are sets of bits, in which axis k is bit AXIS_0_BIT + k. A
 * negative axis counts from the last. Two empty sets stand for a plain matrix. */
FO_WHOLE_RULE_OPTIONS(muon, momentum, nesterov, ns_coefficient1, ns_coefficient2, ns_coefficient3,
                      eps, ns_steps, adjust_lr_fn, output_axes, input_axes)

enum { AXIS_0_BIT = 24 };
enum { ADJUST_ORIGINAL, ADJUST_MATCH_RMS_ADAMW, ADJUST_SPECTRAL_UNCLAMPED };
enum { OUTPUTS, INPUTS, STACK };

/* A tensor seen as a stack of matrices. */
typedef struct {
    uint8_t roles[FO_MAX_DIMS]; /* OUTPUTS, INPUTS or STACK, for each axis */
    ptrdiff_t sizes[3];         /* the product of the lengths of the axes with each role */
    bool fits;                  /* whether the options name distinct axes that the tensor has */
} stack;

static stack stack_of(const fo_tensor *tensor)
{
    const muon_options o = muon_options_of(tensor);
    const int ndim = tensor->view.ndim;
    uint64_t sets[] = {(uint64_t)o.output_axes, (uint64_t)o.input_axes};
    stack s = {.sizes = {1, 1, 1}, .fits = sets[OUTPUTS] || ndim == 2};
    if (!sets[OUTPUTS]) {
        sets[OUTPUTS] = 1 << AXIS_0_BIT;
        sets[INPUTS] = 2 << AXIS_0_BIT;
    }
    memset(s.roles, STACK, sizeof s.roles);
    for (int role = OUTPUTS; role <= INPUTS; role++)
        for (uint64_t set = sets[role]; set; set &= set - 1) {
            const int given = __builtin_ctzll(set) - AXIS_0_BIT;
            const int axis = given < 0 ? ndim + given : given;
            s.fits = s.fits && 0 <= axis && axis < ndim && s.roles[axis] == STACK;
            if (s.fits)
                s.roles[axis] = role;
        }
    for (int axis = 0; axis < ndim; axis++)
        s.sizes[s.roles[axis]] *= tensor->view.shape[axis];
    return s;
}

/* The iteration needs wide matrices, so a matrix's longer side is stored as its columns. */
static int role_of_columns(const stack *s)
{
    return s->sizes[OUTPUTS] > s->sizes[INPUTS] ? OUTPUTS : INPUTS;
}

static fo_wide_matrix matrix_of(const fo_tensor *tensor, const stack *s)
{
    return (fo_wide_matrix){.rows = s->sizes[!role_of_columns(s)],
                            .columns = s->sizes[role_of_columns(s)],
                            .format = fo_arithmetic_of(tensor)};
}

/* Fills in the strides with which the tensor's axes address contiguous wide matrices. Returns them,
 * or NULL if that is C order. */
static const ptrdiff_t *direction_strides(const fo_view *view, const stack *s, fo_format format,
                                          ptrdiff_t *strides)
{
    const int columns = role_of_columns(s);
    ptrdiff_t next[3], contiguous = fo_format_size(format);
    next[columns] = contiguous;
    next[!columns] = next[columns] * s->sizes[columns];
    next[STACK] = next[!columns] * s->sizes[!columns];
    bool is_c_order = true;
    for (int axis = view->ndim - 1; axis >= 0; axis--) {
        strides[axis] = next[s->roles[axis]];
        is_c_order &= strides[axis] == contiguous;
        next[s->roles[axis]] *= view->shape[axis];
        contiguous *= view->shape[axis];
    }
    return is_c_order ? NULL : strides;
}

/* The workspace holds the iteration's own memory, and then the directions of all matrices. */
static size_t workspace_bytes(const fo_tensor *tensor)
{
    const stack s = stack_of(tensor);
    const fo_wide_matrix x = matrix_of(tensor, &s);
    return fo_newton_schulz_bytes(x) + tensor->view.size * fo_format_size(x.format);
}

typedef struct {
    const fo_part *part;
    const fo_plan *plan;
    fo_view view;
} pass;

/* Advances the momentum, and stores its move as the direction. To that end the momentum rule runs
 * at a rate of -1, with the zeroed direction in place of the weights. */
static void advance_run(void *context, const fo_run *run)
{
    const pass *p = context;
    FO_FOR_EACH_SLICE (slice, run, FO_CHUNK) {
        char *const direction = slice.data[FO_WEIGHT];
        memset(direction, 0, slice.length * fo_format_size(slice.formats[FO_WEIGHT]));
        p->plan->update(p->plan, &slice);
        *p->part->sums += p->part->step->kernels->sum_squares(direction, slice.formats[FO_WEIGHT],
                                                              slice.length, 1);
    }
}

static void advance_part(void *context, const fo_part *part)
{
    pass p = *(const pass *)context;
    p.part = part;
    fo_write_part(&p.part, &p.view, advance_run);
}

static void update_run(void *context, const fo_run *run)
{
    const pass *p = context;
    fo_update_run(p->part, p->plan, run);
}

static void update_part(void *context, const fo_part *part)
{
    pass p = *(const pass *)context;
    p.part = part;
    const fo_walker walker = {update_run, &p, .written = ~(1u << FO_GRADIENT),
                              .scratch = part->scratch, .key = part->item->rounding_key};
    fo_walk(&walker, &p.view, part->begin, part->end);
}

static double adjustment(muon_options o, double outputs, double inputs)
{
    if (o.adjust_lr_fn == ADJUST_MATCH_RMS_ADAMW)
        return 0.2 * sqrt(fmax(outputs, inputs));
    return sqrt(fmax(o.adjust_lr_fn == ADJUST_SPECTRAL_UNCLAMPED ? 0 : 1, outputs / inputs));
}

static double sum_of_squares(const fo_step *step, fo_wide_matrix x)
{
    const ptrdiff_t size = x.rows * x.columns;
    double sum = 0;
    for (ptrdiff_t i = 0; i < size; i += FO_CHUNK)
        sum += step->kernels->sum_squares(x.data + i * fo_format_size(x.format), x.format,
                                          smaller(FO_CHUNK, size - i), 1);
    return sum;
}

static void apply(fo_step *step, fo_item *item, fo_scale scale)
{
    const fo_tensor *tensor = item->tensor;
    const muon_options o = muon_options_of(tensor);
    const stack s = stack_of(tensor);
    fo_wide_matrix x = matrix_of(tensor, &s);
    char *const spare = fo_bytes_of(step->workspace);
    x.data = spare + fo_newton_schulz_bytes(x);
    ptrdiff_t strides[FO_MAX_DIMS];
    const fo_array direction = {x.data, direction_strides(&tensor->view, &s, x.format, strides),
                                .format = x.format};

    fo_settings momentum = FO_SETTINGS_FOR(tensor, momentum, o.momentum, o.nesterov);
    momentum.lr = -1;
    momentum.weight_decay = 0;
    momentum.low = -INFINITY;
    momentum.high = INFINITY;
    fo_plan plan;
    fo_plan_with(step, &plan, tensor, &momentum, scale);
    pass p = {.plan = &plan, .view = fo_select_operands(&tensor->view, ~(1u << FO_AVERAGE))};
    p.view.arrays[FO_WEIGHT] = direction;
    fo_run_pass(step, (fo_pass){advance_part, &p, item, FO_WHOLE_RULE_TASK, .sums = true});

    const double coefficients[] = {o.ns_coefficient1, o.ns_coefficient2, o.ns_coefficient3};
    /* The least norm to divide by. A smaller one would have an infinite inverse, or would be wrong
     * because its squares have underflowed. */
    const double least = fmax(o.eps, x.format == FO_FLOAT64 ? 0x1p-450 : 0x1p-126);
    for (ptrdiff_t k = 0; k < s.sizes[STACK]; k++) {
        const double norm = sqrt(s.sizes[STACK] == 1 ? item->sums[0] : sum_of_squares(step, x));
        fo_newton_schulz(x, norm < least ? least : norm, coefficients, (int)o.ns_steps, spare,
                         &step->threads);
        x.data += x.rows * x.columns * fo_format_size(x.format);
    }

    const double rate = tensor->settings->lr * adjustment(o, s.sizes[OUTPUTS], s.sizes[INPUTS]);
    fo_plan_descent(step, &plan, tensor, rate, true);
    p.view = fo_select_operands(&tensor->view, 1 << FO_WEIGHT | 1 << FO_AVERAGE);
    p.view.arrays[FO_GRADIENT] = direction;
    fo_run_last_pass(step, item, update_part, &p);
}

static const char *why_unfit(const fo_tensor *tensor)
{
    if (stack_of(tensor).fits)
        return NULL;
    return muon_options_of(tensor).output_axes
               ? "does not have the axes that matrix_axes names, each once (give it a group of its "
                 "own)"
               : "is not a matrix, which Muon needs unless it is given matrix_axes";
}

static double extra_work(const fo_tensor *tensor)
{
    const stack s = stack_of(tensor);
    return (double)tensor->view.size * matrix_of(tensor, &s).rows / 2;
}

const fo_whole_rule fo_muon = {"muon",    muon_option_names, apply, workspace_bytes, extra_work,
                               why_unfit, .in_c_order = true};
