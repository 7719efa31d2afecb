#include "rules/descriptions.h"

#define DESCRIBE(name) {#name, name##_option_names, &name##_traits},
const fo_rule_description fo_rule_descriptions[] = {FO_RULES(DESCRIBE)};
