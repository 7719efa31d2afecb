/* Adafactor, as in torch. A matrix takes three passes: the sums of its squared gradients by row and
 * by column, the norms of its weights and its move, and the update. */
#include <float.h>

#include "integers.h"
#include "whole_rules/adafactor_kernels.h"
#include "whole_rules/whole_rule.h"

FO_WHOLE_RULE_OPTIONS(adafactor, beta2_decay, eps1, eps2, d, scale_parameter)

enum { ROW_VARIANCE = 1, COLUMN_VARIANCE };

/* When a tensor is a single matrix, each task keeps its own copy of the column sums. A task takes
 * at least this many rows, so that the copies stay small beside the matrix. */
enum { ROWS_PER_TASK = 64 };

typedef struct {
    const fo_part *part;
    const fo_chunk_kernels *common;
    const fo_adafactor_kernels *kernels;
    const fo_plan *stages, *descent;
    fo_format format;
    ptrdiff_t matrices, rows, columns;
    ptrdiff_t task_size, column_copies;
    fo_variances variances;
    fo_factors factors; /* Its arrays first hold the sums of squares. */
} factored;

static factored measure_shape(const fo_tensor *tensor)
{
    const fo_view *view = &tensor->view;
    factored f = {.format = fo_arithmetic_of(tensor),
                  .rows = view->shape[view->ndim - 2],
                  .columns = view->shape[view->ndim - 1],
                  .task_size = FO_WHOLE_RULE_TASK,
                  .column_copies = 1};
    f.matrices = view->size / (f.rows * f.columns);
    if (view->ndim == 2) {
        f.task_size += ROWS_PER_TASK * f.columns - FO_WHOLE_RULE_TASK % f.columns;
        f.column_copies = (view->size + f.task_size - 1) / f.task_size;
    }
    return f;
}

static size_t workspace_bytes(const fo_tensor *tensor)
{
    if (tensor->view.ndim < 2)
        return 0;
    const factored f = measure_shape(tensor);
    return f.matrices * (f.rows + f.column_copies * f.columns) * fo_format_size(f.format) + 64;
}

/* The kernels run along rows. A single column lies in memory as a single row does, so they are
 * given its transpose. */
static fo_matrix_span span_of(const factored *f, const fo_run *run)
{
    return f->columns == 1 ? (fo_matrix_span){run->position, run->length, 1, f->rows}
                           : (fo_matrix_span){run->position, run->length, f->rows, f->columns};
}

static fo_factors as_in_span(const factored *f, fo_factors x)
{
    return f->columns == 1 ? (fo_factors){x.by_column, x.by_row, x.most} : x;
}

static void sum_run(void *context, const fo_run *run)
{
    const factored *f = context;
    const ptrdiff_t copy = f->column_copies > 1 ? f->part->task : 0;
    fo_factors sums = f->factors;
    sums.by_column += copy * f->columns * fo_format_size(f->format);
    sums = as_in_span(f, sums);
    fo_chunks *const c = fo_chunks_of(f->part);
    FO_FOR_EACH_SLICE (slice, run, FO_CHUNK)
        f->common->add_squares(f->common->gradient(f->stages, &slice, &c->values, c->spare),
                               span_of(f, &slice), 1, sums.by_row, sums.by_column);
}

static void measure_run(void *context, const fo_run *run)
{
    const factored *f = context;
    const fo_factors factors = as_in_span(f, f->factors);
    fo_chunks *const c = fo_chunks_of(f->part);
    FO_FOR_EACH_SLICE (slice, run, FO_CHUNK)
        f->kernels->measure_factored(f->common->gradient(f->stages, &slice, &c->values, c->spare),
                                     span_of(f, &slice), &factors, &slice, f->part->sums, c->spare);
}

static void update_run(void *context, const fo_run *run)
{
    const factored *f = context;
    const fo_factors factors = as_in_span(f, f->factors);
    fo_chunks *const c = fo_chunks_of(f->part);
    FO_FOR_EACH_SLICE (slice, run, FO_CHUNK) {
        const fo_scaled g = f->common->gradient(f->stages, &slice, &c->values, c->spare);
        if (!f->kernels->move_factored(g, span_of(f, &slice), &factors,
                                       fo_unless_reporting(f->part, f->descent), &slice,
                                       &c->values))
            fo_descend(f->part, f->descent, &slice, &c->values);
    }
}

static void read_in_c_order(const factored *shared, const fo_part *part, unsigned operands,
                            void (*visit)(void *context, const fo_run *run))
{
    factored f = *shared;
    f.part = part;
    const fo_view view = fo_select_operands(&part->item->tensor->view, operands | 1 << FO_GRADIENT);
    fo_walk_part(part, (fo_walker){.visit = visit, .context = &f, .in_c_order = true}, &view);
}

static void update_factors(const factored *f, const fo_part *part, ptrdiff_t begin, ptrdiff_t end)
{
    f->kernels->update_factors((fo_matrix_span){begin, end - begin, f->rows, f->columns},
                               &f->variances, &f->factors, fo_chunks_of(part)->spare);
}

/* With three axes or more, the rows of axis 0 that a part takes are whole matrices. */
static void sum_part(void *context, const fo_part *part)
{
    read_in_c_order(context, part, 0, sum_run);
    const fo_view *view = &part->item->tensor->view;
    const ptrdiff_t width = view->size / view->shape[0];
    if (view->ndim > 2)
        update_factors(context, part, round_up(part->begin, width), round_up(part->end, width));
}

