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

/* The running scalar is the product of mu over the steps. Below 2^-60 it changes no coefficient,
 * so it becomes zero there, which also ends its derivation early. */
static inline double nadam_extend(double product, nadam_options o, int64_t t)
{
    product *= nadam_mu(o, t);
    return product < 0x1p-60 ? 0 : product;
}

static inline nadam_coefficients nadam_prepare(nadam_options o, rule_moment *now)
{
    if (isnan(now->running)) {
        now->running = 1;
        for (int64_t t = 1; t < now->t && now->running != 0; t++)
            now->running = nadam_extend(now->running, o, t);
    }
    const double product = now->running = nadam_extend(now->running, o, now->t);
    const double mu = nadam_mu(o, now->t), mu_next = nadam_mu(o, now->t + 1);
    const double root_bias2 = sqrt(one_minus_power(o.beta2, now->t)), rate = now->lr * root_bias2;
    return (nadam_coefficients){.beta1 = decay_of(o.beta1),
                                .beta2 = decay_of(o.beta2),
                                .eps = root_eps(o.eps * root_bias2),
                                .gradient_rate = rate * (1 - mu) / (1 - product),
                                .momentum_rate = rate * mu_next / (1 - product * mu_next)};
}

FO_INLINE vec nadam_update(const nadam_coefficients *c, vec p, vec g, vec state[])
{
    const vec m = state[0] = average_in(c->beta1, state[0], g);
    const vec v = state[1] = average_in_square(c->beta2, state[1], g);
    return p - (c->gradient_rate * g + c->momentum_rate * m) / (vec_sqrt(v) + c->eps);
}
