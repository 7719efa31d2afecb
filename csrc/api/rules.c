#include "api/rules.h"
#include "rules/descriptions.h"

extern const fo_whole_rule fo_adafactor, fo_lamb, fo_muon, fo_rowwise_adagrad, fo_sum;
const fo_whole_rule *const fo_whole_rules[] = {
    [RULE_COUNT] = &fo_adafactor, &fo_lamb, &fo_muon, &fo_rowwise_adagrad, &fo_sum};

int fo_rule_count(void) { return sizeof fo_whole_rules / sizeof *fo_whole_rules; }

const char *fo_rule_name(int rule)
{
    return fo_whole_rules[rule] ? fo_whole_rules[rule]->name : fo_rule_descriptions[rule].name;
}

const char *fo_rule_options(int rule)
{
    return fo_whole_rules[rule] ? fo_whole_rules[rule]->options
                                : fo_rule_descriptions[rule].options;
}

bool fo_rule_needs_whole_tensors(int rule)
{
    return fo_whole_rules[rule] && !fo_whole_rules[rule]->takes_shards;
}

bool fo_rule_averages(int rule)
{
    return !fo_whole_rules[rule] && fo_rule_descriptions[rule].traits->averages;
}

bool fo_steps_every_row(const fo_tensor *tensor)
{
    return fo_covers_all_rows(tensor, fo_whole_rules[tensor->settings->rule]);
}

const char *fo_why_unfit(const fo_tensor *tensor)
{
    const fo_whole_rule *whole = fo_whole_rules[tensor->settings->rule];
    return whole && whole->why_unfit ? whole->why_unfit(tensor) : NULL;
}
