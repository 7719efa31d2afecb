/* Every elementwise rule. */
#ifndef FO_RULES_LIST_H
#define FO_RULES_LIST_H

#include "adadelta.h"
#include "adafactor_vector.h"
#include "adagrad.h"
#include "adam.h"
#include "adamax.h"
#include "ftrl.h"
#include "lion.h"
#include "momentum.h"
#include "nadam.h"
#include "radam.h"
#include "rmsprop.h"
#include "schedule_free_adamw.h"
#include "sgd.h"

/* clang-format off */
#define FO_RULES(X)                                                                                \
    X(sgd) X(momentum) X(adagrad) X(rmsprop) X(adam) X(adamax) X(nadam) X(radam) X(adadelta)       \
    X(lion) X(schedule_free_adamw) X(adafactor_vector) X(ftrl)
/* clang-format on */

#define FO_RULE_NUMBER(name) RULE_##name,
enum { FO_RULES(FO_RULE_NUMBER) RULE_COUNT };

#endif
