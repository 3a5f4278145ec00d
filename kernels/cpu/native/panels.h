/* Panels: LANES rows of a matrix, interleaved so that one vector holds the same field of each row's block.

   A block of the file is cut into 32-bit words, plus a scale of one or two bytes if its size calls for it. In a panel, word w
   of all the rows lies in vector w, and those spare scales follow the last word. Nothing is rounded,
   the size stays the same, and a lane computes one row with no horizontal sum. */

/* 32 consecutive weights of each row of a panel. Weight i is scale * (byte i % 4 of q[i / 4]) - min. */
typedef struct {
    u32v q[8];
    f32v scale[2], min[2]; /* the second of each serves weights 16 to 31, where a type has a scale for every 16 */
} Group;

INLINE bool is_float(Type type) { return LAYOUTS[type].weights == 1; }
INLINE int bits_of(Type type) { /* of an unpacked weight */
    switch (type) {
    case Q8_0: case IQ4_NL: case IQ4_XS: return 8;
    case IQ2_XXS: case IQ2_XS: case IQ2_S: case IQ3_XXS: return 7;
    case Q6_K: return 6;
    case Q5_0: case Q5_1: case Q5_K: case MXFP4: case NVFP4: case IQ1_M: case IQ3_S: return 5;
    default: return 4;
    }
}

/* Fields of a block `b`, for all rows at once. */
INLINE u32v bits_in_bytes(u32v word, int shift, int bits) { return word >> shift & 0x01010101 * ((1 << bits) - 1); }
/* The same field, moved up to bit `to` of its byte in one shift. */
INLINE u32v high_bits(u32v word, int shift, int bits, int to) {
    return (shift > to ? word >> (shift - to) : word << (to - shift)) & 0x01010101 * ((1 << bits) - 1) << to;
}
INLINE i32v byte_at(const u32v *words, int i) { return (i32v)(words[i / 4] >> 8 * (i % 4) & 255); }
INLINE i32v signed_byte_at(const u32v *words, int i) { return (i32v)(words[i / 4] << (24 - 8 * (i % 4))) >> 24; }
INLINE f32v half_in(u32v word, int which) { return from_half(low_halves(word >> 16 * which)); }
INLINE f32v lone_half(const u32v *b, Type type) { return from_half(*(const f16v *)(b + LAYOUTS[type].bytes / 4)); }
/* 16 bytes hold weights 0 to 15 in their low nibbles, and 16 to 31 in their high ones. */
INLINE u32v nibbles(const u32v *qs, int j) { return bits_in_bytes(qs[j % 4], j / 4 * 4, 4); }

INLINE void set_scale(Group *out, int half, f32v scale, float zero_point) {
    out->scale[half] = scale;
    out->min[half] = scale * zero_point;
}
INLINE u32v biased(u32v signed_bytes) { return signed_bytes ^ 0x01010101u * SIGNED_BIAS; }

#define EACH_WORD UNROLL for (int j = 0; j < 8; j++)
#define EACH_HALF UNROLL for (int h = 0; h < 2; h++)

/* One function a type unpacks group g of a block. The comments give the words of a block. */

INLINE void unpack_Q4_0(const u32v *b, int g, Group *out) { /* qs[4] */
    EACH_WORD out->q[j] = nibbles(b, j);
    set_scale(out, 0, lone_half(b, Q4_0), 8);
}

INLINE void unpack_Q4_1(const u32v *b, int g, Group *out) { /* d and m, qs[4] */
    EACH_WORD out->q[j] = nibbles(b + 1, j);
    out->scale[0] = half_in(b[0], 0), out->min[0] = -half_in(b[0], 1);
}

INLINE void unpack_Q5_0(const u32v *b, int g, Group *out) { /* qh with word j's bits at bit j of each byte, qs[4] */
    EACH_WORD out->q[j] = nibbles(b + 1, j) | high_bits(b[0], j, 1, 4);
    set_scale(out, 0, lone_half(b, Q5_0), 16);
}

INLINE void unpack_Q5_1(const u32v *b, int g, Group *out) { /* d and m, qh, qs[4] */
    EACH_WORD out->q[j] = nibbles(b + 2, j) | high_bits(b[1], j, 1, 4);
    out->scale[0] = half_in(b[0], 0), out->min[0] = -half_in(b[0], 1);
}

