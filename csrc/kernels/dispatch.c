/* Finds the instruction sets that the CPU has and the OS saves, and holds the choice. */
#include <stdatomic.h>

#include "kernels/kernels.h"

#define DECLARE(name, isa) extern const fo_kernels name##_##isa;
#define LIST(name, isa) &name##_##isa,
FO_EACH_ISA(DECLARE, fo_kernels)
static const fo_kernels *const kernels[] = {FO_EACH_ISA(LIST, fo_kernels)};

#ifdef __x86_64__
#include <cpuid.h>

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

int fo_isa_count(void)
{
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };
    unsigned a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
        return 1;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has_all(saved, SAVES_YMM) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2))
        return 1;
    const unsigned avx512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
    return has_all(saved, SAVES_ZMM) && has_all(b, avx512) ? 3 : 2;
}
#else
int fo_isa_count(void) { return 1; }
#endif

static atomic_int current;

const char *fo_isa_name(int isa) { return kernels[isa]->name; }
int fo_get_isa(void) { return current; }
void fo_set_isa(int isa) { current = isa; }
const fo_kernels *fo_current_kernels(void) { return kernels[current]; }
