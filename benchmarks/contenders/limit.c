/* The memory traffic of an optimizer step without its arithmetic: read the gradient, and read and
 * write every other stream. WIDTHS lists the bytes of an element in each stream, the gradient
 * first, from NARROWEST to WIDEST. A unit is the elements in one line of the narrowest stream. */
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define VECTOR 64
#define STREAM(to, x) _mm512_stream_si512((__m512i *)(to), (__m512i)(x))
#elif defined(__AVX__)
#define VECTOR 32
#define STREAM(to, x) _mm256_stream_si256((__m256i *)(to), (__m256i)(x))
#else
#define VECTOR 16
#define STREAM(to, x) (*(to) = (x))
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

typedef uint32_t vector __attribute__((vector_size(VECTOR)));

static const int widths[] = {WIDTHS};
enum { STREAMS = sizeof widths / sizeof *widths, LINE = 64, LARGEST_GROUP = 4 };
enum { MOST_VECTORS = LARGEST_GROUP * LINE * WIDEST / NARROWEST / VECTOR };

/* limit.py fills this in. */
typedef struct {
    char *streams[4];
    ptrdiff_t units;
    ptrdiff_t threads;
    ptrdiff_t group;     /* units loaded before any is stored: 1, 2 or 4 */
    ptrdiff_t distance;  /* bytes to prefetch ahead */
    ptrdiff_t hint;      /* 0 prefetches into L1, 1 into L2, and 2 as non-temporal */
    ptrdiff_t streaming; /* whether stores bypass the cache */
    ptrdiff_t lanes;     /* places that a thread reads from in turn: 1 or 2 */
    ptrdiff_t chunk;     /* units claimed at a time, from any share; 0 keeps to the thread's own */
} plan;

INLINE int bytes_in_unit(int stream) { return LINE * widths[stream] / NARROWEST; }

INLINE void prefetch(const char *address, ptrdiff_t hint)
{
    if (hint == 0)
        __builtin_prefetch(address, 0, 3);
    else if (hint == 1)
        __builtin_prefetch(address, 0, 2);
    else
        __builtin_prefetch(address, 0, 0);
}

INLINE void touch(const plan *p, ptrdiff_t unit, int group, int streaming, int ahead)
{
    vector loaded[STREAMS][MOST_VECTORS], gradient = {0};
    UNROLL
    for (int s = 0; s < STREAMS; s++) {
        const char *from = p->streams[s] + unit * bytes_in_unit(s);
        UNROLL
        for (int i = 0; i < group * bytes_in_unit(s) / VECTOR; i++) {
            if (ahead && i * VECTOR % LINE == 0)
                prefetch(from + i * VECTOR + p->distance, ahead - 1);
            loaded[s][i] = ((const vector *)from)[i];
            if (s == 0)
                gradient |= loaded[s][i];
        }
    }
    UNROLL
    for (int s = 1; s < STREAMS; s++) {
        vector *to = (vector *)(p->streams[s] + unit * bytes_in_unit(s));
        UNROLL
        for (int i = 0; i < group * bytes_in_unit(s) / VECTOR; i++) {
            if (streaming)
                STREAM(to + i, loaded[s][i] + gradient);
            else
                to[i] = loaded[s][i] + gradient;
        }
    }
}

INLINE void sweep(plan p, ptrdiff_t begin, ptrdiff_t end, int group, int streaming, int ahead)
{
    const ptrdiff_t lane = (end - begin) / (p.lanes * group) * group;
    for (ptrdiff_t unit = begin; unit < begin + lane; unit += group) {
        touch(&p, unit, group, streaming, ahead);
        if (p.lanes == 2)
            touch(&p, unit + lane, group, streaming, ahead);
    }
    for (ptrdiff_t unit = begin + p.lanes * lane; unit < end; unit++)
        touch(&p, unit, 1, 0, 0);
}

/* Each variant is compiled with its choices as constants. */
static void run_part(const plan *p, ptrdiff_t begin, ptrdiff_t end)
{
#define VARIANT(g, s, a)                                                                           \
    if (p->group == g && p->streaming == s && (p->distance ? p->hint + 1 : 0) == a)                \
        sweep(*p, begin, end, g, s, a);
#define HINTS(g, s) VARIANT(g, s, 0) VARIANT(g, s, 1) VARIANT(g, s, 2) VARIANT(g, s, 3)
    HINTS(1, 0) HINTS(2, 0) HINTS(4, 0) HINTS(1, 1) HINTS(2, 1) HINTS(4, 1)
}

void run(const plan *p)
{
    const ptrdiff_t n = p->units, threads = p->threads;
    if (threads == 1) {
        run_part(p, 0, n);
        return;
    }
    struct {
        _Alignas(2 * LINE) atomic_ptrdiff_t next;
    } shares[threads];
    for (ptrdiff_t share = 0; share < threads; share++)
        atomic_init(&shares[share].next, n * share / threads);
    const ptrdiff_t chunk = p->chunk ? p->chunk : n, visits = p->chunk ? threads : 1;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (ptrdiff_t own = 0; own < threads; own++) {
        for (ptrdiff_t visit = 0; visit < visits; visit++) {
            const ptrdiff_t share = (own + visit) % threads, end = n * (share + 1) / threads;
            for (ptrdiff_t at; (at = atomic_fetch_add(&shares[share].next, chunk)) < end;)
                run_part(p, at, at + chunk < end ? at + chunk : end);
        }
    }
}
