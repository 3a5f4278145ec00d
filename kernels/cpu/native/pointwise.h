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

/* SiLU is x * sigmoid(x). GELU in its tanh form is x * sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3)). */
INLINE f32v activate(f32v x, bool gelu) {
    f32v logit = x;
    if (gelu) logit = 1.59576912f * (x + 0.044715f * x * x * x);
    return x * choose(logit < -40, (f32v){0}, sigmoid(logit));
}

static void gate(const float *gates, const float *up, float *out, ptrdiff_t count, bool gelu, int threads) {
    ptrdiff_t whole = count / LANES * LANES;
#pragma omp parallel for num_threads(threads) if (count > WORTH_THREADS)
    for (ptrdiff_t at = 0; at < whole; at += LANES)
        *(f32v *)(out + at) = activate(*(const f32v *)(gates + at), gelu) * *(const f32v *)(up + at);
    for (ptrdiff_t at = whole; at < count; at++) out[at] = activate(splat(gates[at]), gelu)[0] * up[at];
}
