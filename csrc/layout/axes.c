#include "layout/axes.h"
#include "layout/walk.h"

/* Axes under SHORTEST_RUN are too short for a kernel call, so they are joined, up to a limit. */
enum { SHORTEST_RUN = 16, LARGEST_FOLD = 128 };

static ptrdiff_t magnitude(ptrdiff_t x) { return x < 0 ? -x : x; }

/* Keeps the axes longer than 1, pointing forwards in the leading array and sorted by its steps. */
static void collect_axes(fo_layout *layout, const fo_view *view, int lead)
{
    const bool needs_position = lead == FO_POSITION || fo_rounds_stochastically(view);
    ptrdiff_t inner_size = 1;
    for (int d = view->ndim - 1; d >= 0; inner_size *= view->shape[d--]) {
        if (view->shape[d] == 1)
            continue;
        fo_axis axis = {.length = view->shape[d]};
        for (int operand = 0; operand < FO_OPERANDS; operand++) {
            const fo_array *a = &view->arrays[operand];
            if (a->data)
                axis.steps[operand] =
                    a->strides ? a->strides[d] : inner_size * fo_format_size(a->format);
        }
        axis.steps[FO_POSITION] = needs_position ? inner_size : 0;
        if (axis.steps[lead] < 0)
            for (int operand = 0; operand <= FO_POSITION; operand++) {
                layout->origin[operand] += (axis.length - 1) * axis.steps[operand];
                axis.steps[operand] = -axis.steps[operand];
            }
        int place = layout->ndim++;
        for (; place > 0 && layout->axes[place - 1].steps[lead] > axis.steps[lead]; place--)
            layout->axes[place] = layout->axes[place - 1];
        layout->axes[place] = axis;
    }
}

static bool continues(const fo_axis *inner, const fo_axis *outer)
{
    for (int operand = 0; operand <= FO_POSITION; operand++)
        if (outer->steps[operand] != inner->steps[operand] * inner->length)
            return false;
    return true;
}

static void merge_axes(fo_layout *layout)
{
    int kept = 0;
    for (int d = 0; d < layout->ndim; d++)
        if (kept && continues(&layout->axes[kept - 1], &layout->axes[d]))
            layout->axes[kept - 1].length *= layout->axes[d].length;
        else
            layout->axes[kept++] = layout->axes[d];
    layout->ndim = kept;
}

static int fastest_axis(const fo_layout *layout, int operand)
{
    int best = 0;
    for (int d = 1; d < layout->ndim; d++) {
        const ptrdiff_t step = magnitude(layout->axes[d].steps[operand]);
        if (step && step < magnitude(layout->axes[best].steps[operand]))
            best = d;
    }
    return best;
}

static void swap_axes(fo_layout *layout, int a, int b)
{
    const fo_axis first = layout->axes[a];
    layout->axes[a] = layout->axes[b];
    layout->axes[b] = first;
}

/* The leading axes that are too short to run along, like those of a convolution's filter. */
static int count_short_axes(const fo_layout *layout)
{
    const fo_axis *axes = layout->axes;
    int count = 0;
    for (ptrdiff_t size = 1; count + 1 < layout->ndim; size *= axes[count++].length) {
        const bool positions_continue = axes[count + 1].steps[FO_POSITION] ==
                                        axes[count].steps[FO_POSITION] * axes[count].length;
        if (axes[count].length >= SHORTEST_RUN || size * axes[count].length > LARGEST_FOLD ||
            !positions_continue)
            break;
    }
    return count;
}

void fo_lay_out(fo_layout *layout, const fo_view *view, bool in_c_order)
{
    layout->ndim = 0;
    layout->transposed = false;
    for (int operand = 0; operand <= FO_POSITION; operand++)
        layout->origin[operand] = 0;
    collect_axes(layout, view,
                 in_c_order                     ? FO_POSITION
                 : view->arrays[FO_WEIGHT].data ? FO_WEIGHT
                                                : FO_GRADIENT);
    merge_axes(layout);
    if ((layout->short_axes = count_short_axes(layout)))
        return;
    while (layout->ndim < 2)
        layout->axes[layout->ndim++] = (fo_axis){.length = 1};

    for (int operand = 0; operand < FO_OPERANDS && !layout->transposed; operand++) {
        const int fastest = fastest_axis(layout, operand);
        if (fastest) {
            swap_axes(layout, 1, fastest);
            layout->transposed = true;
        }
    }
    if (!in_c_order && layout->axes[0].length < SHORTEST_RUN &&
        layout->axes[1].length > layout->axes[0].length)
        swap_axes(layout, 0, 1);
}
