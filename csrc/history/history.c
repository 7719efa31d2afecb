#include <math.h>
#include <stdlib.h>

#include "history/history.h"

enum { LEAST_CAPACITY = 256, MOST_CAPACITY = 16384 };

fo_history *fo_new_history(void) { return calloc(1, sizeof(fo_history)); }

static void free_arrays(fo_history *h)
{
    free(h->clock);
    free(h->transitions);
    *h = (fo_history){0};
}

void fo_free_history(fo_history *history)
{
    if (history)
        free_arrays(history);
    free(history);
}

bool fo_has_waiting_rows(const fo_history *history) { return history->count; }

static double keep_of_root(const fo_idle_rule *rule)
{
    return rule->has_peak ? 1 : sqrt(rule->keep[1]);
}

/* A quadrature's weights must be >= 0 and shrink, so momentum must fade faster than the root. */
bool fo_can_record(const fo_idle_step *step)
{
    const fo_idle_rule *rule = &step->rule;
    return !rule->divides ||
           (rule->rate >= 0 && step->kept > 0 && rule->keep[0] < keep_of_root(rule));
}

static double eps_of(const fo_idle_rule *rule) { return rule->eps_inside + rule->eps_outside; }

static bool uses_slots_alike(const fo_idle_rule *a, const fo_idle_rule *b)
{
    return a->momentum == b->momentum && a->divides == b->divides && a->has_peak == b->has_peak &&
           !a->eps_inside == !b->eps_inside;
}

static bool has_arrays_of(const fo_history *h, const fo_view *view)
{
    bool same = h->clock && h->view.size == view->size && h->shape[0] == view->shape[0];
    for (int operand = FO_WEIGHT; operand < FO_AVERAGE; operand++)
        same &= h->view.arrays[operand].data == view->arrays[operand].data;
    return same && h->view.arrays[FO_WEIGHT].format == view->arrays[FO_WEIGHT].format;
}

bool fo_can_extend(const fo_history *h, const fo_view *view, const fo_idle_step *step)
{
    /* A leap in epsilon would spread a quadrature's points too far for it to be accurate. */
    const double eps = eps_of(&step->rule), last_eps = eps_of(&h->last);
    return has_arrays_of(h, view) &&
           (!h->count || (h->count < h->capacity && uses_slots_alike(&h->last, &step->rule) &&
                          eps <= 4 * last_eps && last_eps <= 4 * eps));
}

void fo_empty_history(fo_history *history)
{
    history->start = fo_present(history);
    history->count = history->first_open = 0;
}

/* Recording a step costs time in proportion to the entries, and a full history costs a pass over
 * the table. This capacity about minimizes the sum of the two. */
static int capacity_for(ptrdiff_t size)
{
    return (int)fmax(LEAST_CAPACITY, fmin(MOST_CAPACITY, sqrt(size) / 2));
}

bool fo_restart_history(fo_history *h, const fo_view *view)
{
    if (!h->clock || h->shape[0] != view->shape[0]) {
        free_arrays(h);
        h->capacity = capacity_for(view->size);
        h->clock = calloc(view->shape[0], sizeof *h->clock);
        h->transitions = malloc(
            h->capacity * (sizeof *h->transitions + sizeof *h->quadratures + sizeof *h->steps));
        if (!h->clock || !h->transitions) {
            free_arrays(h);
            return false;
        }
        h->quadratures = (fo_quadrature *)(h->transitions + h->capacity);
        h->steps = (fo_replayed_step *)(h->quadratures + h->capacity);
    }
    h->shape[0] = view->shape[0];
    h->shape[1] = view->size / view->shape[0];
    h->view = (fo_view){h->shape, view->size, .ndim = 2};
    for (int operand = FO_WEIGHT; operand < FO_AVERAGE; operand++)
        h->view.arrays[operand] = view->arrays[operand];
    return true;
}

