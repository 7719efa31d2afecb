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

/* For bfloat16 weights, moves a bound inwards to the nearest bfloat16, so that stochastic rounding
 * cannot carry a weight past it. */
static inline real representable_bound(double bound, bool is_low, fo_format weight)
{
    if (weight != FO_BFLOAT16)
        return bound;
    float rounded = (float)bound;
    uint32_t bits;
    memcpy(&bits, &rounded, sizeof bits);
    bits = (bits + (is_low == (bound > 0) ? 0xffff : 0)) & 0xffff0000;
    memcpy(&rounded, &bits, sizeof bits);
    return rounded;
}

static inline stages plan_stages(const fo_plan_request *request, double weight_decay)
{
    const fo_settings *s = request->settings;
    const fo_scale scale = {s->maximize ? -request->scale.first : request->scale.first,
                            request->scale.second};
    const bool coupled = weight_decay != 0 && !s->decoupled;
    const double decoupled = s->decoupled ? request->lr * weight_decay : 0;
    /* With this gain the stored average is the bias-corrected one. */
    const double gain = s->ema ? (1 - s->ema) / one_minus_power(s->ema, request->average_t) : 1;
    return (stages){.wide_scale = scale,
                    .scale = scale.first,
                    .second_scale = scale.second,
                    .clip = s->clip_value,
                    .coupled_decay = weight_decay,
                    .low = representable_bound(s->low, true, request->weight_format),
                    .high = representable_bound(s->high, false, request->weight_format),
                    .has_bounds = s->low > -INFINITY || s->high < INFINITY,
                    .decoupled_decay = decay_rate(decoupled, request->t),
                    .average_gain = average_gain(gain, request->average_t),
                    .changes_gradient = coupled || scale.second != 1 || s->clip_value < INFINITY,
                    .has_coupled_decay = coupled,
                    .has_decoupled_decay = decoupled != 0};
}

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
