/* Converts between blocks of 8-bit codes and bfloat16, compiled once per instruction set.
 *
 * A code stands for the bfloat16 whose bits are base + (code << shift), and 0 for zero. Each block
 * takes the smallest shift that reaches from its least size to its greatest. */
#include "kernels/halves.h"
#include "kernels/kernels.h"

enum { PAIR = 2 * LANES, PAIRS = FO_BLOCK_LENGTH / PAIR };

/* The fields of a header. The top bit of a signed block's codes is their sign. */
enum { SHIFT = 0x7, SIGNED = 0x8, EXTREME = 0x10, BASE = 0x7fe0 };

/* The largest shift leaves two bits of mantissa. Above the top code come infinity and NaN, which
 * only an extreme block has. */
enum { MAX_SHIFT = 5, COARSEST = 1 << MAX_SHIFT, TOP_SIGNED = 125, TOP_UNSIGNED = 253 };

/* Sizes in bfloat16's bits. Beyond the first, rounding up could reach infinity. */
enum { LARGEST = 0x7f60, INFINITE = 0x7f80, QUIET_NAN = 0x7fc0, SIZE = 0x7fff, SIGN = 0x8000 };

typedef struct {
    pair_u16 pairs[PAIRS];
} block;

typedef struct {
    _Alignas(VECTOR_BYTES) char bytes[FO_BLOCK_LENGTH];
} block_codes;

/* The block's elements are `at` to `at + length` of the range. */
typedef struct {
    ptrdiff_t number, at, length, left_in_segment;
} cursor;

FO_INLINE cursor cursor_at(const fo_block_range *range, ptrdiff_t number, ptrdiff_t at,
                           ptrdiff_t left_in_segment)
{
    ptrdiff_t length = left_in_segment < FO_BLOCK_LENGTH ? left_in_segment : FO_BLOCK_LENGTH;
    length = length < range->length - at ? length : range->length - at;
    return (cursor){number, at, length, left_in_segment};
}

FO_INLINE cursor next_block(const fo_block_range *range, cursor c)
{
    const ptrdiff_t left = c.left_in_segment - c.length;
    return cursor_at(range, c.number + 1, c.at + c.length, left ? left : range->segment);
}

#define EACH_BLOCK(c, range)                                                                       \
    for (cursor c = cursor_at(range, 0, 0, (range)->left_in_segment); c.length;                    \
         c = next_block(range, c))
#define EACH_PAIR(k) _Pragma("GCC unroll 8") for (int k = 0; k < PAIRS; k++)

FO_INLINE unsigned load_header(const fo_block_range *range, cursor c)
{
    uint16_t header;
    memcpy(&header, range->headers + FO_HEADER_BYTES * c.number, sizeof header);
    return header;
}

FO_INLINE void store_header(const fo_block_range *range, cursor c, uint16_t header)
{
    memcpy(range->headers + FO_HEADER_BYTES * c.number, &header, sizeof header);
}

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
    EACH_BLOCK (c, &range) {
        const char *codes = range.codes + c.at;
        block_codes padded;
        if (c.length < FO_BLOCK_LENGTH) {
            padded = (block_codes){0};
            read_bytes(padded.bytes, codes, c.length);
            codes = padded.bytes;
        }
        const unsigned header = load_header(&range, c), shift = header & SHIFT;
        const uint16_t base = header & BASE;
        const uint16_t kept = header & SIGNED ? SIGN | 0x7f << shift : 0xff << shift;
        EACH_PAIR (k) {
            const pair_u16 code = sign_extended(codes + k * PAIR);
            const pair_u16 x = add_where_nonzero(code << shift & kept, pair_splat(base), code);
            memcpy(values + c.at + k * PAIR, &x, sizeof x);
        }
        if (header & EXTREME)
            decode_nonfinite(values + c.at, codes, header);
    }
}

/* Encoding */

/* A short block is padded with zeros. */
FO_INLINE block load_block(const uint16_t *values, ptrdiff_t length)
{
    block b;
    EACH_PAIR (k)
        memcpy(&b.pairs[k], values + k * PAIR, sizeof b.pairs[k]);
    if (length < FO_BLOCK_LENGTH)
        EACH_PAIR (k)
            b.pairs[k] &= (pair_u16)((pair_i16)pair_lane_numbers() < (int16_t)(length - k * PAIR));
    return b;
}

