/* Rows that wait: the result of a dense step, at the cost of the rows that have a gradient.
 *
 * Give a tensor a history, and an FO_ROWS gradient with `as_dense`. The step may then update the
 * gradient's rows alone, and note its coefficients in the history. The other rows of the weights
 * and of the state are stale until they are caught up. The step decides: where rows cannot wait, or
 * where that would be slower, it catches up every row and updates them all.
 *
 * The history remembers the addresses of the arrays that it last stepped. They must stay valid
 * while rows are waiting, also through a step on other arrays. Calls that share a history must not
 * overlap, except that rows may be caught up between the phases of a step. */
#ifndef FASTOPTIM_WAITING_H
#define FASTOPTIM_WAITING_H

#include "fastoptim.h"

fo_history *fo_new_history(void); /* NULL if there is no memory */
void fo_free_history(fo_history *history);

bool fo_has_waiting_rows(const fo_history *history);

/* Brings these rows of axis 0 up to date, or all rows if `ids` is NULL. Ids may repeat, those below
 * zero count from the end, and those out of range are ignored. It cannot fail. */
void fo_catch_up_rows(fo_history *history, const int64_t *ids, ptrdiff_t count,
                      const fo_executor *executor);

#endif
