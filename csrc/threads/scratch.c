#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

#include "threads/scratch.h"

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
    if ((memory = malloc(sizeof *memory + bytes + 64)))
        memory->size = bytes;
    return memory;
}

void fo_give_back(fo_memory_kind kind, fo_memory *memory)
{
    if (memory)
        free(atomic_exchange(&spares[kind], memory));
}

char *fo_bytes_of(fo_memory *memory) { return memory->bytes + (-(uintptr_t)memory->bytes & 63); }
