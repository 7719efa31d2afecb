/* Adagrad with one sum for each index of axis 0, of the mean of that row's squared gradients. */
#include "whole_rules/rowwise_adagrad_kernels.h"
#include "whole_rules/whole_rule.h"

FO_WHOLE_RULE_OPTIONS(rowwise_adagrad, eps, lr_decay, eps_mode)

typedef struct {
    const fo_part *part;
    const fo_chunk_kernels *common;
    const fo_rowwise_adagrad_kernels *kernels;
    const fo_plan *stages, *descent;
    char *sums;
    ptrdiff_t height, width;
    double inside, outside; /* eps, inside or outside the root; the other is 0 */
    bool adds, updates;     /* what a visit does */
} by_rows;

static void visit_rows(const by_rows *r, const fo_run *run)
{
    const ptrdiff_t most = r->width > FO_CHUNK ? FO_CHUNK : FO_CHUNK - FO_CHUNK % r->width;
    fo_chunks *const c = fo_chunks_of(r->part);
    FO_FOR_EACH_SLICE (slice, run, most) {
        const fo_matrix_span span = {slice.position, slice.length, r->height, r->width};
        const fo_scaled g = r->common->gradient(r->stages, &slice, &c->values, c->spare);
        const fo_plan *const descent = fo_unless_reporting(r->part, r->descent);
        if (r->adds && r->width > 1)
            r->common->add_squares(g, span, 1.0 / r->width, r->sums, NULL);
        if (!r->updates)
            continue;
        if (!(r->width > 1 ? r->kernels->divide_by_root(g, span, r->sums, r->inside, r->outside,
                                                        descent, &slice, &c->values)
                           : r->kernels->step_column(g, span, r->sums, r->inside, r->outside,
                                                     descent, &slice, &c->values)))
            fo_descend(r->part, r->descent, &slice, &c->values);
    }
}

static void copy_sum(char *to, const char *from, int size)
{
    if (size == sizeof(float))
        memcpy(to, from, sizeof(float));
    else
        memcpy(to, from, sizeof(double));
}

/* Rows that the source has packed together are treated as a small table. Their sums are copied out
 * to match, and copied back afterwards. */
static void visit_run(void *context, const fo_run *run)
{
    const by_rows *r = context;
    if (!run->row_ids) {
        visit_rows(r, run);
        return;
    }
    const int size = fo_format_size(run->formats[FO_WEIGHT]);
    const ptrdiff_t count = run->length / r->width;
    by_rows packed = *r;
    packed.sums = fo_chunks_of(r->part)->sums.bytes;
    for (ptrdiff_t k = 0; k < count; k++)
        copy_sum(packed.sums + k * size, r->sums + run->row_ids[k] * size, size);
    visit_rows(&packed, run);
    for (ptrdiff_t k = 0; k < count; k++)
        copy_sum(r->sums + run->row_ids[k] * size, packed.sums + k * size, size);
}

/* A row's sum must be complete before the row moves. One walk does both if every chunk holds whole
 * rows. Otherwise a first walk adds the squares, and a second updates. */
static void update_part(void *context, const fo_part *part)
{
    by_rows r = *(const by_rows *)context;
    const fo_tensor *tensor = part->item->tensor;
    r.part = part;
    r.adds = true;
    const bool cuts_rows =
        r.width > FO_CHUNK || !fo_is_flat(&tensor->view) || tensor->gradient.kind == FO_OUTER;
    if (cuts_rows && r.width > 1) {
        const fo_view read = fo_select_operands(&tensor->view, 1 << FO_GRADIENT | 1 << FO_WEIGHT);
        fo_walk_part(part, (fo_walker){.visit = visit_run, .context = &r, .in_c_order = true},
                     &read);
        r.adds = false;
    }
    r.updates = true;
    fo_write_part(&r.part, &tensor->view, visit_run);
}

static void apply(fo_step *step, fo_item *item, fo_scale scale)
{
    const fo_tensor *tensor = item->tensor;
    const rowwise_adagrad_options o = rowwise_adagrad_options_of(tensor);
    const fo_settings settings = FO_SETTINGS_FOR(tensor, sgd, 0);
    fo_plan stages, descent;
    fo_plan_with(step, &stages, tensor, &settings, scale);
    fo_plan_descent(step, &descent, tensor, settings.lr / (1 + tensor->updates * o.lr_decay),
                    false);
    by_rows r = {.common = fo_chunk_kernels_in(fo_arithmetic_of(tensor)),
                 .kernels = fo_rowwise_adagrad_kernels_in(fo_arithmetic_of(tensor)),
                 .stages = &stages,
                 .descent = &descent,
                 .sums = tensor->reduced[0].data,
                 .height = tensor->view.shape[0],
                 .width = tensor->view.size / tensor->view.shape[0]};
    *(o.eps_mode == EPS_INSIDE ? &r.inside : &r.outside) = o.eps;
    fo_run_last_pass(step, item, update_part, &r);
}

static const char *why_unfit(const fo_tensor *tensor)
{
    return tensor->view.ndim < 2 || !tensor->reduced[0].data ? "has no rows, or no sum for each"
                                                             : NULL;
}

const fo_whole_rule fo_rowwise_adagrad = {
    "rowwise_adagrad",      rowwise_adagrad_option_names, apply,
    .why_unfit = why_unfit, .in_c_order = true,           .takes_rows = true};
