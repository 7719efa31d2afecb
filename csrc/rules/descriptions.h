/* What each elementwise rule says of itself, for code that does not depend on the precision. */
#ifndef FO_DESCRIPTIONS_H
#define FO_DESCRIPTIONS_H

#define FO_BITS 64 /* Only the rules' numbers, options and traits are used. */
#include "rules/list.h"

typedef struct {
    const char *name, *options;
    const rule_traits *traits;
} fo_rule_description;

/* By the rule's number, which must be below RULE_COUNT. */
extern const fo_rule_description fo_rule_descriptions[RULE_COUNT];

#endif
