/* out = x @ matrix.T, for several matrices that share x.

   A few tokens are limited by memory: each block is unpacked in registers as it streams past.
   More tokens are limited by arithmetic: a strip of blocks is unpacked once, and tiles pass over it (tiles.h). */

enum {
    TASK_TOKENS = 256,
    MOST_STREAMED = TILE_PANELS * TILE_TOKENS, /* tokens: their sums take the registers that a tile's do */
    STREAMS = 2,                               /* of memory, that a thread reads at once */
    LOOKAHEAD = 2048,                          /* bytes */
};

/* The tokens that meet the same matrices: all of them, or those that chose one expert. */
typedef struct {
    ptrdiff_t expert, tokens;
    ptrdiff_t slot; /* its first; each token has one, and copies fill up the last tile */
    int width;      /* the tokens in a tile, whose inputs are interleaved */
    bool streamed;  /* and so it is one tile */
} Batch;

/* What a streamed batch takes and gives. */
typedef struct {
    const float *x; /* of a lone token */
    const Q8Block *inputs;
    const ptrdiff_t *token_in;
    int tokens, width;
} Few;

INLINE void stream_group(Type type, const uint8_t *block, ptrdiff_t band, const Header *headers, int g, int streams,
                         int width, const Q8Block *inputs, f32v *sums) {
#define EACH_STREAM UNROLL for (int s = 0; s < streams; s++)
    int block_bytes = LANES * LAYOUTS[type].bytes, group_bytes = block_bytes * 32 / LAYOUTS[type].weights;
    Group group[STREAMS];
    /* A block's first group may need its last bytes. */
    EACH_STREAM prefetch_near(block + s * band + g * group_bytes + block_bytes + LOOKAHEAD, group_bytes);
    IN_ORDER();
    EACH_STREAM unpack(type, block + s * band, headers + s, g, group + s);
    add_products(type, streams, width, group, inputs + g * width, sums);
}

/* ROW_MULTIPLE rows. A core reads several distant streams of memory faster than it reads one, so the matrix is cut into
   bands, and a task takes an equal share of its rows from each. The widest batch has registers for only one. */
INLINE void stream_rows(Type type, int width, const Matrix *m, ptrdiff_t task_row, const Few *few) {
    const int streams = width == MOST_STREAMED ? 1 : STREAMS;
    Layout layout = LAYOUTS[type];
    ptrdiff_t stride = row_bytes(type, m->columns), band_rows = round_up(m->rows, ROW_MULTIPLE) / streams;
    ptrdiff_t band = band_rows * stride;
    for (ptrdiff_t row = task_row / streams; row < (task_row + ROW_MULTIPLE) / streams; row += LANES) {
        const uint8_t *block = m->panels + row * stride;
        f32v sums[MOST_STREAMED] = {0};
        if (is_float(type)) {
            for (ptrdiff_t column = 0; column < m->columns; column++) EACH_STREAM {
                prefetch_near(block + s * band + column * LANES * layout.bytes + LOOKAHEAD, 1);
                sums[s] += float_column(type, block + s * band, column) * few->x[column];
            }
        } else {
            int groups = layout.weights / 32;
            const Q8Block *input = few->inputs, *end = input + m->columns / 32 * width;
            for (; input < end; block += LANES * layout.bytes, input += groups * width) {
                Header headers[STREAMS];
                EACH_STREAM headers[s] = header_of(type, block + s * band);
#define EACH_GROUP for (int g = 0; g < groups; g++) stream_group(type, block, band, headers, g, streams, width, input, sums)
                if (width == 1) UNROLL EACH_GROUP;
                else ROLLED EACH_GROUP; /* unrolled, it outgrows the cache of decoded instructions */
            }
        }
        UNROLL for (int t = 0; t < width; t++) EACH_STREAM {
            ptrdiff_t first = row + s * band_rows;
            if (first < m->rows && t < few->tokens)
                store_some(m->out + few->token_in[t] * m->rows + first, sums[t * streams + s], least(LANES, m->rows - first));
        }
    }
}

