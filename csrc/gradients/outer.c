/* Opens an outer gradient: chooses its precision, and packs its factors or stores their product. */
#include <float.h>
#include <stdlib.h>

#include "gradients/outer.h"
#include "product/matmul.h"

/* This many multiply-adds take about as long as the update of one element. */
enum { MULTIPLY_ADDS_PER_UPDATE = 16 };

/* A product with fewer rows or columns than this is slow in tiles, whose runs are short or whose
 * packed elements are used only a few times. */
enum { SHORT_SIDE = 25 };

/* A product of this many elements stays in a core's own cache, so tiles would save nothing.
 * The limit is higher where tiles have costs of their own: a short side, a norm, or other terms. */
enum { FEW_ELEMENTS = 1 << 15 };

/* Where each row of a tile is visited by itself, a shorter row costs more than its elements. */
enum { SHORT_ROW = 256 };

/* With a longer batch, forming the product again takes longer than writing and reading it. */
enum { REFORMED_BATCH = 12, REFORMED_BATCH_IN_CACHE = 3, CACHED_ELEMENTS = 1 << 21 };

static fo_memory_kind memory_kind(const fo_outer *outer)
{
    return outer->is_stored ? FO_STORED_PRODUCT : FO_FACTORS;
}

bool fo_pack_outer(fo_source *source, fo_format precision)
{
    fo_outer *outer = source->data;
    fo_product *product = &outer->product;
    fo_product wanted = *product;
    wanted.precision = precision;
    const size_t bytes = outer->is_stored ? (size_t)source->size * fo_format_size(precision)
                                          : fo_packed_bytes(&wanted);
    fo_memory *memory = fo_borrow(memory_kind(outer), bytes);
    if (!memory)
        return false;
    fo_give_back(memory_kind(outer), outer->memory);
    outer->memory = memory;
    product->precision = precision;
    source->has_float64_range |= precision == FO_FLOAT64;
    if (!outer->is_stored) {
        fo_pack_product(product, fo_bytes_of(memory), source->threads);
        return true;
    }
    outer->stored = (fo_array){fo_bytes_of(memory), .format = precision};
    return fo_store_product(*product, outer->stored.data, source->threads) &&
           (!fo_has_other_terms(source->tensor) || fo_add_outer_terms(source));
}

static bool is_in_fortran_order(const fo_view *view)
{
    for (int operand = FO_WEIGHT; operand < FO_OPERANDS; operand++) {
        const fo_array *a = &view->arrays[operand];
        const ptrdiff_t size = fo_format_size(a->format);
        if (a->data &&
            !(a->strides && a->strides[0] == size && a->strides[1] == size * view->shape[0]))
            return false;
    }
    return true;
}

static void close_outer(fo_source *source)
{
    fo_outer *outer = source->data;
    fo_free_rows(outer->rows);
    fo_give_back(memory_kind(outer), outer->memory);
    free(outer);
}

/* The product has its factors' precision, as in NumPy. It is also float64 if it could overflow in
 * float32, or if other terms of a float64 weight's gradient are added to it. */
static bool pack_in_precision(fo_source *source)
{
    const fo_gradient *g = &source->tensor->gradient;
    const bool has_wide_weight = source->tensor->view.arrays[FO_WEIGHT].format == FO_FLOAT64;
    const bool wide = g->a.format == FO_FLOAT64 || g->b.format == FO_FLOAT64 ||
                      (has_wide_weight && fo_has_other_terms(source->tensor));
    if (!fo_pack_outer(source, wide ? FO_FLOAT64 : FO_FLOAT32))
        return false;
    source->exponent = fo_outer_exponent(source);
    return wide || source->exponent < FLT_MAX_EXP || fo_pack_outer(source, FO_FLOAT64);
}

static bool takes_transposed_tiles(const fo_source *source)
{
    const fo_tensor *tensor = source->tensor;
    return !source->in_c_order && !tensor->gradient.row_ids && is_in_fortran_order(&tensor->view);
}

