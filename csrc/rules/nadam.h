#include "rule.h"

FO_RULE(nadam, 2, 2, beta1, beta2, eps, momentum_decay)

typedef struct {
    decay beta1, beta2;
    real eps, gradient_rate, momentum_rate;
} nadam_coefficients;

/* beta1 * (1 - 0.96^(t * momentum_decay) / 2) */
static inline double nadam_mu(nadam_options o, int64_t t)
{
    const double minus_log_096 = 0.040821994520255166;
    return o.beta1 * (1 + one_minus_exp(minus_log_096 * o.momentum_decay * t)) / 2;
}

/* The per-tensor slot that holds the product of mu over the steps. */
enum { NADAM_PRODUCT = 2 };

/* Below 2^-60 the product changes no coefficient. It is then set to zero, which also ends the loop
 * in nadam_prepare that recomputes it for a caller who does not store it. */
static inline double nadam_extend(double product, nadam_options o, int64_t t)
{
    product *= nadam_mu(o, t);
    return product < 0x1p-60 ? 0 : product;
}

static inline nadam_coefficients nadam_prepare(nadam_options o, step_info *step)
{
    double product = step->scalars[NADAM_PRODUCT];
    if (isnan(product)) {
        product = 1;
        for (int64_t t = 1; t < step->t && product != 0; t++)
            product = nadam_extend(product, o, t);
    }
    product = step->scalars[NADAM_PRODUCT] = nadam_extend(product, o, step->t);
    const double mu = nadam_mu(o, step->t), mu_next = nadam_mu(o, step->t + 1);
    const double root_bias2 = sqrt(one_minus_power(o.beta2, step->t)), rate = step->lr * root_bias2;
    return (nadam_coefficients){.beta1 = decay_of(o.beta1),
                                .beta2 = decay_of(o.beta2),
                                .eps = root_eps(o.eps * root_bias2),
                                .gradient_rate = rate * (1 - mu) / (1 - product),
                                .momentum_rate = rate * mu_next / (1 - product * mu_next)};
}

FO_INLINE vec nadam_update(const nadam_coefficients *c, element *e)
{
    const vec m = e->state[0] = average_in(c->beta1, e->state[0], e->g);
    const vec v = e->state[1] = average_in_square(c->beta2, e->state[1], e->g);
    return (c->gradient_rate * e->g + c->momentum_rate * m) / (vec_sqrt(v) + c->eps);
}

static inline fo_idle_rule nadam_idle(const void *coefficients)
{
    const nadam_coefficients *c = coefficients;
    return fo_idle_like_adam(c->beta1.keep, c->beta2.keep, c->momentum_rate, c->eps);
}

static const rule_traits nadam_traits = {.idle = nadam_idle};
