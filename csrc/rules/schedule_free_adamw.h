/* The weights are the point y = beta1 * x + (1 - beta1) * z, where x is the weighted average of z.
 */
#include "rule.h"

FO_RULE(schedule_free_adamw, 2, 2, beta1, beta2, eps, warmup_steps, r, weight_lr_power)

/* Its slots after the second moment. */
enum { SCHEDULE_FREE_Z = 1, SCHEDULE_FREE_LR_MAX, SCHEDULE_FREE_WEIGHT_SUM };

typedef struct {
    decay beta2;
    real eps, rate, weight_decay, share, follow, low, high;
    bool first, has_bounds;
} schedule_free_adamw_coefficients;

static inline schedule_free_adamw_coefficients
schedule_free_adamw_prepare(schedule_free_adamw_options o, step_info *step)
{
    const double lr = step->lr * (step->t <= o.warmup_steps ? step->t / o.warmup_steps : 1);
    const double lr_max = step->scalars[SCHEDULE_FREE_LR_MAX] =
        fmax(lr, step->scalars[SCHEDULE_FREE_LR_MAX]);
    const double weight = power(step->t, o.r) * power(lr_max, o.weight_lr_power);
    const double weight_sum = step->scalars[SCHEDULE_FREE_WEIGHT_SUM] += weight;
    const double share = weight_sum ? weight / weight_sum : 0;
    const double root_bias2 = sqrt(one_minus_power(o.beta2, step->t));
    const double weight_decay = lr * step->weight_decay;
    step->weight_decay = 0;
    return (schedule_free_adamw_coefficients){.beta2 = decay_of(o.beta2),
                                              .eps = root_eps(o.eps * root_bias2),
                                              .rate = lr * root_bias2,
                                              .weight_decay = weight_decay,
                                              .share = share,
                                              .follow = 1 - o.beta1 * (1 - share),
                                              .low = step->low,
                                              .high = step->high,
                                              .first = step->t == 1,
                                              .has_bounds =
                                                  step->low > -INFINITY || step->high < INFINITY};
}

FO_INLINE vec schedule_free_adamw_update(const schedule_free_adamw_coefficients *c, element *e)
{
    const vec v = e->state[0] = average_in_square(c->beta2, e->state[0], e->g);
    /* The weights may have been set since the state was made. */
    const vec z = c->first ? e->p : e->state[SCHEDULE_FREE_Z];
    /* An infinite weight, used as a mask, stays as it is. */
    const vec_mask finite = vec_is_finite(e->p);
    vec move = c->rate * (e->g / (vec_sqrt(v) + c->eps)) + c->weight_decay * e->p;
    vec next = z - (vec)((vec_mask)move & finite);
    if (c->has_bounds) { /* x and y are averages of z, so they stay within its bounds. */
        next = vec_min(vec_splat(c->high), vec_max(vec_splat(c->low), next));
        move = z - next;
    }
    e->state[SCHEDULE_FREE_Z] = next;
    return (vec)((vec_mask)(c->share * (e->p - z) + c->follow * move) & finite);
}

/* x = z + (y - z) / beta1 */
static inline double schedule_free_adamw_average_share(const void *options)
{
    schedule_free_adamw_options o;
    memcpy(&o, options, sizeof o);
    return 1 / o.beta1;
}

static const rule_traits schedule_free_adamw_traits = {
    .average_share = schedule_free_adamw_average_share, .average_slot = SCHEDULE_FREE_Z};
