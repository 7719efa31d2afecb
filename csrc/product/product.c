#include "product/product.h"

/* Columns that one task packs: whole panels, and whole cache lines of each row. */
enum { PACKED_A_COLUMNS = 96, PACKED_B_COLUMNS = 128 };

enum { SHORT_ROW_BYTES = 512 };

/* A thread must have more work than it costs to wake. */
enum { PACKED_PER_THREAD = 65536, MULTIPLY_ADDS_PER_THREAD = 1 << 20 };

/* The micro-kernel reads A in place if A's values for one row of C are contiguous, or if A is read
 * too few times to repay a copy. That is sooner repaid if each row of A lies in another page. */
static bool packs_a(const fo_product *p)
{
    const bool streams = p->a.row_step == fo_format_size(p->precision);
    const ptrdiff_t few = p->a.row_step > 0 && p->a.row_step < 4096 ? 512 : 128;
    return p->a.format != p->precision || !(streams || p->columns <= few || p->depth <= 8);
}

/* Whether the product is a vector of dot products, as for a linear model on a data frame. */
static bool has_contiguous_columns(const fo_product *p)
{
    const ptrdiff_t size = fo_format_size(p->precision);
    return p->rows == 1 && !p->copies_b && p->a.format == p->precision &&
           p->b.format == p->precision && p->a.row_step == size && p->b.row_step == size;
}

/* Otherwise B is read in place if its rows are contiguous, and it is read only a few times or they
 * are short. */
static bool packs_b(const fo_product *p)
{
    if (has_contiguous_columns(p))
        return false;
    const bool is_contiguous = p->b.column_step == fo_format_size(p->precision) || p->columns == 1;
    const bool is_short = p->b.row_step > 0 && p->b.row_step <= SHORT_ROW_BYTES;
    return p->copies_b || p->b.format != p->precision || !is_contiguous ||
           !(is_short || p->rows <= 4 * FO_MICRO_ROWS);
}

static size_t packed_b_bytes(const fo_product *p)
{
    const ptrdiff_t columns = packs_b(p) ? round_up(p->columns, FO_WIDEST_PANEL) : 0;
    return p->depth * columns * fo_format_size(p->precision);
}

size_t fo_packed_bytes(const fo_product *p)
{
    const ptrdiff_t rows = packs_a(p) ? round_up(p->rows, FO_MICRO_ROWS) : 0;
    return 64 + packed_b_bytes(p) + p->depth * rows * fo_format_size(p->precision);
}

/* A narrow B has a narrow panel, so that its rows lie close together and stay in the cache. */
static int packed_b_width(const fo_product *p)
{
    return (int)smaller(p->kernels->panel_width, round_up(p->columns, FO_NARROWEST_PANEL));
}

static void pack_columns(void *context, ptrdiff_t task, int thread_index)
{
    (void)thread_index;
    const fo_product *p = context;
    const ptrdiff_t b_tasks = p->packed_b ? divide_up(p->columns, PACKED_B_COLUMNS) : 0;
    const bool is_b = task < b_tasks;
    const ptrdiff_t most = is_b ? PACKED_B_COLUMNS : PACKED_A_COLUMNS;
    const ptrdiff_t first = (is_b ? task : task - b_tasks) * most;
    fo_matrix from = is_b ? p->b : p->a;
    from.data += first * from.column_step;
    char *const to = is_b ? p->packed_b : p->packed_a;
    p->kernels->pack(to + first * p->depth * fo_format_size(p->precision),
                     is_b ? packed_b_width(p) : FO_MICRO_ROWS, from, p->depth,
                     smaller(most, (is_b ? p->columns : p->rows) - first));
}

void fo_pack_product(fo_product *p, char *memory, const fo_threads *threads)
{
    p->kernels = fo_product_kernels_for(p);
    memory += -(uintptr_t)memory & 63;
    p->packed_b = packs_b(p) ? memory : NULL;
    p->packed_a = packs_a(p) ? memory + packed_b_bytes(p) : NULL;
    const ptrdiff_t rows = p->packed_a ? p->rows : 0, columns = p->packed_b ? p->columns : 0;
    const fo_threads some = fo_at_most(threads, p->depth * (rows + columns) / PACKED_PER_THREAD);
    const ptrdiff_t tasks =
        divide_up(columns, PACKED_B_COLUMNS) + divide_up(rows, PACKED_A_COLUMNS);
    fo_run_tasks(&some, p->depth ? tasks : 0, false, pack_columns, p);
}

