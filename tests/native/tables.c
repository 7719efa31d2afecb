/* Steps a table whose rows wait, beside a twin that takes the full pass. */
#include <math.h>
#include <string.h>

#include "fastoptim_waiting.h"
#include "workload.h"

enum { ARRAYS = 1 + FO_MAX_ELEMENT_SLOTS, MOST_IDS = 700 };

static const struct {
    const char *rule;
    double options[FO_MAX_OPTIONS];
    bool coupled;
} cases[TABLE_SCENARIOS] = {{"adam", .options = {0.9, 0.999, 1e-8, 0, 1}},
                            {"adam", .options = {0.8, 0.9, 1e-6, 0, 1}},
                            {"adam", .options = {0.8, 0.99, 1e-8, 1, 1}},
                            {"adam", .options = {0.5, 0.99, 1e-12, 0, 1, 1}},
                            {"sgd", .options = {0.9, 0.1, 1}, .coupled = true},
                            {"momentum", .options = {0.9}},
                            {"rmsprop", .options = {0.99, 1e-8, 0.9, 1}},
                            {"adagrad", .options = {1e-10}}};

typedef struct {
    fo_tensor tensor;
    ptrdiff_t shape[2];
} table;

static double value_at(const fo_array *array, ptrdiff_t i)
{
    return array->format == FO_FLOAT64 ? ((double *)array->data)[i] : ((float *)array->data)[i];
}

static void make_table(table *t, ptrdiff_t height, ptrdiff_t width, fo_format format)
{
    *t = (table){.shape = {height, width}};
    t->tensor.view = (fo_view){t->shape, height * width, .ndim = 2};
    for (int k = 0; k < ARRAYS; k++) {
        fo_array *a = &t->tensor.view.arrays[FO_WEIGHT + k];
        *a = (fo_array){calloc(height * width, fo_format_size(format)), .format = format};
        REQUIRE(a->data);
    }
}

/* A row is compared by its norm, since the moves of one element may cancel. */
static uint64_t compare_row(uint64_t hash, const table *t, const table *twin, int64_t id)
{
    for (int k = 0; k < ARRAYS; k++) {
        const fo_array *a = &t->tensor.view.arrays[FO_WEIGHT + k];
        const fo_array *b = &twin->tensor.view.arrays[FO_WEIGHT + k];
        double error = 0, size = 0;
        for (ptrdiff_t i = id * t->shape[1]; i < (id + 1) * t->shape[1]; i++) {
            const double ours = value_at(a, i), dense = value_at(b, i);
            error += fabs(ours - dense);
            size += fabs(dense);
            uint64_t bits;
            memcpy(&bits, &ours, sizeof bits);
            hash = mix(hash, bits);
        }
        REQUIRE(error <= (a->format == FO_FLOAT64 ? 1e-9 : 2e-5) * size + 1e-30);
    }
    return hash;
}

static fo_settings settings_for(int number)
{
    fo_settings s = {.weight_decay = 0.01,
                     .decoupled = !cases[number].coupled,
                     .clip_value = INFINITY,
                     .low = -INFINITY,
                     .high = INFINITY};
    while (strcmp(fo_rule_name(s.rule), cases[number].rule))
        s.rule++;
    memcpy(s.options, cases[number].options, sizeof s.options);
    return s;
}

uint64_t run_table_scenario(int number)
{
    /* The first has enough ids for several threads, and the second outlasts its history. */
    const bool large = number == 0;
    const ptrdiff_t width = large ? 130 : 3 + 11 * number,
                    height = (large ? 400000 : 42000) / width;
    const int steps = large ? 6 : number == 1 ? 270 : 24, id_count = large ? MOST_IDS : 20;
    table tables[2];
    for (int i = 0; i < 2; i++)
        make_table(&tables[i], height, width, number % 3 == 2 ? FO_FLOAT64 : FO_FLOAT32);
    fo_history *history = tables[0].tensor.history = fo_new_history();
    float *values = malloc(id_count * width * sizeof *values);
    REQUIRE(history && values);

    fo_settings settings = settings_for(number);
    const fo_step_options options = {.grad_scale = 1, .executor = fo_pool_executor()};
    uint64_t random = number + 1, hash = 0;
    int64_t ids[MOST_IDS];
    for (int step = 0; step < steps; step++) {
        for (int k = 0; k < id_count; k++)
            ids[k] = (random = mix(random, k + 1)) % height;
        if (step % 2) {
            fo_catch_up_rows(history, ids, id_count, &options.executor);
            for (int k = 0; k < id_count; k++)
                hash = compare_row(hash, &tables[0], &tables[1], ids[k]);
        }
        for (ptrdiff_t i = 0; i < id_count * width; i++)
            values[i] = ldexpf(1 + i % 5, -(int)((random = mix(random, i)) % 36));
        settings.lr = 0.01 * (1 + step % 7);
        for (int i = 0; i < 2; i++) {
            fo_tensor *t = &tables[i].tensor;
            t->settings = &settings;
            t->view.arrays[FO_GRADIENT] = (fo_array){(char *)values, .format = FO_FLOAT32};
            t->gradient = (fo_gradient){FO_ROWS, ids, id_count, .as_dense = true};
            REQUIRE(fo_run_step(t, 1, &options).outcome == FO_OK);
        }
        REQUIRE(fo_has_waiting_rows(history));
    }

    fo_catch_up_rows(history, (int64_t[]){-1, height, -height - 1}, 3, &options.executor);
    fo_catch_up_rows(history, NULL, 0, &options.executor);
    REQUIRE(!fo_has_waiting_rows(history));
    for (int64_t id = 0; id < height; id++)
        hash = compare_row(hash, &tables[0], &tables[1], id);
    for (int k = 0; k < 2 * ARRAYS; k++)
        free(tables[k % 2].tensor.view.arrays[FO_WEIGHT + k / 2].data);
    fo_free_history(history);
    free(values);
    return hash;
}
