/* The plans and passes that methods share. */
#include "methods/method.h"

fo_settings fo_settings_for(const fo_tensor *tensor, int rule, const void *options, size_t size)
{
    fo_settings settings = *tensor->settings;
    settings.rule = rule;
    memcpy(settings.options, options, size);
    return settings;
}

void fo_set_move_rate(fo_settings *settings, double rate)
{
    /* The loop multiplies the decay by the rate, so a rate of 0 must not take the decay away. */
    const double decay = settings->lr * settings->weight_decay;
    settings->lr = rate == 0 && decay ? 0x1p-200 : rate;
    settings->weight_decay = decay ? decay / settings->lr : 0;
    settings->decoupled = true;
}

void fo_plan_with(const fo_step *step, fo_plan *plan, const fo_tensor *tensor,
                  const fo_settings *settings, fo_scale scale)
{
    fo_plan_request request = fo_request_plan(tensor, scale);
    request.settings = settings;
    request.lr = settings->lr;
    fo_make_plan(step, plan, &request);
}

void fo_plan_descent(const fo_step *step, fo_plan *plan, const fo_tensor *tensor, double rate,
                     bool decays)
{
    fo_settings settings = FO_SETTINGS_FOR(tensor, sgd, 0);
    settings.weight_decay *= decays;
    settings.clip_value = INFINITY;
    settings.maximize = false;
    fo_set_move_rate(&settings, rate);
    fo_plan_with(step, plan, tensor, &settings, (fo_scale){1, 1});
}

typedef struct {
    const fo_part *part;
    const fo_plan *plan;
    int rule;
} measurement;

static void measure_run(void *context, const fo_run *run)
{
    const measurement *m = context;
    const fo_reduce_kernels *kernels = fo_kernels_for(m->part->step, m->part->item->tensor)->reduce;
    FO_FOR_EACH_SLICE (slice, run, FO_CHUNK) {
        kernels->measure_move(m->plan, m->rule, &slice, m->part->sums,
                              fo_chunks_of(m->part)->spare);
    }
}

static void measure_part(void *context, const fo_part *part)
{
    measurement m = *(const measurement *)context;
    m.part = part;
    fo_read_part(part, ~(1u << FO_AVERAGE), measure_run, &m);
}

void fo_measure_move(fo_step *step, fo_item *item, const fo_plan *plan, int rule)
{
    measurement m = {.plan = plan, .rule = rule};
    fo_run_pass(step,
                (fo_pass){measure_part, &m, item, FO_METHOD_TASK, .backwards = true, .sums = true});
}

bool fo_is_in_range(const fo_tensor *tensor, double sum_squares)
{
    const bool wide = tensor->view.arrays[FO_WEIGHT].format == FO_FLOAT64;
    return sum_squares >= (wide ? 0x1p-900 : 0x1p-70) && sum_squares < INFINITY;
}

typedef struct {
    const fo_part *part;
    double factor;
} rescaled_sum;

static void add_finite_squares(void *context, const fo_run *run)
{
    const rescaled_sum *r = context;
    const fo_precision_kernels *kernels = fo_kernels_for(r->part->step, r->part->item->tensor);
    const bool wide = run->formats[FO_WEIGHT] == FO_FLOAT64;
    double ordinary = 0, large = 0;
    char *const buffer = fo_chunks_of(r->part)->values.bytes;
    FO_FOR_EACH_SLICE (slice, run, FO_CHUNK) {
        const void *const p = kernels->load_real(&slice, FO_WEIGHT, buffer);
        if (p != buffer) /* It may be unaligned. */
            memcpy(buffer, p, slice.length * (wide ? sizeof(double) : sizeof(float)));
        for (ptrdiff_t i = 0; i < slice.length; i++) {
            const double x = wide ? ((double *)buffer)[i] : ((float *)buffer)[i];
            if (fabs(x) < 0x1p400)
                ordinary += (x * r->factor) * (x * r->factor);
            else if (!isinf(x))
                large += (x * 0x1p-600) * (x * 0x1p-600);
        }
    }
    r->part->sums[0] += ordinary;
    r->part->sums[1] += large;
}

static void add_finite_weights(void *factor, const fo_part *part)
{
    rescaled_sum r = {part, *(const double *)factor};
    const fo_view weights = fo_select_operands(&part->item->tensor->view, 1 << FO_WEIGHT);
    fo_walk(&(fo_walker){add_finite_squares, &r, .scratch = part->scratch}, &weights, part->begin,
            part->end);
}

double fo_norm_of_weights(fo_step *step, fo_item *item, double sum_squares)
{
    if (fo_is_in_range(item->tensor, sum_squares))
        return sqrt(sum_squares);
    const bool wide = item->tensor->view.arrays[FO_WEIGHT].format == FO_FLOAT64;
    double factor = wide && sum_squares < 1 ? 0x1p600 : 1;
    fo_run_pass(step, (fo_pass){add_finite_weights, &factor, item, FO_METHOD_TASK, .sums = true});
    const double ordinary = item->sums[0], large = item->sums[1];
    return large ? sqrt(large + ordinary * 0x1p-600 * 0x1p-600) * 0x1p600 : sqrt(ordinary) / factor;
}

void fo_run_last_pass(fo_step *step, fo_item *item, fo_part_handler *handler, void *context)
{
    fo_run_pass(step,
                (fo_pass){handler, context, item, FO_METHOD_TASK, .sums = step->options->reports});
}

static void update_part(void *context, const fo_part *part)
{
    (void)context;
    fo_update_part(part);
}

void fo_update_with(fo_step *step, fo_item *item, const fo_plan *plan)
{
    item->plan = plan;
    fo_run_last_pass(step, item, update_part, NULL);
    item->plan = NULL;
}