/* Returns just EXTREME if a size is over LARGEST. */
FO_INLINE unsigned choose_header(const block *b)
{
    /* Adding SIZE keeps the order as signed numbers, but puts zero last. */
    pair_u16 signs = b->pairs[0], greatest = signs & SIZE, least = greatest + SIZE;
    EACH_PAIR (k)
        if (k) {
            signs |= b->pairs[k];
            greatest = max_i16(greatest, b->pairs[k] & SIZE);
            least = min_i16(least, (b->pairs[k] & SIZE) + SIZE);
        }
    const int high = ~lowest_i16(~greatest), low = (lowest_i16(least) + 1) & SIZE;
    if (high > LARGEST)
        return EXTREME;

    const unsigned is_signed = any_negative(signs) ? SIGNED : 0;
    const int reach = top_code(is_signed) * COARSEST, ceiling = (high + COARSEST - 1) & BASE;
    int base = (low & BASE) - COARSEST;
    base = base > ceiling - reach ? base : ceiling - reach;
    base = base > 0 ? base : 0;
    const unsigned span = high > base ? high - base - 1 : 0;
    const unsigned excess = is_signed ? span / TOP_SIGNED : span / TOP_UNSIGNED;
    return base | is_signed | (31 - __builtin_clz(2 * excess + 1));
}

/* A size below the lowest code becomes zero in a signed block. In an unsigned block it becomes that
 * code, because a second moment divides: too large a one only shortens the step. */
FO_INLINE void encode_block(char *codes, const block *b, const block *random, unsigned header,
                            bool is_signed)
{
    const unsigned shift = header & SHIFT;
    const pair_u16 base = pair_splat(header & BASE);
    pair_u16 sizes[PAIRS];
    EACH_PAIR (k) {
        const pair_u16 size = is_signed ? b->pairs[k] & SIZE : b->pairs[k];
        sizes[k] =
            subtract_to_zero(size + high_product(random->pairs[k], 1 << shift), base) >> shift;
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

/* A NaN loses its sign, which differs between CPUs. */
static unsigned encode_extreme(char *codes, const block *b, const block *random)
{
    uint16_t values[FO_BLOCK_LENGTH], tamed[FO_BLOCK_LENGTH];
    memcpy(values, b, sizeof values);
    for (int i = 0; i < FO_BLOCK_LENGTH; i++) {
        const int size = values[i] & SIZE, sign = size > INFINITE ? 0 : values[i] & SIGN;
        tamed[i] = sign | (size >= INFINITE ? 0 : size > LARGEST ? LARGEST : size);
    }
    const block finite = load_block(tamed, FO_BLOCK_LENGTH);
    const unsigned header = choose_header(&finite);
    encode_block(codes, &finite, random, header, header & SIGNED);
    for (int i = 0; i < FO_BLOCK_LENGTH; i++)
        if ((values[i] & SIZE) >= INFINITE)
            codes[i] =
                (char)(tamed[i] >> 8 | (top_code(header) + 1 + ((values[i] & SIZE) > INFINITE)));
    return header | EXTREME;
}

/* Each place in a block has an odd number, and its random bits are that times the block's own.
 * One half stays one half under an odd factor, which gives rounding to nearest. */
FO_INLINE block multipliers(bool nearest)
{
    block b;
    EACH_PAIR (k) {
        const pair_u16 place = pair_lane_numbers() + (uint16_t)(k * PAIR + 1);
        b.pairs[k] = nearest ? pair_splat(0x8000) : folded_product(place * 0x9e37, 0xa3b5) | 1;
    }
    return b;
}

FO_INLINE uint16_t odd_draw(uint64_t key, ptrdiff_t number)
{
    const uint64_t x = key + number * 0x9e3779b97f4a7c15u;
    return (x ^ x >> 32) * 0xbf58476d1ce4e5b9u >> 48 | 1;
}

/* The headers come first, in a pass of their own, so that no block waits for its header. */
void FO_FOR_ISA(fo_encode_int8)(const fo_block_range *blocks, const uint16_t *values,
                                const uint64_t *key)
{
    const fo_block_range range = *blocks;
    EACH_BLOCK (c, &range) {
        const block b = load_block(values + c.at, c.length);
        store_header(&range, c, choose_header(&b));
    }

    const block factors = multipliers(!key);
    const uint64_t own_key = key ? *key : 0;
    EACH_BLOCK (c, &range) {
        const unsigned header = load_header(&range, c);
        const uint16_t draw = odd_draw(own_key, range.first + c.number);
        const block b = load_block(values + c.at, c.length);
        block random;
        EACH_PAIR (k)
            random.pairs[k] = factors.pairs[k] * draw;
        block_codes padded;
        char *codes = c.length < FO_BLOCK_LENGTH ? padded.bytes : range.codes + c.at;
        if (header & EXTREME) {
            /* Copies, so that the originals can stay in registers. */
            const block copies[] = {b, random};
            store_header(&range, c, encode_extreme(codes, &copies[0], &copies[1]));
        } else if (header & SIGNED) {
            encode_block(codes, &b, &random, header, true);
        } else {
            encode_block(codes, &b, &random, header, false);
        }
        if (c.length < FO_BLOCK_LENGTH)
            write_bytes(padded.bytes, range.codes + c.at, c.length);
    }
}
