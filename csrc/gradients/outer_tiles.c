/* Forms an outer gradient A^T B a tile at a time, and visits each tile while it is in the cache.
 * Tiles are grouped in regions, which threads share out. The product's depth is its batch: a
 * shallow one is limited by memory, and a deep one by its multiply-adds. */
#include "gradients/outer.h"

enum {
    REGION_COLUMNS = 4096,
    DEEP_REGION_TILES = 4,
    FEWEST_DEEP_REGIONS = 8,
    TILE_ROW_BYTES = 16384, /* the longest row that a tile may have */
    CACHED_FACTOR = 65536,  /* elements of B that stay in the second-level cache */
    ADDED_PER_TASK = 32768, /* elements of a stored product, when terms are added to it */
    SHORTEST_RUN = 2048,    /* elements of a tile of narrow rows */
    FEW_COLUMNS = 256       /* with fewer, tiles are tall */
};
_Static_assert((int)FO_TILE_BYTES <= FO_SOURCE_SCRATCH_BYTES, "no room for a tile");
_Static_assert(FO_TILE_BYTES / FO_MICRO_ROWS >= TILE_ROW_BYTES, "the tile is too wide");

typedef struct {
    const fo_outer *outer;
    const fo_walker *walker;
    fo_array dense; /* the array that is added to the product; its strides are `dense_steps` */
    ptrdiff_t dense_steps[2];
    fo_view view; /* the other operands, with the product's shape */
    ptrdiff_t shape[2], rows_per_segment;
    bool flat, shallow, may_join_rows;
    fo_walker relay; /* passes the view's runs on to `walker` */
    /* The gradient of the elements being visited, and the first one's row and column. */
    char *values;
    ptrdiff_t row, column;
} tiling;

static void relay_run(void *context, const fo_run *run)
{
    const tiling *t = context;
    const fo_product *p = &t->outer->product;
    fo_run whole = *run;
    if (t->flat) {
        const ptrdiff_t offset = run->position - (t->row * p->columns + t->column);
        whole.data[FO_GRADIENT] = t->values + offset * fo_format_size(p->precision);
        whole.formats[FO_GRADIENT] = p->precision;
        whole.continues = t->shallow;
        if (t->outer->transposed) {
            whole.position = (t->column + offset) * p->rows + t->row;
            whole.position_step = p->rows;
        }
    }
    t->walker->visit(t->walker->context, &whole);
}

static void visit(tiling *t, char *values, ptrdiff_t row, ptrdiff_t column, ptrdiff_t length)
{
    const ptrdiff_t position = row * t->shape[1] + column;
    t->values = values, t->row = row, t->column = column;
    if (t->flat) {
        fo_walk(&t->relay, &t->view, position, position + length);
        return;
    }
    ptrdiff_t shape[1];
    const fo_view whole_row = fo_row_view(&t->view, row, t->shape[1]);
    fo_view part = fo_slice_view(&whole_row, column, length, shape);
    part.arrays[FO_GRADIENT] = (fo_array){.data = values, .format = t->outer->product.precision};
    t->relay.position = position;
    fo_walk(&t->relay, &part, 0, length);
}

/* Makes each row of the tile a run, without the walker, which would add a tenth to the step of a
 * shallow product. It serves the usual case: flat operands in C order. */
static void visit_rows_directly(const tiling *t, const fo_tile *tile)
{
    const ptrdiff_t first = tile->row * t->shape[1] + tile->column;
    fo_run run;
    fo_fill_flat_run(&run, t->walker, &t->view, first, first + tile->columns);
    run.formats[FO_GRADIENT] = t->outer->product.precision;
    run.continues = t->shallow;
    for (ptrdiff_t i = 0; i < tile->rows; i++) {
        run.data[FO_GRADIENT] = NULL;
        fo_advance_run(&run, i ? t->shape[1] : 0);
        run.data[FO_GRADIENT] = tile->data + i * tile->row_step;
        t->walker->visit(t->walker->context, &run);
    }
}

/* A tile of whole rows is one run, which saves each row its own call and its own tail. */
static bool joins_rows(const tiling *t, const fo_tile *tile)
{
    return t->may_join_rows && tile->columns == t->shape[1];
}

static void visit_tile(tiling *t, const fo_tile *tile)
{
    if (joins_rows(t, tile)) {
        visit(t, tile->data, tile->row, 0, tile->rows * tile->columns);
        return;
    }
    if (t->flat && !t->outer->transposed && !fo_has_int8_state(&t->view)) {
        visit_rows_directly(t, tile);
        return;
    }
    for (ptrdiff_t i = 0; i < tile->rows; i++)
        visit(t, tile->data + i * tile->row_step, tile->row + i, tile->column, tile->columns);
}

