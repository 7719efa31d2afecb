/* C leaves the order of operands open, so no expression here draws two random numbers. */
#include "workload.h"

#include <math.h>
#include <string.h>

#include "fastoptim.h"

enum { TENSORS = 3, STEPS = 6, MOST_ROWS = 40, MOST_LARGE_ROWS = 3000 };
typedef enum { C_ORDER, FORTRAN, SLICED, REVERSED, BROADCAST } layout;

/* Allocated to the byte, so that AddressSanitizer sees any access beyond it. */
typedef struct {
    char *base;
    ptrdiff_t count, strides[2];
} buffer;

typedef struct {
    ptrdiff_t shape[2];
    buffer buffers[FO_OPERANDS];
    buffer row_ids, bag_offsets, id_weights, factors[2], reduced[FO_MAX_SLOTS];
    bool sparse;
} storage;

uint64_t mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * 0x9e3779b97f4a7c15u;
    return hash ^ hash >> 29;
}

static int below(uint64_t *rng, int limit)
{
    *rng = *rng * 6364136223846793005u + 1442695040888963407u;
    return (int)((*rng >> 32) * limit >> 32);
}

static double between(uint64_t *rng, double low, double high)
{
    return low + (high - low) * below(rng, 1 << 30) * 0x1p-30;
}

static void store(char *to, const fo_array *array, double x)
{
    const float single = (float)x;
    const long double extended = x;
    uint64_t bits = 0;
    memcpy(&bits, &single, sizeof single);
    const void *from = &bits;
    if (array->format == FO_FLOAT64)
        from = &x;
    else if (array->format == FO_LONG_DOUBLE)
        from = &extended;
    else if (array->format == FO_BFLOAT16)
        bits >>= 16;
    else if (array->format == FO_FLOAT16) /* not subnormal: qemu 7.2 flushes those, unlike a CPU */
        bits = (bits & 0xbfff) | 0x0400;
    else if (array->format == FO_BOOL)
        bits = x > 0;
    else if (array->format != FO_FLOAT32)
        bits = (int64_t)(fo_formats[array->format].name[0] == 'u' ? 5 * fabs(x) : 5 * x);
    for (int i = 0; i < fo_format_size(array->format); i++)
        to[array->swapped ? fo_format_size(array->format) - 1 - i : i] = ((const char *)from)[i];
}

static fo_array make_array(buffer *b, const ptrdiff_t shape[2], fo_format format, layout order)
{
    const ptrdiff_t size = fo_format_size(format);
    const ptrdiff_t height = shape[0], width = shape[1];
    const ptrdiff_t steps[][2] = {[C_ORDER] = {width, 1},
                                  [FORTRAN] = {1, height},
                                  [SLICED] = {2 * width, 2},
                                  [REVERSED] = {-width, -1},
                                  [BROADCAST] = {0, 1}};
    free(b->base);
    b->count = order == SLICED      ? 2 * height * width - 1
               : order == BROADCAST ? width
                                    : height * width;
    b->base = calloc(b->count, size);
    REQUIRE(b->base);
    for (int axis = 0; axis < 2; axis++)
        b->strides[axis] = steps[order][axis] * size;
    return (fo_array){b->base + (order == REVERSED ? (b->count - 1) * size : 0),
                      order == C_ORDER ? NULL : b->strides, format, false};
}

static void fill(const buffer *b, const fo_array *array, uint64_t *rng)
{
    for (ptrdiff_t i = 0; i < b->count; i++)
        store(b->base + i * fo_format_size(array->format), array, between(rng, -1, 1));
}

static layout any_layout(uint64_t *rng, layout last)
{
    return below(rng, 2) ? C_ORDER : (layout)below(rng, last + 1);
}

/* A hyperparameter that is not named here is a decay rate, or can take the value of one. */
static double any_option(const char *name, uint64_t *rng)
{
    static const char *const switches[] = {"amsgrad",      "bias_correction", "centered",
                                           "eps_mode",     "lr_in_velocity",  "nesterov",
                                           "adjust_lr_fn", "overwrite",       "scale_parameter"};
    for (size_t i = 0; i < sizeof switches / sizeof *switches; i++)
        if (!strncmp(name, switches[i], strlen(switches[i])))
            return below(rng, 2);
    if (!strncmp(name, "layout", 6))
        return below(rng, 3);
    if (!strncmp(name, "action", 6))
        return below(rng, 2) ? 0 : below(rng, 5);
    if (!strncmp(name, "beta2_decay", 11) || !strncmp(name, "ns_coefficient2", 15))
        return between(rng, -1, -0.9);
    return strncmp(name, "eps", 3) ? between(rng, 0.5, 0.999) : 1e-6;
}

