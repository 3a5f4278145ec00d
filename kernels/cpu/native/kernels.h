/* What the bindings and the kernels share. The kernels are compiled once for each instruction set. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* name, weights in a block, bytes in a block, offset of the bytes that fill no 32-bit word (or -1) */
#define QUANTIZED_TYPES(X)   \
    X(Q4_0, 32, 18, 0)       \
    X(Q4_1, 32, 20, -1)      \
    X(Q5_0, 32, 22, 0)       \
    X(Q5_1, 32, 24, -1)      \
    X(Q8_0, 32, 34, 0)       \
    X(Q2_K, 256, 84, -1)     \
    X(Q3_K, 256, 110, 108)   \
    X(Q4_K, 256, 144, -1)    \
    X(Q5_K, 256, 176, -1)    \
    X(Q6_K, 256, 210, 208)   \
    X(IQ4_NL, 32, 18, 0)     \
    X(IQ4_XS, 256, 136, -1)  \
    X(MXFP4, 32, 17, 0)      \
    X(NVFP4, 64, 36, -1)     \
    CODEBOOK_TYPES(X)
/* The same, as codebooks.c leaves them; then the bytes of a block in the file, and those of the grid. */
#define CODEBOOK_TYPES(X)                   \
    X(IQ1_S, 256, 70, 68, 50, 2048 * 8)     \
    X(IQ1_M, 256, 78, 76, 56, 2048 * 8)     \
    X(IQ2_XXS, 256, 102, 100, 66, 256 * 8)  \
    X(IQ2_XS, 256, 106, 104, 74, 512 * 8)   \
    X(IQ2_S, 256, 106, 104, 82, 1024 * 8)   \
    X(IQ3_XXS, 256, 134, 132, 98, 256 * 4)  \
    X(IQ3_S, 256, 134, 132, 110, 512 * 4)
#define FLOAT_TYPES(X) X(F32, 1, 4, -1) X(F16, 1, 2, 0) X(BF16, 1, 2, 0)
#define TYPES(X) QUANTIZED_TYPES(X) FLOAT_TYPES(X)

#define AS_ENUM(name, ...) name,
typedef enum { TYPES(AS_ENUM) TYPE_COUNT } Type;

typedef struct {
    const char *name;
    int weights, bytes, spare, stored, grid;
} Layout;

#define AS_LAYOUT(name, ...) {#name, __VA_ARGS__},
static const Layout LAYOUTS[] = {TYPES(AS_LAYOUT)};

static inline bool has_two_scales(Type type) { /* for 32 weights */
    return type == Q2_K || type == Q3_K || type == Q6_K || type == NVFP4
        || type == IQ1_M || type == IQ2_XS || type == IQ2_S;
}
static inline int code_bits(Type codebook) { return LAYOUTS[codebook].bytes / 32; }

enum {
    ROW_MULTIPLE = 32,  /* a packed matrix is padded to this many rows */
    CACHE_MULTIPLE = 32 /* a cache's slots and head size are multiples of this */
};

/* A matrix in panels (see panels.h), and where its product goes. */
typedef struct {
    const uint8_t *panels;
    Type type;
    ptrdiff_t rows, columns;
    float *out; /* [tokens, rows] */
} Matrix;

/* New tokens of one sequence, and that sequence's cache for one layer. */
typedef struct {
    float *q, *k, *v, *out; /* [tokens, heads or kv_heads, head_dim]; k is NULL if the cache has these tokens */
    const float *cos_sin;   /* [tokens, 2, pairs]: cosines, then sines; pairs is 0 if q and k are rotated already */
    const float *sinks;     /* [heads], or NULL */
    void *keys, *values;    /* [kv_heads, slots, padded_dim]; position p is in slot p % slots */
    ptrdiff_t tokens, heads, kv_heads, head_dim, pairs, slots, padded_dim, start, window;
    float scale, softcap;
    int interleaved, half; /* half: the cache holds float16 */
} Attention;

/* New tokens of one sequence, and that sequence's state in one layer of gated delta-net. */
typedef struct {
    const float *q, *k;        /* [tokens, key_heads, key_dim] */
    const float *v;            /* [tokens, heads, value_dim], and so is `out` */
    const float *alpha, *beta; /* [tokens, heads] */
    const float *rate, *bias;  /* [heads] */
    float *state, *out;        /* the state is [heads, key_dim, value_dim] */
    ptrdiff_t tokens, heads, key_heads, key_dim, value_dim;
} DeltaRule;

typedef enum { GELU, SILU, CLAMPED_SWIGLU, ACTIVATION_COUNT } Activation;

/* Functions that return a bool return false when memory runs out. */
typedef struct {
    const char *name;
    void (*pack)(Type, const uint8_t *blocks, ptrdiff_t rows, ptrdiff_t columns, uint8_t *panels, int threads);
    void (*read_row)(const Matrix *, ptrdiff_t row, float *out);
    bool (*multiply)(const Matrix *, int count, const float *x, ptrdiff_t tokens, int threads);
    bool (*attend)(const Attention *, int threads);
    void (*add_norm)(const float *x, const float *branch, const float *branch_weight, const float *weight, float *sum,
                     float *out, ptrdiff_t rows, ptrdiff_t width, float eps, int threads);
    void (*gate)(const float *gate, const float *up, float *out, ptrdiff_t count, Activation, int threads);
    void (*causal_conv)(const float *x, const float *weight, float *history, float *out, ptrdiff_t tokens,
                        ptrdiff_t taps, ptrdiff_t features, int threads);
    bool (*delta_rule)(const DeltaRule *, int threads);
    uint32_t (*sweep)(const uint8_t *bytes, ptrdiff_t count, int threads);
} Kernels;

void recode(Type, const uint8_t *blocks, ptrdiff_t count, const uint8_t *grid, uint8_t *out, int threads);

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, vnni_kernels;

static inline ptrdiff_t round_up(ptrdiff_t n, ptrdiff_t step) { return (n + step - 1) / step * step; }
static inline ptrdiff_t least(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
static inline ptrdiff_t row_bytes(Type type, ptrdiff_t columns) {
    return columns / LAYOUTS[type].weights * LAYOUTS[type].bytes;
}
