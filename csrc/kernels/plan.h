/* What a plan holds, as the kernels of one instruction set and precision see it. */
#ifndef FO_PLAN_H
#define FO_PLAN_H

#include "kernels/dither.h"
#include "kernels/kernels.h"
#include "rules/list.h"

/* The stages around the rule, in the order in which they apply. */
typedef struct {
    fo_scale wide_scale;
    real scale, second_scale, clip, coupled_decay, low, high;
    fraction decoupled_decay, average_gain;
    bool changes_gradient, has_coupled_decay, has_decoupled_decay, has_bounds;
} stages;

typedef void rule_loop(const fo_plan *plan, const fo_run *run, ptrdiff_t length);

#define COEFFICIENTS_MEMBER(name) name##_coefficients name;
typedef struct __attribute__((may_alias)) {
    stages stages;
    rule_loop *loop;
    union {
        FO_RULES(COEFFICIENTS_MEMBER)
    };
} plan_body;
_Static_assert(sizeof(plan_body) <= sizeof((fo_plan){0}.coefficients), "fo_plan is too small");

static inline const plan_body *body_of(const fo_plan *plan)
{
    return (const plan_body *)plan->coefficients;
}

/* `rule` is a constant wherever this is inlined, so one case remains. */
FO_INLINE vec apply_rule(int rule, const void *coefficients, element *e)
{
#define APPLY(name)                                                                                \
    case RULE_##name:                                                                              \
        return name##_update(coefficients, e);
    switch (rule) {
        FO_RULES(APPLY)
    }
    __builtin_unreachable();
}

/* The stages between the scale and the rule. An infinite weight, used as a mask, gets no decay. */
FO_INLINE vec change_gradient(const stages *s, vec g, vec p)
{
    g = vec_min(vec_splat(s->clip), vec_max(vec_splat(-s->clip), g));
    if (!s->has_coupled_decay)
        return g;
    return g + s->coupled_decay * (vec)((vec_mask)p & (vec_mask)(vec_abs(p) != INFINITY));
}

#endif