static fo_settings any_settings(int rule, bool fused, uint64_t *rng)
{
    fo_settings s = {
        .rule = rule, .low = -INFINITY, .high = INFINITY, .lr = between(rng, 0.001, 0.1)};
    double *option = s.options;
    for (const char *names = fo_rule_options(rule); *names; names += strcspn(names, ",")) {
        names += strspn(names, ", ");
        /* Muon's iteration is all products. */
        *option++ = strncmp(names, "ns_steps", 8) ? any_option(names, rng) : 5 * fused;
    }
    s.weight_decay = (double[]){0, 0, 0.1, 1e-6}[below(rng, 4)];
    s.clip_value = below(rng, 4) ? INFINITY : 0.5;
    s.ema = below(rng, 3) || fo_rule_averages(rule) ? 0 : 0.9;
    if (!below(rng, 4))
        s.low = -0.9, s.high = 0.8;
    s.decoupled = below(rng, 2);
    s.maximize = below(rng, 2);
    return s;
}

static void add_reduced_slots(fo_tensor *t, storage *s, const char *rule, fo_format full)
{
    static const struct {
        const char *rule;
        int slot;
        fo_extent extent;
    } slots[] = {{"nadam", 2, FO_PER_TENSOR},
                 {"schedule_free_adamw", 3, FO_PER_TENSOR},
                 {"schedule_free_adamw", 4, FO_PER_TENSOR},
                 {"rowwise_adagrad", 0, FO_PER_ROW},
                 {"adafactor", 1, FO_PER_MATRIX_ROW},
                 {"adafactor", 2, FO_PER_MATRIX_COLUMN}};
    for (size_t i = 0; i < sizeof slots / sizeof *slots; i++) {
        if (strcmp(rule, slots[i].rule))
            continue;
        const fo_extent extent = slots[i].extent;
        const ptrdiff_t shape[] = {
            1, extent == FO_PER_TENSOR ? 1 : s->shape[extent == FO_PER_MATRIX_COLUMN]};
        char *data = make_array(&s->reduced[slots[i].slot], shape, full, C_ORDER).data;
        t->reduced[slots[i].slot] = (fo_reduced_slot){data, full, extent};
        for (int k = 0; k < FO_MAX_ELEMENT_SLOTS && extent != FO_PER_TENSOR; k++)
            t->view.arrays[FO_STATE + k].data = NULL;
    }
}

/* A plain tensor is contiguous float32 or float64, like most real ones. */
static fo_tensor make_tensor(storage *s, const fo_settings *settings, bool plain, uint64_t *rng)
{
    fo_tensor t = {.view = {s->shape, s->shape[0] * s->shape[1], .ndim = 2}};
    t.key = below(rng, 1 << 30);
    const fo_format weight = below(rng, plain ? FO_FLOAT64 + 1 : FO_BFLOAT16 + 1);
    const fo_format full = weight == FO_FLOAT64 ? FO_FLOAT64 : FO_FLOAT32;
    const fo_format state =
        plain ? full : (fo_format[]){full, full, FO_BFLOAT16, FO_INT8_BLOCKS}[below(rng, 4)];
    t.view.int8 = fo_int8_layout_of(t.view.size, s->shape[0]);
    for (int operand = FO_WEIGHT; operand < (settings->ema ? FO_OPERANDS : FO_AVERAGE); operand++) {
        const fo_format format = operand == FO_WEIGHT                                     ? weight
                                 : operand == FO_AVERAGE                                  ? full
                                 : operand > FO_STATE && fo_rule_averages(settings->rule) ? full
                                                                                          : state;
        const layout order = plain ? C_ORDER : any_layout(rng, REVERSED);
        const ptrdiff_t bytes[] = {1, fo_int8_bytes(t.view.int8)};
        t.view.arrays[operand] = format == FO_INT8_BLOCKS
                                     ? make_array(&s->buffers[operand], bytes, format, C_ORDER)
                                     : make_array(&s->buffers[operand], s->shape, format, order);
    }
    fill(&s->buffers[FO_WEIGHT], &t.view.arrays[FO_WEIGHT], rng);
    add_reduced_slots(&t, s, fo_rule_name(settings->rule), full);
    s->sparse = !plain && !below(rng, 3);
    if (s->sparse && settings->ema)
        REQUIRE(t.average.row_until = calloc(s->shape[0], sizeof(int64_t)));
    return t;
}

/* Unless `fused`, the values are sixteenths, whose products round alike with or without fusing. */
static fo_matrix make_factor(buffer *b, ptrdiff_t batch, ptrdiff_t width, bool fused, uint64_t *rng)
{
    const fo_format format = below(rng, 4) ? FO_FLOAT32 : FO_FLOAT64;
    const fo_array array =
        make_array(b, (ptrdiff_t[]){batch, width}, format, any_layout(rng, BROADCAST));
    for (ptrdiff_t i = 0; i < b->count; i++)
        store(b->base + i * fo_format_size(format), &array,
              fused ? between(rng, -1, 1) : (below(rng, 33) - 16) / 16.0);
    return (fo_matrix){array.data, b->strides[0], b->strides[1], format};
}

