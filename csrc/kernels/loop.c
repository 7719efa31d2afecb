/* The element loop that all rules share, compiled once per instruction set and precision. */
#include "kernels/plan.h"
#include "kernels/storage.h"

/* What a copy of the loop is compiled for. Each constant in it removes branches. */
typedef struct {
    int rule, slots;
    bool plain; /* every slot is in use, and no stage changes the gradient or averages */
    fo_format gradient, weight, state;
} variant;

/* In place of a variant's state format: each slot has its own. */
#define ANY_FORMAT FO_FORMAT_COUNT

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

/* Tells the compiler that only two formats are written. */
FO_INLINE fo_format storage_format(const fo_run *run, int operand)
{
    return run->formats[operand] == FO_BFLOAT16 ? FO_BFLOAT16 : REAL_FORMAT;
}

FO_INLINE void add_square(real *sums, vec x)
{
    store_real((char *)sums, 0, vec_load((char *)sums, 0, REAL_FORMAT) + x * x);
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
    fo_format formats[FO_MAX_ELEMENT_SLOTS];
    for (int k = 0; k < v.slots; k++) {
        state[k] = run->data[FO_STATE + k];
        formats[k] = v.state != ANY_FORMAT ? v.state : storage_format(run, FO_STATE + k);
    }
    real *const sums = run->sums;
    rng rng = rng_start(run->key, run->position, run->position_step);

    for (ptrdiff_t at = 0; at < length; at += LANES) {
        element e = {.g = load_scaled_gradient(v, &s, gradient, at),
                     .p = vec_load(weight, at, v.weight)};
#pragma GCC unroll 4
        for (int k = 0; k < v.slots; k++)
            e.state[k] = v.plain || state[k] ? vec_load(state[k], at, formats[k]) : vec_splat(0);
        const vec mean = average ? vec_load(average, at, REAL_FORMAT) : vec_splat(0);
        const vec_u32 hash = rng_next(&rng, e.p, e.g);

        if (!v.plain && s.changes_gradient)
            e.g = change_gradient(&s, e.g, e.p);
        /* Decay joins the move, so that the weight is rounded once and a small decay survives. */
        vec move = apply_rule(v.rule, coefficients, &e);
        if (s.has_decoupled_decay)
            move += decay_of_weight(e.p, s.decoupled_decay);

#pragma GCC unroll 4
        for (int k = 0; k < v.slots; k++)
            if (v.plain || state[k])
                vec_store(state[k], at, formats[k], e.state[k], hash, FO_STATE + k);
        vec p = e.p - move;
        if (s.has_bounds)
            p = vec_min(vec_splat(s.high), vec_max(vec_splat(s.low), p));
        p = vec_store(weight, at, v.weight, p, hash, FO_WEIGHT);
        if (sums) {
            /* An infinite weight that stays as it is has not moved. */
            add_square(sums + (at & (FO_PARTIALS - 1)),
                       (vec)((vec_mask)(p - e.p) & (vec_mask)(p != e.p)));
            add_square(sums + (at & (FO_PARTIALS - 1)) + FO_PARTIALS, p);
        }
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
    const fo_format full = REAL_FORMAT, gradient = run->formats[FO_GRADIENT];
    const fo_format weight = FO_BITS == 32 ? storage_format(run, FO_WEIGHT) : full;
    fo_format state = run->data[FO_STATE] ? storage_format(run, FO_STATE) : full;
    for (int k = 1; k < slots; k++)
        if (run->data[FO_STATE + k] && run->formats[FO_STATE + k] != state)
            state = ANY_FORMAT;
    const bool plain = is_plain(usual_slots, plan, run);

#define TRY(is_plain, g, w, s)                                                                     \
    if ((plain || !is_plain) && gradient == g && weight == w && state == s)                        \
    return loop((variant){rule, is_plain ? usual_slots : slots, is_plain, g, w, s}, c, plan, run,  \
                length)

    TRY(true, full, full, full);
    TRY(false, full, full, full);
#if FO_BITS == 32
    const fo_format narrow = FO_BFLOAT16;
    TRY(true, FO_FLOAT64, full, full);
    TRY(true, full, full, narrow);
    TRY(true, narrow, narrow, full);
    TRY(true, narrow, narrow, narrow);
#endif
    loop((variant){rule, slots, false, gradient, weight, ANY_FORMAT}, c, plan, run, length);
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
    padded.position += whole * run->position_step;
    for (int operand = 0; operand < FO_OPERANDS; operand++)
        if (run->data[operand]) {
            const int size = fo_format_size(run->formats[operand]);
            tail_read(&tails[operand], run->data[operand] + whole * size, rest * size);
            padded.data[operand] = tails[operand].bytes;
        }
    real sums[2 * FO_PARTIALS] = {0};
    padded.sums = run->sums ? sums : NULL;
    body_of(plan)->loop(plan, &padded, LANES);
    for (int lane = 0; run->sums && lane < rest; lane++) {
        real *const partial = (real *)run->sums + (whole + lane) % FO_PARTIALS;
        partial[0] += sums[lane];
        partial[FO_PARTIALS] += sums[FO_PARTIALS + lane];
    }
    for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++)
        if (run->data[operand]) {
            const int size = fo_format_size(run->formats[operand]);
            tail_write(&tails[operand], run->data[operand] + whole * size, rest * size);
        }
}

const void *FO_FOR_PRECISION(fo_load_real)(const fo_run *run, int operand, void *buffer)
{
    const fo_format format = run->formats[operand];
    const int size = fo_format_size(format);
    if (format == REAL_FORMAT && run->length % FO_PARTIALS == 0)
        return run->data[operand];
    ptrdiff_t at = 0;
    for (; at + LANES <= run->length; at += LANES)
        store_real(buffer, at, vec_load(run->data[operand], at, format));
    if (at < run->length) {
        vec_tail tail;
        tail_read(&tail, run->data[operand] + at * size, (run->length - at) * size);
        store_real(buffer, at, vec_load(tail.bytes, 0, format));
        at += LANES;
    }
    for (; at % FO_PARTIALS; at += LANES)
        store_real(buffer, at, vec_splat(0));
    return buffer;
}

/* For bfloat16, the nearest value on the inner side, so that stochastic rounding stays inside. */
static real representable_bound(double bound, bool is_low, fo_format weight)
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

static stages plan_stages(const fo_plan_request *request, double weight_decay)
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

void FO_FOR_PRECISION(fo_plan)(fo_plan *plan, const fo_plan_request *request)
{
    const fo_settings *settings = request->settings;
    const fo_format_info *state = &fo_formats[request->state_format];
    plan_body *body = (plan_body *)plan->coefficients;
    memcpy(plan->scalars, request->scalars, sizeof plan->scalars);
    step_info step = {.lr = request->lr,
                      .t = request->t,
                      .weight_decay = settings->weight_decay,
                      .low = settings->low,
                      .high = settings->high,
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
    body->stages = plan_stages(request, step.weight_decay);
    plan->inertia = step.inertia;
    plan->update = update;
}
