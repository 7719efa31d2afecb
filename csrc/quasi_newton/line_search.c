/* Trial steps are chosen as by Moré and Thuente, "Line search algorithms with guaranteed sufficient
 * decrease" (1994), with more cases for a loss that is not finite, noisy or not smooth. */
#include <float.h>
#include <math.h>

#include "quasi_newton/line_search.h"

/* At a kink the slope jumps, and never flattens. After this many trials it need only have risen. */
enum { STRONG_TRIALS = 6 };

void fo_search_begin(fo_search *search, fo_search_options options, double epsilon, double loss,
                     double slope)
{
    const fo_sample start = {0, loss, slope};
    *search = (fo_search){.t = options.first_step,
                          .options = options,
                          .epsilon = epsilon,
                          .start = start,
                          .best = start,
                          .low = start,
                          .widths = {INFINITY, INFINITY},
                          .retreat = 0.5,
                          .least_change = INFINITY};
}

/* The minimum of the cubic through two samples; NaN if it has none. */
static double cubic_minimum(fo_sample a, fo_sample b)
{
    const double mean = a.slope + b.slope - 3 * (b.loss - a.loss) / (b.t - a.t);
    const double unit = fmax(fabs(mean), fmax(fabs(a.slope), fabs(b.slope)));
    const double square = mean / unit * (mean / unit) - a.slope / unit * (b.slope / unit);
    const double root = copysign(unit * sqrt(square), b.t - a.t);
    return a.t + (b.t - a.t) * ((root + mean - a.slope) / (b.slope - a.slope + 2 * root));
}

/* The minimum of the parabola through both losses and the first slope. */
static double parabola_minimum(fo_sample a, fo_sample b)
{
    const double width = b.t - a.t;
    return a.t + width / 2 * (a.slope / (a.slope - (b.loss - a.loss) / width));
}

/* Where the line through the two slopes is zero. */
static double secant_minimum(fo_sample a, fo_sample b)
{
    return a.t + (b.t - a.t) * (a.slope / (a.slope - b.slope));
}

static double nearer(double t, double a, double b) { return fabs(a - t) < fabs(b - t) ? a : b; }
static double farther(double t, double a, double b) { return fabs(a - t) > fabs(b - t) ? a : b; }

/* The next step after a trial whose loss is too high. */
static double after_rise(const fo_search *search, fo_sample now)
{
    const fo_sample low = search->low;
    const double cubic = cubic_minimum(low, now), parabola = parabola_minimum(low, now);
    if (nearer(low.t, cubic, parabola) == cubic)
        return cubic;
    /* Far up a steep wall the cubic's step is much too long, and the parabola's much too short. */
    if (low.t == 0 && search->bracketed && parabola > 0)
        return fmax(sqrt(cubic) * sqrt(parabola), 1e-3 * now.t);
    return (cubic + parabola) / 2;
}

/* The next step after a trial that is lower, and still slopes down. */
static double after_descent(const fo_search *search, fo_sample now)
{
    const fo_sample low = search->low;
    const double width = now.t - low.t;
    /* The reach grows, so that a first step that is far too short costs few trials. */
    const double reach = search->trials < 3 ? 4 : search->trials < 6 ? 16 : 256;
    const double limit =
        search->bracketed ? now.t + 0.66 * (search->high.t - now.t) : now.t + reach * width;
    if (fabs(now.slope) >= fabs(low.slope))
        return search->bracketed && isfinite(search->high.loss) ? cubic_minimum(now, search->high)
                                                                : limit;
    const double found = cubic_minimum(low, now), secant = secant_minimum(low, now);
    const double cubic = (found - now.t) * width > 0 ? found : limit;
    if (search->bracketed)
        return nearer(now.t, nearer(now.t, cubic, secant), limit);
    return fmax(now.t + 1.1 * width, fmin(limit, fmax(cubic, secant)));
}

/* Two losses that differ by less than this may differ by rounding alone. */
static double resolution(const fo_search *search)
{
    return 8 * search->epsilon * fabs(search->start.loss);
}

