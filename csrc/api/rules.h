/* Every rule by number: the elementwise rules, and then the whole rules. */
#ifndef FO_API_RULES_H
#define FO_API_RULES_H

#include "step/step.h"

/* By the rule's number. The entry of an elementwise rule is NULL. */
extern const fo_whole_rule *const fo_whole_rules[];

#endif