INLINE void unpack_Q8_0(const u32v *b, int g, Group *out) { /* qs[8] */
    EACH_WORD out->q[j] = biased(b[j]);
    set_scale(out, 0, lone_half(b, Q8_0), SIGNED_BIAS);
}

INLINE void unpack_Q2_K(const u32v *b, int g, Group *out) { /* scales[4], qs[16], d and dmin */
    EACH_WORD out->q[j] = bits_in_bytes(b[4 + g / 4 * 8 + j], g % 4 * 2, 2);
    EACH_HALF {
        i32v both = byte_at(b, 2 * g + h);
        out->scale[h] = half_in(b[20], 0) * to_float(both & 15), out->min[h] = half_in(b[20], 1) * to_float(both >> 4);
    }
}

INLINE void unpack_Q3_K(const u32v *b, int g, Group *out) { /* hmask[8], qs[16], scales[3] */
    EACH_WORD out->q[j] = bits_in_bytes(b[8 + g / 4 * 8 + j], g % 4 * 2, 2) | high_bits(b[j], g, 1, 2);
    EACH_HALF {
        int i = 2 * g + h;
        i32v low = byte_at(b + 24, i % 8) >> i / 8 * 4 & 15, high = byte_at(b + 26, i % 4) >> i / 4 * 2 & 3;
        set_scale(out, h, lone_half(b, Q3_K) * to_float((low | high << 4) - 32), 4);
    }
}

/* Q4_K and Q5_K begin with d and dmin, then eight 6-bit scales and mins in three words. Taking those apart costs as
   much as a group's products, so it is done once for the block. */
typedef struct {
    f32v d, dmin;
    u32v scales[2], mins[2]; /* a byte for each group */
} Header;

INLINE bool has_header(Type type) { return type == Q4_K || type == Q5_K; }
INLINE Header header_of(Type type, const uint8_t *block) {
    const u32v *b = (const u32v *)block;
    if (!has_header(type)) return (Header){0};
    return (Header){half_in(b[0], 0), half_in(b[0], 1),
                    {bits_in_bytes(b[1], 0, 6), bits_in_bytes(b[3], 0, 4) | high_bits(b[1], 6, 2, 4)},
                    {bits_in_bytes(b[2], 0, 6), bits_in_bytes(b[3], 4, 4) | high_bits(b[2], 6, 2, 4)}};
}

INLINE void unpack_Q4_K(const u32v *b, int g, Group *out) { /* header[4], qs[32] */
    EACH_WORD out->q[j] = bits_in_bytes(b[4 + g / 2 * 8 + j], g % 2 * 4, 4);
}

INLINE void unpack_Q5_K(const u32v *b, int g, Group *out) { /* header[4], qh[8], qs[32] */
    EACH_WORD out->q[j] = bits_in_bytes(b[12 + g / 2 * 8 + j], g % 2 * 4, 4) | high_bits(b[4 + j], g, 1, 4);
}

/* Three words hold a word of 6-bit codes each, and a fourth in their spare bits. The shifts bring other bits along,
   which those were chosen to cancel: that saves two masks. */
INLINE u32v fourth_word(const u32v *w) { return bits_in_bytes(w[0] >> 6 ^ w[1] >> 4 ^ w[2] >> 2, 0, 6); }

INLINE void unpack_Q6_K(const u32v *b, int g, Group *out) { /* three words for each 16 weights, signed scales[4] */
    EACH_HALF {
        const u32v *words = b + 6 * g + 3 * h;
        UNROLL for (int k = 0; k < 3; k++) out->q[4 * h + k] = bits_in_bytes(words[k], 0, 6);
        out->q[4 * h + 3] = fourth_word(words);
        set_scale(out, h, lone_half(b, Q6_K) * to_float(signed_byte_at(b + 48, 2 * g + h)), 32);
    }
}

static const int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

INLINE void unpack_IQ4_NL(const u32v *b, int g, Group *out) { /* qs[4] */
    EACH_WORD out->q[j] = biased(look_up(IQ4_LEVELS, nibbles(b, j)));
    set_scale(out, 0, lone_half(b, IQ4_NL), SIGNED_BIAS);
}

