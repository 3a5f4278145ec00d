/* The AVX-512 and VNNI intrinsics that the kernels use, lane by lane, so that any processor can run those paths. */
#include <stdint.h>
#include <string.h>

#define EMULATED(name, type, bytes) typedef type name __attribute__((vector_size(bytes)))
EMULATED(__m128i, long long, 16);
EMULATED(__m256i, long long, 32);
EMULATED(__m512i, long long, 64);
EMULATED(Floats, float, 64);
EMULATED(Halves, _Float16, 32);
EMULATED(Signed, int8_t, 64);
EMULATED(Unsigned, uint8_t, 64);
EMULATED(Shorts, int16_t, 64);
EMULATED(Ints, int32_t, 64);

#define LANE_BY_LANE(Type, count, value) \
    Type out;                            \
    for (int i = 0; i < count; i++) out[i] = value; \
    return (__m512i)out
#define FUNCTION static __attribute__((noinline, unused))
#define _MM_FROUND_TO_NEAREST_INT 0

FUNCTION int saturated(int x) { return x > 32767 ? 32767 : x < -32768 ? -32768 : x; }
FUNCTION __m128i _mm_loadu_si128(const __m128i *from) { __m128i x; memcpy(&x, from, 16); return x; }
FUNCTION Floats _mm512_cvtph_ps(__m256i x) { return __builtin_convertvector((Halves)x, Floats); }
FUNCTION __m256i _mm512_cvtps_ph(Floats x, int mode) { return (__m256i) __builtin_convertvector(x, Halves); }
FUNCTION __m512i _mm512_broadcast_i32x4(__m128i x) { LANE_BY_LANE(__m512i, 8, x[i % 2]); }
FUNCTION __m512i _mm512_cvtepu8_epi32(__m128i x) { LANE_BY_LANE(Ints, 16, ((const uint8_t *)&x)[i]); }
FUNCTION __m512i _mm512_set1_epi16(short x) { LANE_BY_LANE(Shorts, 32, x); }
FUNCTION __m512i _mm512_set1_epi32(int x) { LANE_BY_LANE(Ints, 16, x); }
FUNCTION __m512i _mm512_abs_epi8(__m512i x) { LANE_BY_LANE(Unsigned, 64, __builtin_abs(((Signed)x)[i])); }
FUNCTION uint64_t _mm512_movepi8_mask(__m512i x) {
    uint64_t mask = 0;
    for (int i = 0; i < 64; i++) mask |= (uint64_t)(((Signed)x)[i] < 0) << i;
    return mask;
}
FUNCTION __m512i _mm512_mask_sub_epi8(__m512i kept, uint64_t mask, __m512i a, __m512i b) {
    LANE_BY_LANE(Signed, 64, mask >> i & 1 ? ((Signed)a)[i] - ((Signed)b)[i] : ((Signed)kept)[i]);
}
FUNCTION __m512i _mm512_shuffle_epi8(__m512i table, __m512i at) {
    LANE_BY_LANE(Signed, 64, ((Signed)at)[i] < 0 ? 0 : ((Signed)table)[i / 16 * 16 + (((Signed)at)[i] & 15)]);
}
FUNCTION __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
    LANE_BY_LANE(Shorts, 32, saturated(((Unsigned)a)[2 * i] * ((Signed)b)[2 * i] + ((Unsigned)a)[2 * i + 1] * ((Signed)b)[2 * i + 1]));
}
FUNCTION __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
    LANE_BY_LANE(Ints, 16, ((Shorts)a)[2 * i] * ((Shorts)b)[2 * i] + ((Shorts)a)[2 * i + 1] * ((Shorts)b)[2 * i + 1]);
}
FUNCTION __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
    Ints out = (Ints)sum;
    for (int i = 0; i < 64; i++) out[i / 4] += ((Unsigned)a)[i] * ((Signed)b)[i];
    return (__m512i)out;
}
