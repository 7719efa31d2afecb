/* Schedule-free AdamW. The iterate z takes the steps, and x is its weighted average. The weights
 * are the point y = beta1 * x + (1 - beta1) * z, so x needs no array. */
#include "rule.h"

FO_RULE(schedule_free_adamw, 2, 3, beta1, beta2, eps, warmup_steps, r, weight_lr_power, layout,
        action)

static const rule_traits schedule_free_adamw_traits = {.averages = true};

/* The slots after the second moment. */
enum { SCHEDULE_FREE_Z = 1, SCHEDULE_FREE_Y, SCHEDULE_FREE_LR_MAX, SCHEDULE_FREE_WEIGHT_SUM };

/* The values of `layout`. When the user edits the weights, z must move with them, or it would pull
 * them back. */
enum {
    SCHEDULE_FREE_ONLY_Z, /* The caller owns z, and moves it. */
    /* A copy of y shows each edit. It also holds the digits that bfloat16 weights lack, whose
     * rounding errors would add up in the average. */
    SCHEDULE_FREE_Z_AND_Y,
    SCHEDULE_FREE_Z_OFFSET /* The slot holds z - y, which follows an edit at no cost. */
};

/* The values of `action`. All but the first take a gradient of zero, and no second moment. */
enum {
    SCHEDULE_FREE_UPDATE,
    SCHEDULE_FREE_TO_AVERAGE,   /* moves the weights from y to x */
    SCHEDULE_FREE_FROM_AVERAGE, /* and back */
    SCHEDULE_FREE_SHOW_AVERAGE  /* moves them to x, and leaves the state as it is */
};

typedef struct {
    decay beta2;
    real eps, rate, weight_decay, low, high;
    real share, follow; /* y moves by share * (z - y), and by follow times z's own move */
    bool first, has_bounds, keeps_y, keeps_offset, rounds_y, writes_state;
    bool is_usual; /* not the first update, with SCHEDULE_FREE_Z_OFFSET and no bounds */
} schedule_free_adamw_coefficients;

static inline schedule_free_adamw_coefficients
schedule_free_adamw_prepare(schedule_free_adamw_options o, step_info *step)
{
    const double root_bias2 = sqrt(one_minus_power(o.beta2, step->t));
    schedule_free_adamw_coefficients c = {
        .beta2 = decay_of(o.beta2),
        .eps = root_eps(o.eps * root_bias2),
        .low = step->low,
        .high = step->high,
        .has_bounds = step->low > -INFINITY || step->high < INFINITY,
        .keeps_y = o.layout == SCHEDULE_FREE_Z_AND_Y,
        .keeps_offset = o.layout == SCHEDULE_FREE_Z_OFFSET,
        .rounds_y = o.layout == SCHEDULE_FREE_Z_AND_Y && step->weight_format == FO_BFLOAT16,
        .writes_state = o.action != SCHEDULE_FREE_SHOW_AVERAGE};
    if (o.action == SCHEDULE_FREE_UPDATE) {
        const double lr = step->lr * (step->t <= o.warmup_steps ? step->t / o.warmup_steps : 1);
        const double lr_max = step->scalars[SCHEDULE_FREE_LR_MAX] =
            fmax(lr, step->scalars[SCHEDULE_FREE_LR_MAX]);
        const double weight = power(step->t, o.r) * power(lr_max, o.weight_lr_power);
        const double weight_sum = step->scalars[SCHEDULE_FREE_WEIGHT_SUM] += weight;
        const double share = weight_sum ? weight / weight_sum : 0;
        c.rate = lr * root_bias2;
        c.weight_decay = lr * step->weight_decay;
        c.share = share;
        c.follow = 1 - o.beta1 * (1 - share);
        c.first = step->t == 1;
        c.is_usual = c.keeps_offset && !c.first && !c.has_bounds;
    } else {
        c.share = o.action == SCHEDULE_FREE_FROM_AVERAGE ? 1 - o.beta1 : 1 - 1 / o.beta1;
    }
    step->weight_decay = 0;
    return c;
}

/* The weight that stands for y: the nearest bfloat16, or y itself. */
FO_INLINE vec schedule_free_weight(const schedule_free_adamw_coefficients *c, vec y)
{
#if FO_BITS == 32
    if (c->rounds_y) {
        const vec_u32 bits = (vec_u32)y, nearest = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
        return vec_select(vec_is_finite((vec)nearest) & (vec_mask)(y == y), (vec)nearest, y);
    }
#endif
    (void)c;
    return y;
}

FO_INLINE vec schedule_free_bounded(const schedule_free_adamw_coefficients *c, vec x)
{
    return c->has_bounds ? vec_min(vec_splat(c->high), vec_max(vec_splat(c->low), x)) : x;
}

FO_INLINE vec schedule_free_move(const schedule_free_adamw_coefficients *c, element *e)
{
    const vec v = e->state[0] = average_in_square(c->beta2, e->state[0], e->g);
    vec y = e->p, z = e->state[SCHEDULE_FREE_Z];
    if (c->first) { /* The weights may have been set since the state was made. */
        z = c->keeps_offset ? vec_splat(0) : y;
    } else if (c->keeps_y) {
        const vec kept = e->state[SCHEDULE_FREE_Y], edit = y - kept;
        const vec_mask edited = (vec_mask)(y != schedule_free_weight(c, kept));
        z = vec_select(edited, vec_select(vec_is_finite(edit), z + edit, y), z);
        y = vec_select(edited, y, kept);
    }
    const vec offset = c->keeps_offset ? z : z - y;
    z = c->keeps_offset ? y + offset : z;

    /* An infinite weight, used as a mask, stays as it is. */
    const vec_mask finite = vec_is_finite(y);
    vec z_move = c->rate * (e->g / (vec_sqrt(v) + c->eps)) + c->weight_decay * y;
    /* x and y are averages of z, so they stay within its bounds. */
    const vec next_z = schedule_free_bounded(c, z - (vec)((vec_mask)z_move & finite));
    z_move = c->has_bounds ? z - next_z : z_move;
    const vec move = (vec)((vec_mask)(c->follow * z_move - c->share * offset) & finite);
    const vec next_y = schedule_free_bounded(c, y - move);

    if (c->writes_state) {
        const vec next_offset = (vec)((vec_mask)(offset - z_move + (y - next_y)) & finite);
        e->state[SCHEDULE_FREE_Z] = c->keeps_offset ? next_offset : next_z;
        e->state[SCHEDULE_FREE_Y] = next_y;
    }
    return c->rounds_y ? (vec)((vec_mask)(e->p - schedule_free_weight(c, next_y)) & finite) : move;
}

FO_INLINE vec schedule_free_adamw_update(const schedule_free_adamw_coefficients *c, element *e)
{
    if (__builtin_expect(!c->is_usual, 0))
        return schedule_free_move(c, e);
    /* With the flags as constants, the compiler drops their branches. */
    schedule_free_adamw_coefficients usual = *c;
    usual.first = usual.has_bounds = usual.keeps_y = usual.rounds_y = false;
    usual.keeps_offset = usual.writes_state = true;
    return schedule_free_move(&usual, e);
}
