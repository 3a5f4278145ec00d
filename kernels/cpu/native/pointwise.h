/* RMSNorm with the residual addition, and the gated activation. */

enum { WORTH_THREADS = 1 << 14 }; /* elements */

INLINE float inverse_rms(const float *x, ptrdiff_t width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (ptrdiff_t i = 0; i < width; i++) squares += x[i] * x[i];
    return 1 / sqrtf(squares / width + eps);
}

/* sum = x + norm(branch) * branch_weight, and out = norm(sum) * weight.
   With no branch_weight the branch is added as it is; with no branch this is a plain norm of x. */
static void add_norm(const float *x, const float *branch, const float *branch_weight, const float *weight, float *sum,
                     float *out, ptrdiff_t rows, ptrdiff_t width, float eps, int threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (ptrdiff_t at = 0; at < rows * width; at += width) {
        if (branch_weight) {
            float scale = inverse_rms(branch + at, width, eps);
            for (ptrdiff_t i = 0; i < width; i++) sum[at + i] = x[at + i] + branch[at + i] * scale * branch_weight[i];
        } else if (branch) {
            for (ptrdiff_t i = 0; i < width; i++) sum[at + i] = x[at + i] + branch[at + i];
        }
        const float *row = (branch ? sum : x) + at;
        float scale = inverse_rms(row, width, eps);
        for (ptrdiff_t i = 0; i < width; i++) out[at + i] = row[i] * scale * weight[i];
    }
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

static void gate(const float *gates, const float *up, float *out, ptrdiff_t count, Activation activation, int threads) {
    ptrdiff_t whole = count / LANES * LANES;
#pragma omp parallel for num_threads(threads) if (count > WORTH_THREADS)
    for (ptrdiff_t at = 0; at < whole; at += LANES)
        *(f32v *)(out + at) = gated(*(const f32v *)(gates + at), *(const f32v *)(up + at), activation);
    for (ptrdiff_t at = whole; at < count; at++) out[at] = gated(splat(gates[at]), splat(up[at]), activation)[0];
}
