/* out = x @ matrix.T, for several matrices that share x.

   One token is limited by memory: each block is unpacked in registers as it streams past.
   Several tokens are limited by arithmetic: a strip of blocks is unpacked once, and tiles pass over it (tiles.h). */

enum {
    TASK_TOKENS = 256,
    STREAMS = 2,      /* of memory, that a thread reads at once for one token */
    LOOKAHEAD = 2048, /* bytes */
};

/* One token, ROW_MULTIPLE rows. A core reads several distant streams of memory faster than it reads one, so the matrix
   is cut into STREAMS bands, and a task takes an equal share of its rows from each. */
INLINE void stream_rows(Type type, const Matrix *m, ptrdiff_t task_row, const float *x, const Q8Block *inputs) {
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
                sums[s] += float_column(type, block + s * band, column) * x[column];
            }
        } else {
            int groups = layout.weights / 32, group_bytes = LANES * layout.bytes / groups;
            int ahead = LANES * layout.bytes + LOOKAHEAD; /* a block's first group may need its last bytes */
            const Q8Block *end = inputs + m->columns / 32;
            for (const Q8Block *input = inputs; input < end; block += LANES * layout.bytes) {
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
            if (first < m->rows) store_some(m->out + first, sums[s], least(LANES, m->rows - first));
        }
    }
}

#define DEFINE_STREAM(name, ...)                                                                     \
    static void stream_##name(const Matrix *m, ptrdiff_t row, const float *x, const Q8Block *inputs) { \
        stream_rows(name, m, row, x, inputs);                                                        \
    }
TYPES(DEFINE_STREAM)
#define LIST_STREAM(name, ...) [name] = stream_##name,
static void (*const STREAMERS[])(const Matrix *, ptrdiff_t, const float *, const Q8Block *) = {TYPES(LIST_STREAM)};

/* The tokens that meet the same matrices: all of them, or those that chose one expert. */
typedef struct {
    ptrdiff_t expert, tokens;
    ptrdiff_t slot; /* its first; each token has one, and a batch of several fills whole tiles */
} Batch;

typedef struct {
    const Product *product;
    Batch *batches;
    ptrdiff_t count, slots, tasks; /* of batches; of all their tokens; and of ROW_MULTIPLE rows, in one batch */
    ptrdiff_t *token_in;           /* [slots]: a row of x and of each output */
    Q8Block *quantized;            /* [slots, groups] with each tile's tokens interleaved, if any matrix needs that */
    float *floats;                 /* [slots, columns], likewise */
} Plan;

INLINE bool in_floats(const Product *p, const Matrix *m) { return p->exact || is_float(m->type); }

/* Several tokens, up to TASK_ROWS rows. */
static void tile_rows(const Plan *plan, const Batch *batch, const Matrix *m, ptrdiff_t first_row, int rows) {
    _Alignas(64) Tile tiles[TASK_ROWS / TILE_ROWS][TASK_TOKENS / TILE_TOKENS];
    bool floats = in_floats(plan->product, m);
    for (ptrdiff_t first = 0; first < batch->tokens; first += TASK_TOKENS) {
        ptrdiff_t tokens = least(TASK_TOKENS, batch->tokens - first), slot = batch->slot + first;
        int count = round_up(tokens, TILE_TOKENS) / TILE_TOKENS;
        for (int row = 0; row < rows; row += TILE_ROWS) memset(tiles[row / TILE_ROWS], 0, count * sizeof(Tile));
        for (ptrdiff_t column = 0; column < m->columns; column += floats ? STRIP_COLUMNS : 32 * STRIP_GROUPS)
            for (int row = 0; row < rows; row += TILE_ROWS) {
                Tile *own = tiles[row / TILE_ROWS];
                if (floats) add_float_strip(m, first_row + row, column, plan->floats + slot * m->columns, count, own);
                else add_quantized_strip(m, first_row + row, column, plan->quantized + slot * m->columns / 32, count, own);
            }
        for (ptrdiff_t token = 0; token < tokens; token++) {
            float *out = m->out + plan->token_in[slot + token] * m->rows + first_row;
            for (int row = 0; row < rows; row += LANES) {
                const f32v *sums = tiles[row / TILE_ROWS][0] + token * TILE_PANELS + row / LANES % TILE_PANELS;
                store_some(out + row, *sums, least(LANES, rows - row));
            }
        }
    }
}

INLINE bool streams(const Product *p, ptrdiff_t tokens) { return tokens == 1 && !p->exact; }

/* Tasks go batch by batch, and matrix by matrix. */
static void multiply_rows(const void *job, ptrdiff_t task, ptrdiff_t last, int thread) {
    const Plan *plan = job;
    while (task < last) {
        const Batch *batch = plan->batches + task / plan->tasks;
        const Matrix *stack = plan->product->matrices;
        ptrdiff_t row = task % plan->tasks * ROW_MULTIPLE, rows;
        for (; row >= stack->rows; stack++) row -= round_up(stack->rows, ROW_MULTIPLE);
        Matrix m = *stack;
        m.panels += batch->expert * packed_bytes(&m);
        if (streams(plan->product, batch->tokens)) {
            ptrdiff_t token = plan->token_in[batch->slot];
            const Q8Block *inputs = plan->quantized ? plan->quantized + batch->slot * m.columns / 32 : NULL;
            m.out += token * m.rows, rows = ROW_MULTIPLE;
            STREAMERS[m.type](&m, row, plan->product->x + token * m.columns, inputs);
        } else {
            rows = least(least(TASK_ROWS, (last - task) * ROW_MULTIPLE), m.rows - row);
            tile_rows(plan, batch, &m, row, rows);
        }
        task += round_up(rows, ROW_MULTIPLE) / ROW_MULTIPLE;
    }
}

