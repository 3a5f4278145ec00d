/* RMSNorm with the residual addition, and the gated activation. */

INLINE float inverse_rms(const float *x, ptrdiff_t width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (ptrdiff_t i = 0; i < width; i++) squares += x[i] * x[i];
    return 1 / sqrtf(squares / width + eps);
}

static void norm_rows(const void *job, ptrdiff_t first, ptrdiff_t last, int thread) {
    const Norm n = *(const Norm *)job;
    for (ptrdiff_t at = first * n.width; at < last * n.width; at += n.width) {
        if (n.branch_weight) {
            float scale = inverse_rms(n.branch + at, n.width, n.eps);
            for (ptrdiff_t i = 0; i < n.width; i++)
                n.sum[at + i] = n.x[at + i] + n.branch[at + i] * scale * n.branch_weight[i];
        } else if (n.branch) {
            for (ptrdiff_t i = 0; i < n.width; i++) n.sum[at + i] = n.x[at + i] + n.branch[at + i];
        }
        const float *row = (n.branch ? n.sum : n.x) + at;
        float scale = inverse_rms(row, n.width, n.eps);
        for (ptrdiff_t i = 0; i < n.width; i++) n.out[at + i] = row[i] * scale * n.weight[i];
    }
}

static Outcome add_norm(const void *job, int threads) {
    const Norm *n = job;
    share(norm_rows, n, n->rows, n->rows * n->width > WORTH_THREADS ? threads : 1);
    return DONE;
}

/* x * sigmoid(logit), with no slow subnormals. */
INLINE f32v swish(f32v x, f32v logit) { return x * choose(logit < -40, (f32v){0}, sigmoid(logit)); }

/* SiLU is x * sigmoid(x). GELU in its tanh form is x * sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3)). */
INLINE f32v gated(f32v x, f32v up, Activation activation) {
    if (activation == CLAMPED_SWIGLU) {
        x = clamp(x, -INFINITY, 7);
        return swish(x, 1.702f * x) * (clamp(up, -7, 7) + 1);
    }
    if (activation == GELU) return swish(x, 1.59576912f * (x + 0.044715f * x * x * x)) * up;
    return swish(x, x) * up;
}

static void gate_vectors(const void *job, ptrdiff_t first, ptrdiff_t last, int thread) {
    const Gate g = *(const Gate *)job;
    for (ptrdiff_t at = first * LANES; at < last * LANES; at += LANES)
        *(f32v *)(g.out + at) = gated(*(const f32v *)(g.gates + at), *(const f32v *)(g.up + at), g.activation);
}

static Outcome gate(const void *job, int threads) {
    const Gate *g = job;
    share(gate_vectors, g, g->count / LANES, g->count > WORTH_THREADS / 4 ? threads : 1); /* each takes an exponential */
    for (ptrdiff_t at = g->count / LANES * LANES; at < g->count; at++)
        g->out[at] = gated(splat(g->gates[at]), splat(g->up[at]), g->activation)[0];
    return DONE;
}
