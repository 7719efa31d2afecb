/* Scratch space for the walkers. One is kept between steps, since fresh pages would fault. */
#include <stdlib.h>

#include "step/step.h"

struct fo_scratch {
    int thread_count;
    char bytes[];
};

static struct fo_scratch *_Atomic spare;

struct fo_scratch *fo_borrow_scratch(int thread_count)
{
    struct fo_scratch *scratch = atomic_exchange(&spare, NULL);
    if (scratch && scratch->thread_count >= thread_count)
        return scratch;
    free(scratch);
    if ((scratch = malloc(sizeof *scratch + (size_t)thread_count * FO_SCRATCH_BYTES + 64)))
        scratch->thread_count = thread_count;
    return scratch;
}

void fo_return_scratch(struct fo_scratch *scratch) { free(atomic_exchange(&spare, scratch)); }

char *fo_scratch_of(struct fo_scratch *scratch, int thread_index)
{
    char *const aligned = scratch->bytes + (-(uintptr_t)scratch->bytes & 63);
    return aligned + (ptrdiff_t)thread_index * FO_SCRATCH_BYTES;
}
