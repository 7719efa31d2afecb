/* The rules' names and hyperparameters, by which the binding finds them. */
#define FO_BITS 64
#include "fastoptim.h"
#include "list.h"

#define DESCRIBE(name) {#name, name##_option_names},
static const struct {
    const char *name, *(*options)(void);
} rules[] = {FO_RULES(DESCRIBE)};

int fo_rule_count(void) { return RULE_COUNT; }
const char *fo_rule_name(int rule) { return rules[rule].name; }
const char *fo_rule_options(int rule) { return rules[rule].options(); }
