/* out = x @ matrix.T, for several matrices that share x.

   One token is limited by memory: each block is unpacked in registers as it streams past.
   Several tokens are limited by arithmetic: a strip of blocks is unpacked once into the first-level cache,
   and tiles of TILE_PANELS panels by TILE_TOKENS tokens pass over it. */

enum {
    TILE_PANELS = 2,                   /* a tile's integer sums fill half of AVX2's 16 registers */
    TILE_TOKENS = 4,
    STRIP_GROUPS = 16,                 /* a multiple of the 8 groups in a K block */
    STRIP_COLUMNS = 256,               /* for float types */
    TASK_ROWS = 64,                    /* rows that reuse a strip of activations from the second-level cache */
    TASK_TOKENS = 256,
    STREAMS = 2,                       /* of memory, that a thread reads at once for one token */
    LOOKAHEAD = 2048,                  /* bytes */
};

/* 32 activations as scale * q. The sums meet the weights' `min`. */
typedef struct {
    int32_t q[8];
    float scale, sum, half_sums[2];
} Q8Block;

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
    EACH_HALF {
        uint32_t sum = 0;
        ROLLED for (int i = 0; i < 16; i++) sum += q[16 * h + i];
        out->half_sums[h] = out->scale * (int32_t)sum;
    }
    out->sum = out->half_sums[0] + out->half_sums[1];
}

/* The inner loop of every quantized type: sums[t][p] += group[p] . input[t] */
INLINE void add_products(Type type, int panels, int tokens, const Group *group, const Q8Block *input, f32v *sums) {
#define EACH_SUM UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int p = 0, i = t * panels; p < panels; p++, i++)
    int bits = bits_of(type), halves = has_two_scales(type) ? 2 : 1, words = 8 / halves;
    int run = least(run_length(bits), words);
    UNROLL for (int h = 0; h < halves; h++) {
        i32v dots[TILE_TOKENS * TILE_PANELS] = {0};
        UNROLL for (int first = h * words; first < (h + 1) * words; first += run) {
            Partial partial[TILE_TOKENS * TILE_PANELS] = {0};
            if (run < 4) { /* one sum at a time, since there are no registers for both dots and partials */
                EACH_SUM {
                    UNROLL for (int j = first; j < first + run; j++)
                        partial[i] = accumulate(partial[i], group[p].q[j], input[t].q[j], bits);
                    dots[i] += widen(partial[i]);
                    IN_REGISTER(dots[i]);
                }
                continue;
            }
            UNROLL for (int j = first; j < first + run; j++) EACH_SUM {
                partial[i] = accumulate(partial[i], group[p].q[j], input[t].q[j], bits);
                IN_REGISTER(partial[i]);
            }
            EACH_SUM dots[i] += widen(partial[i]);
        }
        EACH_SUM {
            sums[i] += to_float(dots[i]) * (group[p].scale[h] * input[t].scale);
            float sum = halves == 2 ? input[t].half_sums[h] : input[t].sum;
            if (bits < 8 || SIGNED_BIAS) sums[i] -= group[p].min[h] * sum;
        }
    }
}

typedef struct {
    const float *x;  /* [tokens, columns] */
    Q8Block *inputs; /* [tiles, groups, TILE_TOKENS], or [groups] for one token */
    ptrdiff_t tokens;
} Input;

/* One token, ROW_MULTIPLE rows. A core reads several distant streams of memory faster than it reads one, so the matrix
   is cut into STREAMS bands, and a task takes an equal share of its rows from each. */
INLINE void stream_rows(Type type, const Matrix *m, ptrdiff_t task_row, const Input *in) {
#define EACH_STREAM UNROLL for (int s = 0; s < STREAMS; s++)
    Layout layout = LAYOUTS[type];
    ptrdiff_t stride = row_bytes(type, m->columns), band_rows = round_up(m->rows, ROW_MULTIPLE) / STREAMS;
    ptrdiff_t band = band_rows * stride;
    for (ptrdiff_t row = task_row / STREAMS; row < (task_row + ROW_MULTIPLE) / STREAMS; row += LANES) {
        const uint8_t *block = m->panels + row * stride;
        f32v sums[STREAMS] = {0};
        if (is_float(type)) {
            for (ptrdiff_t column = 0; column < m->columns; column++) EACH_STREAM {
                prefetch(block + s * band + column * LANES * layout.bytes + LOOKAHEAD, 1);
                sums[s] += float_column(type, block + s * band, column) * in->x[column];
            }
        } else {
            int groups = layout.weights / 32, group_bytes = LANES * layout.bytes / groups;
            int ahead = LANES * layout.bytes + LOOKAHEAD; /* a block's first group may need its last bytes */
            const Q8Block *end = in->inputs + m->columns / 32;
            for (const Q8Block *input = in->inputs; input < end; block += LANES * layout.bytes) {
                Header headers[STREAMS];
                EACH_STREAM headers[s] = header_of(type, block + s * band);
                UNROLL for (int g = 0; g < groups; g++, input++) {
                    Group group[STREAMS];
                    EACH_STREAM prefetch(block + s * band + g * group_bytes + ahead, group_bytes);
                    IN_ORDER();
                    EACH_STREAM unpack(type, block + s * band, headers + s, g, group + s);
                    add_products(type, STREAMS, 1, group, input, sums);
                }
            }
        }
        EACH_STREAM {
            ptrdiff_t first = row + s * band_rows;
            if (first < m->rows) memcpy(m->out + first, sums + s, least(LANES, m->rows - first) * sizeof(float));
        }
    }
}

