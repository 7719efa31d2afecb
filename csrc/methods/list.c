/* Every rule by number: the elementwise ones, and then the methods. */
#include "methods/method.h"

extern const fo_method fo_adafactor, fo_lamb, fo_muon, fo_rowwise_adagrad, fo_sum;
static const fo_method *const methods[] = {&fo_adafactor, &fo_lamb, &fo_muon, &fo_rowwise_adagrad,
                                           &fo_sum};

#define DESCRIBE(name) {#name, name##_option_names},
static const struct {
    const char *name, *(*options)(void);
} elementwise[] = {FO_RULES(DESCRIBE)};

const fo_method *fo_method_of(int rule)
{
    return rule < RULE_COUNT ? NULL : methods[rule - RULE_COUNT];
}

int fo_rule_count(void) { return RULE_COUNT + sizeof methods / sizeof *methods; }

const char *fo_rule_name(int rule)
{
    return rule < RULE_COUNT ? elementwise[rule].name : fo_method_of(rule)->name;
}

const char *fo_rule_options(int rule)
{
    return rule < RULE_COUNT ? elementwise[rule].options() : fo_method_of(rule)->options;
}

fo_own_average fo_own_average_of(const fo_settings *settings)
{
#define OWN_AVERAGE(name)                                                                          \
    if (settings->rule == RULE_##name) {                                                           \
        name##_options options;                                                                    \
        memcpy(&options, settings->options, sizeof options);                                       \
        return (fo_own_average){name##_average_slot, name##_average_share(options)};               \
    }
    FO_AVERAGING_RULES(OWN_AVERAGE)
    return (fo_own_average){.slot = -1};
}

bool fo_rule_averages(const fo_settings *settings) { return fo_own_average_of(settings).slot >= 0; }

const char *fo_why_unfit(const fo_tensor *tensor)
{
    const fo_method *method = fo_method_of(tensor->settings->rule);
    if (tensor->gradient.kind == FO_ROWS &&
        (method ? !method->takes_rows : fo_rule_averages(tensor->settings)))
        return "has a gradient for some rows only, but its rule moves every row (pass a dense "
               "gradient, or use a rule such as Adagrad or Adam for it)";
    return method && method->why_unfit ? method->why_unfit(tensor) : NULL;
}
