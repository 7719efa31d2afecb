/* Converts between blocks of 8-bit codes and bfloat16, compiled once per instruction set.
 *
 * A code stands for the bfloat16 whose bits are base + (code << shift), and 0 for zero. Each block
 * takes the smallest shift with which its codes span its magnitudes, from the least to the
 * greatest. */
#include "kernels/kernels.h"
#include "kernels/storage.h"

enum { PAIR = 2 * LANES, PAIRS = FO_BLOCK_LENGTH / PAIR, CODES_AHEAD = 2048 };

#define RARELY(condition) __builtin_expect(!!(condition), 0)

/* The fields of a header. The top bit of a signed block's codes is their sign. */
enum { SHIFT = 0x7, SIGNED = 0x8, EXTREME = 0x10, BASE = 0x7fe0 };

/* The largest shift leaves two bits of mantissa. The two codes above the top code stand for
 * infinity and NaN, and occur only in a block marked EXTREME. */
enum { MAX_SHIFT = 5, COARSEST = 1 << MAX_SHIFT, TOP_SIGNED = 125, TOP_UNSIGNED = 253 };

/* Magnitudes, as the bits of a bfloat16. Above LARGEST, rounding up could reach infinity. */
enum { LARGEST = 0x7f60, INFINITE = 0x7f80, QUIET_NAN = 0x7fc0, SIZE = 0x7fff, SIGN = 0x8000 };

typedef struct {
    pair_u16 pairs[PAIRS];
} block;

typedef struct {
    _Alignas(VECTOR_BYTES) char bytes[FO_BLOCK_LENGTH];
} block_codes;

#define EACH_PAIR(k) _Pragma("GCC unroll 8") for (int k = 0; k < PAIRS; k++)

FO_INLINE int length_of(const fo_block_range *range, int number)
{
    return range->starts[number + 1] - range->starts[number];
}

/* The address may lie beyond its array, so it is not a pointer. */
FO_INLINE void fetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

FO_INLINE int top_code(unsigned header) { return header & SIGNED ? TOP_SIGNED : TOP_UNSIGNED; }

/* Decoding */

static void decode_nonfinite(uint16_t *values, const char *codes, unsigned header)
{
    for (int i = 0; i < FO_BLOCK_LENGTH; i++) {
        const int code = (uint8_t)codes[i], size = header & SIGNED ? code & 0x7f : code;
        if (size > top_code(header))
            values[i] = (code - size) << 8 | (size == top_code(header) + 1 ? INFINITE : QUIET_NAN);
    }
}

void FO_FOR_ISA(fo_decode_int8)(uint16_t *values, const fo_block_range *blocks)
{
    const fo_block_range range = *blocks;
    for (int number = 0; number < range.count; number++) {
        const char *codes = range.codes + range.starts[number];
        uint16_t *const to = values + range.starts[number], header;
        fetch((uintptr_t)codes + CODES_AHEAD);
        block_codes padded;
        if (RARELY(length_of(&range, number) < FO_BLOCK_LENGTH)) {
            padded = (block_codes){0};
            read_bytes(padded.bytes, codes, length_of(&range, number));
            codes = padded.bytes;
        }
        memcpy(&header, range.headers + FO_HEADER_BYTES * number, sizeof header);
        const unsigned shift = header & SHIFT;
        const uint16_t kept = header & SIGNED ? SIGN | 0x7f << shift : 0xff << shift;
        EACH_PAIR (k) {
            const pair_u16 code = sign_extended(codes + k * PAIR);
            const pair_u16 x =
                add_where_nonzero(code << shift & kept, pair_splat(header & BASE), code);
            memcpy(to + k * PAIR, &x, sizeof x);
        }
        if (RARELY(header & EXTREME))
            decode_nonfinite(to, codes, header);
    }
}

/* Encoding */

