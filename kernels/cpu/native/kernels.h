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
    ROW_MULTIPLE = 32,   /* a packed matrix is padded to this many rows */
    CACHE_MULTIPLE = 32, /* a cache's slots and head size are multiples of this */
    MOST_MATRICES = 3,   /* that share an input */
    MOST_THREADS = 1024,
    WORTH_THREADS = 1 << 14, /* elements of a norm, which take about as long as it does to start threads */
};

/* A matrix in panels (see panels.h), or a stack of `experts` such matrices, and where its product goes. */
typedef struct {
    uint8_t *panels;
    Type type;
    ptrdiff_t experts, rows, columns;
    float *out; /* [tokens, rows] */
} Matrix;

/* The jobs. Ids, experts and positions are read when a job runs, since it may be run again with others. */

typedef struct {
    const uint8_t *blocks;
    Matrix matrix;
} Packing;

typedef struct {
    const uint8_t *blocks, *grid;
    uint8_t *out;
    Type type;
    ptrdiff_t count;
} Recoding;

typedef struct {
    Matrix table; /* its `out` is [count, columns] */
    const int64_t *ids;
    ptrdiff_t count;
} Lookup;

typedef struct {
    Matrix matrices[MOST_MATRICES];
    const float *x;        /* [tokens, columns] */
    const int64_t *chosen; /* [tokens]: each one's expert, or NULL */
    ptrdiff_t count, tokens;
    int exact; /* x is not rounded to 8 bits */
} Product;

/* Some rows that continue one sequence, and that sequence's cache for one layer. */
typedef struct {
    void *keys, *values; /* [kv_heads, slots, padded_dim]; position p is in slot p % slots */
    ptrdiff_t slots, first, tokens;
    int half; /* the cache holds float16 */
} Run;

typedef struct {
    float *q, *k, *v, *out;   /* [tokens, heads or kv_heads, head_dim]; k is NULL if the caches have these tokens */
    const float *cos_sin;     /* [tokens, 2, pairs]: cosines, then sines; pairs is 0 if q and k are rotated already */
    const float *sinks;       /* [heads], or NULL */
    const int64_t *positions; /* read at the first row of each run */
    ptrdiff_t tokens, heads, kv_heads, head_dim, pairs, padded_dim, window, count;
    float scale, softcap;
    int interleaved;
    Run runs[];
} Attention;

/* sum = x + norm(branch) * branch_weight, and out = norm(sum) * weight.
   With no branch_weight the branch is added as it is; with no branch this is a plain norm of x. */
typedef struct {
    const float *x, *branch, *branch_weight, *weight;
    float *sum, *out;
    ptrdiff_t rows, width;
    float eps;
} Norm;

typedef enum { GELU, SILU, CLAMPED_SWIGLU, ACTIVATION_COUNT } Activation;

typedef struct {
    const float *gates, *up;
    float *out;
    ptrdiff_t count;
    Activation activation;
} Gate;

typedef struct {
    const float *x, *weight; /* [tokens, features] and [taps, features] */
    float *history, *out;
    ptrdiff_t tokens, taps, features;
} Convolution;

/* New tokens of one sequence, and that sequence's state in one layer of gated delta-net. */
typedef struct {
    const float *q, *k;        /* [tokens, key_heads, key_dim] */
    const float *v;            /* [tokens, heads, value_dim], and so is `out` */
    const float *alpha, *beta; /* [tokens, heads] */
    const float *rate, *bias;  /* [heads] */
    float *state, *out;        /* the state is [heads, key_dim, value_dim] */
    ptrdiff_t tokens, heads, key_heads, key_dim, value_dim;
} DeltaRule;

typedef struct {
    const uint8_t *bytes;
    ptrdiff_t count;
} Sweep;

typedef enum { DONE, NO_MEMORY, NO_SUCH_ROW, NO_SUCH_EXPERT, CACHE_TOO_SHORT } Outcome;
typedef Outcome Kernel(const void *job, int threads);

typedef struct {
    const char *name;
    Kernel *pack, *read_rows, *multiply, *attend, *add_norm, *gate, *causal_conv, *delta_rule, *sweep;
} Kernels;

Kernel recode;

/* Clang can target an extension of Arm in part of a program only from version 16. Apple's always has this one. */
#if defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || !defined(__clang__))
#define HAS_NEON
#endif
extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, vnni_kernels, neon_kernels;

/* Does the tasks from `first` up to `last`. `thread` counts from 0. */
typedef void Work(const void *job, ptrdiff_t first, ptrdiff_t last, int thread);
void share(Work *, const void *job, ptrdiff_t tasks, int threads);

/* The same, where the work is given this, and each thread has so many floats of the scratch to itself. */
typedef struct {
    const void *job;
    float *scratch;
    ptrdiff_t floats;
} WithScratch;
Outcome share_with_scratch(Work *, const void *job, ptrdiff_t tasks, ptrdiff_t floats, int threads);

static inline ptrdiff_t round_up(ptrdiff_t n, ptrdiff_t step) { return (n + step - 1) / step * step; }
static inline ptrdiff_t least(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
static inline ptrdiff_t row_bytes(Type type, ptrdiff_t columns) {
    return columns / LAYOUTS[type].weights * LAYOUTS[type].bytes;
}
static inline ptrdiff_t packed_bytes(const Matrix *m) { /* of one expert */
    return round_up(m->rows, ROW_MULTIPLE) * row_bytes(m->type, m->columns);
}
