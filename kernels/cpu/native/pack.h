/* From the file's rows to panels. */

/* Bits 4j to 4j + 3 of qh, each moved to bit 0 of its own byte. */
INLINE u32v fifth_bits(u32v qh, int j) {
    u32v four = qh >> 4 * j & 15, two = four | four << 14;
    return (two | two << 7) & 0x01010101;
}

/* Where the file's order of bits would take more work to unpack than to multiply, a block gets the order that its
   unpack function describes. */
INLINE void rearrange(Type type, u32v *b) {
    if (type == Q5_0 || type == Q5_1) {
        u32v *qh = b + (type == Q5_1), planes = {0};
        EACH_WORD planes |= fifth_bits(*qh, j) << j;
        *qh = planes;
    } else if (type == Q6_K) {
        u32v stored[48]; /* ql[32], qh[16] */
        memcpy(stored, b, sizeof stored);
        for (int g = 0; g < 8; g++, b += 6) {
            const u32v *low = stored + g / 4 * 16 + g % 2 * 8, *high = stored + 32 + g / 4 * 8;
            u32v q[8];
            EACH_WORD q[j] = bits_in_bytes(low[j], g / 2 % 2 * 4, 4) | bits_in_bytes(high[j], g % 4 * 2, 2) << 4;
            EACH_HALF {
                u32v missing = q[4 * h + 3] ^ fourth_word(q + 4 * h);
                for (int k = 0; k < 3; k++) b[3 * h + k] = q[4 * h + k] | high_bits(missing, 2 * k, 2, 6);
            }
        }
    }
}

INLINE void pack_panel(Type type, const uint8_t *rows, ptrdiff_t count, ptrdiff_t stride, uint8_t *panel) {
    Layout layout = LAYOUTS[type];
    int words = layout.bytes / 4, spare = layout.bytes % 4, first_word = layout.spare == 0 ? spare : 0;
    if (count < LANES) memset(panel, 0, LANES * stride);
    for (ptrdiff_t at = 0; at < stride; at += layout.bytes, panel += LANES * layout.bytes) {
        for (int row = 0; row < count; row++) {
            const uint8_t *block = rows + row * stride + at;
            UNROLL for (int w = 0; w < words; w++) memcpy(panel + 4 * (w * LANES + row), block + first_word + 4 * w, 4);
            if (spare) memcpy(panel + 4 * words * LANES + spare * row, block + layout.spare, spare);
        }
        rearrange(type, (u32v *)panel);
    }
}

static void pack_panels(const void *job, ptrdiff_t first, ptrdiff_t last, int thread) {
    const Packing *p = job;
    ptrdiff_t stride = row_bytes(p->matrix.type, p->matrix.columns), rows = p->matrix.rows;
    for (ptrdiff_t row = first * LANES; row < last * LANES; row += LANES) switch (p->matrix.type) {
#define PACK(name, ...)                                                                                                \
    case name:                                                                                                         \
        pack_panel(name, p->blocks + row * stride, least(rows - row, LANES), stride, p->matrix.panels + row * stride); \
        break;
            TYPES(PACK)
        default:;
        }
}

static Outcome pack(const void *job, int threads) {
    share(pack_panels, job, round_up(((const Packing *)job)->matrix.rows, ROW_MULTIPLE) / LANES, threads);
    return DONE;
}
