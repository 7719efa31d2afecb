#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

#include "threads/os.h"
#include "threads/scratch.h"

enum { MOST_KEPT = 1 << 26 }; /* bytes of each kind but the threads' scratch space */

struct fo_memory {
    size_t size;
    char bytes[];
};

static fo_memory *_Atomic spares[FO_MEMORY_KINDS];

fo_memory *fo_borrow(fo_memory_kind kind, size_t bytes)
{
    fo_memory *memory = atomic_exchange(&spares[kind], NULL);
    if (memory && memory->size >= bytes)
        return memory;
    free(memory);
    if ((memory = fo_allocate(sizeof *memory + bytes + 64)))
        memory->size = bytes;
    return memory;
}

void fo_give_back(fo_memory_kind kind, fo_memory *memory)
{
    if (memory && kind != FO_THREAD_SCRATCH && memory->size > MOST_KEPT)
        free(memory);
    else if (memory)
        free(atomic_exchange(&spares[kind], memory));
}

char *fo_bytes_of(fo_memory *memory) { return memory->bytes + (-(uintptr_t)memory->bytes & 63); }
