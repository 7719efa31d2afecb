/* The element loop that all rules share, compiled once per instruction set and precision. */
#include "integers.h"
#include "kernels/plan.h"
#include "kernels/storage.h"

/* The stages after the rule that a copy of the loop includes. */
typedef enum { ANY_STAGES, NO_STAGES, UNDITHERED_DECAY, DECAY_AND_SUMS } last_stages;

/* What a copy of the loop is compiled for. Each constant in it removes branches. */
typedef struct {
    int rule, slots;
    bool plain; /* It has the rule's usual slots, no average, and no stage on the gradient. */
    fo_format gradient, weight, state;
    int vectors; /* taken at a time: two if bfloat16 is written, which is rounded in pairs */
    last_stages last;
} variant;

/* A variant has this as its state format if the slots' formats may differ. */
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

/* An infinite weight that stays as it is has not moved. */
FO_INLINE vec change_of(vec before, vec after)
{
    return (vec)((vec_mask)(after - before) & (vec_mask)(after != before));
}

FO_INLINE void add_to_sums(real *sums, char *changes, ptrdiff_t at, vec before, vec after)
{
    sums += at & (FO_PARTIALS - 1);
    add_square(sums, store_real(changes, at, change_of(before, after)));
    add_square(sums + FO_PARTIALS, after);
}

/* A sum's FO_PARTIALS partial sums fill this many registers. The registers are rotated after each
 * addition, so the one to add to is always the first. */
enum { HELD = FO_PARTIALS / LANES };
#define EACH_HELD(k) _Pragma("GCC unroll 8") for (int k = 0; k < HELD; k++)

FO_INLINE void add_held_square(vec held[HELD], vec x)
{
    const vec sum = held[0] + x * x;
    EACH_HELD (k)
        held[k] = k + 1 < HELD ? held[(k + 1) % HELD] : sum;
}

#define EACH_VECTOR(i) _Pragma("GCC unroll 2") for (int i = 0; i < v.vectors; i++)
#define EACH_SLOT(k) _Pragma("GCC unroll 4") for (int k = 0; k < v.slots; k++)

FO_INLINE void store(variant v, char *data, ptrdiff_t at, fo_format format, const vec x[],
                     pair_u16 random)
{
    if (format == FO_BFLOAT16)
        store_bfloat16_pair(data, at, x[0], x[1], random);
    else
        EACH_VECTOR (i)
            store_real(data, at + i * LANES, x[i]);
}

/* How many bytes ahead to prefetch. A short run gets none, since it may be a row whose neighbours
 * are not needed. Long runs belong to large steps, whose data comes from memory rather than the
 * cache, and so must be fetched earlier. */
FO_INLINE ptrdiff_t prefetch_distance(const fo_run *run, ptrdiff_t length)
{
    return run->continues ? STREAM_AHEAD : length < 4096 ? 0 : smaller(length / 16, 3072);
}

FO_INLINE void fetch(variant v, const char *data, ptrdiff_t at, fo_format format, ptrdiff_t ahead)
{
    if (!v.plain && v.vectors * VECTOR_BYTES < CACHE_LINE)
        return; /* This copy is bound by arithmetic, and would fetch each line twice. */
    const int size = format == FO_FLOAT64 ? 8 : format == FO_FLOAT32 ? 4 : 2;
    prefetch(data, at * size + ahead);
    if (v.vectors * LANES * size > CACHE_LINE)
        prefetch(data, at * size + ahead + CACHE_LINE);
}

/* Updates `length` elements, a multiple of the variant's vectors. All loads come before the stores,
 * because the CPU stalls a load behind a store to the same offset in any page (4K aliasing). */