/* A short block is padded with zeros. */
FO_INLINE block load_block(const uint16_t *values, ptrdiff_t length)
{
    block b;
    EACH_PAIR (k)
        memcpy(&b.pairs[k], values + k * PAIR, sizeof b.pairs[k]);
    if (RARELY(length < FO_BLOCK_LENGTH))
        EACH_PAIR (k)
            b.pairs[k] &= (pair_u16)((pair_i16)pair_lane_numbers() < (int16_t)(length - k * PAIR));
    return b;
}

typedef union {
    pair_u16 all;
    uint16_t each[PAIR];
} lanes;

/* Each lane describes one block: its greatest magnitude, its least one other than zero, and SIGNED
 * if it has a negative value. */
typedef struct {
    lanes greatest, least, is_signed;
} extents;

FO_INLINE void clear(extents *e)
{
    e->greatest.all = e->least.all = e->is_signed.all = pair_splat(0);
}

FO_INLINE void measure(extents *e, int lane, const block *b)
{
    /* Adding SIZE keeps the magnitudes' order as signed numbers, but makes zero the largest. */
    pair_u16 signs = b->pairs[0], greatest = signs & SIZE, least = greatest + SIZE;
    EACH_PAIR (k)
        if (k) {
            signs |= b->pairs[k];
            greatest = max_i16(greatest, b->pairs[k] & SIZE);
            least = min_i16(least, (b->pairs[k] & SIZE) + SIZE);
        }
    e->greatest.each[lane] = ~lowest_i16(~greatest);
    e->least.each[lane] = lowest_i16(least) - SIZE;
    e->is_signed.each[lane] = any_negative(signs) * SIGNED;
}

/* A block with a magnitude over LARGEST is marked EXTREME, and encode_extreme chooses its header
 * again. */
FO_INLINE pair_u16 choose_headers(const extents *e)
{
    const pair_u16 greatest = e->greatest.all, is_signed = e->is_signed.all;
    const pair_u16 top = TOP_UNSIGNED - is_signed * ((TOP_UNSIGNED - TOP_SIGNED) / SIGNED);
    const pair_u16 ceiling = (greatest + (COARSEST - 1)) & BASE;
    const pair_u16 base = max_i16(subtract_to_zero(e->least.all & BASE, pair_splat(COARSEST)),
                                  ceiling - top * COARSEST);
    pair_u16 header = base | is_signed | ((pair_u16)((pair_i16)greatest > LARGEST) & EXTREME);
#pragma GCC unroll 5
    for (int shift = 0; shift < MAX_SHIFT; shift++)
        header -= (pair_u16)((pair_i16)(greatest - base) > (pair_i16)(top << shift));
    return header;
}

/* Each place in a block has an odd factor, and its random bits are that times the block's draw. */
FO_INLINE block random_factors(void)
{
    block b;
    EACH_PAIR (k)
        b.pairs[k] =
            folded_product((pair_lane_numbers() + (uint16_t)(k * PAIR + 1)) * 0x9e37, 0xa3b5) | 1;
    return b;
}

/* A size below the lowest code becomes zero in a signed block. In an unsigned block it becomes that
 * code, because a second moment divides: too large a one only shortens the step. */
FO_INLINE void encode_block(char *codes, const block *b, const block *factors, uint16_t draw,
                            unsigned header, bool is_signed)
{
    const unsigned shift = header & SHIFT;
    pair_u16 sizes[PAIRS];
    EACH_PAIR (k) {
        const pair_u16 size = is_signed ? b->pairs[k] & SIZE : b->pairs[k];
        const pair_u16 rounding = high_product(factors->pairs[k] * draw, 1 << shift);
        sizes[k] = subtract_to_zero(size + rounding, pair_splat(header & BASE)) >> shift;
    }
    EACH_PAIR (k)
        if (k % 2) {
            const quad_u8 size = saturated_u8(sizes[k - 1], sizes[k]);
            const quad_u8 x = saturated_i8(b->pairs[k - 1], b->pairs[k]);
            const quad_u8 code = bytes_in_element_order(
                is_signed ? size | (x & 0x80 & ~(quad_u8)(size == 0))
                          : size - ((quad_u8)(size == 0) & ~(quad_u8)(x == 0)));
            memcpy(codes + (k - 1) * PAIR, &code, sizeof code);
        }
}