static void add_run(void *context, const fo_run *run)
{
    const fo_product_kernels *kernels = context;
    kernels->add(run->data[FO_WEIGHT], run->data[FO_GRADIENT], run->formats[FO_GRADIENT],
                 run->length);
}

static void add_dense_term(const tiling *t, const fo_tile *tile)
{
    const fo_product *p = &t->outer->product;
    const ptrdiff_t shape[] = {tile->rows, tile->columns};
    const ptrdiff_t steps[] = {tile->row_step, fo_format_size(p->precision)};
    fo_view both = {shape, tile->rows * tile->columns, 2, .arrays = {t->dense}};
    both.arrays[FO_GRADIENT].data +=
        tile->row * t->dense_steps[0] + tile->column * t->dense_steps[1];
    both.arrays[FO_WEIGHT] =
        (fo_array){.data = tile->data, .strides = steps, .format = p->precision};
    const fo_walker adder = {.visit = add_run,
                             .context = (void *)fo_product_kernels_for(p),
                             .written = 1 << FO_WEIGHT,
                             .scratch = t->walker->scratch};
    fo_walk(&adder, &both, 0, both.size);
}

static void add_rows(const tiling *t, const fo_tile *tile)
{
    const fo_rows *rows = t->outer->rows;
    for (ptrdiff_t k = fo_first_row_from(rows, tile->row);
         k < rows->count && rows->ids[k] < tile->row + tile->rows; k++) {
        const fo_row_block block = {k, 1, tile->column, tile->columns};
        fo_product_kernels_for(&t->outer->product)
            ->add(tile->data + (rows->ids[k] - tile->row) * tile->row_step,
                  fo_read_rows(rows, block, t->walker->scratch), rows->format, tile->columns);
    }
}

static void add_terms(const tiling *t, const fo_tile *tile)
{
    if (t->dense.data)
        add_dense_term(t, tile);
    if (t->outer->rows)
        add_rows(t, tile);
}

static void start_tiling(tiling *t, const fo_outer *outer, const fo_view *view,
                         const fo_walker *walker)
{
    const bool transposed = outer->transposed;
    *t = (tiling){.outer = outer,
                  .walker = walker,
                  .dense = view->arrays[FO_GRADIENT],
                  .view = fo_select_operands(view, ~(1u << FO_GRADIENT)),
                  .shape = {outer->product.rows, outer->product.columns},
                  .rows_per_segment = fo_rows_per_segment(view),
                  .relay = *walker};
    const ptrdiff_t size = fo_format_size(t->dense.format);
    t->dense_steps[transposed] = t->dense.strides ? t->dense.strides[0] : view->shape[1] * size;
    t->dense_steps[!transposed] = t->dense.strides ? t->dense.strides[1] : size;
    t->dense.strides = t->dense_steps;
    t->view.shape = t->shape;
    for (int operand = FO_WEIGHT; operand < FO_OPERANDS && transposed; operand++)
        t->view.arrays[operand].strides = NULL;
    t->flat = fo_is_flat(&t->view);
    t->shallow = outer->product.depth <= FO_PARTIAL_DEPTH;
    const bool needs_positions = transposed && fo_rounds_stochastically(&t->view);
    t->may_join_rows = t->flat && !needs_positions;
    t->relay.visit = relay_run;
    t->relay.context = t;
    t->relay.in_c_order &= !t->flat;
}

typedef struct {
    const fo_source *source;
    fo_threads threads;
    ptrdiff_t rows; /* of each task */
} stored_sum;

static void add_to_stored_rows(void *context, ptrdiff_t task, int thread_index)
{
    const stored_sum *s = context;
    const fo_outer *outer = s->source->data;
    const fo_product *p = &outer->product;
    const ptrdiff_t size = fo_format_size(p->precision), row = task * s->rows;
    const fo_walker walker = {.scratch = fo_scratch_of(&s->threads, thread_index)};
    tiling t;
    start_tiling(&t, outer, &s->source->tensor->view, &walker);
    for (ptrdiff_t column = 0; column < p->columns; column += REGION_COLUMNS)
        add_terms(&t, &(fo_tile){row, smaller(s->rows, p->rows - row), column,
                                 smaller(REGION_COLUMNS, p->columns - column),
                                 outer->stored.data + (row * p->columns + column) * size,
                                 .row_step = p->columns * size});
}

bool fo_add_outer_terms(const fo_source *source)
{
    const ptrdiff_t *shape = source->tensor->view.shape;
    const ptrdiff_t rows = divide_up(ADDED_PER_TASK, shape[1]), tasks = divide_up(shape[0], rows);
    stored_sum s = {source, fo_at_most(source->threads, tasks / 2), rows};
    if (!fo_borrow_scratch(&s.threads, FO_SCRATCH_BYTES))
        return false;
    fo_run_tasks(&s.threads, tasks, false, add_to_stored_rows, &s);
    fo_give_back(FO_THREAD_SCRATCH, s.threads.scratch);
    return true;
}