FO_INLINE void loop(variant v, const void *coefficients, const fo_plan *plan, const fo_run *run,
                    ptrdiff_t length)
{
    const stages s = body_of(plan)->stages;
    char *const gradient = run->data[FO_GRADIENT], *const weight = run->data[FO_WEIGHT];
    char *const average = v.plain ? NULL : run->data[FO_AVERAGE];
    char *state[FO_MAX_ELEMENT_SLOTS];
    fo_format formats[FO_MAX_ELEMENT_SLOTS];
    EACH_SLOT (k) {
        state[k] = run->data[FO_STATE + k];
        formats[k] = v.state != ANY_FORMAT ? v.state : storage_format(run, FO_STATE + k);
    }
    real *const sums = v.last == ANY_STAGES ? run->sums : NULL;
    char *const stored_changes = sums || v.last == DECAY_AND_SUMS ? run->changes : NULL;
    rng rng = rng_start(run->key, run->position, run->position_step);
    const ptrdiff_t ahead = prefetch_distance(run, length);
    vec changes[HELD], weights[HELD];
    if (v.last == DECAY_AND_SUMS)
        EACH_HELD (k) {
            changes[k] = vec_load(run->sums, k * LANES, REAL_FORMAT);
            weights[k] = vec_load(run->sums, FO_PARTIALS + k * LANES, REAL_FORMAT);
        }

    for (ptrdiff_t at = 0; at < length; at += v.vectors * LANES) {
        element e[2];
        vec mean[2], p[2];
        vec_u32 counters[2] = {0};
        fetch(v, gradient, at, v.gradient, ahead);
        fetch(v, weight, at, v.weight, ahead);
        if (average)
            fetch(v, average, at, REAL_FORMAT, ahead);
        EACH_SLOT (k)
            if (v.plain || state[k])
                fetch(v, state[k], at, formats[k], ahead);
        EACH_VECTOR (i) {
            e[i] = (element){.g = load_scaled_gradient(v, &s, gradient, at + i * LANES),
                             .p = vec_load(weight, at + i * LANES, v.weight)};
            counters[i] = rng_next(&rng, e[i].p, e[i].g);
            mean[i] = average ? vec_load(average, at + i * LANES, REAL_FORMAT) : vec_splat(0);
        }
        const pair_u16 hash = hash_pair(counters[0], counters[1]);
        EACH_SLOT (k)
            if (v.plain || state[k])
                EACH_VECTOR (i)
                    e[i].state[k] = vec_load(state[k], at + i * LANES, formats[k]);

        if (!v.plain && s.changes_gradient)
            EACH_VECTOR (i)
                e[i].g = change_gradient(&s, e[i].g, e[i].p);
        vec move[2];
        EACH_VECTOR (i)
            move[i] = apply_rule(v.rule, coefficients, &e[i]);
        EACH_SLOT (k)
            if (v.plain || state[k])
                store(v, state[k], at, formats[k],
                      (vec[]){e[0].state[k], e[v.vectors - 1].state[k]},
                      random_bits(hash, FO_STATE + k));

        /* Decay joins the move, so that the weight is rounded once and a small decay survives. */
        if (v.last == UNDITHERED_DECAY)
            EACH_VECTOR (i)
                move[i] += undithered_decay(e[i].p, s.decoupled_decay.share);
        if ((v.last == ANY_STAGES || v.last == DECAY_AND_SUMS) && s.has_decoupled_decay)
            EACH_VECTOR (i)
                move[i] += decay_of_weight(e[i].p, s.decoupled_decay);
        EACH_VECTOR (i)
            p[i] = e[i].p - move[i];
        if (v.last == ANY_STAGES && s.has_bounds)
            EACH_VECTOR (i)
                p[i] = vec_min(vec_splat(s.high), vec_max(vec_splat(s.low), p[i]));
        store(v, weight, at, v.weight, p, random_bits(hash, FO_WEIGHT));

        if (v.last == DECAY_AND_SUMS) {
            add_held_square(changes, store_real(stored_changes, at, change_of(e[0].p, p[0])));
            add_held_square(weights, p[0]);
        }
        if (sums || average)
            EACH_VECTOR (i) {
                const ptrdiff_t here = at + i * LANES;
                const vec stored =
                    v.weight == REAL_FORMAT ? p[i] : vec_load(weight, here, v.weight);
                if (sums)
                    add_to_sums(sums, stored_changes, here, e[i].p, stored);
                if (average)
                    store_real(average, here, move_towards(mean[i], stored, s.average_gain));
            }
    }
    if (v.last == DECAY_AND_SUMS)
        EACH_HELD (k) {
            const ptrdiff_t at = (length + k * LANES) % FO_PARTIALS;
            store_real(run->sums, at, changes[k]);
            store_real(run->sums, FO_PARTIALS + at, weights[k]);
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
    return loop((variant){rule, is_plain ? usual_slots : slots, is_plain, g, w, s,                 \
                          w == full && s == full ? 1 : 2, ANY_STAGES},                             \
                c, plan, run, length)

    const stages *s = &body_of(plan)->stages;
    if (plain && gradient == full && weight == full && state == full && !s->has_bounds) {
        if (run->sums)
            return loop((variant){rule, usual_slots, true, full, full, full, 1, DECAY_AND_SUMS}, c,
                        plan, run, length);
        /* Nearly every step is one of these two cases, so they get copies with no branches. */
        if (!s->has_decoupled_decay)
            return loop((variant){rule, usual_slots, true, full, full, full, 1, NO_STAGES}, c, plan,
                        run, length);
        if (!s->decoupled_decay.dither)
            return loop((variant){rule, usual_slots, true, full, full, full, 1, UNDITHERED_DECAY},
                        c, plan, run, length);
    }
    TRY(true, full, full, full);
    TRY(false, full, full, full);
#if FO_BITS == 32
    TRY(true, FO_FLOAT64, full, full);
#endif
/* CPUs with only SSE2 are too rare to justify the size of more copies. */
#if FO_BITS == 32 && (VECTOR_BYTES > 16 || !defined(X86))
    const fo_format narrow = FO_BFLOAT16;
    TRY(true, narrow, full, full);
    TRY(false, narrow, full, full);
    TRY(true, full, full, narrow);
    TRY(false, full, full, narrow);
    TRY(false, narrow, narrow, narrow);
    TRY(false, narrow, narrow, full);
#endif
    TRY(false, gradient, full, full);
    loop((variant){rule, slots, false, gradient, weight, ANY_FORMAT, 2, ANY_STAGES}, c, plan, run,
         length);
}

/* The local copy lets the coefficients live in registers. */
#define DEFINE_LOOP(name)                                                                          \
    static void loop_##name(const fo_plan *plan, const fo_run *run, ptrdiff_t length)              \
    {                                                                                              \
        const name##_coefficients c = body_of(plan)->name;                                         \
        choose_loop(RULE_##name, name##_usual_slots, name##_slots, &c, plan, run, length);         \
    }
FO_RULES(DEFINE_LOOP)

/* Adds a run's tail, from `at` on, to a report's sums. The run still holds the old weights, and
 * `updated` holds the new ones. The loop may have changed the padding, so both are padded with
 * zeros again. */
static void add_tail_to_sums(const fo_run *run, ptrdiff_t at, const char *updated)
{
    const fo_format format = storage_format(run, FO_WEIGHT);
    const int size = fo_format_size(format);
    for (; at < run->length; at += LANES, updated += LANES * size) {
        const ptrdiff_t count = run->length - at < LANES ? run->length - at : LANES;
        vec_tail before, after;
        tail_read(&before, run->data[FO_WEIGHT] + at * size, count * size);
        tail_read(&after, updated, count * size);
        add_to_sums(run->sums, run->changes, at, vec_load(before.bytes, 0, format),
                    vec_load(after.bytes, 0, format));
    }
}

static bool writes_bfloat16(const fo_run *run)
{
    bool found = false;
    for (int operand = FO_WEIGHT; operand < FO_AVERAGE; operand++)
        found |= run->data[operand] && run->formats[operand] == FO_BFLOAT16;
    return found;
}

/* The tail is padded and goes through the same loop as the body, so it has the same arithmetic. */
static void update(const fo_plan *plan, const fo_run *run)
{
    const ptrdiff_t least = writes_bfloat16(run) ? 2 * LANES : LANES;
    const ptrdiff_t rest = run->length & (least - 1), whole = run->length - rest;
    if (whole)
        body_of(plan)->loop(plan, run, whole);
    if (!rest)
        return;

    _Alignas(VECTOR_BYTES) char tails[FO_OPERANDS][2 * sizeof(vec_f64)];
    fo_run padded = *run;
    padded.position += whole * run->position_step;
    for (int operand = 0; operand < FO_OPERANDS; operand++)
        if (run->data[operand]) {
            const int size = fo_format_size(run->formats[operand]);
            memset(tails[operand], 0, sizeof(vec_f64));
            if (least > LANES)
                memset(tails[operand] + sizeof(vec_f64), 0, sizeof(vec_f64));
            read_bytes(tails[operand], run->data[operand] + whole * size, rest * size);
            padded.data[operand] = tails[operand];
        }
    padded.sums = NULL;
    body_of(plan)->loop(plan, &padded, least);
    if (run->sums)
        add_tail_to_sums(run, whole, tails[FO_WEIGHT]);
    for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++)
        if (run->data[operand]) {
            const int size = fo_format_size(run->formats[operand]);
            write_bytes(tails[operand], run->data[operand] + whole * size, rest * size);
        }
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
                      .weight_format = request->weight_format,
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
