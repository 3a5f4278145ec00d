/* softmax(softcap(q @ keys.T * scale)) @ values, causal and within a window, after RoPE and the cache write.

   Values are cached a position at a time. Keys are cached in tiles of [padded_dim, LANES positions], so that a
   lane computes one score with no horizontal sum. A task is up to TASK_QUERIES (token, head) pairs that share a KV
   head. They pass over each stretch of the cache QUERIES at a time, while it is in the first-level cache. */

enum { QUERIES = 4, TASK_QUERIES = 16 };

INLINE f32v load_cached(const void *cache, ptrdiff_t at, bool half) {
    return half ? from_half(*(const f16v *)((const uint16_t *)cache + at)) : *(const f32v *)((const float *)cache + at);
}

INLINE void store_cached(void *cache, ptrdiff_t at, ptrdiff_t stride, const float *x, ptrdiff_t count, bool half) {
    for (ptrdiff_t first = 0; first < count; first += LANES) {
        f32v wide = load_some(x + first, least(LANES, count - first)); /* a head is padded to whole vectors */
        f16v narrow = to_half(wide);
        if (half) UNROLL for (int i = 0; i < LANES; i++) ((uint16_t *)cache)[at + (first + i) * stride] = narrow[i];
        else UNROLL for (int i = 0; i < LANES; i++) ((float *)cache)[at + (first + i) * stride] = wide[i];
    }
}

INLINE void rotate_pairs(float *first, float *second, int stride, const float *cos_sin, ptrdiff_t pairs) {
#pragma omp simd
    for (ptrdiff_t j = 0; j < pairs; j++) {
        float a = first[j * stride], b = second[j * stride], cos = cos_sin[j], sin = cos_sin[pairs + j];
        first[j * stride] = a * cos - b * sin, second[j * stride] = a * sin + b * cos;
    }
}

static void rotate_heads(const Attention *a, float *x, ptrdiff_t heads, ptrdiff_t token) {
    const float *cos_sin = a->cos_sin + token * 2 * a->pairs;
    for (ptrdiff_t h = token * heads; h < (token + 1) * heads; h++) {
        float *head = x + h * a->head_dim;
        if (a->interleaved) rotate_pairs(head, head + 1, 2, cos_sin, a->pairs);
        else rotate_pairs(head, head + a->pairs, 1, cos_sin, a->pairs);
    }
}

static void rotate_and_store(const void *job, ptrdiff_t first, ptrdiff_t last, int thread) {
    const Attention *a = job;
    const Run *run = a->runs;
    for (ptrdiff_t token = first; token < last; token++) {
        rotate_heads(a, a->q, a->heads, token);
        if (!a->k) continue;
        rotate_heads(a, a->k, a->kv_heads, token);
        while (token >= run->first + run->tokens) run++;
        for (ptrdiff_t h = 0; h < a->kv_heads; h++) {
            ptrdiff_t slot = h * run->slots + (a->positions[run->first] + token - run->first) % run->slots;
            ptrdiff_t lane = slot % LANES, from = (token * a->kv_heads + h) * a->head_dim;
            store_cached(run->keys, (slot - lane) * a->padded_dim + lane, LANES, a->k + from, a->head_dim, run->half);
            store_cached(run->values, slot * a->padded_dim, 1, a->v + from, a->head_dim, run->half);
        }
    }
}

/* Turns scores into e^(score - top), with 0 outside [from, to), and returns their sum with the sink's. */
static float soften(const Attention *a, float *scores, ptrdiff_t count, int from, int to, float sink) {
    i32v lanes;
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    f32v tops = splat(-INFINITY), total = {0};
    for (int at = 0; at < count; at += LANES) {
        f32v *s = (f32v *)(scores + at), x = *s * a->scale;
        if (a->softcap) x = a->softcap * (2 * sigmoid(x * (2 / a->softcap)) - 1); /* tanh(y) = 2 sigmoid(2y) - 1 */
        *s = choose((lanes + at >= from) & (lanes + at < to), x, splat(-INFINITY));
        tops = choose(*s > tops, *s, tops);
    }
    float top = sink;
    for (int i = 0; i < LANES; i++) top = tops[i] > top ? tops[i] : top;
    for (int at = 0; at < count; at += LANES) {
        f32v *s = (f32v *)(scores + at), x = *s - top;
        total += *s = choose(x < -60, (f32v){0}, exponential(x)); /* smaller weights lead to slow subnormals */
    }
    return sum_lanes(total) + expf(sink - top);
}

INLINE ptrdiff_t oldest_visible(const Attention *a, ptrdiff_t position) {
    return a->window && position >= a->window ? position - a->window + 1 : 0;
}

#define EACH_QUERY UNROLL for (int i = 0; i < QUERIES; i++)

/* The scores of QUERIES queries against 2 * LANES keys, which begin at `tile`. Rows of scores are `span` apart. */
INLINE void score_tile(const Attention *a, const void *keys, ptrdiff_t tile, const ptrdiff_t *offset, float *scores,
                       ptrdiff_t span, bool half) {
    ptrdiff_t size = a->padded_dim, item = half ? 2 : 4;
    f32v dots[QUERIES][2] = {0};
    for (ptrdiff_t d = 0; d < a->head_dim; d++) {
        prefetch((const char *)keys + (tile + 2 * LANES * (size + d)) * item, 2 * LANES * item);
        EACH_HALF {
            f32v key = load_cached(keys, tile + (h * size + d) * LANES, half);
            EACH_QUERY dots[i][h] += key * a->q[offset[i] + d];
        }
    }
    EACH_QUERY EACH_HALF *(f32v *)(scores + i * span + h * LANES) = dots[i][h];
}

