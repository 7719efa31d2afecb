/* Muon: the momentum of a matrix, made nearly orthogonal by a Newton-Schulz iteration. */
#include "whole_rules/newton_schulz.h"
#include "whole_rules/whole_rule.h"

FO_WHOLE_RULE_OPTIONS(muon, momentum, nesterov, ns_coefficient1, ns_coefficient2, ns_coefficient3,
                      eps, ns_steps, adjust_lr_fn)

enum { ADJUST_ORIGINAL, ADJUST_MATCH_RMS_ADAMW };

/* The iteration needs a wide matrix, so a tall one's direction is kept transposed. */
static fo_wide_matrix direction_of(const fo_tensor *tensor)
{
    const ptrdiff_t *shape = tensor->view.shape;
    const bool tall = shape[0] > shape[1];
    return (fo_wide_matrix){.rows = shape[tall],
                            .columns = shape[!tall],
                            .format = fo_arithmetic_format(tensor->view.arrays[FO_WEIGHT].format)};
}

static size_t workspace_bytes(const fo_tensor *tensor)
{
    return fo_newton_schulz_bytes(direction_of(tensor));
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

static double adjustment(muon_options o, double rows, double columns)
{
    return o.adjust_lr_fn == ADJUST_ORIGINAL ? sqrt(fmax(1, rows / columns))
                                             : 0.2 * sqrt(fmax(rows, columns));
}

static void apply(fo_step *step, fo_item *item, fo_scale scale)
{
    const fo_tensor *tensor = item->tensor;
    const muon_options o = muon_options_of(tensor);
    const ptrdiff_t *shape = tensor->view.shape;
    fo_wide_matrix x = direction_of(tensor);
    x.data = fo_bytes_of(step->workspace);
    const ptrdiff_t transposed[] = {fo_format_size(x.format), fo_format_size(x.format) * shape[0]};
    const fo_array direction = {x.data, shape[0] > shape[1] ? transposed : NULL,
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
    /* A smaller norm would have an infinite inverse, or would have lost its squares to underflow.
     */
    const double least = fmax(o.eps, x.format == FO_FLOAT64 ? 0x1p-450 : 0x1p-126);
    const double norm = sqrt(item->sums[0]);
    fo_newton_schulz(x, norm < least ? least : norm, coefficients, (int)o.ns_steps, &step->threads);

    fo_plan_descent(step, &plan, tensor, tensor->settings->lr * adjustment(o, shape[0], shape[1]),
                    true);
    p.view = fo_select_operands(&tensor->view, 1 << FO_WEIGHT | 1 << FO_AVERAGE);
    p.view.arrays[FO_GRADIENT] = direction;
    fo_run_last_pass(step, item, update_part, &p);
}

static const char *why_unfit(const fo_tensor *tensor)
{
    return tensor->view.ndim != 2 ? "is not a matrix, which Muon needs" : NULL;
}

static double extra_work(const fo_tensor *tensor)
{
    return (double)tensor->view.size * direction_of(tensor).rows / 2;
}

const fo_whole_rule fo_muon = {"muon",    muon_option_names, apply, workspace_bytes, extra_work,
                               why_unfit, .in_c_order = true};
