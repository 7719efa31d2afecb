/* The plans and passes that whole rules share. */
#include "whole_rules/whole_rule.h"

fo_settings fo_settings_for(const fo_tensor *tensor, int rule, const void *options, size_t size)
{
    fo_settings settings = *tensor->settings;
    settings.rule = rule;
    memcpy(settings.options, options, size);
    return settings;
}

void fo_set_move_rate(fo_settings *settings, double rate)
{
    /* The loop decays the weights by lr * weight_decay, which must keep its value. A rate of 0
     * would lose it, so a negligible rate is used instead. */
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
    fo_measure_kernel *kernel;
} measurement;

static void measure_run(void *context, const fo_run *run)
{
    const measurement *m = context;
    FO_FOR_EACH_SLICE (slice, run, FO_CHUNK)
        m->kernel(m->plan, &slice, m->part->sums, fo_chunks_of(m->part)->spare);
}

static void measure_part(void *context, const fo_part *part)
{
    measurement m = *(const measurement *)context;
    m.part = part;
    fo_read_part(part, ~(1u << FO_AVERAGE), measure_run, &m);
}

void fo_measure_move(fo_step *step, fo_item *item, const fo_plan *plan, fo_measure_kernel *kernel)
{
    measurement m = {.plan = plan, .kernel = kernel};
    fo_run_pass(step, (fo_pass){measure_part, &m, item, FO_WHOLE_RULE_TASK, .backwards = true,
                                .sums = true});
}

static void add_weights_of_run(void *sums, const fo_run *run)
{
    fo_add_squares(sums, run->data[FO_WEIGHT], run->formats[FO_WEIGHT], run->length, true);
}

static void add_weights_of_part(void *context, const fo_part *part)
{
    (void)context;
    const fo_view weights = fo_select_operands(&part->item->tensor->view, 1 << FO_WEIGHT);
    fo_walk(&(fo_walker){add_weights_of_run, part->sums, .scratch = part->scratch}, &weights,
            part->begin, part->end);
}

double fo_norm_of_weights(fo_step *step, fo_item *item, double sum_squares)
{
    if (fo_rescaling(sum_squares, fo_arithmetic_of(item->tensor)) == 1)
        return sqrt(sum_squares);
    fo_run_pass(step, (fo_pass){add_weights_of_part, NULL, item, FO_WHOLE_RULE_TASK, .sums = true});
    return fo_root_of_squares(item->sums);
}

void fo_run_last_pass(fo_step *step, fo_item *item, fo_part_handler *handler, void *context)
{
    /* A few long tasks would load the threads unevenly. A report's sums need a fixed length. */
    const bool reports = step->options->reports;
    const bool has_few = item->source.size < 16 * FO_WHOLE_RULE_TASK && step->threads.count > 1;
    const ptrdiff_t task_size = FO_WHOLE_RULE_TASK / (has_few && !reports ? 4 : 1);
    fo_run_pass(step, (fo_pass){handler, context, item, task_size, .sums = reports});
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
