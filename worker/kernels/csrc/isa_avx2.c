/* This file gives the vector operations in AVX2, FMA and F16C. A vector is two registers.
 * isa_portable.c says what each operation means. */
#define TW_AVX2_QUANT 1
#include "isa.h"

#if defined(TW_X86)
#include <immintrin.h>

/* Haswell is the only CPU with AVX2 that lacks PREFETCHW, and it runs that as a no-op. */
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,prfchw"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx2,fma,f16c,prfchw")
#endif

#define ISA tw_avx2
#define ISA_NAME "avx2"
#define MAX_STREAMS 4
#define MAX_TASK_ROWS 48 /* Shorter tasks tend to keep a row on the core that prepared it. */
#define VECTORS_PER_ROW(rows) ((rows) == 1 ? 4 : (rows) == 2 ? 2 : 1)

typedef struct {
    __m256 v[2];
} f32x16;

/* This returns a vector whose register i holds `value`, an expression in i. */
#define RETURN_HALVES(type, value) \
    type result;                   \
    TW_UNROLL                      \
    for (int i = 0; i < 2; i++) {  \
        result.v[i] = (value);     \
    }                              \
    return result

/* This loads the 32 bytes of register i. */
#define LOAD_BYTES(address) _mm256_loadu_si256((const __m256i *)(address) + i)

/* Asks the CPU to bring an address into its cache. The address need not be valid. */
TW_INLINE void prefetch(const void *address) {
    _mm_prefetch((const char *)address, _MM_HINT_T0);
}

/* Returns a vector with x in every lane. */
TW_INLINE f32x16 vec_broadcast(float x) {
    RETURN_HALVES(f32x16, _mm256_set1_ps(x));
}

/* Loads 16 floats. No load or store needs an aligned address. */
TW_INLINE f32x16 vec_load(const void *address) {
    RETURN_HALVES(f32x16, _mm256_loadu_ps((const float *)address + 8 * i));
}

/* Loads 16 float16 values. */
TW_INLINE f32x16 vec_load_f16(const void *address) {
    RETURN_HALVES(f32x16, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)address + i)));
}

/* Loads the first of each of 16 pairs of bfloat16 values. */
TW_INLINE f32x16 vec_load_bf16_even(const void *address) {
    RETURN_HALVES(f32x16, _mm256_castsi256_ps(_mm256_slli_epi32(LOAD_BYTES(address), 16)));
}

/* Loads the second of each of 16 pairs of bfloat16 values. A mask would take a register that the
 * matmul's sums need, so this shifts twice. */
TW_INLINE f32x16 vec_load_bf16_odd(const void *address) {
    RETURN_HALVES(f32x16, _mm256_castsi256_ps(
                              _mm256_slli_epi32(_mm256_srli_epi32(LOAD_BYTES(address), 16), 16)));
}

/* Loads 16 signed bytes as floats. */
TW_INLINE f32x16 vec_load_i8(const uint8_t *address) {
    RETURN_HALVES(f32x16, _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(
                              _mm_loadl_epi64((const __m128i *)(address + 8 * i)))));
}

/* Loads 16 E4M3 numbers, divided by TW_E4M3_FACTOR. */
TW_INLINE f32x16 vec_load_e4m3(const uint8_t *address) {
    __m256i words = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)address));
    /* The shift leaves a second copy of the sign in bit 14. */
    __m256i halves = _mm256_and_si256(_mm256_slli_epi16(words, 7), _mm256_set1_epi16(~0x4000));
    f32x16 result = {{_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                      _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))}};
    return result;
}

/* Stores 16 floats. */
TW_INLINE void vec_store(float *address, f32x16 a) {
    _mm256_storeu_ps(address, a.v[0]);
    _mm256_storeu_ps(address + 8, a.v[1]);
}

