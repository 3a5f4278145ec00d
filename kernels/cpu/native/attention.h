/* softmax(softcap(q @ keys.T * scale)) @ values, causal and within a window, after RoPE and the cache write.

   Values are cached a position at a time. Keys are cached in tiles of [padded_dim, LANES positions], so that a
   lane computes one score with no horizontal sum. A task is QUERIES (token, head) pairs that share a KV head. */

enum { QUERIES = 4 };

INLINE f32v load_cached(const void *cache, ptrdiff_t at, bool half) {
    return half ? from_half(*(const f16v *)((const uint16_t *)cache + at)) : *(const f32v *)((const float *)cache + at);
}

static void store_cached(void *cache, ptrdiff_t at, ptrdiff_t stride, const float *x, ptrdiff_t count, bool half) {
    for (ptrdiff_t first = 0; first < count; first += LANES) {
        int lanes = least(LANES, count - first);
        f32v wide = {0};
        memcpy(&wide, x + first, lanes * sizeof(float));
        f16v narrow = to_half(wide);
        for (int i = 0; i < lanes; i++, at += stride)
            if (half) ((uint16_t *)cache)[at] = narrow[i];
            else ((float *)cache)[at] = wide[i];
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

static void rotate_and_store(const Attention *a, ptrdiff_t token) {
    rotate_heads(a, a->q, a->heads, token);
    if (!a->k) return;
    rotate_heads(a, a->k, a->kv_heads, token);
    for (ptrdiff_t h = 0; h < a->kv_heads; h++) {
        ptrdiff_t slot = h * a->slots + (a->start + token) % a->slots, lane = slot % LANES;
        ptrdiff_t from = (token * a->kv_heads + h) * a->head_dim;
        store_cached(a->keys, (slot - lane) * a->padded_dim + lane, LANES, a->k + from, a->head_dim, a->half);
        store_cached(a->values, slot * a->padded_dim, 1, a->v + from, a->head_dim, a->half);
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

INLINE void attend_queries(const Attention *a, ptrdiff_t kv_head, ptrdiff_t first_query, float *scratch, bool half) {
    ptrdiff_t sharing = a->heads / a->kv_heads, size = a->padded_dim, position[QUERIES], offset[QUERIES];
    int item = half ? 2 : 4;
    EACH_QUERY {
        ptrdiff_t query = least(first_query + i, a->tokens * sharing - 1), token = query / sharing;
        position[i] = a->start + token;
        offset[i] = (token * a->heads + kv_head * sharing + query % sharing) * a->head_dim;
    }
    ptrdiff_t oldest = oldest_visible(a, position[0]), end = position[QUERIES - 1] + 1;
    ptrdiff_t base = oldest / CACHE_MULTIPLE * CACHE_MULTIPLE, span = round_up(end - base, CACHE_MULTIPLE);
    float *mixed = scratch, *scores = scratch + QUERIES * size, total[QUERIES];

    for (ptrdiff_t at = 0; at < span; at += 2 * LANES) {
        ptrdiff_t tile = (kv_head * a->slots + (base + at) % a->slots) * size;
        f32v dots[QUERIES][2] = {0};
        for (ptrdiff_t d = 0; d < a->head_dim; d++) {
            prefetch((const char *)a->keys + (tile + 2 * LANES * (size + d)) * item, 2 * LANES * item);
            EACH_HALF {
                f32v key = load_cached(a->keys, tile + (h * size + d) * LANES, half);
                EACH_QUERY dots[i][h] += key * a->q[offset[i] + d];
            }
        }
        EACH_QUERY EACH_HALF *(f32v *)(scores + i * span + at + h * LANES) = dots[i][h];
    }
    EACH_QUERY {
        ptrdiff_t from = oldest_visible(a, position[i]) - base, to = position[i] + 1 - base;
        float sink = a->sinks ? a->sinks[offset[i] / a->head_dim % a->heads] : -INFINITY;
        total[i] = soften(a, scores + i * span, span, from, to, sink);
    }

    memset(mixed, 0, QUERIES * size * sizeof(float));
    for (ptrdiff_t at = 0; at < span; at += CACHE_MULTIPLE) {
        ptrdiff_t run = (kv_head * a->slots + (base + at) % a->slots) * size;
        int from = at ? 0 : oldest - base, to = least(CACHE_MULTIPLE, end - base - at);
        for (ptrdiff_t d = 0; d < size; d += 2 * LANES) {
            f32v sums[QUERIES][2];
            EACH_QUERY EACH_HALF sums[i][h] = *(f32v *)(mixed + i * size + d + h * LANES);
            for (int p = from; p < to; p++) {
                ptrdiff_t ahead = run + CACHE_MULTIPLE * (size + d) + 2 * LANES * p;
                prefetch((const char *)a->values + ahead * item, 2 * LANES * item);
                EACH_HALF {
                    f32v value = load_cached(a->values, run + p * size + d + h * LANES, half);
                    EACH_QUERY sums[i][h] += value * scores[i * span + at + p];
                }
            }
            EACH_QUERY EACH_HALF *(f32v *)(mixed + i * size + d + h * LANES) = sums[i][h];
        }
    }
    EACH_QUERY for (ptrdiff_t d = 0; d < a->head_dim; d++)
        a->out[offset[i] + d] = mixed[i * size + d] * (1 / total[i]);
}

static bool attend(const Attention *a, int threads) {
    ptrdiff_t tasks = round_up(a->tokens * (a->heads / a->kv_heads), QUERIES) / QUERIES;
    ptrdiff_t floats = QUERIES * (a->padded_dim + a->slots + 2 * CACHE_MULTIPLE);
    float *scratch = aligned_alloc(64, threads * floats * sizeof(float));
    if (!scratch) return false;
#pragma omp parallel for num_threads(threads) if (a->tokens > 16)
    for (ptrdiff_t token = 0; token < a->tokens; token++) rotate_and_store(a, token);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (ptrdiff_t task = 0; task < a->kv_heads * tasks; task++) {
        float *mine = scratch + omp_get_thread_num() * floats;
        if (a->half) attend_queries(a, task / tasks, task % tasks * QUERIES, mine, true);
        else attend_queries(a, task / tasks, task % tasks * QUERIES, mine, false);
    }
    free(scratch);
    return true;
}