INLINE void unpack_IQ4_XS(const u32v *b, int g, Group *out) { /* d and high scale bits, low scale bits, qs[32] */
    EACH_WORD out->q[j] = biased(look_up(IQ4_LEVELS, nibbles(b + 2 + 4 * g, j)));
    i32v scale = (i32v)((b[1] >> 4 * g & 15) | (b[0] >> (16 + 2 * g) & 3) << 4) - 32;
    set_scale(out, 0, half_in(b[0], 0) * to_float(scale), SIGNED_BIAS);
}

/* Twice the E2M1 values, plus 12: five unsigned bits multiply faster than eight signed ones. */
static const int8_t FP4_LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

INLINE void unpack_MXFP4(const u32v *b, int g, Group *out) { /* qs[4], and the byte e of the scale 2^(e - 128) */
    EACH_WORD out->q[j] = look_up(FP4_LEVELS, nibbles(b, j));
    u32v e = from_bytes((const uint8_t *)(b + 4));
    f32v subnormal = (f32v)((e + 1) << 21);
    set_scale(out, 0, choose((i32v)e < 2, subnormal, (f32v)((e - 1) << 23)), 12);
}

INLINE void unpack_NVFP4(const u32v *b, int g, Group *out) { /* four E4M3 scales, and qs[2] for each */
    EACH_WORD out->q[j] = look_up(FP4_LEVELS, bits_in_bytes(b[1 + 4 * g + j / 4 * 2 + j % 2], j / 2 % 2 * 4, 4));
    EACH_HALF { /* moved into a float16's fields, a scale is too small by 2^8 */
        i32v e = byte_at(b, 2 * g + h);
        set_scale(out, h, half_in((u32v)(e & 127 & (e != 127)) << 7, 0) * 128, 12);
    }
}

/* The codebook types, as codebooks.c leaves them. Their levels are raised by the largest, so that none is negative. */

INLINE u32v nibble_at(const u32v *words, int i) { return words[i / 8] >> i % 8 * 4 & 15; }
INLINE f32v odd_multiple(f32v d, u32v s) { return d * to_float((i32v)(2 * s + 1)); }

INLINE void unpack_IQ1_S(const u32v *b, int g, Group *out) { /* -1, 0 or 1, moved up or down by an eighth */
    EACH_WORD out->q[j] = bits_in_bytes(b[g / 4 * 8 + j], g % 4 * 2, 2);
    u32v s = nibble_at(b + 16, g);
    out->scale[0] = odd_multiple(lone_half(b, IQ1_S), s & 7);
    out->min[0] = out->scale[0] * choose((i32v)s < 8, splat(0.875f), splat(1.125f));
}

INLINE void unpack_IQ1_M(const u32v *b, int g, Group *out) { /* the same in eighths, since each octet has its shift */
    EACH_WORD {
        u32v down = (u32v)((i32v)(b[18] << (31 - 4 * g - j / 2)) >> 31);
        out->q[j] = high_bits(b[g / 4 * 8 + j], g % 4 * 2, 2, 3) | (~down & 0x02020202);
    }
    EACH_HALF set_scale(out, h, odd_multiple(lone_half(b, IQ1_M) / 8, nibble_at(b + 16, 2 * g + h)), 9);
}

INLINE void unpack_levels(Type type, const int8_t levels[16], int zero, float divisor, const u32v *b, int g, Group *out) {
    int bits = code_bits(type), halves = has_two_scales(type) ? 2 : 1;
    EACH_WORD {
        u32v three = bits_in_bytes(b[g / 4 * 8 + j], g % 4 * 2, 2) | high_bits(b[16 + j], g, 1, 2);
        out->q[j] = look_up(levels, bits == 3 ? three : bits_in_bytes(b[g / 2 * 8 + j], g % 2 * 4, 4));
    }
    for (int h = 0; h < halves; h++)
        set_scale(out, h, odd_multiple(lone_half(b, type) / divisor, nibble_at(b + 8 * bits, halves * g + h)), zero);
}

