/* The inner loops of a product: TILE_PANELS panels by TILE_TOKENS tokens, over a strip of columns that has been unpacked
   into the first-level cache. */

enum {
    TILE_PANELS = 2,     /* a tile's sums fill half of AVX2's 16 registers */
    TILE_TOKENS = 4,
    TILE_ROWS = TILE_PANELS * LANES,
    STRIP_GROUPS = 16,   /* a multiple of the 8 groups in a K block */
    STRIP_COLUMNS = 256, /* in floats */
    TASK_ROWS = 64,      /* rows that reuse a strip of activations from the second-level cache */
};

/* 32 activations as scale * q. The sums meet the weights' `min`. */
typedef struct {
    int32_t q[8];
    float scale, sum, half_sums[2];
    uint32_t starts[3]; /* see is_centred: for each half of Q6_K, and for Q5_0 */
} Q8Block;

/* The integer sum of such a type starts at -zero point * activations, which saves a product with `min`. And codes of 5
   and 6 bits overflow a sum in int16 halfway through their weights of one scale, but centred they just fit: the sum may
   wrap around on the way. */
INLINE bool is_centred(Type type) {
#ifdef X86
    return type == Q5_0 || type == Q6_K;
#endif
    return false;
}

/* A lane of Partial that holds `whole`. In int16, `upper` of that is in the half that a word's last two bytes go to. */
INLINE uint32_t as_lane(uint32_t whole, uint32_t upper) {
#ifdef SUMS_IN_INT16
    return (uint16_t)(whole - upper) | upper << 16;
#endif
    return whole;
}

INLINE void quantize_block(const float *restrict x, Q8Block *restrict out) {
    int32_t top = 0, q[32];
    float largest;
    ROLLED for (int i = 0; i < 32; i++) { /* as integers, magnitudes keep their order, and NaN is above them all */
        int32_t bits;
        memcpy(&bits, x + i, 4);
        top = (bits & INT32_MAX) > top ? bits & INT32_MAX : top;
    }
    memcpy(&largest, &top, 4);
    float inverse = largest > 1e-30f ? 127 / largest : 0;
    out->scale = largest / 127 + largest * 0; /* NaN if any activation is not finite */
    for (int i = 0; i < 32; i += LANES) *(i32v *)(q + i) = nearest(*(const f32v *)(x + i) * inverse);
    ROLLED for (int i = 0; i < 32; i++) ((int8_t *)out->q)[i] = q[i];
    uint32_t whole[2] = {0}, upper[2] = {0};
    EACH_HALF {
        ROLLED for (int i = 0; i < 16; i++) whole[h] += q[16 * h + i], upper[h] += q[16 * h + i] & -(i >> 1 & 1);
        out->half_sums[h] = out->scale * (int32_t)whole[h];
        out->starts[h] = as_lane(-32 * whole[h], -32 * upper[h]);
    }
    out->sum = out->half_sums[0] + out->half_sums[1];
    out->starts[2] = as_lane(-16 * (whole[0] + whole[1]), -16 * (upper[0] + upper[1]));
}

