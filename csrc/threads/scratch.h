/* Memory that is kept between steps, since fresh pages would fault each time. */
#ifndef FO_SCRATCH_H
#define FO_SCRATCH_H

#include <stddef.h>

/* Each thread's scratch space holds a walker's, then a tile of a product, then a method's chunks.
 * None of them is on the stack, since the caller's may be as small as 32 KiB. */
enum { FO_CHUNKS_OFFSET = 640 * 1024, FO_THREAD_SCRATCH_BYTES = 768 * 1024 };

typedef struct fo_memory fo_memory;

/* One allocation of each kind is kept. */
typedef enum { FO_THREAD_SCRATCH, FO_WORKSPACE, FO_MEMORY_KINDS } fo_memory_kind;

/* Returns NULL if there is no memory. */
fo_memory *fo_borrow(fo_memory_kind kind, size_t bytes);
void fo_give_back(fo_memory_kind kind, fo_memory *memory); /* takes NULL too */
char *fo_bytes_of(fo_memory *memory);                      /* aligned to 64 */

static inline char *fo_scratch_of(fo_memory *scratch, int thread_index)
{
    return scratch ? fo_bytes_of(scratch) + (ptrdiff_t)thread_index * FO_THREAD_SCRATCH_BYTES
                   : NULL;
}

#endif