/* The height of a tall tile. It is raised so that narrow rows make a long run, and so that rows
 * which share a block of int8 state are not split between tiles. It still fits its buffer. */
static ptrdiff_t tall_rows(const tiling *t)
{
    ptrdiff_t rows = FO_TILE_ROWS;
    while (rows % t->rows_per_segment)
        rows += FO_TILE_ROWS;
    return t->may_join_rows ? rows * divide_up(SHORTEST_RUN, rows * t->shape[1]) : rows;
}

/* A tile is as wide as it can be while its columns of B stay in the cache, because the update is
 * quicker on long runs. */
static ptrdiff_t tile_columns(const fo_product *p)
{
    ptrdiff_t columns = TILE_ROW_BYTES / fo_format_size(p->precision);
    while (columns > FO_TILE_COLUMNS && p->depth * columns > CACHED_FACTOR)
        columns /= 2;
    return columns;
}

/* A shallow product's tiles are one micro-tile high and are taken from left to right, so that the
 * weights are read in order. A deep one's are taken from top to bottom, so that they reuse the same
 * columns of B while those are in the cache. */
static void walk_region(tiling *t, fo_tile region)
{
    const fo_product *p = &t->outer->product;
    const bool tall = !t->shallow || p->columns < FEW_COLUMNS;
    const bool along = p->depth * region.columns <= CACHED_FACTOR;
    const ptrdiff_t rows = tall ? tall_rows(t) : FO_MICRO_ROWS;
    const ptrdiff_t columns = tile_columns(p);
    const ptrdiff_t down = divide_up(region.rows, rows),
                    across = divide_up(region.columns, columns);
    for (ptrdiff_t k = 0; k < down * across; k++) {
        const ptrdiff_t i = (along ? k / across : k % down) * rows;
        const ptrdiff_t j = (along ? k % across : k / down) * columns;
        fo_tile tile = {.row = region.row + i,
                        .rows = smaller(rows, region.rows - i),
                        .column = region.column + j,
                        .columns = smaller(columns, region.columns - j),
                        .data = t->walker->scratch + FO_SCRATCH_BYTES};
        if (joins_rows(t, &tile))
            tile.row_step = p->columns * fo_format_size(p->precision);
        fo_form_tile(p, &tile, false, t->flat && p->columns >= FO_WIDEST_PANEL ? &t->view : NULL);
        add_terms(t, &tile);
        visit_tile(t, &tile);
    }
}

/* Fewer rows in a region would read B more often, and more would leave threads without work. */
static fo_tile region_size(const tiling *t, const fo_source *source)
{
    const fo_product *p = &t->outer->product;
    const bool narrow = p->columns < FEW_COLUMNS;
    if (!t->shallow && !narrow && !source->in_c_order) {
        /* A region is one tile wide, so that all its tiles use the same columns of B. */
        const ptrdiff_t tiles = p->rows / FO_TILE_ROWS * divide_up(p->columns, FO_TILE_COLUMNS);
        const ptrdiff_t down = larger(1, smaller(DEEP_REGION_TILES, tiles / FEWEST_DEEP_REGIONS));
        return (fo_tile){.rows = down * FO_TILE_ROWS, .columns = FO_TILE_COLUMNS};
    }
    const bool tall = narrow || (p->rows >= 16 * FO_TILE_ROWS && p->depth > 32);
    return (fo_tile){.rows = tall ? tall_rows(t) : 2 * FO_MICRO_ROWS,
                     .columns = source->in_c_order ? p->columns : REGION_COLUMNS};
}

void fo_walk_outer(const fo_source *source, const fo_view *view, const fo_walker *walker,
                   ptrdiff_t begin, ptrdiff_t end)
{
    const fo_outer *outer = source->data;
    if (outer->is_stored) {
        fo_view with_product = *view;
        with_product.arrays[FO_GRADIENT] = outer->stored;
        fo_walk(walker, &with_product, begin, end);
        return;
    }
    tiling t;
    start_tiling(&t, outer, view, walker);
    const fo_product *p = &t.outer->product;
    const fo_tile largest = region_size(&t, source);
    const ptrdiff_t rows = largest.rows, columns = largest.columns;
    const ptrdiff_t across = divide_up(p->columns, columns),
                    regions = divide_up(p->rows, rows) * across;
    /* Region k belongs to the range that holds k * spacing. */
    const ptrdiff_t spacing = source->size / regions,
                    last = smaller(regions, divide_up(end, spacing));
    for (ptrdiff_t k = divide_up(begin, spacing); k < last; k++) {
        fo_tile region = {.row = k / across * rows, .column = k % across * columns};
        region.rows = smaller(rows, p->rows - region.row);
        region.columns = smaller(columns, p->columns - region.column);
        walk_region(&t, region);
    }
}