#define DEFINE_STREAM(name, ...)                                                        \
    static void stream_##name(const Matrix *m, ptrdiff_t row, const Few *few) {         \
        if (few->width == 1 || is_float(name)) stream_rows(name, 1, m, row, few);       \
        else if (few->width == 2) stream_rows(name, 2, m, row, few);                    \
        else if (few->width == 4) stream_rows(name, 4, m, row, few);                    \
        else stream_rows(name, MOST_STREAMED, m, row, few);                             \
    }
TYPES(DEFINE_STREAM)
#define LIST_STREAM(name, ...) [name] = stream_##name,
static void (*const STREAMERS[])(const Matrix *, ptrdiff_t first_row, const Few *) = {TYPES(LIST_STREAM)};

typedef struct {
    const Product *product;
    Batch *batches;
    ptrdiff_t count, slots, tasks; /* of batches; of all their tokens; and of ROW_MULTIPLE rows, in one batch */
    ptrdiff_t *token_in;           /* [slots]: a row of x and of each output */
    Q8Block *quantized;            /* [slots, groups] with each tile's tokens interleaved, if any matrix needs that */
    float *floats;                 /* [slots, columns], likewise */
} Plan;

INLINE bool in_floats(const Product *p, const Matrix *m) { return p->exact || is_float(m->type); }

/* Up to TASK_ROWS rows. */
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
                else add_quantized_strip(m, first_row + row, column, plan->quantized + slot * m->columns / 32,
                                         plan->token_in + slot, count, own);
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
        if (batch->streamed) {
            const ptrdiff_t *token_in = plan->token_in + batch->slot;
            const Q8Block *inputs = plan->quantized ? plan->quantized + batch->slot * m.columns / 32 : NULL;
            Few few = {plan->product->x + *token_in * m.columns, inputs, token_in, batch->tokens, batch->width};
            STREAMERS[m.type](&m, row, &few);
            rows = ROW_MULTIPLE;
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
        int tile = batch->width;
        for (int t = 0; t < tile && (slot - batch->slot) % tile == 0; t++) {
            const float *x = plan->product->x + plan->token_in[slot + t] * columns;
            for (ptrdiff_t g = 0; plan->quantized && g < columns / 32; g++)
                quantize_block(x + 32 * g, plan->quantized + slot * columns / 32 + g * tile + t);
            for (ptrdiff_t c = 0; plan->floats && !batch->streamed && c < columns; c++)
                plan->floats[slot * columns + c * TILE_TOKENS + t] = x[c];
        }
    }
}

static Batch new_batch(const Product *p, ptrdiff_t expert, ptrdiff_t tokens, ptrdiff_t slot) {
    bool streamed = !p->exact && tokens <= MOST_STREAMED;
    for (int i = 0; i < p->count; i++) streamed &= tokens == 1 || !is_float(p->matrices[i].type);
    int width = streamed ? 1 : TILE_TOKENS;
    while (streamed && width < tokens) width *= 2;
    return (Batch){expert, tokens, slot, width, streamed};
}

/* Sorts the tokens by expert. */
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
        Batch batch = plan->batches[plan->count++] = new_batch(p, expert, tokens, slot);
        plan->slots += round_up(tokens, batch.width);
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
    share(lay_out_inputs, plan, plan->slots, plan->slots > plan->batches->width ? threads : 1);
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
            prefetch_near(line + b * band + LOOKAHEAD, 1);
            bits |= *(const u32v *)(line + b * band);
        }
    __asm__ volatile("" : : "r"(bits[0])); /* or nothing would be read */
}

static Outcome sweep(const void *job, int threads) {
    share(sweep_stretches, job, ((const Sweep *)job)->count / BANDS / STRETCH, threads);
    return DONE;
}
