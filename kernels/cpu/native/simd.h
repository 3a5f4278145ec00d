/* Vectors of LANES 32-bit lanes, and the few operations that differ between instruction sets. */

#define INLINE static inline __attribute__((always_inline))
#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define ROLLED _Pragma("GCC unroll 1") /* a short loop that is unrolled first is not vectorized */

/* aligned(1): any of these may be loaded from any address. */
#define VECTOR(bytes) __attribute__((vector_size(bytes), aligned(1), may_alias))
typedef float f32v VECTOR(4 * LANES);
typedef int32_t i32v VECTOR(4 * LANES);
typedef uint32_t u32v VECTOR(4 * LANES);
typedef int16_t i16v VECTOR(4 * LANES);
typedef int8_t i8v VECTOR(4 * LANES);
typedef uint16_t f16v VECTOR(2 * LANES);

INLINE f32v splat(float x) { return x - (f32v){0}; }
INLINE f32v to_float(i32v x) { return __builtin_convertvector(x, f32v); }
INLINE f32v choose(i32v mask, f32v yes, f32v no) { return (f32v)((mask & (i32v)yes) | (~mask & (i32v)no)); }
INLINE f32v clamp(f32v x, float low, float high) { /* NaN passes through */
    return choose(x < low, splat(low), choose(x > high, splat(high), x));
}

#if LANES == 16
#define X86(name) _mm512_##name
typedef __m512i Native;
#elif LANES == 8
#define X86(name) _mm256_##name
typedef __m256i Native;
#endif

#ifdef X86

#if LANES == 16
INLINE f32v from_half(f16v x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE u32v from_bytes(const uint8_t *x) { return (u32v)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)x)); }
INLINE Native repeat(__m128i x) { return _mm512_broadcast_i32x4(x); }
INLINE Native with_sign_of(Native x, Native sign) {
    return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(sign), (Native){0}, x);
}
#else
INLINE f32v from_half(f16v x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE u32v from_bytes(const uint8_t *x) { return (u32v)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)x)); }
INLINE Native repeat(__m128i x) { return _mm256_broadcastsi128_si256(x); }
INLINE Native with_sign_of(Native x, Native sign) { return _mm256_sign_epi8(x, sign); }
#endif

INLINE f16v to_half(f32v x) { return (f16v)X86(cvtps_ph)(clamp(x, -65504, 65504), _MM_FROUND_TO_NEAREST_INT); }

INLINE u32v look_up(const int8_t table[16], u32v bytes) {
    return (u32v)X86(shuffle_epi8)(repeat(_mm_loadu_si128((const __m128i *)table)), (Native)bytes);
}

#else

INLINE u32v from_bytes(const uint8_t *x) {
    u32v wide;
    for (int i = 0; i < LANES; i++) wide[i] = x[i];
    return wide;
}

#endif

#if defined(NEON)

INLINE f32v from_half(f16v x) { return (f32v)vcvt_f32_f16((float16x4_t)x); }
INLINE f16v to_half(f32v x) { return (f16v)vcvt_f16_f32((float32x4_t)clamp(x, -65504, 65504)); }
INLINE u32v look_up(const int8_t table[16], u32v bytes) { return (u32v)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)bytes); }

#elif !defined(X86)

/* Shifted into a float32's fields, a float16 is too small by 2^112: the difference of the exponent biases. */
INLINE f32v from_half(f16v x) {
    u32v bits = __builtin_convertvector(x, u32v);
    u32v magnitude = (u32v)((f32v)((bits & 0x7fff) << 13) * 0x1p112f);
    return (f32v)(magnitude | ((u32v)((bits & 0x7c00) == 0x7c00) & 0x7f800000) | (bits & 0x8000) << 16);
}

INLINE f16v to_half(f32v x) {
    u32v bits = (u32v)(clamp(x, -65504, 65504) * 0x1p-112f);
    return __builtin_convertvector(((bits + 0x1000) >> 13 & 0x7fff) | (bits >> 16 & 0x8000), f16v);
}

/* Inlined into every unrolled kernel, this loop takes minutes to compile. */
static __attribute__((noinline)) u32v look_up(const int8_t table[16], u32v bytes) {
    i8v found = (i8v)bytes;
    for (int i = 0; i < 4 * LANES; i++) found[i] = table[found[i]];
    return (u32v)found;
}

#endif

#if LANES == 8 /* AVX2 has no such instruction, and a compiler takes many for it */
INLINE f16v low_halves(u32v x) {
    Native low = (Native)(x & 0xffff);
    return (f16v)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}
#else
INLINE f16v low_halves(u32v x) { return __builtin_convertvector(x, f16v); }
#endif

/* Integer dot products. In each lane, four bytes of weights meet the four signed bytes of word j of x.
   Weights of fewer than 8 bits are unsigned; those of 8 bits are signed, plus SIGNED_BIAS.
   `accumulate` may be called run_length(bits) times before `widen` must turn its sum into int32. */
#if defined(VNNI)

enum { SIGNED_BIAS = 128 };
typedef i32v Partial;
INLINE int run_length(int bits) { return 8; }
INLINE i32v widen(Partial sum) { return sum; }
INLINE Partial accumulate(Partial sum, u32v weights, const int32_t *x, int j, int bits) {
    return (Partial)X86(dpbusd_epi32)((Native)sum, (Native)weights, X86(set1_epi32)(x[j]));
}

