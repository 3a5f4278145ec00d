/* In the IQ1, IQ2 and IQ3 types, an index names four or eight weights at once, as a point of a grid. To gather points
   for every token would cost more than the product. So they are looked up once, and each weight gets a code of its own:

       codes     2 bits as in Q2_K, then any third bit as in Q5_K; or 4 bits as in Q4_K
       scales    a nibble for each 32 weights, or each 16
       shifts    in IQ1_M, a bit for each 8 weights
       d         float16

   A code is the rank of the weight in its grid, with any sign above it. Nothing is rounded. */

#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define EACH_BYTE 0x0101010101010101u

INLINE uint64_t load(const uint8_t *bytes, int count) {
    uint64_t value = 0;
    memcpy(&value, bytes, count);
    return value;
}

/* Bit i becomes byte i. */
INLINE uint64_t spread(unsigned bits) {
    return ((bits * EACH_BYTE & 0x8040201008040201u) + 127 * EACH_BYTE) >> 7 & EACH_BYTE;
}

/* Of eight signs, the last is not stored. It makes their count even. */
INLINE uint64_t even_signs(unsigned seven) { return spread((seven & 127) | __builtin_parity(seven & 127) << 7); }

INLINE uint64_t point(const uint8_t *grid, unsigned index) { return load(grid + 8 * index, 8); }
INLINE uint64_t two_points(const uint8_t *grid, unsigned first, unsigned second) {
    return load(grid + 4 * first, 4) | load(grid + 4 * second, 4) << 32;
}

/* Eight weights: their codes, a byte each, and the scale and shift that apply to them. */
typedef struct {
    uint64_t codes, scale, shift;
} Octet;

/* Octet o of the file's block `b`. The comments give the fields of a block, with their sizes in bytes. */
INLINE Octet octet_of(Type type, const uint8_t *b, const uint8_t *grid, int o) {
    int g = o / 4, i = o % 4;
    unsigned word;
    switch (type) {
    case IQ1_S: /* d, indices 32, high bits with scale and shift 16 */
        word = load(b + 34 + 2 * g, 2);
        return (Octet){point(grid, b[2 + o] | (word >> 3 * i & 7) << 8), word >> 12};
    case IQ1_M: /* indices 32, high bits with shift 16, scales with d 8 */
        word = b[32 + o / 2] >> 4 * (o % 2) & 15;
        return (Octet){point(grid, b[o] | (word & 7) << 8), load(b + 48 + o / 8 * 2, 2) >> o / 2 % 4 * 3 & 7, word >> 3};
    case IQ2_XXS: /* d, then for each group: indices 4, signs with scale 4 */
        word = load(b + 6 + 8 * g, 4);
        return (Octet){point(grid, b[2 + 8 * g + i]) | even_signs(word >> 7 * i) << 2, word >> 28};
    case IQ2_XS: /* d, indices with signs 64, scales 8 */
        word = load(b + 2 + 2 * o, 2);
        return (Octet){point(grid, word & 511) | even_signs(word >> 9) << 2, b[66 + g] >> i / 2 * 4 & 15};
    case IQ2_S: /* d, indices 32, signs 32, high bits 8, scales 8 */
        word = b[2 + o] | (b[66 + g] >> 2 * i & 3) << 8;
        return (Octet){point(grid, word) | spread(b[34 + o]) << 2, b[74 + g] >> i / 2 * 4 & 15};
    case IQ3_XXS: /* d, indices 64, signs with scales 32 */
        word = load(b + 66 + 4 * g, 4);
        return (Octet){two_points(grid, b[2 + 2 * o], b[3 + 2 * o]) | even_signs(word >> 7 * i) << 3, word >> 28};
    default: /* IQ3_S: d, indices 64, high bits 8, signs 32, scales 4 */
        word = b[66 + g] >> 2 * i;
        uint64_t ranks = two_points(grid, b[2 + 2 * o] | (word & 1) << 8, b[3 + 2 * o] | (word & 2) << 7);
        return (Octet){ranks | spread(b[74 + o]) << 3, b[106 + g / 2] >> g % 2 * 4 & 15};
    }
}

INLINE void recode_block(Type type, const uint8_t *b, const uint8_t *grid, uint8_t *out) {
    int bits = code_bits(type), scale_bytes = has_two_scales(type) ? 8 : 4;
    uint64_t planes[16] = {0}, scales = 0, shifts = 0, d = load(b, 2);
#pragma GCC unroll 32
    for (int o = 0; o < 32; o++) {
        Octet octet = octet_of(type, b, grid, o);
        int g = o / 4, i = o % 4;
        if (bits == 4) planes[g / 2 * 4 + i] |= octet.codes << g % 2 * 4;
        else planes[g / 4 * 4 + i] |= (octet.codes & 3 * EACH_BYTE) << g % 4 * 2;
        if (bits == 3) planes[8 + i] |= (octet.codes >> 2 & EACH_BYTE) << g;
        scales |= octet.scale << o * scale_bytes / 16 * 4;
        shifts |= octet.shift << o;
    }
    memcpy(out, planes, 32 * bits);
    memcpy(out + 32 * bits, &scales, scale_bytes);
    if (type == IQ1_M) { /* its d is in the top nibbles of the scales */
        memcpy(out + 32 * bits + scale_bytes, &shifts, 4);
        d = b[49] >> 4 | (b[51] & 240) | b[53] >> 4 << 8 | (b[55] & 240) << 8;
    }
    memcpy(out + LAYOUTS[type].spare, &d, 2);
}

static void recode_blocks(const void *job, ptrdiff_t first, ptrdiff_t last, int thread) {
    const Recoding *r = job;
    for (ptrdiff_t i = first; i < last; i++) switch (r->type) {
#define RECODE(name, weights, bytes, spare, stored, ...) \
    case name: recode_block(name, r->blocks + i * stored, r->grid, r->out + i * bytes); break;
            CODEBOOK_TYPES(RECODE)
        default:;
        }
}

Outcome recode(const void *job, int threads) {
    share(recode_blocks, job, ((const Recoding *)job)->count, threads);
    return DONE;
}