/* A tile of tokens is laid out by whoever has its first slot. */
static void lay_out_inputs(const void *job, ptrdiff_t first, ptrdiff_t last, int thread) {
    const Plan *plan = job;
    const Batch *batch = plan->batches;
    ptrdiff_t columns = plan->product->matrices->columns;
    for (ptrdiff_t slot = first; slot < last; slot++) {
        while (batch + 1 < plan->batches + plan->count && slot >= batch[1].slot) batch++;
        int tile = streams(plan->product, batch->tokens) ? 1 : TILE_TOKENS;
        for (int t = 0; t < tile && (slot - batch->slot) % tile == 0; t++) {
            const float *x = plan->product->x + plan->token_in[slot + t] * columns;
            for (ptrdiff_t g = 0; plan->quantized && g < columns / 32; g++)
                quantize_block(x + 32 * g, plan->quantized + slot * columns / 32 + g * tile + t);
            for (ptrdiff_t c = 0; plan->floats && tile > 1 && c < columns; c++)
                plan->floats[slot * columns + c * TILE_TOKENS + t] = x[c];
        }
    }
}

/* Sorts the tokens by expert. A batch's last tile is filled with copies. */
static Outcome make_batches(Plan *plan) {
    const Product *p = plan->product;
    ptrdiff_t experts = p->matrices->experts;
    if (!(plan->batches = calloc(experts, sizeof(Batch)))) return NO_MEMORY;
    if (!(plan->token_in = malloc((p->tokens + experts * TILE_TOKENS) * sizeof(ptrdiff_t)))) return NO_MEMORY;
    for (ptrdiff_t token = 0; token < p->tokens; token++) {
        int64_t expert = p->chosen ? p->chosen[token] : 0;
        if (expert < 0 || expert >= experts) return NO_SUCH_EXPERT;
        plan->batches[expert].tokens++;
    }
    for (ptrdiff_t expert = 0; expert < experts; expert++) {
        ptrdiff_t tokens = plan->batches[expert].tokens, slot = plan->slots;
        if (!tokens) continue;
        plan->batches[plan->count++] = (Batch){expert, tokens, slot};
        plan->slots += streams(p, tokens) ? 1 : round_up(tokens, TILE_TOKENS);
        for (ptrdiff_t token = 0; token < p->tokens; token++)
            if (!p->chosen || p->chosen[token] == expert) plan->token_in[slot++] = token;
        for (; slot < plan->slots; slot++) plan->token_in[slot] = plan->token_in[slot - 1];
    }
    return DONE;
}

static Outcome carry_out(Plan *plan, int threads) {
    const Product *p = plan->product;
    ptrdiff_t columns = p->matrices->columns, inputs = plan->slots * columns;
    for (const Matrix *m = p->matrices; m < p->matrices + p->count; m++) {
        plan->tasks += round_up(m->rows, ROW_MULTIPLE) / ROW_MULTIPLE;
        if (in_floats(p, m) ? !plan->floats && !(plan->floats = malloc(inputs * sizeof(float)))
                            : !plan->quantized && !(plan->quantized = malloc(inputs / 32 * sizeof(Q8Block))))
            return NO_MEMORY;
    }
    share(lay_out_inputs, plan, plan->slots, plan->slots > TILE_TOKENS && inputs > WORTH_THREADS / 4 ? threads : 1);
    share(multiply_rows, plan, plan->count * plan->tasks, plan->tasks * inputs > WORTH_THREADS / 8 ? threads : 1);
    return DONE;
}

static Outcome multiply(const void *job, int threads) {
    Plan plan = {job};
    Outcome outcome = make_batches(&plan);
    if (outcome == DONE) outcome = carry_out(&plan, threads);
    free(plan.batches), free(plan.token_in), free(plan.quantized), free(plan.floats);
    return outcome;
}

/* Reads memory in more streams than a product can, with no arithmetic to speak of: the ceiling for decoding. */
enum { BANDS = 4, STRETCH = 1 << 16 };

static void sweep_stretches(const void *job, ptrdiff_t first, ptrdiff_t last, int thread) {
    const Sweep *s = job;
    ptrdiff_t band = s->count / BANDS / STRETCH * STRETCH;
    u32v bits = {0};
    for (const uint8_t *line = s->bytes + first * STRETCH; line < s->bytes + last * STRETCH; line += 64)
        UNROLL for (int b = 0; b < BANDS; b++) {
            prefetch(line + b * band + LOOKAHEAD, 1);
            bits |= *(const u32v *)(line + b * band);
        }
    __asm__ volatile("" : : "r"(bits[0])); /* or nothing would be read */
}

static Outcome sweep(const void *job, int threads) {
    share(sweep_stretches, job, ((const Sweep *)job)->count / BANDS / STRETCH, threads);
    return DONE;
}
