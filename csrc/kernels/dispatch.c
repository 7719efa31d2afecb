/* Finds the instruction sets that the CPU has and the OS saves, and holds the choice. */
#include <stdatomic.h>

#include "kernels/kernels.h"

#define KERNELS(name, isa)                                                                         \
    {name,                                                                                         \
     fo_plan_float32_##isa,                                                                        \
     fo_plan_float64_##isa,                                                                        \
     fo_sum_squares_##isa,                                                                         \
     fo_add_row_##isa,                                                                             \
     fo_transpose_##isa}

#ifdef __x86_64__
#include <cpuid.h>

FO_DECLARE_KERNELS(sse2);
FO_DECLARE_KERNELS(avx2);
FO_DECLARE_KERNELS(avx512);
static const fo_kernels kernels[] = {KERNELS("sse2", sse2), KERNELS("avx2", avx2),
                                     KERNELS("avx512", avx512)};

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

int fo_isa_count(void)
{
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };
    unsigned a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_F16C))
        return 1;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has_all(saved, SAVES_YMM) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2))
        return 1;
    const unsigned avx512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
    return has_all(saved, SAVES_ZMM) && has_all(b, avx512) ? 3 : 2;
}
#else
FO_DECLARE_KERNELS(neon);
static const fo_kernels kernels[] = {KERNELS("neon", neon)};

int fo_isa_count(void) { return 1; }
#endif

static atomic_int current;

const char *fo_isa_name(int isa) { return kernels[isa].name; }
int fo_get_isa(void) { return current; }
void fo_set_isa(int isa) { current = isa; }
const fo_kernels *fo_current_kernels(void) { return &kernels[current]; }