static const int8_t IQ2_LEVELS[16] = {51, 68, 86, 0, 35, 18, 0};
static const int8_t IQ3_XXS_LEVELS[16] = {66, 74, 82, 90, 98, 106, 114, 124, 58, 50, 42, 34, 26, 18, 10, 0};
static const int8_t IQ3_S_LEVELS[16] = {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0};

#define WITH_LEVELS(name, ...) \
    INLINE void unpack_##name(const u32v *b, int g, Group *out) { unpack_levels(name, __VA_ARGS__, b, g, out); }
WITH_LEVELS(IQ2_XXS, IQ2_LEVELS, 43, 8)
WITH_LEVELS(IQ2_XS, IQ2_LEVELS, 43, 8)
WITH_LEVELS(IQ2_S, IQ2_LEVELS, 43, 8)
WITH_LEVELS(IQ3_XXS, IQ3_XXS_LEVELS, 62, 4)
WITH_LEVELS(IQ3_S, IQ3_S_LEVELS, 15, 1)

/* Callers pass a constant type, so only one case of each switch is compiled. */
INLINE void unpack(Type type, const uint8_t *block, const Header *header, int g, Group *out) {
    if (has_header(type)) {
        out->scale[0] = header->d * to_float(byte_at(header->scales, g));
        out->min[0] = header->dmin * to_float(byte_at(header->mins, g));
    }
    switch (type) {
#define UNPACK(name, ...) \
    case name: return unpack_##name((const u32v *)block, g, out);
        QUANTIZED_TYPES(UNPACK)
    default: __builtin_unreachable();
    }
}

INLINE f32v float_column(Type type, const uint8_t *panel, ptrdiff_t column) {
    if (type == F32) return ((const f32v *)panel)[column];
    f16v halves = ((const f16v *)panel)[column];
    return type == F16 ? from_half(halves) : (f32v)(__builtin_convertvector(halves, u32v) << 16);
}

/* Weight i of a group, in every row. */
INLINE f32v group_column(Type type, const Group *group, int i) {
    int half = has_two_scales(type) && i >= 16;
    if (bits_of(type) < 8) return group->scale[half] * to_float(byte_at(group->q, i)) - group->min[half];
    u32v unbiased = biased(group->q[i / 4]);
    return group->scale[half] * to_float(signed_byte_at(&unbiased, i % 4));
}

/* `count` rows of one panel. */
static void read_lanes(const Matrix *m, ptrdiff_t row, int count, float *out) {
    Layout layout = LAYOUTS[m->type];
    int lane = row % LANES;
    const uint8_t *panel = m->panels + (row - lane) * row_bytes(m->type, m->columns);
    for (ptrdiff_t column = 0; column < m->columns; column += 32) {
        f32v weights[32];
        int columns = least(32, m->columns - column);
        if (is_float(m->type)) {
            for (int i = 0; i < columns; i++) weights[i] = float_column(m->type, panel, column + i);
        } else {
            const uint8_t *block = panel + column / layout.weights * layout.bytes * LANES;
            Header header = header_of(m->type, block);
            Group group;
            unpack(m->type, block, &header, column % layout.weights / 32, &group);
            for (int i = 0; i < 32; i++) weights[i] = group_column(m->type, &group, i);
        }
        for (int r = 0; r < count; r++)
            for (int i = 0; i < columns; i++) out[r * m->columns + column + i] = weights[i][lane + r];
    }
}

static void read_some_rows(const void *job, ptrdiff_t first, ptrdiff_t last, int thread) {
    const Lookup *l = job;
    for (int count; first < last; first += count) { /* neighbours in a panel are unpacked together */
        const int64_t *ids = l->ids + first;
        for (count = 1; first + count < last && ids[count] == ids[0] + count && ids[count] % LANES;) count++;
        read_lanes(&l->table, ids[0], count, l->table.out + first * l->table.columns);
    }
}

static Outcome read_rows(const void *job, int threads) {
    const Lookup *l = job;
    for (ptrdiff_t i = 0; i < l->count; i++)
        if (l->ids[i] < 0 || l->ids[i] >= l->table.rows) return NO_SUCH_ROW;
    share(read_some_rows, l, l->count, l->count * l->table.columns > WORTH_THREADS ? threads : 1);
    return DONE;
}