fo_threads fo_threads_for_product(const fo_threads *threads, const fo_product *p)
{
    /* Reading B costs as much as eight rows do, transposing it as much as sixteen more, and
     * part of a vector as much as a whole one. */
    const bool transposes = p->b.row_step < p->b.column_step && !has_contiguous_columns(p);
    const double per_k = (double)(larger(p->rows, 8) + 16 * transposes) * larger(p->columns, 16);
    /* Writing the product costs as much as eight more terms. */
    const double useful = (p->depth + 8) * per_k / MULTIPLY_ADDS_PER_THREAD;
    return fo_at_most(threads, useful < FO_MAX_THREADS ? (ptrdiff_t)useful : FO_MAX_THREADS);
}

static void point_at_a(fo_micro_tile *micro, const fo_product *p, ptrdiff_t row, ptrdiff_t k)
{
    const ptrdiff_t size = fo_format_size(p->precision);
    micro->rows = (int)smaller(FO_MICRO_ROWS, p->rows - row);
    micro->a = p->packed_a ? (fo_matrix){p->packed_a + row * p->depth * size, FO_MICRO_ROWS * size,
                                         .column_step = size}
                           : (fo_matrix){p->a.data + row * p->a.column_step, p->a.row_step,
                                         .column_step = p->a.column_step};
    micro->a_tile_step = FO_MICRO_ROWS * (p->packed_a ? p->depth * size : p->a.column_step);
    micro->a.data += k * micro->a.row_step;
}

static void point_at_b(fo_micro_tile *micro, const fo_product *p, ptrdiff_t column, ptrdiff_t k)
{
    const ptrdiff_t size = fo_format_size(p->precision), panel_row = p->kernels->panel_width * size;
    micro->b_step = p->packed_b ? packed_b_width(p) * size : p->b.row_step;
    micro->panel_step = p->packed_b ? p->depth * panel_row : panel_row;
    micro->b = p->packed_b ? p->packed_b + column * p->depth * size : p->b.data + column * size;
    if (micro->by_columns) {
        micro->panel_step = p->b.column_step;
        micro->b = p->b.data + column * p->b.column_step;
    }
    micro->b += k * micro->b_step;
}

static void list_fetches(fo_micro_tile *micro, const fo_product *p, const fo_view *next,
                         ptrdiff_t row, ptrdiff_t column)
{
    micro->fetch_count = 0;
    for (ptrdiff_t i = row; next && i < row + FO_MICRO_ROWS && i < p->rows; i++)
        for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++)
            if (next->arrays[operand].data) {
                const int size = fo_format_size(next->arrays[operand].format);
                micro->fetch[micro->fetch_count].size = size;
                micro->fetch[micro->fetch_count++].data =
                    next->arrays[operand].data + (i * p->columns + column) * size;
            }
}

void fo_form_tile(const fo_product *p, fo_tile *tile, bool upper, const fo_view *next)
{
    const ptrdiff_t size = fo_format_size(p->precision), width = p->kernels->panel_width;
    if (!tile->row_step)
        tile->row_step = round_up(tile->columns * size, 64);
    const ptrdiff_t end = tile->column + tile->columns, bottom = tile->row + tile->rows;
    /* A narrow micro-tile is too little work for a call of its own. */
    const bool is_one_call = !next && !upper && tile->columns * size <= SHORT_ROW_BYTES;
    fo_micro_tile micro;
    micro.c_step = tile->row_step;
    micro.is_vector = p->rows == 1;
    micro.by_columns = has_contiguous_columns(p);
    ptrdiff_t k = 0;
    do { /* An empty sum still writes its zeros. */
        micro.depth = smaller(FO_PARTIAL_DEPTH, p->depth - k);
        micro.adds = tile->adds || k > 0;
        for (ptrdiff_t row = tile->row; row < bottom; row += micro.count * FO_MICRO_ROWS) {
            micro.count = is_one_call ? larger(1, (bottom - row) / FO_MICRO_ROWS) : 1;
            const ptrdiff_t column =
                upper && row > tile->column ? row / width * width : tile->column;
            if (column >= end)
                break;
            point_at_a(&micro, p, row, k);
            point_at_b(&micro, p, column, k);
            micro.columns = end - column;
            micro.c =
                tile->data + (row - tile->row) * tile->row_step + (column - tile->column) * size;
            list_fetches(&micro, p, k + FO_PARTIAL_DEPTH >= p->depth ? next : NULL, row, column);
            p->kernels->multiply(&micro);
        }
    } while ((k += FO_PARTIAL_DEPTH) < p->depth);
}