static void measure_part(void *context, const fo_part *part)
{
    read_in_c_order(context, part, 1 << FO_WEIGHT, measure_run);
}

static void update_part(void *context, const fo_part *part)
{
    factored f = *(const factored *)context;
    f.part = part;
    fo_write_part(&f.part, &part->item->tensor->view, update_run);
}

/* Several tasks share a single matrix, so its factors are found after all of them have ended. */
static void finish_lone_matrix(const factored *f, const fo_step *step, const fo_tensor *tensor)
{
    const ptrdiff_t bytes = f->columns * fo_format_size(f->format);
    char *const sums = f->factors.by_column;
    for (ptrdiff_t copy = 1; copy < f->column_copies; copy++)
        fo_product_kernels_for(step, tensor)->add(sums, sums + copy * bytes, f->format, f->columns);
    const fo_part own = {.scratch = fo_scratch_of(&step->threads, 0)};
    update_factors(f, &own, 0, tensor->view.size);
}

/* The rate, from the squares in item->sums. It is proportional to the weights' RMS, and is reduced
 * if the move's RMS is over d. */
static double rate_of(fo_step *step, fo_item *item, adafactor_options o)
{
    const fo_tensor *tensor = item->tensor;
    const double move = sqrt(item->sums[1] / tensor->view.size);
    if (!o.scale_parameter)
        return tensor->settings->lr / fmax(1, move / o.d);
    const double weights = fo_norm_of_weights(step, item, item->sums[0]) / sqrt(tensor->view.size);
    const double relative = fmin(tensor->settings->lr, 1 / sqrt(tensor->updates + 1));
    return fmax(o.eps2, weights) * relative / fmax(1, move / o.d);
}

static void apply_to_matrices(fo_step *step, fo_item *item, fo_scale scale, adafactor_options o,
                              double gain)
{
    const fo_tensor *tensor = item->tensor;
    fo_settings settings = FO_SETTINGS_FOR(tensor, sgd, 0);
    settings.weight_decay = 0;
    fo_plan stages, descent;
    fo_plan_with(step, &stages, tensor, &settings, scale);

    factored f = measure_shape(tensor);
    f.common = fo_chunk_kernels_in(f.format);
    f.kernels = fo_adafactor_kernels_in(f.format);
    f.stages = &stages;
    f.descent = &descent;
    f.variances =
        (fo_variances){tensor->reduced[ROW_VARIANCE].data, tensor->reduced[COLUMN_VARIANCE].data,
                       gain, fmax(o.scale_parameter ? o.eps1 : o.eps1 * o.eps1, DBL_MIN)};
    f.factors.most = 1 / fmax(o.eps1, f.format == FO_FLOAT64 ? sqrt(DBL_MIN) : sqrt(FLT_MIN));
    f.factors.by_row = memset(fo_bytes_of(step->workspace), 0, workspace_bytes(tensor));
    f.factors.by_column =
        f.factors.by_row + round_up(f.matrices * f.rows * fo_format_size(f.format), 64);

    fo_run_pass(step, (fo_pass){sum_part, &f, item, f.task_size, .backwards = false});
    if (tensor->view.ndim == 2)
        finish_lone_matrix(&f, step, tensor);
    fo_run_pass(step, (fo_pass){measure_part, &f, item, FO_WHOLE_RULE_TASK, .backwards = true,
                                .sums = true});
    fo_plan_descent(step, &descent, tensor, rate_of(step, item, o), true);
    fo_run_last_pass(step, item, update_part, &f);
}

static void apply_to_vector(fo_step *step, fo_item *item, fo_scale scale, adafactor_options o,
                            double gain)
{
    const fo_tensor *tensor = item->tensor;
    fo_settings settings = FO_SETTINGS_FOR(tensor, adafactor_vector, 1 - gain, o.eps1);
    fo_settings undecayed = settings;
    undecayed.lr = 1;
    undecayed.weight_decay = 0;
    fo_plan plan;
    fo_plan_with(step, &plan, tensor, &undecayed, scale);
    fo_measure_move(step, item, &plan,
                    fo_adafactor_kernels_in(fo_arithmetic_of(tensor))->measure_vector);
    fo_set_move_rate(&settings, rate_of(step, item, o));
    fo_plan_with(step, &plan, tensor, &settings, scale);
    fo_update_with(step, item, &plan);
}

static void apply(fo_step *step, fo_item *item, fo_scale scale)
{
    const fo_tensor *tensor = item->tensor;
    adafactor_options o = adafactor_options_of(tensor);
    if (o.eps1 < 0)
        o.eps1 = tensor->view.arrays[FO_WEIGHT].format == FO_FLOAT64 ? DBL_EPSILON : FLT_EPSILON;
    const double gain = power(tensor->updates + 1, o.beta2_decay);
    (tensor->view.ndim < 2 ? apply_to_vector : apply_to_matrices)(step, item, scale, o, gain);
}

static const char *why_unfit(const fo_tensor *tensor)
{
    const bool factors =
        tensor->reduced[ROW_VARIANCE].data && tensor->reduced[COLUMN_VARIANCE].data;
    const bool has_state = tensor->view.ndim < 2 ? !!tensor->view.arrays[FO_STATE].data : factors;
    return has_state ? NULL : "has state that does not suit its number of axes";
}

const fo_whole_rule fo_adafactor = {"adafactor",     adafactor_option_names, apply,
                                    workspace_bytes, .why_unfit = why_unfit, .in_c_order = true};