/* Ends a search that found no Wolfe step. The best trial is evaluated again, for its gradient. */
static fo_solver_status give_up(fo_search *search)
{
    if (search->best.t > 0 && !search->returned_to_best) {
        search->returned_to_best = true;
        const bool is_current = search->t == search->best.t;
        search->t = search->best.t;
        return is_current ? FO_ACCEPTED : FO_EVALUATE;
    }
    if (search->bracketed && !isfinite(search->high.loss))
        return FO_NOT_FINITE;
    const double seen = isfinite(search->least_change) ? search->least_change : 0;
    const double noise = fmax(seen, resolution(search));
    return search->promised <= 1000 * noise ? FO_NOISE : FO_NO_DESCENT;
}

/* Keeps the next step inside the bracket, and halves a bracket that shrinks too slowly. */
static fo_solver_status go_on(fo_search *search, double t)
{
    if (search->trials >= search->options.max_trials)
        return give_up(search);
    if (search->bracketed) {
        const double left = fmin(search->low.t, search->high.t);
        const double right = fmax(search->low.t, search->high.t), width = right - left;
        if (!(left < t && t < right) || width > 0.66 * search->widths[1])
            t = left + width / 2;
        search->widths[1] = search->widths[0];
        search->widths[0] = width;
        if (width <= 0.01 * right || width * -search->start.slope <= resolution(search) / 8)
            return give_up(search);
    }
    search->t = t;
    return FO_EVALUATE;
}

static void note_evidence(fo_search *search, fo_sample now)
{
    const fo_sample start = search->start;
    const double gain = now.slope > 0 ? -start.slope * secant_minimum(start, now) / 2
                                      : -(start.slope + now.slope) * now.t / 2;
    search->promised = fmax(search->promised, gain);
    if (now.loss != start.loss)
        search->least_change = fmin(search->least_change, fabs(now.loss - start.loss));
    if (now.loss < search->best.loss)
        search->best = now;
}

static bool is_float32(double x) { return fabs(x) <= FLT_MAX && (float)x == x; }

fo_solver_status fo_search_judge(fo_search *search, double loss, double arriving, double leaving)
{
    const fo_sample start = search->start, low = search->low;
    fo_sample now = {search->t, loss, arriving};
    const bool finite = isfinite(loss) && isfinite(arriving) && isfinite(leaving);
    search->trials++;
    if (search->returned_to_best)
        return finite && loss < start.loss ? FO_ACCEPTED : give_up(search);
    if (!finite) {
        search->high = (fo_sample){now.t, INFINITY, NAN};
        search->bracketed = true;
        const double share = low.t == 0 ? search->retreat : 0.5;
        search->retreat = fmax(share * share, 1e-4);
        return go_on(search, low.t + share * (now.t - low.t));
    }
    note_evidence(search, now);
    /* Float64 weights may have a loss that is computed in float32. */
    if (is_float32(start.loss) && is_float32(loss))
        search->epsilon = fmax(search->epsilon, FLT_EPSILON);

    const double enough = search->options.sufficient_decrease * now.t * start.slope;
    const double flat = -search->options.flattening * start.slope;
    const bool flattened = leaving >= -flat && (arriving <= flat || search->trials > STRONG_TRIALS);
    /* A loss that has not changed at all is too coarse to judge the step, so the slope does. */
    const bool fell = loss <= start.loss + enough || loss == start.loss;
    if (flattened && fell && loss <= search->best.loss) {
        search->wolfe = true;
        return FO_ACCEPTED;
    }

    /* Where rounding hides the change of the loss, the slopes tell it. */
    const double expected = (now.t - low.t) * (low.slope + arriving) / 2;
    if (fabs(loss - low.loss) <= resolution(search) && fabs(expected) <= resolution(search)) {
        if (flattened)
            return give_up(search);
        now.loss = low.loss + expected;
    }
    const bool rose = now.loss > low.loss || now.loss > start.loss + enough;
    const bool turned = !rose && now.slope * (now.t - low.t) >= 0;
    const double t = rose     ? after_rise(search, now)
                     : turned ? farther(now.t, cubic_minimum(low, now), secant_minimum(low, now))
                              : after_descent(search, now);
    if (rose || turned) {
        search->high = rose ? now : low;
        search->bracketed = true;
    }
    if (!rose)
        search->low = now;
    return go_on(search, t);
}

fo_solver_status fo_search_unmoved(fo_search *search)
{
    search->trials++;
    return search->bracketed ? give_up(search) : go_on(search, 100 * search->t);
}
