/* isa_portable.c's operations in AVX2, FMA and F16C. A vector is two registers. */
#define OWN_QUANT "avx2_quant.h"
#include "internal.h"

#if defined(TW_X86)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx2,fma,f16c")
#endif

#define ISA tw_avx2
#define ISA_NAME "avx2"
#define DENSE_VECTORS(r) ((r) == 1 ? 4 : (r) == 2 ? 2 : 1)

typedef struct { __m256 v[2]; } vf;

#define HALVES(type, value)                                 \
    type r;                                                 \
    TW_UNROLL for (int i = 0; i < 2; i++) r.v[i] = (value); \
    return r
#define BYTES(p) _mm256_loadu_si256((const __m256i *)(p) + i)

TW_INLINE void prefetch(const void *p) { _mm_prefetch((const char *)p, _MM_HINT_T0); }

TW_INLINE vf vf_set(float x) { HALVES(vf, _mm256_set1_ps(x)); }
TW_INLINE vf vf_load(const void *p) { HALVES(vf, _mm256_loadu_ps((const float *)p + 8 * i)); }
TW_INLINE vf vf_load_f16(const void *p) {
    HALVES(vf, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)p + i)));
}
TW_INLINE vf vf_load_bf16_even(const void *p) {
    HALVES(vf, _mm256_castsi256_ps(_mm256_slli_epi32(BYTES(p), 16)));
}
TW_INLINE vf vf_load_bf16_odd(const void *p) {
    HALVES(vf, _mm256_castsi256_ps(_mm256_and_si256(BYTES(p), _mm256_set1_epi32(-65536))));
}
TW_INLINE vf vf_load_u8(const uint8_t *p) {
    HALVES(vf, _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(p + 8 * i)))));
}
TW_INLINE void vf_store(float *p, vf a) {
    _mm256_storeu_ps(p, a.v[0]);
    _mm256_storeu_ps(p + 8, a.v[1]);
}
TW_INLINE void vf_store_f16(uint16_t *p, vf a) {
    _mm_storeu_si128((__m128i *)p, _mm256_cvtps_ph(a.v[0], _MM_FROUND_TO_NEAREST_INT));
    _mm_storeu_si128((__m128i *)p + 1, _mm256_cvtps_ph(a.v[1], _MM_FROUND_TO_NEAREST_INT));
}
TW_INLINE void vf_store_i8(int8_t *p, vf a) {
    __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(a.v[0]), _mm256_cvtps_epi32(a.v[1]));
    words = _mm256_permute4x64_epi64(words, 0xd8); /* packs works within 128-bit lanes */
    _mm_storeu_si128((__m128i *)p, _mm_packs_epi16(_mm256_castsi256_si128(words),
                                                   _mm256_extracti128_si256(words, 1)));
}

TW_INLINE vf vf_add(vf a, vf b) { HALVES(vf, _mm256_add_ps(a.v[i], b.v[i])); }
TW_INLINE vf vf_sub(vf a, vf b) { HALVES(vf, _mm256_sub_ps(a.v[i], b.v[i])); }
TW_INLINE vf vf_mul(vf a, vf b) { HALVES(vf, _mm256_mul_ps(a.v[i], b.v[i])); }
TW_INLINE vf vf_div(vf a, vf b) { HALVES(vf, _mm256_div_ps(a.v[i], b.v[i])); }
TW_INLINE vf vf_fma(vf a, vf b, vf c) { HALVES(vf, _mm256_fmadd_ps(a.v[i], b.v[i], c.v[i])); }
TW_INLINE vf vf_max(vf a, vf b) { HALVES(vf, _mm256_max_ps(a.v[i], b.v[i])); }
TW_INLINE vf vf_min(vf a, vf b) { HALVES(vf, _mm256_min_ps(a.v[i], b.v[i])); }
TW_INLINE vf vf_round(vf a) {
    HALVES(vf, _mm256_round_ps(a.v[i], _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
}
TW_INLINE vf vf_pow2(vf a) {
    a = vf_add(a, vf_set(127));
    HALVES(vf, _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtps_epi32(a.v[i]), 23)));
}

#define REDUCE(wide, narrow)                                                   \
    __m256 y = wide(a.v[0], a.v[1]);                                           \
    __m128 x = narrow(_mm256_castps256_ps128(y), _mm256_extractf128_ps(y, 1)); \
    x = narrow(x, _mm_movehl_ps(x, x));                                        \
    return _mm_cvtss_f32(narrow(x, _mm_movehdup_ps(x)))
TW_INLINE float vf_sum(vf a) { REDUCE(_mm256_add_ps, _mm_add_ps); }
TW_INLINE float vf_largest(vf a) { REDUCE(_mm256_max_ps, _mm_max_ps); }

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