/* Stores a vector as float16, rounded to the nearest. */
TW_INLINE void vec_store_f16(uint16_t *address, f32x16 a) {
    _mm_storeu_si128((__m128i *)address, _mm256_cvtps_ph(a.v[0], _MM_FROUND_TO_NEAREST_INT));
    _mm_storeu_si128((__m128i *)address + 1, _mm256_cvtps_ph(a.v[1], _MM_FROUND_TO_NEAREST_INT));
}

/* Stores whole numbers within +-127 as bytes. A NaN may become anything. */
TW_INLINE void vec_store_i8(int8_t *address, f32x16 a) {
    __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(a.v[0]), _mm256_cvtps_epi32(a.v[1]));
    /* The pack works within 128-bit lanes, so this puts its quarters back in order. */
    words = _mm256_permute4x64_epi64(words, _MM_SHUFFLE(3, 1, 2, 0));
    _mm_storeu_si128((__m128i *)address, _mm_packs_epi16(_mm256_castsi256_si128(words),
                                                         _mm256_extracti128_si256(words, 1)));
}

/* Returns a + b. */
TW_INLINE f32x16 vec_add(f32x16 a, f32x16 b) {
    RETURN_HALVES(f32x16, _mm256_add_ps(a.v[i], b.v[i]));
}

/* Returns a - b. */
TW_INLINE f32x16 vec_sub(f32x16 a, f32x16 b) {
    RETURN_HALVES(f32x16, _mm256_sub_ps(a.v[i], b.v[i]));
}

/* Returns a * b. */
TW_INLINE f32x16 vec_mul(f32x16 a, f32x16 b) {
    RETURN_HALVES(f32x16, _mm256_mul_ps(a.v[i], b.v[i]));
}

/* Returns a / b. */
TW_INLINE f32x16 vec_div(f32x16 a, f32x16 b) {
    RETURN_HALVES(f32x16, _mm256_div_ps(a.v[i], b.v[i]));
}

/* Returns a * b + c. */
TW_INLINE f32x16 vec_fma(f32x16 a, f32x16 b, f32x16 c) {
    RETURN_HALVES(f32x16, _mm256_fmadd_ps(a.v[i], b.v[i], c.v[i]));
}

/* Returns the larger of a and b. A NaN in b comes through. */
TW_INLINE f32x16 vec_max(f32x16 a, f32x16 b) {
    RETURN_HALVES(f32x16, _mm256_max_ps(a.v[i], b.v[i]));
}

/* Returns the smaller of a and b. A NaN in b comes through. */
TW_INLINE f32x16 vec_min(f32x16 a, f32x16 b) {
    RETURN_HALVES(f32x16, _mm256_min_ps(a.v[i], b.v[i]));
}

/* Rounds to the nearest whole number. A tie goes to the even one. */
TW_INLINE f32x16 vec_round(f32x16 a) {
    RETURN_HALVES(f32x16, _mm256_round_ps(a.v[i], _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
}

/* Returns 2 to the power of whole numbers within +-126. */
TW_INLINE f32x16 vec_pow2(f32x16 a) {
    a = vec_add(a, vec_broadcast(127));
    RETURN_HALVES(f32x16, _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtps_epi32(a.v[i]), 23)));
}

/* This folds the lanes of `a` into one, by an operation on 256 bits and the same on 128 bits. */
#define RETURN_REDUCED(wide, narrow)                                                      \
    __m256 eight = wide(a.v[0], a.v[1]);                                                  \
    __m128 four = narrow(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1)); \
    __m128 two = narrow(four, _mm_movehl_ps(four, four));                                 \
    return _mm_cvtss_f32(narrow(two, _mm_movehdup_ps(two)))

/* Returns the sum of the lanes. */
TW_INLINE float vec_reduce_sum(f32x16 a) {
    RETURN_REDUCED(_mm256_add_ps, _mm_add_ps);
}

/* Returns the largest lane. */
TW_INLINE float vec_reduce_max(f32x16 a) {
    RETURN_REDUCED(_mm256_max_ps, _mm_max_ps);
}

#include "avx2_dot.h"
#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
