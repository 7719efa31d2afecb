/* Reduces a view to the fewest axes, in the order that suits memory. */
#ifndef FO_AXES_H
#define FO_AXES_H

#include "fastoptim.h"

/* An element's C-order position is tracked as if it were one more operand, with steps of its own.
 */
enum { FO_POSITION = FO_OPERANDS };

typedef struct {
    ptrdiff_t length, steps[FO_OPERANDS + 1];
} fo_axis;

/* There are at least two axes. Kernels run along axis 0, and tiles span axes 0 and 1. */
typedef struct {
    int ndim;
    ptrdiff_t origin[FO_OPERANDS + 1];
    fo_axis axes[FO_MAX_DIMS];
    int short_axes;  /* if not 0, a run spans this many axes and a part of the next */
    bool transposed; /* some array runs along axis 1 */
} fo_layout;

/* The view must not be empty. The axes follow the weight's memory, or C order if asked. */
void fo_lay_out(fo_layout *layout, const fo_view *view, bool in_c_order);

#endif
