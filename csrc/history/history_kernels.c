/* Takes a waiting row through the steps that it has missed. */
#include "history/history.h"
#include "kernels/plan.h"
#include "kernels/storage.h"

static bool describe(const fo_plan *plan, int rule, fo_idle_step *step)
{
    const plan_body *body = body_of(plan);
    fo_idle_rule (*idle)(const void *coefficients) = NULL;
    const void *coefficients = NULL;
#define FIND_IDLE(name)                                                                            \
    if (rule == RULE_##name)                                                                       \
        idle = name##_traits.idle, coefficients = &body->name;
    FO_RULES(FIND_IDLE)
    if (!idle || body->stages.has_bounds)
        return false;
    step->rule = idle(coefficients);
    const double coupled = body->stages.has_coupled_decay ? body->stages.coupled_decay : 0;
    step->kept =
        1 - (double)body->stages.decoupled_decay.share - step->rule.gradient_rate * coupled;
    step->fed = step->rule.gradient_gain * coupled;
    return !coupled || step->rule.is_linear;
}

/* The closed form is used where its relative error is surely below this. */
#define TOLERANCE (FO_BITS == 32 ? 0x1p-23 : 0x1p-36)

/* A replay takes several vectors through the steps together, so that their divisions overlap. */
enum { VECTORS = 4, BLOCK = VECTORS * LANES };
#define EACH_VECTOR(i) _Pragma("GCC unroll 4") for (int i = 0; i < vectors; i++)

/* A transition and its quadrature, in the row's precision. */
typedef struct {
    real scale; /* The weight is multiplied by this, and then loses `decay` of itself. */
    fraction decay;
    real moved, fed, keep[FO_MAX_ELEMENT_SLOTS];
    real unit, alpha[FO_NODES], beta[FO_NODES], error, first_keep;
} coefficients;

FO_INLINE coefficients coefficients_of(const fo_history *h, int entry, bool divides)
{
    const fo_transition *t = &h->transitions[entry];
    coefficients c;
    /* A slight decay is subtracted, as in the element loop, so that it is not lost in rounding. */
    const bool slight = t->kept > 0.5;
    c.scale = slight ? 1 : t->kept;
    c.decay = slight && t->kept != 1 ? decay_rate(1 - t->kept, h->updates) : (fraction){0, 0};
    c.moved = t->moved;
    c.fed = t->fed;
    for (int k = 0; k < FO_MAX_ELEMENT_SLOTS; k++)
        c.keep[k] = t->keep[k];
    if (!divides)
        return c;
    const fo_quadrature *q = &h->quadratures[entry];
    double error = q->alpha[0] / (q->least * TOLERANCE);
    for (int k = 0; k < FO_NODES; k++) {
        c.alpha[k] = q->alpha[k] * q->unit;
        c.beta[k] = q->beta[k];
        error *= q->beta[k];
    }
    c.unit = q->unit;
    c.error = h->last.eps_inside ? NAN : error; /* NaN forces a replay. */
    c.first_keep = h->last.has_peak ? h->steps[entry].keep_variance : 0;
    return c;
}

/* The mean of 1 / (r + x) by Gauss quadrature, which is a continued fraction in alpha and beta.
 * Each level is divided by r + alpha[0], to keep the terms near 1. Lanes whose result can be
 * trusted are set in `accurate`. */
FO_INLINE vec mean_inverse(const coefficients *c, vec r, vec_mask *accurate)
{
    const vec inverse = 1 / (r + c->alpha[0]), u = c->unit * inverse, u2 = u * u;
    vec numerator = vec_splat(1), denominator = (r + c->alpha[FO_NODES - 1]) * inverse;
    vec diagonal = denominator, error = c->error * u2;
#pragma GCC unroll 4
    for (int k = FO_NODES - 2; k >= 0; k--) {
        const vec level = k ? (r + c->alpha[k]) * inverse : vec_splat(1);
        const vec next = level * denominator - c->beta[k] * u2 * numerator;
        numerator = denominator;
        denominator = next;
        diagonal *= level;
        error *= u2;
    }
    /* The first test bounds the quadrature's error. The second rules out cancellation. */
    *accurate =
        (vec_mask)(error <= denominator * denominator) & (vec_mask)(4 * denominator > diagonal);
    return inverse * numerator / denominator;
}

/* The move for a momentum of 1, added up step by step. */
FO_INLINE void replay(const fo_history *h, int entry, int vectors, const vec variance[], vec sums[])
{
    vec root[VECTORS];
    EACH_VECTOR (i) {
        root[i] = vec_sqrt(variance[i]);
        sums[i] = vec_splat(0);
    }
    double momentum = 1, faded_root = 1;
    for (int j = entry; j < entry + h->quadratures[entry].steps; j++) {
        const fo_replayed_step *step = &h->steps[j];
        const double later_decay = j + 1 < h->count ? h->transitions[j + 1].kept : 1;
        const real weight = step->rate * momentum * later_decay, eps = step->eps;
        momentum *= step->keep_momentum;
        faded_root *= step->keep_root;
        if (h->last.eps_inside)
            EACH_VECTOR (i)
                sums[i] += weight / vec_sqrt(variance[i] * (real)(faded_root * faded_root) + eps);
        else
            EACH_VECTOR (i)
                sums[i] += weight / (root[i] * (real)faded_root + eps);
    }
}

/* The weights, and then the slots. */
typedef struct {
    char *data[1 + FO_MAX_ELEMENT_SLOTS];
} arrays;

FO_INLINE vec load(const char *data, int vector)
{
    return vec_load(data, vector * LANES, REAL_FORMAT);
}

/* A variance that has overflowed stays infinite, even if the factor has underflowed. */
FO_INLINE void fade(const coefficients *c, int slot, char *data, int vector)
{
    const vec x = load(data, vector);
    store_real(data, vector * LANES, vec_select(vec_is_finite(x), c->keep[slot] * x, x));
}

/* An infinite weight, used as a mask, stays as it is. */
FO_INLINE void move_weight(const coefficients *c, char *data, int vector, vec move)
{
    const vec p = load(data, vector), scaled = vec_select(vec_is_finite(p), c->scale * p, p);
    store_real(data, vector * LANES, scaled - (move + decay_of_weight(p, c->decay)));
}

FO_INLINE void catch_up_linear(const fo_history *h, const coefficients *c, arrays a, int vectors)
{
    const int momentum = h->last.momentum;
    EACH_VECTOR (i) {
        const vec p = load(a.data[0], i);
        vec move = vec_splat(0);
#pragma GCC unroll 4
        for (int k = 0; k < FO_MAX_ELEMENT_SLOTS; k++)
            if (k == momentum && (c->moved != 0 || c->fed != 0) && a.data[1 + k]) {
                const vec m = load(a.data[1 + k], i),
                          finite = (vec)((vec_mask)p & vec_is_finite(p));
                move = c->moved * m;
                store_real(a.data[1 + k], i * LANES, c->keep[k] * m + c->fed * finite);
            } else if (a.data[1 + k]) {
                fade(c, k, a.data[1 + k], i);
            }
        move_weight(c, a.data[0], i, move);
    }
}

FO_INLINE void catch_up_divided(const fo_history *h, int entry, const coefficients *c, arrays a,
                                int vectors)
{
    char *const momentum = a.data[1], *const variance = a.data[2], *const peak = a.data[3];
    vec v[VECTORS], move[VECTORS];
    vec_mask accurate[VECTORS], needs_replay = {0};
    EACH_VECTOR (i) {
        v[i] = load(variance, i);
        if (h->last.has_peak)
            v[i] = store_real(peak, i * LANES, vec_max(load(peak, i), c->first_keep * v[i]));
        const vec m = load(momentum, i);
        move[i] = c->moved * mean_inverse(c, vec_sqrt(v[i]), &accurate[i]);
        move[i] = (vec)((vec_mask)move[i] & accurate[i]);
        accurate[i] |= (vec_mask)(m == 0);
        needs_replay |= ~accurate[i];
    }
    /* Each element is judged alone, so that the result does not depend on the vectors' width. */
    if (vec_any(needs_replay)) {
        vec replayed[VECTORS];
        replay(h, entry, vectors, v, replayed);
        EACH_VECTOR (i)
            move[i] = vec_select(accurate[i], move[i], replayed[i]);
    }
    EACH_VECTOR (i) {
        move_weight(c, a.data[0], i, move[i] * load(momentum, i));
        fade(c, 0, momentum, i);
        fade(c, 1, variance, i);
    }
}

FO_INLINE void catch_up_vectors(const fo_history *h, int entry, const coefficients *c, bool divides,
                                arrays a, int vectors)
{
    if (divides)
        catch_up_divided(h, entry, c, a, vectors);
    else
        catch_up_linear(h, c, a, vectors);
}

#define EACH_ARRAY(k) _Pragma("GCC unroll 4") for (int k = 0; k <= FO_MAX_ELEMENT_SLOTS; k++)

FO_INLINE arrays arrays_at(const fo_history *h, ptrdiff_t element)
{
    arrays a;
    EACH_ARRAY (k) {
        char *const data = h->view.arrays[FO_WEIGHT + k].data;
        a.data[k] = data ? data + element * sizeof(real) : NULL;
    }
    return a;
}

/* A row's last elements, padded with zeros. A masked load would wait for the next cache line, which
 * holds other rows and was not prefetched. */
FO_INLINE vec load_tail(const char *data, ptrdiff_t count)
{
    static const real_bits numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vec_mask lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    vec tail = vec_splat(0);
    for (real_bits lane = 0; lane < count; lane++) {
        real x;
        memcpy(&x, data + lane * sizeof x, sizeof x);
        tail = vec_select(lanes == lane, vec_splat(x), tail);
    }
    return tail;
}

FO_INLINE void catch_up_row(const fo_history *h, int64_t id, int entry, bool divides)
{
    const coefficients c = coefficients_of(h, entry, divides);
    ptrdiff_t at = id * h->shape[1];
    const ptrdiff_t end = at + h->shape[1];
    for (; at + BLOCK <= end; at += BLOCK)
        catch_up_vectors(h, entry, &c, divides, arrays_at(h, at), VECTORS);
    for (; at + LANES <= end; at += LANES)
        catch_up_vectors(h, entry, &c, divides, arrays_at(h, at), 1);
    if (at == end)
        return;
    const arrays row = arrays_at(h, at);
    arrays padded;
    vec tails[1 + FO_MAX_ELEMENT_SLOTS];
    EACH_ARRAY (k) {
        tails[k] = row.data[k] ? load_tail(row.data[k], end - at) : vec_splat(0);
        padded.data[k] = row.data[k] ? (char *)&tails[k] : NULL;
    }
    catch_up_vectors(h, entry, &c, divides, padded, 1);
    EACH_ARRAY (k)
        if (row.data[k])
            write_bytes(padded.data[k], row.data[k], (end - at) * sizeof(real));
}

static void catch_up(const void *history, int64_t id, int64_t since, char *scratch)
{
    (void)scratch;
    const fo_history *h = history;
    if (h->last.divides)
        catch_up_row(h, id, (int)(since - h->start), true);
    else
        catch_up_row(h, id, (int)(since - h->start), false);
}

const fo_history_kernels FO_FOR_PRECISION(fo_history_kernels) = {describe, catch_up};