/* Adds a product to the gradient that the tensor has, or puts it in its place. */
static void add_product(fo_tensor *t, storage *s, bool keeps_gradient, bool fused, uint64_t *rng)
{
    fo_gradient *g = &t->gradient;
    if (g->kind == FO_ROWS)
        g->row_values = t->view.arrays[FO_GRADIENT];
    if (g->kind == FO_ROWS || !keeps_gradient)
        t->view.arrays[FO_GRADIENT] = (fo_array){0};
    g->kind = FO_OUTER;
    g->batch = 1 + below(rng, t->view.size < 500 ? 300 : 12);
    g->a = make_factor(&s->factors[0], g->batch, s->shape[0], fused, rng);
    g->b = make_factor(&s->factors[1], g->batch, s->shape[1], fused, rng);
}

static int64_t *make_integers(buffer *b, ptrdiff_t count)
{
    return (int64_t *)make_array(b, (ptrdiff_t[]){1, count}, FO_INT64, C_ORDER).data;
}

/* The first bag has an id and a weight that is not zero, so a planted infinity reaches the sums. */
static void make_bags(fo_gradient *g, storage *s, uint64_t *rng)
{
    g->bags.count = 1 + below(rng, (int)g->row_count);
    int64_t *offsets = make_integers(&s->bag_offsets, g->bags.count + 1);
    for (ptrdiff_t k = 1; k < g->bags.count; k++) {
        const int64_t end = offsets[k - 1] + (k == 1) + below(rng, 4);
        offsets[k] = end < g->row_count ? end : g->row_count;
    }
    offsets[g->bags.count] = g->row_count;
    g->bags.offsets = offsets;
    if (below(rng, 2)) {
        const fo_format format = below(rng, FO_FLOAT64 + 1);
        g->bags.weights =
            make_array(&s->id_weights, (ptrdiff_t[]){1, g->row_count}, format, C_ORDER);
        fill(&s->id_weights, &g->bags.weights, rng);
    }
}

/* Few or many ids, spread evenly or crowded at the first rows, and plain or in bags. */
static void make_rows(fo_tensor *t, storage *s, uint64_t *rng)
{
    const int most = t->view.size > 10000 && below(rng, 2) ? MOST_LARGE_ROWS : MOST_ROWS;
    const ptrdiff_t count = 1 + below(rng, most);
    const bool skewed = below(rng, 2);
    int64_t *ids = make_integers(&s->row_ids, count);
    for (ptrdiff_t i = 0; i < count; i++)
        ids[i] = below(rng, skewed ? 1 + below(rng, (int)s->shape[0]) : (int)s->shape[0]);
    fo_gradient *g = &t->gradient;
    *g = (fo_gradient){FO_ROWS, ids, count, .as_dense = !below(rng, 3)};
    if (below(rng, 2))
        make_bags(g, s, rng);
    const ptrdiff_t shape[] = {g->bags.offsets ? g->bags.count : count, s->shape[1]};
    t->view.arrays[FO_GRADIENT] =
        make_array(&s->buffers[FO_GRADIENT], shape, below(rng, FO_FLOAT16 + 1), C_ORDER);
}

/* Returns whether it planted an infinity. */
static bool make_gradient(fo_tensor *t, storage *s, bool plain, bool may_spoil, uint64_t *rng)
{
    fo_array *g = &t->view.arrays[FO_GRADIENT];
    buffer *b = &s->buffers[FO_GRADIENT];
    t->gradient = (fo_gradient){.kind = FO_DENSE};
    if (s->sparse && below(rng, 4)) {
        make_rows(t, s, rng);
    } else if (plain) {
        *g = make_array(b, s->shape, t->view.arrays[FO_WEIGHT].format, C_ORDER);
    } else {
        static const fo_format kinds[] = {FO_FLOAT32, FO_FLOAT64, FO_BFLOAT16, FO_FLOAT16,
                                          FO_INT8,    FO_UINT8,   FO_BOOL,     FO_LONG_DOUBLE};
        fo_format format = kinds[below(rng, below(rng, 2) ? 4 : 8)];
        const layout order = any_layout(rng, BROADCAST);
        if (format == FO_INT8 || format == FO_UINT8)
            format += below(rng, 4); /* any of the four sizes */
        *g = make_array(b, s->shape, format, order);
        g->swapped = !below(rng, 8) && fo_format_size(g->format) > 1;
    }
    fill(b, g, rng);
    if (!may_spoil || !fo_formats[g->format].storable || below(rng, 12))
        return false;
    store(g->data, g, INFINITY);
    return true;
}

