/* The two operations of a gated delta-net layer that carry state from token to token. reference.py has the formulas. */

/* `count` features of one token, from feature `at`. Row r < 0 of x is row taps - 1 + r of the history. */
INLINE void convolve(const Convolution *c, ptrdiff_t token, ptrdiff_t at, int count) {
    f32v sum = {0};
    for (ptrdiff_t tap = 0; tap < c->taps; tap++) {
        ptrdiff_t row = token + tap - (c->taps - 1);
        const float *input = row < 0 ? c->history + (token + tap) * c->features : c->x + row * c->features;
        sum += load_some(input + at, count) * load_some(c->weight + tap * c->features + at, count);
    }
    store_some(c->out + token * c->features + at, swish(sum, sum), count);
}

static void convolve_tokens(const void *job, ptrdiff_t first, ptrdiff_t last, int thread) {
    const Convolution c = *(const Convolution *)job;
    for (ptrdiff_t token = first, at; token < last; token++) {
        for (at = 0; at + LANES <= c.features; at += LANES) convolve(&c, token, at, LANES);
        if (at < c.features) convolve(&c, token, at, c.features - at);
    }
}

static Outcome causal_conv(const void *job, int threads) {
    const Convolution *c = job;
    share(convolve_tokens, c, c->tokens, c->tokens * c->features > WORTH_THREADS ? threads : 1);
    ptrdiff_t fresh = least(c->tokens, c->taps - 1), kept = c->taps - 1 - fresh, row = c->features;
    memmove(c->history, c->history + fresh * row, kept * row * sizeof(float));
    memcpy(c->history + kept * row, c->x + (c->tokens - fresh) * row, fresh * row * sizeof(float));
    return DONE;
}

/* A column of the state never meets another, so a band of columns goes through all the tokens while it stays in the
   first-level cache. One sweep down the band applies a token's update, and reads the result for that token's query
   and for the next token's key. */

enum { BAND_VECTORS = 4 };

/* `vectors` vectors of `count` columns, of one head. A row of `state` begins every `stride` floats. */
INLINE void delta_band(const DeltaRule *d, ptrdiff_t head, ptrdiff_t column, float *state, ptrdiff_t stride,
                       int vectors, int count) {
#define EACH_VECTOR UNROLL for (int i = 0; i < vectors; i++)
    ptrdiff_t key_row = d->key_heads * d->key_dim, key_head = head % d->key_heads * d->key_dim;
    f32v recalled[BAND_VECTORS] = {0}; /* k @ state, before the decay */
    for (ptrdiff_t r = 0; r < d->key_dim; r++)
        EACH_VECTOR recalled[i] += load_some(state + r * stride + i * LANES, count) * d->k[key_head + r];

    for (ptrdiff_t token = 0; token < d->tokens; token++) {
        const float *q = d->q + token * key_row + key_head, *k = d->k + token * key_row + key_head;
        const float *next = token + 1 < d->tokens ? k + key_row : k;
        ptrdiff_t gate = token * d->heads + head, at = gate * d->value_dim + column;
        float step = d->alpha[gate] + d->bias[head], softplus = step > 20 ? step : log1pf(expf(step));
        float exponent = d->rate[head] * softplus, kept = exponent < -40 ? 0 : expf(exponent); /* no subnormals */
        float strength = 1 / (1 + expf(-d->beta[gate]));
        f32v delta[BAND_VECTORS], out[BAND_VECTORS] = {0};
        EACH_VECTOR {
            delta[i] = strength * (load_some(d->v + at + i * LANES, count) - kept * recalled[i]);
            recalled[i] = (f32v){0};
        }
        for (ptrdiff_t r = 0; r < d->key_dim; r++) {
            float key = k[r], query = q[r], next_key = next[r];
            EACH_VECTOR {
                float *cell = state + r * stride + i * LANES;
                f32v updated = load_some(cell, count) * kept + delta[i] * key;
                store_some(cell, updated, count);
                out[i] += updated * query, recalled[i] += updated * next_key;
            }
        }
        EACH_VECTOR store_some(d->out + at + i * LANES, out[i] * (1 / sqrtf(d->key_dim)), count);
    }
}

INLINE void copy_band(float *to, ptrdiff_t to_stride, const float *from, ptrdiff_t from_stride, ptrdiff_t rows) {
    for (ptrdiff_t r = 0; r < rows; r++, to += to_stride, from += from_stride)
        UNROLL for (int i = 0; i < BAND_VECTORS; i++) ((f32v *)to)[i] = ((const f32v *)from)[i];
}

/* In place, the rows of a band would all fall in a few sets of the cache. So it is copied out and back. */
static void delta_head(const DeltaRule *d, ptrdiff_t head, float *band) {
    enum { BAND = BAND_VECTORS * LANES };
    float *state = d->state + head * d->key_dim * d->value_dim;
    prefetch(state, d->key_dim * d->value_dim * sizeof(float)); /* memory is read faster in order than by bands */
    ptrdiff_t column = 0;
    for (; column + BAND <= d->value_dim; column += BAND) {
        copy_band(band, BAND, state + column, d->value_dim, d->key_dim);
        delta_band(d, head, column, band, BAND, BAND_VECTORS, LANES);
        copy_band(state + column, d->value_dim, band, BAND, d->key_dim);
    }
    for (; column < d->value_dim; column += LANES)
        delta_band(d, head, column, state + column, d->value_dim, 1, least(LANES, d->value_dim - column));
}

static void delta_heads(const void *job, ptrdiff_t first, ptrdiff_t last, int thread) {
    const WithScratch *w = job;
    for (ptrdiff_t head = first; head < last; head++) delta_head(w->job, head, w->scratch + thread * w->floats);
}

static Outcome delta_rule(const void *job, int threads) {
    const DeltaRule *d = job;
    return share_with_scratch(delta_heads, d, d->heads, d->key_dim * BAND_VECTORS * LANES, threads);
}