/* The inner loop of every quantized type: sums[t][p] += group[p] . input[t] */
INLINE void add_products(Type type, int panels, int tokens, const Group *group, const Q8Block *input, f32v *sums) {
#define EACH_SUM UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int p = 0, i = t * panels; p < panels; p++, i++)
    int bits = bits_of(type), halves = has_two_scales(type) ? 2 : 1, words = 8 / halves;
    int run = is_centred(type) ? words : least(run_length(bits), words);
    UNROLL for (int h = 0; h < halves; h++) {
        i32v dots[TILE_TOKENS * TILE_PANELS] = {0};
        UNROLL for (int first = h * words; first < (h + 1) * words; first += run) {
            Partial partial[TILE_TOKENS * TILE_PANELS] = {0};
            if (is_centred(type)) EACH_SUM partial[i] = (Partial)((u32v){0} + input[t].starts[halves == 2 ? h : 2]);
            if (run < 4) { /* one sum at a time, since there are no registers for both dots and partials */
                EACH_SUM {
                    UNROLL for (int j = first; j < first + run; j++)
                        partial[i] = accumulate(partial[i], group[p].q[j], input[t].q, j, bits);
                    dots[i] += widen(partial[i]);
                    IN_REGISTER(dots[i]);
                }
                continue;
            }
            UNROLL for (int j = first; j < first + run; j++) EACH_SUM {
                partial[i] = accumulate(partial[i], group[p].q[j], input[t].q, j, bits);
                IN_REGISTER(partial[i]);
            }
            EACH_SUM dots[i] += widen(partial[i]);
        }
        EACH_SUM {
            sums[i] += to_float(dots[i]) * (group[p].scale[h] * input[t].scale);
            float sum = halves == 2 ? input[t].half_sums[h] : input[t].sum;
            if ((bits < 8 || SIGNED_BIAS) && !is_centred(type)) sums[i] -= group[p].min[h] * sum;
        }
    }
}

typedef f32v Tile[TILE_TOKENS * TILE_PANELS];

typedef struct {
    Group groups[STRIP_GROUPS][TILE_PANELS];
    int count, group_bytes;
    const uint8_t *ahead[TILE_PANELS]; /* the blocks of the strip that comes next */
} Strip;

INLINE void unpack_as(Type type, const Matrix *m, ptrdiff_t row, ptrdiff_t column, Strip *strip) {
    Layout layout = LAYOUTS[type];
    ptrdiff_t stride = row_bytes(type, m->columns);
    int groups = layout.weights / 32, count = strip->count;
    strip->group_bytes = LANES * layout.bytes / groups;
    ROLLED for (int p = 0; p < TILE_PANELS; p++) {
        const uint8_t *block = m->panels + (row + p * LANES) * stride + LANES * row_bytes(type, column);
        for (int at = 0; at < count; at += groups, block += LANES * layout.bytes) {
            Header header = header_of(type, block);
            UNROLL for (int g = 0; g < groups; g++) unpack(type, block, &header, g, &strip->groups[at + g][p]);
        }
        /* After a panel's last strip comes the first strip of the next task. */
        strip->ahead[p] = block + (column + 32 * count < m->columns ? 0 : (TASK_ROWS - LANES) * stride);
    }
}

static void unpack_strip(const Matrix *m, ptrdiff_t row, ptrdiff_t column, int columns, Strip *strip) {
    strip->count = least(columns, m->columns - column) / 32;
    switch (m->type) {
#define UNPACK_STRIP(name, ...) case name: return unpack_as(name, m, row, column, strip);
        QUANTIZED_TYPES(UNPACK_STRIP)
    default: __builtin_unreachable();
    }
}

/* Unpacked, the types differ only in their bits and their number of scales. So `work` is compiled for one of each. */
INLINE int kind_of(Type type) { return 4 * bits_of(type) + 2 * has_two_scales(type) + is_centred(type); }
#define AS(like, type, work, ...) if (kind_of(type) == kind_of(like)) work(like, __VA_ARGS__); else
#define AS_ITS_KIND(...)                                                                   \
    AS(Q2_K, __VA_ARGS__) AS(Q4_0, __VA_ARGS__) AS(Q5_0, __VA_ARGS__) AS(Q6_K, __VA_ARGS__) \
    AS(Q8_0, __VA_ARGS__) AS(NVFP4, __VA_ARGS__) AS(IQ2_XXS, __VA_ARGS__) AS(IQ2_XS, __VA_ARGS__) \
    AS(Q5_1, __VA_ARGS__) __builtin_unreachable();

/* Another core often has the lines of the inputs and outputs, and one on another chiplet is slow to give them up. So both
   are asked for ahead. `out` is where token 0's sums will go, or NULL if an earlier strip has asked. */
