#include "product/product.h"

/* Columns that one task packs: whole panels, and whole cache lines of each row. */
enum { PACKED_A_COLUMNS = 96, PACKED_B_COLUMNS = 128 };

/* A thread must have more work than it costs to wake. */
enum { PACKED_PER_THREAD = 65536, MULTIPLY_ADDS_PER_THREAD = 1 << 20 };

static ptrdiff_t smaller(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
static ptrdiff_t divide_up(ptrdiff_t a, ptrdiff_t b) { return (a + b - 1) / b; }
static ptrdiff_t round_up(ptrdiff_t a, ptrdiff_t b) { return divide_up(a, b) * b; }

/* The micro-kernel reads A in place if each row of C has a contiguous stream in it, or if it is
 * read too few times to repay a copy. */
static bool packs_a(const fo_product *p)
{
    const bool streams = p->a.row_step == fo_format_size(p->precision);
    return p->a.format != p->precision || !(streams || p->columns <= 128 || p->depth <= 8);
}

static size_t packed_b_bytes(const fo_product *p)
{
    return p->depth * round_up(p->columns, FO_WIDEST_PANEL) * fo_format_size(p->precision);
}

size_t fo_packed_bytes(const fo_product *p)
{
    const ptrdiff_t rows = packs_a(p) ? round_up(p->rows, FO_MICRO_ROWS) : 0;
    return 64 + packed_b_bytes(p) + p->depth * rows * fo_format_size(p->precision);
}

static void pack_columns(void *context, ptrdiff_t task, int thread_index)
{
    (void)thread_index;
    const fo_product *p = context;
    const ptrdiff_t b_tasks = divide_up(p->columns, PACKED_B_COLUMNS);
    const bool is_b = task < b_tasks;
    const ptrdiff_t most = is_b ? PACKED_B_COLUMNS : PACKED_A_COLUMNS;
    const ptrdiff_t first = (is_b ? task : task - b_tasks) * most;
    fo_matrix from = is_b ? p->b : p->a;
    from.data += first * from.column_step;
    char *const to = is_b ? p->packed_b : p->packed_a;
    p->kernels->pack(to + first * p->depth * fo_format_size(p->precision),
                     is_b ? p->kernels->panel_width : FO_MICRO_ROWS, from, p->depth,
                     smaller(most, (is_b ? p->columns : p->rows) - first));
}

void fo_pack_product(fo_product *p, char *memory, const fo_threads *threads)
{
    p->kernels = fo_in_precision(fo_current_kernels(), p->precision)->product;
    p->packed_b = memory + (-(uintptr_t)memory & 63);
    p->packed_a = packs_a(p) ? p->packed_b + packed_b_bytes(p) : NULL;
    const ptrdiff_t rows = p->packed_a ? p->rows : 0;
    const fo_threads some = fo_at_most(threads, p->depth * (rows + p->columns) / PACKED_PER_THREAD);
    const ptrdiff_t tasks =
        divide_up(p->columns, PACKED_B_COLUMNS) + divide_up(rows, PACKED_A_COLUMNS);
    fo_run_tasks(&some, p->depth ? tasks : 0, false, pack_columns, p);
}

fo_threads fo_threads_for_product(const fo_threads *threads, double multiply_adds)
{
    const double useful = multiply_adds / MULTIPLY_ADDS_PER_THREAD;
    return fo_at_most(threads, useful < FO_MAX_THREADS ? (ptrdiff_t)useful : FO_MAX_THREADS);
}

/* Rows beyond the product's repeat its last. */
static void point_at_a(fo_micro_tile *micro, const fo_product *p, ptrdiff_t row, ptrdiff_t k)
{
    const ptrdiff_t size = fo_format_size(p->precision);
    const char *const first = p->packed_a
                                  ? p->packed_a + (row * p->depth + k * FO_MICRO_ROWS) * size
                                  : p->a.data + k * p->a.row_step + row * p->a.column_step;
    micro->a_step = p->packed_a ? FO_MICRO_ROWS * size : p->a.row_step;
    for (int i = 0; i < FO_MICRO_ROWS; i++)
        micro->a[i] =
            first + smaller(i, p->rows - 1 - row) * (p->packed_a ? size : p->a.column_step);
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
    tile->row_step = round_up(tile->columns * size, 64);
    fo_micro_tile micro;
    micro.panel_step = p->depth * width * size;
    micro.c_step = tile->row_step;
    ptrdiff_t k = 0;
    do { /* An empty sum still writes its zeros. */
        micro.depth = smaller(FO_BLOCK_DEPTH, p->depth - k);
        micro.adds = k > 0;
        for (ptrdiff_t row = tile->row; row < tile->row + tile->rows; row += FO_MICRO_ROWS) {
            const ptrdiff_t column =
                upper && row > tile->column ? row / width * width : tile->column;
            micro.columns = tile->column + tile->columns - column;
            micro.b = p->packed_b + (column * p->depth + k * width) * size;
            micro.c =
                tile->data + (row - tile->row) * tile->row_step + (column - tile->column) * size;
            point_at_a(&micro, p, row, k);
            list_fetches(&micro, p, k + FO_BLOCK_DEPTH >= p->depth ? next : NULL, row, column);
            p->kernels->multiply(&micro);
        }
    } while ((k += FO_BLOCK_DEPTH) < p->depth);
}