typedef f32v Tile[TILE_TOKENS * TILE_PANELS];

typedef struct {
    Group groups[STRIP_GROUPS][TILE_PANELS];
    int count, group_bytes;
    const uint8_t *ahead[TILE_PANELS]; /* the blocks of the strip that comes next */
} Strip;

INLINE void unpack_strip(Type type, const Matrix *m, ptrdiff_t row, ptrdiff_t column, Strip *strip) {
    Layout layout = LAYOUTS[type];
    ptrdiff_t stride = row_bytes(type, m->columns);
    int groups = layout.weights / 32, count = least(STRIP_GROUPS, (m->columns - column) / 32);
    strip->count = count, strip->group_bytes = LANES * layout.bytes / groups;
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

INLINE void pass_over(Type type, const Strip *strip, const Q8Block *inputs, ptrdiff_t stride, int count, Tile *tiles) {
    for (int tile = 0; tile < count; tile++, inputs += stride) {
        for (int g = 0; g < strip->count; g++) {
            for (int p = tile; p < TILE_PANELS; p += count) /* the first tiles share the fetching of the next strip */
                prefetch(strip->ahead[p] + g * strip->group_bytes, strip->group_bytes);
            IN_ORDER(); /* or the compiler keeps a second copy of the tile, on the stack */
            add_products(type, TILE_PANELS, TILE_TOKENS, strip->groups[g], inputs + g * TILE_TOKENS, tiles[tile]);
        }
    }
}

/* Adds one strip of TILE_PANELS panels to the tiles of tokens from `first` up to `last`. */
static void add_quantized_strip(const Matrix *m, ptrdiff_t row, ptrdiff_t column, const Input *in, ptrdiff_t first,
                                ptrdiff_t last, Tile *restrict tiles) {
    _Alignas(64) Strip strip;
    switch (m->type) {
#define UNPACK_STRIP(name, ...) case name: unpack_strip(name, m, row, column, &strip); break;
        QUANTIZED_TYPES(UNPACK_STRIP)
    default: return;
    }
    ptrdiff_t groups = m->columns / 32, count = round_up(last - first, TILE_TOKENS) / TILE_TOKENS;
    const Q8Block *inputs = in->inputs + first * groups + column / 32 * TILE_TOKENS;
    /* Unpacked, the types differ only in their bits and their number of scales. */
#define AS(like)                                                                             \
    if (bits_of(m->type) == bits_of(like) && has_two_scales(m->type) == has_two_scales(like)) \
        pass_over(like, &strip, inputs, groups * TILE_TOKENS, count, tiles)
    AS(Q2_K);
    AS(Q4_0);
    AS(Q5_0);
    AS(Q6_K);
    AS(Q8_0);
    AS(NVFP4);
    AS(IQ2_XXS);
    AS(IQ2_XS);
}

static void add_float_strip(const Matrix *m, ptrdiff_t row, ptrdiff_t column, const Input *in, ptrdiff_t first,
                            ptrdiff_t last, Tile *tiles) {
    const Type type = m->type;
    const int tokens = TILE_TOKENS, panels = TILE_PANELS;
    _Alignas(64) f32v strip[STRIP_COLUMNS][TILE_PANELS];
    int count = least(STRIP_COLUMNS, m->columns - column);
    for (int p = 0; p < panels; p++) {
        const uint8_t *panel = m->panels + (row + p * LANES) * row_bytes(type, m->columns);
        for (int c = 0; c < count; c++) strip[c][p] = float_column(type, panel, column + c);
    }
    for (ptrdiff_t token = first; token < last; token += tokens, tiles++) {
        const float *x[TILE_TOKENS];
        for (int t = 0; t < tokens; t++) x[t] = in->x + least(token + t, last - 1) * m->columns + column;
        Tile sums;
        EACH_SUM sums[i] = (*tiles)[i];
        for (int c = 0; c < count; c++) EACH_SUM sums[i] += strip[c][p] * x[t][c];
        EACH_SUM (*tiles)[i] = sums[i];
    }
}

/* Several tokens, TASK_ROWS rows. */
static void tile_rows(const Matrix *m, ptrdiff_t first_row, const Input *in) {
    enum { TILE_ROWS = TILE_PANELS * LANES };
    _Alignas(64) Tile tiles[TASK_ROWS / TILE_ROWS][TASK_TOKENS / TILE_TOKENS];
    ptrdiff_t rows = least(TASK_ROWS, m->rows - first_row);
    bool floats = is_float(m->type);
    for (ptrdiff_t first = 0; first < in->tokens; first += TASK_TOKENS) {
        ptrdiff_t last = least(first + TASK_TOKENS, in->tokens);
        for (int row = 0; row < rows; row += TILE_ROWS)
            memset(tiles[row / TILE_ROWS], 0, round_up(last - first, TILE_TOKENS) * TILE_ROWS * sizeof(float));
        for (ptrdiff_t column = 0; column < m->columns; column += floats ? STRIP_COLUMNS : 32 * STRIP_GROUPS)
            for (int row = 0; row < rows; row += TILE_ROWS)
                (floats ? add_float_strip : add_quantized_strip)(m, first_row + row, column, in, first, last,
                                                                 tiles[row / TILE_ROWS]);
        for (ptrdiff_t token = first; token < last; token++)
            for (int row = 0; row < rows; row += TILE_ROWS) {
                float *out = m->out + token * m->rows + first_row + row;
                const float *sums = (const float *)tiles[row / TILE_ROWS] + (token - first) * TILE_ROWS;
                if (row + TILE_ROWS <= rows) memcpy(out, sums, TILE_ROWS * sizeof(float));
                else memcpy(out, sums, (rows - row) * sizeof(float));
            }
    }
}

#define DEFINE_STREAM(name, ...) \
    static void stream_##name(const Matrix *m, ptrdiff_t row, const Input *in) { stream_rows(name, m, row, in); }
TYPES(DEFINE_STREAM)
#define LIST_STREAM(name, ...) stream_##name,
static void (*const STREAMERS[])(const Matrix *, ptrdiff_t first_row, const Input *) = {TYPES(LIST_STREAM)};

static void quantize_token(const Input *in, ptrdiff_t token, ptrdiff_t groups, int tile) {
    Q8Block *inputs = in->inputs + token / tile * groups * tile + token % tile;
    const float *x = in->x + least(token, in->tokens - 1) * groups * 32; /* the last tile is filled with copies */
    for (ptrdiff_t g = 0; g < groups; g++) quantize_block(x + 32 * g, inputs + g * tile);
}

static bool multiply(const Matrix *matrices, int count, const float *x, ptrdiff_t tokens, int threads) {
    bool several = tokens > 1, quantized = false;
    int tile = several ? TILE_TOKENS : 1, task_rows = several ? TASK_ROWS : ROW_MULTIPLE;
    ptrdiff_t groups = matrices->columns / 32, padded = round_up(tokens, tile), rows = 0;
    for (int i = 0; i < count; i++) {
        quantized |= !is_float(matrices[i].type);
        rows += round_up(matrices[i].rows, task_rows);
    }
    Input in = {x, quantized ? malloc(padded * groups * sizeof(Q8Block)) : NULL, tokens};
    if (quantized && !in.inputs) return false;
    if (quantized) {
#pragma omp parallel for num_threads(threads) if (several)
        for (ptrdiff_t token = 0; token < padded; token++) quantize_token(&in, token, groups, tile);
    }
#pragma omp parallel for num_threads(threads) schedule(guided) if (rows * matrices->columns * tokens > 1 << 16)
    for (ptrdiff_t task = 0; task < rows; task += task_rows) {
        const Matrix *m = matrices;
        ptrdiff_t row = task;
        for (; row >= m->rows; m++) row -= round_up(m->rows, task_rows);
        (several ? tile_rows : STREAMERS[m->type])(m, row, &in);
    }
    free(in.inputs);
    return true;
}

/* Reads memory in more streams than a product can, with no arithmetic to speak of: the ceiling for decoding. */
static uint32_t sweep(const uint8_t *bytes, ptrdiff_t count, int threads) {
    enum { BANDS = 4, STRETCH = 1 << 16 };
    ptrdiff_t band = count / BANDS / STRETCH * STRETCH;
    uint32_t seen = 0;
#pragma omp parallel for num_threads(threads) schedule(guided) reduction(| : seen)
    for (ptrdiff_t start = 0; start < band; start += STRETCH) {
        u32v bits = {0};
        for (const uint8_t *line = bytes + start; line < bytes + start + STRETCH; line += 64)
            UNROLL for (int b = 0; b < BANDS; b++) {
                prefetch(line + b * band + LOOKAHEAD, 1);
                bits |= *(const u32v *)(line + b * band);
            }
        seen |= bits[0];
    }
    return seen;
}