#elif defined(NEON)

/* sdot takes its word of activations from a lane, so one load serves four of them. */
enum { SIGNED_BIAS = 0 };
typedef i32v Partial;
INLINE int run_length(int bits) { return 8; }
INLINE i32v widen(Partial sum) { return sum; }
INLINE Partial accumulate(Partial sum, u32v weights, const int32_t *x, int j, int bits) {
    int8x16_t words = vld1q_s8((const int8_t *)(x + j / 4 * 4));
#define SDOT(lane) (Partial) vdotq_laneq_s32((int32x4_t)sum, (int8x16_t)weights, words, lane)
    return j % 4 == 0 ? SDOT(0) : j % 4 == 1 ? SDOT(1) : j % 4 == 2 ? SDOT(2) : SDOT(3);
}

#elif defined(X86)

/* maddubs leaves sums of two products in int16, which has room for 32767 / (2 * 127 * largest weight) of them. */
#define SUMS_IN_INT16
enum { SIGNED_BIAS = 0 };
typedef uint16_t Partial VECTOR(4 * LANES); /* unsigned, so that it may wrap around */
INLINE int run_length(int bits) { return bits >= 7 ? 1 : 128 >> bits; }
INLINE i32v widen(Partial sum) { return (i32v)X86(madd_epi16)((Native)sum, X86(set1_epi16)(1)); }
INLINE Partial accumulate(Partial sum, u32v weights, const int32_t *x, int j, int bits) {
    Native w = (Native)weights, xs = X86(set1_epi32)(x[j]);
    if (bits == 8) xs = with_sign_of(xs, w), w = X86(abs_epi8)(w);
    return sum + (Partial)X86(maddubs_epi16)(w, xs);
}

#else

/* Even and odd bytes are multiplied as int16, which every vector unit can do. Two products just fit. */
enum { SIGNED_BIAS = 0 };
typedef i32v Partial;
INLINE int run_length(int bits) { return 8; }
INLINE i32v widen(Partial sum) { return sum; }
INLINE Partial accumulate(Partial sum, u32v weights, const int32_t *x, int j, int bits) {
    u32v xs = (u32v){0} + (uint32_t)x[j];
    i16v even = ((i16v)(weights << 8 & 0xff00ff00) >> 8) * ((i16v)(xs << 8 & 0xff00ff00) >> 8);
    u32v pairs = (u32v)(even + ((i16v)weights >> 8) * ((i16v)xs >> 8));
    return sum + ((i32v)(pairs << 16) >> 16) + ((i32v)pairs >> 16);
}

#endif

/* Adding 1.5 * 2^23 pushes the fraction out of a float32, and leaves the nearest integer in its low bits. */
INLINE i32v nearest(f32v x) { return (i32v)((u32v)(x + 0x1.8p23f) - 0x4b400000); }

/* e^x = 2^n * e^r with |r| <= ln(2) / 2, and e^r from its series: relative error under 3e-7. */
INLINE f32v exponential(f32v x) {
    x = clamp(x, -87, 87);
    i32v n = nearest(x * 1.44269504f);
    f32v r = x - to_float(n) * 0.693359375f + to_float(n) * 2.12194440e-4f;
    f32v series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return series * (f32v)((u32v)(n + 127) << 23);
}

INLINE f32v sigmoid(f32v x) { return 1 / (1 + exponential(-x)); }

INLINE float sum_lanes(f32v x) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < LANES; i++) sum += x[i];
    return sum;
}

/* For AVX2, the compiler would copy even a whole vector by halves, through the stack. */
INLINE f32v load_some(const float *from, int count) {
    if (count == LANES) return *(const f32v *)from;
    f32v x = {0};
    memcpy(&x, from, count * sizeof(float));
    return x;
}
INLINE void store_some(float *to, f32v x, int count) {
    if (count == LANES) *(f32v *)to = x;
    else memcpy(to, &x, count * sizeof(float));
}

INLINE void prefetch(const void *start, int bytes) {
    for (int i = 0; i < bytes; i += 64) __builtin_prefetch((const char *)start + i, 0, 2);
}
/* The same into the first-level cache, for what is read next. On a Zen 5 that speeds a stream up by a few percent. */
INLINE void prefetch_near(const void *start, int bytes) {
    for (int i = 0; i < bytes; i += 64) __builtin_prefetch((const char *)start + i, 0, 3);
}
INLINE void prefetch_to_write(const void *start, int bytes) { /* which may begin anywhere in a line */
    for (int i = 0; i <= bytes; i += 64) __builtin_prefetch((const char *)start + i, 1, 3);
}

/* Stops the compiler from gathering an unrolled loop's prefetches into one burst, which slows Q6_K by a third. */
#define IN_ORDER() __asm__ volatile("" ::: "memory")

/* Stops the compiler from regrouping a chain of integer additions, which makes it spill the tile. */
#if defined(TARGET) && defined(X86)
#define IN_REGISTER(vector) __asm__("" : "+v"(vector))
#else
#define IN_REGISTER(vector)
#endif
