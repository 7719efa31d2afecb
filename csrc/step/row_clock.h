/* A row clock holds, for each row of axis 0, the step up to which that row has been brought. Rows
 * without a gradient fall behind, and are caught up when they are next needed. */
#ifndef FO_ROW_CLOCK_H
#define FO_ROW_CLOCK_H

#include "fastoptim.h"
#include "threads/tasks.h"

/* Catches up one row, whose clock read `since`. */
typedef void fo_row_handler(const void *context, int64_t id, int64_t since, char *scratch);

typedef struct {
    int64_t *clock;
    int64_t now;
    const fo_view *view; /* Its rows are prefetched for the handler. */
    fo_row_handler *handler;
    const void *context;
} fo_catch_up_job;

/* Calls the handler once for each of these rows whose clock is not at `now`, and sets that clock to
 * `now`. Ids may repeat, those below zero count from the end, and those out of range are ignored.
 * NULL stands for the ids from 0 to count - 1. */
void fo_catch_up_late_rows(const fo_threads *threads, const fo_catch_up_job *job,
                           const int64_t *ids, ptrdiff_t count);

#endif
