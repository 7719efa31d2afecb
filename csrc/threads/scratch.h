/* Memory that is kept between steps, since fresh pages would fault each time. */
#ifndef FO_SCRATCH_H
#define FO_SCRATCH_H

#include <stddef.h>

typedef struct fo_memory fo_memory;

/* One allocation of each kind is kept. All but the first follow the size of a tensor, and are kept
 * only up to a limit. */
typedef enum {
    FO_THREAD_SCRATCH,
    FO_WORKSPACE,
    FO_FOUND_IDS,
    FO_MERGED_ROWS,
    FO_FACTORS,
    FO_STORED_PRODUCT,
    FO_MEMORY_KINDS
} fo_memory_kind;

/* Returns NULL if there is no memory. */
fo_memory *fo_borrow(fo_memory_kind kind, size_t bytes);
void fo_give_back(fo_memory_kind kind, fo_memory *memory); /* takes NULL too */
char *fo_bytes_of(fo_memory *memory);                      /* aligned to 64 */

#endif
