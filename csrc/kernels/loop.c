/* The element loop that all rules share, compiled once per instruction set and precision. */
#include "kernels/dither.h"
#include "kernels/kernels.h"
#include "kernels/storage.h"
#include "rules/list.h"

/* The stages around the rule, in the order in which they apply. */
typedef struct {
    fo_scale wide_scale;
    real scale, second_scale, clip, coupled_decay;
    fraction decoupled_decay, average_gain;
    bool changes_gradient, has_coupled_decay, has_decoupled_decay;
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

static const plan_body *body_of(const fo_plan *plan)
{
    return (const plan_body *)plan->coefficients;
}

/* What a copy of the loop is compiled for. Each constant in it removes branches. */
typedef struct {
    int rule, slots;
    bool plain; /* every slot is in use, and no stage but the scale and decoupled decay */
    fo_format gradient, weight, state;
} variant;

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

FO_INLINE vec load_scaled_gradient(variant v, const stages *s, const char *data, ptrdiff_t at)
{
    if (FO_BITS == 32 && v.gradient == FO_FLOAT64) {
        /* Scale first: that may be what brings the value into float32's range. */
        vec_f64 wide;
        memcpy(&wide, data + 8 * at, sizeof wide);
        wide *= s->wide_scale.first;
        return __builtin_convertvector(v.plain ? wide : wide * s->wide_scale.second, vec);
    }
    const vec g = vec_load(data, at, v.gradient) * s->scale;
    return !v.plain && s->changes_gradient ? g * s->second_scale : g;
}

/* Updates `length` elements, a multiple of LANES. All loads come before the stores, because a load
 * waits for an earlier store to the same offset in another page. */
FO_INLINE void loop(variant v, const void *coefficients, const fo_plan *plan, const fo_run *run,
                    ptrdiff_t length)
{
    const stages s = body_of(plan)->stages;
    char *const gradient = run->data[FO_GRADIENT], *const weight = run->data[FO_WEIGHT];
    char *const average = v.plain ? NULL : run->data[FO_AVERAGE];
    char *state[FO_MAX_ELEMENT_SLOTS];
    for (int k = 0; k < v.slots; k++)
        state[k] = run->data[FO_STATE + k];
    rng rng = rng_start(run->key, run->position, run->position_step);

    for (ptrdiff_t at = 0; at < length; at += LANES) {
        element e = {.g = load_scaled_gradient(v, &s, gradient, at),
                     .p = vec_load(weight, at, v.weight)};
#pragma GCC unroll 4
        for (int k = 0; k < v.slots; k++)
            e.state[k] = v.plain || state[k] ? vec_load(state[k], at, v.state) : vec_splat(0);
        const vec mean = average ? vec_load(average, at, REAL_FORMAT) : vec_splat(0);
        const vec_u32 hash = rng_next(&rng, e.p, e.g);

        if (!v.plain && s.changes_gradient) {
            e.g = vec_min(vec_splat(s.clip), vec_max(vec_splat(-s.clip), e.g));
            if (s.has_coupled_decay)
                e.g += s.coupled_decay * e.p;
        }
        /* Decay joins the move, so that the weight is rounded once and a small decay survives. */
        vec move = apply_rule(v.rule, coefficients, &e);
        if (s.has_decoupled_decay)
            move += decay_of_weight(e.p, s.decoupled_decay);

#pragma GCC unroll 4
        for (int k = 0; k < v.slots; k++)
            if (v.plain || state[k])
                vec_store(state[k], at, v.state, e.state[k], hash, FO_STATE + k);
        const vec p = vec_store(weight, at, v.weight, e.p - move, hash, FO_WEIGHT);
        if (average)
            store_real(average, at, move_towards(mean, p, s.average_gain));
    }
}

FO_INLINE bool is_plain(int usual_slots, const fo_plan *plan, const fo_run *run)
{
    bool plain = !body_of(plan)->stages.changes_gradient;
    for (int operand = FO_STATE; operand < FO_OPERANDS; operand++)
        plain &= (run->data[operand] != NULL) == (operand < FO_STATE + usual_slots);
    return plain;
}

/* Runs the most specific copy of the loop. */
FO_INLINE void choose_loop(int rule, int usual_slots, int slots, const void *c, const fo_plan *plan,
                           const fo_run *run, ptrdiff_t length)
{
    const fo_format narrow = FO_BFLOAT16, full = REAL_FORMAT, gradient = run->formats[FO_GRADIENT];
    const fo_format weight = FO_BITS == 32 && run->formats[FO_WEIGHT] == narrow ? narrow : full;
    const fo_format state = run->data[FO_STATE] && run->formats[FO_STATE] == narrow ? narrow : full;
    const bool plain = is_plain(usual_slots, plan, run);

#define TRY(is_plain, g, w, s)                                                                     \
    if ((plain || !is_plain) && gradient == g && weight == w && state == s)                        \
    return loop((variant){rule, is_plain ? usual_slots : slots, is_plain, g, w, s}, c, plan, run,  \
                length)

    TRY(true, full, full, full);
    TRY(false, full, full, full);
#if FO_BITS == 32
    TRY(true, FO_FLOAT64, full, full);
    TRY(true, full, full, narrow);
    TRY(true, narrow, narrow, full);
    TRY(true, narrow, narrow, narrow);
#endif
    loop((variant){rule, slots, false, gradient, weight, state}, c, plan, run, length);
}

/* The local copy lets the coefficients live in registers. */
#define DEFINE_LOOP(name)                                                                          \
    static void loop_##name(const fo_plan *plan, const fo_run *run, ptrdiff_t length)              \
    {                                                                                              \
        const name##_coefficients c = body_of(plan)->name;                                         \
        choose_loop(RULE_##name, name##_usual_slots, name##_slots, &c, plan, run, length);         \
    }
FO_RULES(DEFINE_LOOP)

/* The tail is padded and goes through the same loop as the body, so it has the same arithmetic. */
static void update(const fo_plan *plan, const fo_run *run)
{
    const ptrdiff_t rest = run->length & (LANES - 1), whole = run->length - rest;
    if (whole)
        body_of(plan)->loop(plan, run, whole);
    if (!rest)
        return;

    vec_tail tails[FO_OPERANDS];
    fo_run padded = *run;
    padded.position += (uint32_t)whole * run->position_step;
    for (int operand = 0; operand < FO_OPERANDS; operand++)
        if (run->data[operand]) {
            const int size = fo_format_size(run->formats[operand]);
            tail_read(&tails[operand], run->data[operand] + whole * size, rest * size);
            padded.data[operand] = tails[operand].bytes;
        }
    body_of(plan)->loop(plan, &padded, LANES);
    for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++)
        if (run->data[operand]) {
            const int size = fo_format_size(run->formats[operand]);
            tail_write(&tails[operand], run->data[operand] + whole * size, rest * size);
        }
}

static stages plan_stages(const fo_plan_request *request)
{
    const fo_settings *s = request->settings;
    const fo_scale scale = {s->maximize ? -request->scale.first : request->scale.first,
                            request->scale.second};
    const bool coupled = s->weight_decay != 0 && !s->decoupled;
    const double decoupled = s->decoupled ? request->lr * s->weight_decay : 0;
    /* With this gain the stored average is the bias-corrected one. */
    const double gain = s->ema ? (1 - s->ema) / one_minus_power(s->ema, request->average_t) : 1;
    return (stages){.wide_scale = scale,
                    .scale = scale.first,
                    .second_scale = scale.second,
                    .clip = s->clip_value,
                    .coupled_decay = s->weight_decay,
                    .decoupled_decay = decay_rate(decoupled, request->t),
                    .average_gain = average_gain(gain, request->average_t),
                    .changes_gradient = coupled || scale.second != 1 || s->clip_value < INFINITY,
                    .has_coupled_decay = coupled,
                    .has_decoupled_decay = decoupled != 0};
}

void FO_FOR_PRECISION(fo_plan)(fo_plan *plan, const fo_plan_request *request)
{
    const fo_settings *settings = request->settings;
    const fo_format_info *state = &fo_formats[request->state_format];
    plan_body *body = (plan_body *)plan->coefficients;
    memcpy(plan->scalars, request->scalars, sizeof plan->scalars);
    step_info step = {.lr = request->lr,
                      .t = request->t,
                      .state_spacing = state->stochastic ? 1.0 / (1 << state->mantissa_bits) : 0,
                      .scalars = plan->scalars,
                      .inertia = 1};
#define PREPARE(name)                                                                              \
    case RULE_##name: {                                                                            \
        name##_options options;                                                                    \
        memcpy(&options, settings->options, sizeof options);                                       \
        body->name = name##_prepare(options, &step);                                               \
        body->loop = loop_##name;                                                                  \
    } break;
    switch (settings->rule) {
        FO_RULES(PREPARE)
    }
    body->stages = plan_stages(request);
    plan->inertia = step.inertia;
    plan->update = update;
}