/* Returns the header. A NaN loses its sign, which differs between CPUs. */
__attribute__((noinline)) static uint16_t encode_extreme(char *codes, const uint16_t *values,
                                                         int length, uint16_t draw)
{
    uint16_t tamed[FO_BLOCK_LENGTH] = {0};
    for (int i = 0; i < length; i++) {
        const int size = values[i] & SIZE, sign = size > INFINITE ? 0 : values[i] & SIGN;
        tamed[i] = sign | (size >= INFINITE ? 0 : size > LARGEST ? LARGEST : size);
    }
    const block finite = load_block(tamed, FO_BLOCK_LENGTH), factors = random_factors();
    extents e;
    clear(&e);
    measure(&e, 0, &finite);
    const unsigned header = choose_headers(&e)[0];
    encode_block(codes, &finite, &factors, draw, header, header & SIGNED);
    for (int i = 0; i < length; i++)
        if ((values[i] & SIZE) >= INFINITE)
            codes[i] =
                (char)(tamed[i] >> 8 | (top_code(header) + 1 + ((values[i] & SIZE) > INFINITE)));
    return header | EXTREME;
}

/* One random draw for each of several blocks. Without a key every draw is one half, which stays one
 * half when multiplied by any odd factor, and so rounds to nearest. */
FO_INLINE pair_u16 draws_from(const uint64_t *key, ptrdiff_t first)
{
    if (!key)
        return pair_splat(0x8000);
    const rng r = rng_start(*key, (uint32_t)first, 1);
    return in_element_order(hash_pair(r.counter, r.counter + r.advance));
}

/* Blocks are encoded in batches, so that one vector holds a batch's headers. Memory would be idle
 * meanwhile, so in each of the two passes, each block prefetches two lines from `ahead`. */
void FO_FOR_ISA(fo_encode_int8)(const fo_block_range *blocks, const uint16_t *values,
                                const uint64_t *key)
{
    const fo_block_range range = *blocks;
    const block factors = random_factors();
    for (int first = 0; first < range.count; first += PAIR) {
        const int count = range.count - first < PAIR ? range.count - first : PAIR;
        extents e;
        clear(&e);
        for (int i = 0, number = first; i < count; i++, number++) {
            fetch(range.ahead[0] + number * FO_FETCHED_BYTES);
            fetch(range.ahead[0] + number * FO_FETCHED_BYTES + 64);
            const block b = load_block(values + range.starts[number], length_of(&range, number));
            measure(&e, i, &b);
        }

        const lanes headers = {choose_headers(&e)}, draws = {draws_from(key, range.first + first)};
        for (int i = 0, number = first; i < count; i++, number++) {
            fetch(range.ahead[1] + number * FO_FETCHED_BYTES);
            fetch(range.ahead[1] + number * FO_FETCHED_BYTES + 64);
            const int at = range.starts[number], length = length_of(&range, number);
            const block b = load_block(values + at, FO_BLOCK_LENGTH);
            block_codes padded;
            char *codes = length < FO_BLOCK_LENGTH ? padded.bytes : range.codes + at;
            uint16_t header = headers.each[i];
            if (RARELY(header & EXTREME))
                header = encode_extreme(codes, values + at, length, draws.each[i]);
            else if (header & SIGNED)
                encode_block(codes, &b, &factors, draws.each[i], header, true);
            else
                encode_block(codes, &b, &factors, draws.each[i], header, false);
            memcpy(range.headers + FO_HEADER_BYTES * number, &header, sizeof header);
            if (RARELY(length < FO_BLOCK_LENGTH))
                write_bytes(padded.bytes, range.codes + at, length);
        }
    }
}
