/* The floating-point mode of the kernels: round to nearest, no traps, and subnormals as zero.
 * State that decays into the subnormal range would otherwise stay there and slow every step. */
#ifndef FO_FP_MODE_H
#define FO_FP_MODE_H

#include <stdint.h>

#ifdef __x86_64__
#include <xmmintrin.h>

typedef unsigned fp_mode;
enum { KERNEL_FP_MODE = 0x9fc0 }; /* MXCSR: FTZ, DAZ, and every exception masked */

static inline fp_mode get_fp_mode(void) { return _mm_getcsr(); }
static inline void set_fp_mode(fp_mode mode) { _mm_setcsr(mode); }
#else
typedef uint64_t fp_mode;
enum { KERNEL_FP_MODE = 1 << 24 }; /* FPCR: FZ */

static inline fp_mode get_fp_mode(void)
{
    fp_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void set_fp_mode(fp_mode mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#endif

/* Returns the mode to restore. */
static inline fp_mode enter_kernel_mode(void)
{
    const fp_mode previous = get_fp_mode();
    set_fp_mode(KERNEL_FP_MODE);
    return previous;
}

#endif
