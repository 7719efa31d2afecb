/* The key of a tensor's random bits in one step. It also depends on a sample of the weights, so
 * that a new optimizer does not repeat the draws of the last, and optimizers side by side do not
 * share theirs. Replicas and resumed runs have the same weights, and so the same key. */
#include <string.h>

#include "integers.h"
#include "step/step.h"

/* The sample is some evenly spaced runs of elements, in C order. The first update takes a larger
 * sample, because nothing else tells one new optimizer from another. */
enum { RUN_LENGTH = 64, RUNS = 8, FIRST_RUNS = 1024 };

/* SplitMix64's finalizer. */
static uint64_t scramble(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

/* The sum of the elements' leading 16 or 32 bits. */
static inline uint32_t checksum(const char *data, ptrdiff_t stride, int size, ptrdiff_t length)
{
    uint32_t sum = 0;
    for (ptrdiff_t i = 0; i < length; i++) {
        uint16_t half = 0;
        uint32_t word = 0;
        if (size == 2)
            memcpy(&half, data + i * stride, 2);
        else
            memcpy(&word, data + i * stride + size - 4, 4);
        sum += half + word;
    }
    return sum;
}

static uint32_t checksum_of_run(const fo_view *view, ptrdiff_t begin, ptrdiff_t end)
{
    const fo_array *a = &view->arrays[FO_WEIGHT];
    const int size = fo_format_size(a->format), last = view->ndim - 1;
    if (!a->strides || !view->ndim) /* Constant sizes let the compiler use vectors. */
        return size == 2   ? checksum(a->data + 2 * begin, 2, 2, end - begin)
               : size == 4 ? checksum(a->data + 4 * begin, 4, 4, end - begin)
                           : checksum(a->data + 8 * begin, 8, 8, end - begin);
    uint32_t sum = 0;
    while (begin < end) {
        const char *data = a->data;
        for (ptrdiff_t d = last, rest = begin; d >= 0; rest /= view->shape[d--])
            data += rest % view->shape[d] * a->strides[d];
        const ptrdiff_t in_row = view->shape[last] - begin % view->shape[last];
        const ptrdiff_t length = smaller(in_row, end - begin);
        sum += checksum(data, a->strides[last], size, length);
        begin += length;
    }
    return sum;
}

uint64_t fo_rounding_key(const fo_tensor *tensor, uint64_t seed)
{
    const uint64_t golden = 0x9e3779b97f4a7c15u;
    uint64_t key =
        scramble(scramble(scramble(seed + golden) + tensor->key) + golden * tensor->updates);
    const ptrdiff_t size = tensor->view.size, even = size / (tensor->updates ? RUNS : FIRST_RUNS);
    const ptrdiff_t spacing = even > RUN_LENGTH ? even : RUN_LENGTH;
    for (ptrdiff_t begin = 0; begin < size; begin += spacing) {
        const ptrdiff_t end = smaller(begin + RUN_LENGTH, size);
        key = scramble(key + checksum_of_run(&tensor->view, begin, end));
    }
    return key;
}
