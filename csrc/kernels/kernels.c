/* The element loop that all rules share, compiled once per instruction set and precision. */
#include "kernels/kernels.h"
#include "kernels/formats.h"
#include "rules/list.h"

/* The stages around the rule, in the order in which they apply. */
typedef struct {
    fo_scale wide_scale;
    real scale, second_scale, clip, decay, shrink, average_gain;
    bool prepares_gradient, decays, guard;
} stages;

#define COEFFICIENTS_MEMBER(name) name##_coefficients name;
typedef struct __attribute__((may_alias)) {
    stages stages;
    bool (*sweep)(const fo_plan *plan, const fo_run *run, ptrdiff_t count);
    union {
        FO_RULES(COEFFICIENTS_MEMBER)
    };
} plan_body;
_Static_assert(sizeof(plan_body) <= sizeof((fo_plan){0}.coefficients), "fo_plan is too small");

/* What a copy of the loop is compiled for. The more of it is constant, the fewer branches remain.
 */
typedef struct {
    int rule, slots;
    bool plain; /* every slot is in use, and no stage but the scale, the shrink and the guard */
    fo_format gradient, weight, state;
} variant;

/* `rule` is a constant wherever this is inlined, so one case remains. */
FO_INLINE vec apply_rule(int rule, const void *coefficients, vec p, vec g, vec state[])
{
#define APPLY(name)                                                                                \
    case RULE_##name:                                                                              \
        return name##_update(coefficients, p, g, state);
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
    return !v.plain && s->prepares_gradient ? g * s->second_scale : g;
}

/* a - b, but 0 for equal infinities, so that a weight used as a mask is its own average. */
FO_INLINE vec gap(vec a, vec b) { return (vec)((vec_mask)(a - b) & (vec_mask)(a != b)); }

/* Updates `count` elements, a multiple of LANES. All loads come before the stores, because a load
 * waits for an earlier store to the same offset in another page. */
FO_INLINE bool sweep_as(variant v, const void *coefficients, const fo_plan *plan, const fo_run *run,
                        ptrdiff_t count)
{
    const stages s = ((const plan_body *)plan->coefficients)->stages;
    char *const gradient = run->data[FO_GRADIENT], *const weight = run->data[FO_WEIGHT];
    char *const average = v.plain ? NULL : run->data[FO_AVERAGE];
    char *state[FO_MAX_SLOTS];
    for (int k = 0; k < v.slots; k++)
        state[k] = run->data[FO_STATE + k];
    const real lag = run->average_lag;
    const bool lags = run->average_lag != 1;
    dice dice = dice_start(run->key, run->index, run->index_step);
    bool held_back = false;

    for (ptrdiff_t at = 0; at < count; at += LANES) {
        const vec scaled = load_scaled_gradient(v, &s, gradient, at);
        const vec old_p = vec_load(weight, at, v.weight);
        vec old_state[FO_MAX_SLOTS], new_state[FO_MAX_SLOTS] = {0};
#pragma GCC unroll 4
        for (int k = 0; k < v.slots; k++)
            new_state[k] = old_state[k] =
                v.plain || state[k] ? vec_load(state[k], at, v.state) : vec_splat(0);

        vec g = scaled;
        if (!v.plain && s.prepares_gradient) {
            g = vec_min(vec_splat(s.clip), vec_max(vec_splat(-s.clip), g));
            if (s.decays)
                g += s.decay * old_p;
        }
        vec p = apply_rule(v.rule, coefficients, old_p * s.shrink, g, new_state);

        if (__builtin_expect(!vec_all_finite(scaled), 0) && s.guard) {
            const vec_mask finite = vec_is_finite(scaled);
            p = vec_select(finite, p, old_p);
#pragma GCC unroll 4
            for (int k = 0; k < v.slots; k++)
                new_state[k] = vec_select(finite, new_state[k], old_state[k]);
            held_back = true;
        }

        vec mean = average ? vec_load(average, at, REAL_FORMAT) : vec_splat(0);
        const vec_u32 roll = dice_roll(&dice);
#pragma GCC unroll 4
        for (int k = 0; k < v.slots; k++)
            if (v.plain || state[k])
                vec_store(state[k], at, v.state, new_state[k], roll, FO_STATE + k);
        p = vec_store(weight, at, v.weight, p, roll, FO_WEIGHT);
        if (average) {
            if (lags)
                mean = old_p + lag * gap(mean, old_p);
            mean += s.average_gain * gap(p, mean);
            vec_store(average, at, REAL_FORMAT, mean, roll, FO_AVERAGE);
        }
    }
    return held_back;
}

FO_INLINE bool is_plain(int usual_slots, const fo_plan *plan, const fo_run *run)
{
    bool plain = !((const plan_body *)plan->coefficients)->stages.prepares_gradient;
    for (int role = FO_STATE; role < FO_ROLES; role++)
        plain &= (run->data[role] != NULL) == (role < FO_STATE + usual_slots);
    return plain;
}

