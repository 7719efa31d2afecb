/* FTRL-Proximal. In place of the paper's z it keeps r = -z - p * (beta + sqrt(n)) / lr, which is
 * the gradient of the penalties at the weights. With r = 0 the rule starts from any weights, and
 * neither an edit of the weights nor a new rate makes them jump. */
#include "rule.h"

FO_RULE(ftrl, 2, 2, beta, l1, l2)

typedef struct {
    real rate, inverse_rate, beta, l1, l2, threshold;
} ftrl_coefficients;

static inline ftrl_coefficients ftrl_prepare(ftrl_options o, step_info *step)
{
    return (ftrl_coefficients){.rate = step->lr,
                               .inverse_rate = fmin(1 / step->lr, REAL_MAX),
                               .beta = root_eps(o.beta),
                               .l1 = fmin(o.l1, REAL_MAX),
                               .l2 = o.l2,
                               /* Without l1, -1 keeps a z that underflows from zeroing a weight. */
                               .threshold = o.l1 ? o.l1 : -1};
}

FO_INLINE vec ftrl_update(const ftrl_coefficients *c, element *e)
{
    const vec root = c->beta + vec_sqrt(e->state[0] += e->g * e->g);
    const vec pull = e->state[1] - e->g;
    const vec minus_z = root * e->p * c->inverse_rate + pull;
    const vec of_l1 = vec_min(vec_splat(c->l1), vec_max(vec_splat(-c->l1), minus_z));
    /* An infinite weight, used as a mask, stays as it is. */
    const vec p = (vec)((vec_mask)e->p & vec_is_finite(e->p));
    const vec shrunk = c->rate * ((of_l1 + c->l2 * p - pull) / (root + c->rate * c->l2));
    const vec move = vec_select((vec_mask)(vec_abs(minus_z) <= c->threshold), p, shrunk);
    e->state[1] = of_l1 + c->l2 * (p - move);
    return move;
}