/* Whether the layout of the weights would cut tiles into short runs. That includes all strided rows
 * which share a block of int8 state. */
static bool has_short_runs(const fo_source *source)
{
    const fo_view view = fo_select_operands(&source->tensor->view, ~(1u << FO_GRADIENT));
    if (takes_transposed_tiles(source))
        return fo_rounds_stochastically(&view) && view.shape[0] < SHORT_ROW;
    const fo_array *weight = &view.arrays[FO_WEIGHT];
    if (weight->strides && weight->strides[1] != fo_format_size(weight->format))
        return true;
    return !fo_is_flat(&view) && (view.shape[1] < SHORT_ROW || fo_rows_per_segment(&view) > 1);
}

/* Tiles spare a product a trip to memory. That gains nothing if it is small, or no larger
 * than its factors; and it loses if the product is needed twice and is slow to form, or if its runs
 * are short. */
static bool is_worth_storing(const fo_source *source)
{
    const fo_tensor *tensor = source->tensor;
    const ptrdiff_t *shape = tensor->view.shape, size = tensor->view.size;
    const ptrdiff_t batch = tensor->gradient.batch;
    const double factors = (double)batch * (shape[0] + shape[1]);
    const bool has_quick_norm =
        !fo_has_other_terms(tensor) && fo_has_quick_norm(shape[0], shape[1], batch);
    const bool is_needed_twice = source->walked_again || (source->wants_norm && !has_quick_norm);
    const int reformed = size <= CACHED_ELEMENTS ? REFORMED_BATCH_IN_CACHE : REFORMED_BATCH;
    const bool is_narrow = smaller(shape[0], shape[1]) < SHORT_SIDE;
    const ptrdiff_t few = is_narrow || source->wants_norm || fo_has_other_terms(tensor)
                              ? 4 * FEW_ELEMENTS
                              : FEW_ELEMENTS;
    const bool is_slow_to_form = is_narrow || batch > reformed;
    return size && (size <= few || size <= factors || has_short_runs(source) ||
                    (is_needed_twice && is_slow_to_form));
}

static bool open_outer(fo_source *source, fo_result *result)
{
    const fo_view *view = &source->tensor->view;
    const fo_gradient *g = &source->tensor->gradient;
    /* Broadcast factors take no memory, so the size of their packed copies could overflow. */
    const double packed = (double)g->batch * (view->shape[0] + view->shape[1] + FO_WIDEST_PANEL);
    fo_outer *outer = source->data = packed < 0x1p56 ? calloc(1, sizeof *outer) : NULL;
    if (!outer) {
        result->outcome = FO_NO_MEMORY;
        return false;
    }
    outer->is_stored = is_worth_storing(source);
    const bool t = outer->transposed = !outer->is_stored && takes_transposed_tiles(source);
    outer->product = (fo_product){.a = t ? g->b : g->a,
                                  .b = t ? g->a : g->b,
                                  .depth = g->batch,
                                  .rows = view->shape[t],
                                  .columns = view->shape[!t]};
    source->size = view->size;
    source->extra_work =
        outer->is_stored ? 0 : (double)view->size * g->batch / MULTIPLY_ADDS_PER_UPDATE;
    source->needs_scratch = true;
    source->has_dense_term = view->arrays[FO_GRADIENT].data;
    if (!g->row_ids || (outer->rows = fo_merge_rows(source, &g->row_values, result))) {
        if (pack_in_precision(source))
            return true;
        result->outcome = FO_NO_MEMORY;
    }
    close_outer(source);
    return false;
}

const fo_source_type fo_outer_source = {.open = open_outer,
                                        .walk = fo_walk_outer,
                                        .close = close_outer,
                                        .sum_squares = fo_outer_sum_squares,
                                        .sharpen = fo_sharpen_outer};