/* Picks the most specific copy of the loop. */
FO_INLINE bool sweep(int rule, int usual_slots, int slots, const void *c, const fo_plan *plan,
                     const fo_run *run, ptrdiff_t count)
{
    const fo_format narrow = FO_BFLOAT16, full = REAL_FORMAT, gradient = run->formats[FO_GRADIENT];
    const fo_format weight = FO_BITS == 32 && run->formats[FO_WEIGHT] == narrow ? narrow : full;
    const fo_format state = run->data[FO_STATE] && run->formats[FO_STATE] == narrow ? narrow : full;
    const bool plain = is_plain(usual_slots, plan, run);

#define TRY(is_plain, g, w, s)                                                                     \
    if ((plain || !is_plain) && gradient == g && weight == w && state == s)                        \
    return sweep_as((variant){rule, is_plain ? usual_slots : slots, is_plain, g, w, s}, c, plan,   \
                    run, count)

    TRY(true, full, full, full);
    TRY(false, full, full, full);
#if FO_BITS == 32
    TRY(true, FO_FLOAT64, full, full);
    TRY(true, full, full, narrow);
    TRY(true, narrow, narrow, full);
    TRY(true, narrow, narrow, narrow);
#endif
    return sweep_as((variant){rule, slots, false, gradient, weight, state}, c, plan, run, count);
}

/* The local copy lets the coefficients live in registers. */
#define DEFINE_SWEEP(name)                                                                         \
    static bool sweep_##name(const fo_plan *plan, const fo_run *run, ptrdiff_t count)              \
    {                                                                                              \
        const name##_coefficients c = ((const plan_body *)plan->coefficients)->name;               \
        return sweep(RULE_##name, name##_usual_slots, name##_slots, &c, plan, run, count);         \
    }
FO_RULES(DEFINE_SWEEP)

/* The tail goes through the same loop as the body, so it has the same arithmetic. */
static bool update(const fo_plan *plan, const fo_run *run)
{
    const plan_body *body = (const plan_body *)plan->coefficients;
    const ptrdiff_t rest = run->count & (LANES - 1), whole = run->count - rest;
    bool held_back = whole && body->sweep(plan, run, whole);
    if (!rest)
        return held_back;

    vec_tail tails[FO_ROLES];
    fo_run padded = *run;
    padded.index += (uint32_t)whole * run->index_step;
    for (int role = 0; role < FO_ROLES; role++)
        if (run->data[role]) {
            const int size = fo_format_size(run->formats[role]);
            tail_read(&tails[role], run->data[role] + whole * size, rest * size);
            padded.data[role] = tails[role].bytes;
        }
    /* Under a non-finite scale the padding is held back too, but then so is every element. */
    held_back |= body->sweep(plan, &padded, LANES);
    for (int role = FO_WEIGHT; role < FO_ROLES; role++)
        if (run->data[role]) {
            const int size = fo_format_size(run->formats[role]);
            tail_write(&tails[role], run->data[role] + whole * size, rest * size);
        }
    return held_back;
}

static stages plan_stages(const fo_plan_request *request)
{
    const fo_settings *s = request->settings;
    const fo_scale scale = {s->maximize ? -request->scale.first : request->scale.first,
                            request->scale.second};
    const bool decays = s->weight_decay != 0 && !s->decoupled;
    return (stages){.wide_scale = scale,
                    .scale = scale.first,
                    .second_scale = scale.second,
                    .clip = s->clip_value,
                    .decay = s->weight_decay,
                    .shrink = s->decoupled ? 1 - s->lr * s->weight_decay : 1,
                    /* With this gain the stored average is the bias-corrected one. */
                    .average_gain = s->ema ? (1 - s->ema) / one_minus_power(s->ema, request->t) : 1,
                    .prepares_gradient = decays || scale.second != 1 || s->clip_value < INFINITY,
                    .decays = decays,
                    .guard = request->guard};
}

void FO_FOR_ISA(FO_JOIN(fo_plan_float, FO_BITS))(fo_plan *plan, const fo_plan_request *request)
{
    const fo_settings *settings = request->settings;
    plan_body *body = (plan_body *)plan->coefficients;
    rule_moment now = {settings->lr, request->t, request->running, request->narrow_state};
#define PREPARE(name)                                                                              \
    case RULE_##name: {                                                                            \
        name##_options options;                                                                    \
        _Static_assert(sizeof options <= sizeof settings->options, "too many options");            \
        _Static_assert((int)name##_slots <= FO_MAX_SLOTS, "too many slots");                       \
        memcpy(&options, settings->options, sizeof options);                                       \
        body->name = name##_prepare(options, &now);                                                \
        body->sweep = sweep_##name;                                                                \
    } break;
    switch (settings->rule) {
        FO_RULES(PREPARE)
    }
    body->stages = plan_stages(request);
    plan->running = now.running;
    plan->update = update;
}