/* Adds the values from `from` up to `to` of the CACHE_MULTIPLE that begin at `stretch`, for QUERIES queries. */
INLINE void mix_values(const void *values, ptrdiff_t stretch, int from, int to, ptrdiff_t size, const float *scores,
                       ptrdiff_t span, float *mixed, bool half) {
    ptrdiff_t item = half ? 2 : 4;
    for (ptrdiff_t d = 0; d < size; d += 2 * LANES) {
        f32v sums[QUERIES][2];
        EACH_QUERY EACH_HALF sums[i][h] = *(f32v *)(mixed + i * size + d + h * LANES);
        for (int p = from; p < to; p++) {
            ptrdiff_t ahead = stretch + CACHE_MULTIPLE * (size + d) + 2 * LANES * p;
            prefetch((const char *)values + ahead * item, 2 * LANES * item);
            EACH_HALF {
                f32v value = load_cached(values, stretch + p * size + d + h * LANES, half);
                EACH_QUERY sums[i][h] += value * scores[i * span + p];
            }
        }
        EACH_QUERY EACH_HALF *(f32v *)(mixed + i * size + d + h * LANES) = sums[i][h];
    }
}

INLINE void attend_queries(const Attention *a, const Run *run, ptrdiff_t kv_head, ptrdiff_t first_query, float *scratch,
                           bool half) {
    ptrdiff_t sharing = a->heads / a->kv_heads, size = a->padded_dim, position[TASK_QUERIES], offset[TASK_QUERIES];
    int count = least(TASK_QUERIES, run->tokens * sharing - first_query), padded = round_up(count, QUERIES);
    for (int i = 0; i < padded; i++) {
        ptrdiff_t query = first_query + least(i, count - 1), token = query / sharing;
        position[i] = a->positions[run->first] + token;
        offset[i] = ((run->first + token) * a->heads + kv_head * sharing + query % sharing) * a->head_dim;
    }
    ptrdiff_t oldest = oldest_visible(a, position[0]), end = position[count - 1] + 1;
    ptrdiff_t base = oldest / CACHE_MULTIPLE * CACHE_MULTIPLE, span = round_up(end - base, CACHE_MULTIPLE);
    float *mixed = scratch, *scores = scratch + TASK_QUERIES * size, total[TASK_QUERIES];

    for (ptrdiff_t at = 0; at < span; at += 2 * LANES) {
        ptrdiff_t tile = (kv_head * run->slots + (base + at) % run->slots) * size;
        for (int i = 0; i < count; i += QUERIES)
            score_tile(a, run->keys, tile, offset + i, scores + i * span + at, span, half);
    }
    for (int i = 0; i < count; i++) {
        ptrdiff_t from = oldest_visible(a, position[i]) - base, to = position[i] + 1 - base;
        float sink = a->sinks ? a->sinks[offset[i] / a->head_dim % a->heads] : -INFINITY;
        total[i] = soften(a, scores + i * span, span, from, to, sink);
    }
    memset(mixed, 0, padded * size * sizeof(float));
    for (ptrdiff_t at = 0; at < span; at += CACHE_MULTIPLE) {
        ptrdiff_t stretch = (kv_head * run->slots + (base + at) % run->slots) * size;
        int from = at ? 0 : oldest - base, to = least(CACHE_MULTIPLE, end - base - at);
        for (int i = 0; i < count; i += QUERIES)
            mix_values(run->values, stretch, from, to, size, scores + i * span + at, span, mixed + i * size, half);
    }
    for (int i = 0; i < count; i++)
        for (ptrdiff_t d = 0; d < a->head_dim; d++) a->out[offset[i] + d] = mixed[i * size + d] * (1 / total[i]);
}

INLINE ptrdiff_t tasks_of_head(const Attention *a, const Run *run) {
    return round_up(run->tokens * (a->heads / a->kv_heads), TASK_QUERIES) / TASK_QUERIES;
}

/* Tasks go run by run and head by head, and from the last queries, which see most, to the first. */
static void attend_tasks(const void *job, ptrdiff_t first, ptrdiff_t last, int thread) {
    const WithScratch *w = job;
    const Attention *a = w->job;
    for (ptrdiff_t next = first; next < last; next++) {
        const Run *run = a->runs;
        ptrdiff_t task = next, tasks;
        for (; task >= a->kv_heads * (tasks = tasks_of_head(a, run)); run++) task -= a->kv_heads * tasks;
        ptrdiff_t query = (tasks - 1 - task % tasks) * TASK_QUERIES;
        if (run->half) attend_queries(a, run, task / tasks, query, w->scratch + thread * w->floats, true);
        else attend_queries(a, run, task / tasks, query, w->scratch + thread * w->floats, false);
    }
}

static Outcome attend(const void *job, int threads) {
    const Attention *a = job;
    ptrdiff_t tasks = 0, slots = 0;
    for (const Run *run = a->runs; run < a->runs + a->count; run++) {
        int64_t start = a->positions[run->first];
        bool wraps = a->window && a->window <= run->slots - run->tokens + 1;
        if (start < 0 || start > INT32_MAX || (start + run->tokens > run->slots && !wraps)) return CACHE_TOO_SHORT;
        tasks += a->kv_heads * tasks_of_head(a, run), slots = run->slots > slots ? run->slots : slots;
    }
    share(rotate_and_store, a, a->tokens, a->tokens >= QUERIES ? threads : 1);
    ptrdiff_t floats = TASK_QUERIES * (a->padded_dim + slots + 2 * CACHE_MULTIPLE);
    return share_with_scratch(attend_tasks, a, tasks, floats, threads);
}