static uint64_t mix_bytes(uint64_t hash, const void *data, size_t size)
{
    uint64_t word;
    for (; size >= sizeof word; data = (const char *)data + sizeof word, size -= sizeof word) {
        memcpy(&word, data, sizeof word);
        hash = mix(hash, word);
    }
    word = 0;
    memcpy(&word, data, size);
    return mix(hash, word);
}

static uint64_t hash_written(const fo_tensor *tensors, const storage *stores)
{
    uint64_t hash = 0;
    for (int i = 0; i < TENSORS; i++)
        for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++) {
            const buffer *b = &stores[i].buffers[operand];
            if (b->base)
                hash = mix_bytes(hash, b->base,
                                 b->count * fo_format_size(tensors[i].view.arrays[operand].format));
        }
    return hash;
}

const char *scenario_rule(int number) { return fo_rule_name(number % fo_rule_count()); }

uint64_t run_scenario(int number, bool fused)
{
    uint64_t rng = mix(1, number + 2);
    const bool large = number >= FIRST_LARGE, largest = number == SCENARIOS - 1;
    const fo_settings settings = any_settings(number % fo_rule_count(), fused, &rng);
    fo_step_options options = {.seed = number, .grad_scale = below(&rng, 2) ? 1 : 0.3};
    options.clip_norm = number % 3 ? 0 : 2;
    options.nonfinite = below(&rng, FO_PROPAGATE + 1);

    fo_report reports[TENSORS] = {{0}};
    options.reports = below(&rng, 4) ? NULL : reports;

    storage stores[TENSORS] = {0};
    fo_tensor tensors[TENSORS];
    bool plain[TENSORS];
    for (int i = 0; i < TENSORS; i++) {
        for (int axis = 0; axis < 2; axis++)
            stores[i].shape[axis] = largest && !i ? 1900
                                    : large       ? 200 + below(&rng, 120)
                                                  : 1 + below(&rng, 45);
        if (large && !largest && i == 2) { /* rows that share blocks of int8 state */
            stores[i].shape[0] *= 30;
            stores[i].shape[1] /= 30;
        }
        if (!large && i == 2) /* rows that are merged without lists */
            stores[i].shape[1] = 1 + stores[i].shape[1] % 5;
        plain[i] = largest || !below(&rng, 4);
        tensors[i] = make_tensor(&stores[i], &settings, plain[i], &rng);
    }

    uint64_t hash = 0, written = hash_written(tensors, stores);
    for (int step = 0; step < (largest ? 1 : large ? 2 : STEPS); step++) {
        /* x86 and Arm make NaNs of different sign, so none is left to propagate. */
        const bool may_spoil = !largest && options.nonfinite != FO_PROPAGATE;
        bool spoiled = false;
        for (int i = 0; i < TENSORS; i++) {
            tensors[i].settings = i && !below(&rng, 10) ? NULL : &settings;
            if (!tensors[i].settings)
                continue;
            const bool infinite = make_gradient(&tensors[i], &stores[i], plain[i], may_spoil, &rng);
            if (!largest && (fused || !below(&rng, 4) || fo_why_unfit(&tensors[i])))
                add_product(&tensors[i], &stores[i], infinite || !below(&rng, 3), fused, &rng);
            if (fo_why_unfit(&tensors[i]))
                tensors[i].settings = NULL;
            spoiled |= infinite && tensors[i].settings;
        }
        options.executor = fo_pool_executor();
        const fo_result result = fo_run_step(tensors, TENSORS, &options);

        REQUIRE(result.outcome == (spoiled ? FO_NONFINITE : FO_OK));
        const uint64_t before = written;
        written = hash_written(tensors, stores);
        bool any_update = false;
        for (int i = 0; i < TENSORS; i++)
            any_update |= !spoiled && tensors[i].settings;
        REQUIRE(any_update == (written != before));
        hash = spoiled ? hash : mix_bytes(hash, reports, sizeof reports);
        hash = mix(mix(hash, written), spoiled ? result.tensor : 0);
        if (result.has_norm && !spoiled) {
            const double norm = result.norm.root * options.grad_scale / result.norm.factor;
            hash = mix_bytes(hash, &norm, sizeof norm);
        }
    }

    for (int i = 0; i < TENSORS; i++) {
        for (int operand = 0; operand < FO_OPERANDS; operand++)
            free(stores[i].buffers[operand].base);
        for (int k = 0; k < FO_MAX_SLOTS; k++)
            free(stores[i].reduced[k].base);
        free(stores[i].row_ids.base);
        free(stores[i].bag_offsets.base);
        free(stores[i].id_weights.base);
        free(stores[i].factors[0].base);
        free(stores[i].factors[1].base);
        free(tensors[i].average.row_until);
    }
    return hash;
}