/* Adds the point x with a weight to those of the quadrature, whose weights sum to `total`. This is
 * the update of Gragg and Harrod (1984). It changes the recurrence by plane rotations, which is
 * stable, and its first levels do not depend on the later ones. */
static void add_point(fo_quadrature *q, double total, double x, double weight)
{
    double cosine = 1, sine = 0, shift = 0; /* The cosine and the sine are squared. */
    for (int k = 0; k < FO_NODES; k++) {
        const double beta = k ? q->beta[k - 1] : total, sum = beta + weight, last_sine = sine;
        if (k)
            q->beta[k - 1] = cosine * sum;
        cosine = sum > 0 ? beta / sum : 1;
        sine = sum > 0 ? weight / sum : 0;
        const double next_shift = sine * (q->alpha[k] - x) - cosine * shift;
        q->alpha[k] -= next_shift - shift;
        shift = next_shift;
        weight = sine > 0 ? shift * shift / sine : last_sine * beta;
    }
    q->beta[FO_NODES - 1] = cosine * (q->beta[FO_NODES - 1] + weight);
}

static void extend_quadratures(fo_history *h)
{
    const fo_idle_rule *rule = &h->next.rule;
    const fo_replayed_step step = h->steps[h->count - 1] = (fo_replayed_step){
        rule->rate, eps_of(rule), rule->keep[0], keep_of_root(rule), rule->keep[1]};
    fo_quadrature *newest = &h->quadratures[h->count - 1];
    *newest =
        (fo_quadrature){.unit = step.eps / step.keep_root, .least = 1, .momentum = 1, .root = 1};
    for (int k = 0; k < FO_NODES; k++)
        newest->alpha[k] = 1;

    for (int i = h->first_open; i < h->count; i++) {
        fo_quadrature *q = &h->quadratures[i];
        q->root *= step.keep_root;
        const double weight = step.rate * q->momentum / q->root, x = step.eps / (q->root * q->unit);
        add_point(q, h->transitions[i].moved, x, weight);
        h->transitions[i].moved += weight;
        q->least = x < q->least ? x : q->least;
        q->momentum *= step.keep_momentum;
        q->steps++;
    }

    /* A quadrature ends once momentum has faded this much more than the variance's root. */
    const double negligible = h->view.arrays[FO_WEIGHT].format == FO_FLOAT64 ? 0x1p-52 : 0x1p-32;
    for (const fo_quadrature *q = &h->quadratures[h->first_open];
         h->first_open < h->count && !(q->momentum > negligible * q->root); q++)
        h->first_open++;
}

static void extend_transitions(fo_history *h)
{
    const fo_idle_step step = h->next;
    const int momentum = step.rule.momentum;
    const double rate = step.rule.divides ? 0 : step.rule.rate, keep = step.rule.keep[momentum];
    h->transitions[h->count - 1] = (fo_transition){.kept = 1, .keep = {1, 1, 1}};
    for (fo_transition *t = h->transitions; t < h->transitions + h->count; t++) {
        const double kept = t->kept, moved = t->moved, faded = t->keep[momentum];
        t->kept = step.kept * kept - rate * t->fed;
        t->moved = step.kept * moved + rate * faded;
        t->fed = keep * t->fed + step.fed * kept;
        for (int k = 0; k < FO_MAX_ELEMENT_SLOTS; k++)
            t->keep[k] = step.rule.keep[k] * t->keep[k] - (k == momentum ? step.fed * moved : 0);
    }
}

static bool changes_nothing(const fo_idle_step *step)
{
    bool nothing = step->kept == 1 && step->fed == 0 && step->rule.rate == 0 && !step->rule.divides;
    for (int k = 0; k < FO_MAX_ELEMENT_SLOTS; k++)
        nothing &= step->rule.keep[k] == 1;
    return nothing;
}

void fo_record_step(fo_history *history)
{
    if (changes_nothing(&history->next))
        return;
    history->count++;
    history->last = history->next.rule;
    extend_transitions(history);
    if (history->last.divides)
        extend_quadratures(history);
}