INLINE void pass_over(Type type, const Matrix *m, const Strip *strip, const Q8Block *inputs, const float *out,
                      const ptrdiff_t *token_in, int count, Tile *tiles) {
    ptrdiff_t stride = m->columns / 32 * TILE_TOKENS;
    for (int tile = 0; tile < count; tile++, inputs += stride) {
        for (int t = 0; out && t < TILE_TOKENS; t++)
            prefetch_to_write(out + token_in[tile * TILE_TOKENS + t] * m->rows, TILE_ROWS * sizeof(float));
        for (int g = 0; g < strip->count; g++) {
            for (int p = tile; p < TILE_PANELS; p += count) /* the first tiles share the fetching of the next strip */
                prefetch(strip->ahead[p] + g * strip->group_bytes, strip->group_bytes);
            prefetch_near(inputs + stride + g * TILE_TOKENS, TILE_TOKENS * sizeof(Q8Block));
            IN_ORDER(); /* or the compiler keeps a second copy of the tile, on the stack */
            add_products(type, TILE_PANELS, TILE_TOKENS, strip->groups[g], inputs + g * TILE_TOKENS, tiles[tile]);
        }
    }
}

/* Adds a strip to `count` tiles. `inputs` is [count, groups in a row, TILE_TOKENS], and `token_in` has each one's row. */
static void add_quantized_strip(const Matrix *m, ptrdiff_t row, ptrdiff_t column, const Q8Block *inputs,
                                const ptrdiff_t *token_in, int count, Tile *restrict tiles) {
    _Alignas(64) Strip strip;
    unpack_strip(m, row, column, 32 * STRIP_GROUPS, &strip);
    inputs += column / 32 * TILE_TOKENS;
    AS_ITS_KIND(m->type, pass_over, m, &strip, inputs, column ? NULL : m->out + row, token_in, count, tiles)
}

typedef f32v FloatStrip[STRIP_COLUMNS][TILE_PANELS];

INLINE void dequantize_strip(Type type, const Strip *strip, FloatStrip floats) {
    for (int g = 0; g < strip->count; g++)
        for (int p = 0; p < TILE_PANELS; p++) {
            const Group group = strip->groups[g][p];
            prefetch(strip->ahead[p] + g * strip->group_bytes, strip->group_bytes);
            EACH_HALF UNROLL for (int i = 16 * h; i < 16 * h + 16; i++) floats[32 * g + i][p] = group_column(type, &group, i);
        }
}

INLINE void widen_strip(Type type, const Matrix *m, ptrdiff_t row, ptrdiff_t column, int count, FloatStrip floats) {
    for (int p = 0; p < TILE_PANELS; p++) {
        const uint8_t *panel = m->panels + (row + p * LANES) * row_bytes(type, m->columns);
        for (int c = 0; c < count; c++) floats[c][p] = float_column(type, panel, column + c);
    }
}

/* The same in float32, for any type. `inputs` is [count, columns, TILE_TOKENS]. */
static void add_float_strip(const Matrix *m, ptrdiff_t row, ptrdiff_t column, const float *inputs, int count,
                            Tile *restrict tiles) {
    const int tokens = TILE_TOKENS, panels = TILE_PANELS, columns = least(STRIP_COLUMNS, m->columns - column);
    _Alignas(64) FloatStrip floats;
#define WIDEN(name, ...) if (m->type == name) widen_strip(name, m, row, column, columns, floats);
    FLOAT_TYPES(WIDEN)
    if (!is_float(m->type)) {
        _Alignas(64) Strip strip;
        unpack_strip(m, row, column, STRIP_COLUMNS, &strip);
        AS_ITS_KIND(m->type, dequantize_strip, &strip, floats)
    }
    for (int tile = 0; tile < count; tile++) {
        const float *x = inputs + (tile * m->columns + column) * tokens;
        Tile sums = {0}; /* a sum of short sums loses fewer digits than one long one */
        for (int c = 0; c < columns; c++) {
            __builtin_prefetch(x + (m->columns + c) * tokens);
            EACH_SUM {
                sums[i] += floats[c][p] * x[c * tokens + t];
                IN_REGISTER(sums[i]);
            }
        }
        EACH_SUM tiles[tile][i] += sums[i];
    }
}
