/* This file compiles the kernels for AVX-512 with VNNI and BF16. Inputs to bfloat16 weights are
 * rounded to bfloat16, as torch's are, which doubles the multiplications per instruction. */
#include "isa.h"

#if defined(TW_X86)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(                                                            \
    __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx512vnni,avx512bf16"))), \
    apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,avx512vnni,avx512bf16")
#endif

#define ISA tw_avx512_bf16
#define ISA_NAME "avx512-bf16"
#include "avx512.h"

/* GCC and Clang need casts between register types, and MSVC forbids them. */
#if defined(_MSC_VER) && !defined(__clang__)
#define REINTERPRET(type, x) (x)
#else
#define REINTERPRET(type, x) ((type)(x))
#endif

#define HAS_BF16_DOT 1

/* Stores a vector as bfloat16, rounded to the nearest. */
TW_INLINE void vec_store_bf16(uint16_t *address, f32x16 a) {
    _mm256_storeu_si256((__m256i *)address, REINTERPRET(__m256i, _mm512_cvtneps_pbh(a)));
}

/* Returns sum + weights[2i] * inputs[0] + weights[2i + 1] * inputs[1] in lane i. `weights` holds
 * the raw bits of 16 pairs of bfloat16 values. */
TW_INLINE f32x16 vec_dot_bf16(f32x16 sum, f32x16 weights, const uint16_t *inputs) {
    return _mm512_dpbf16_ps(sum, REINTERPRET(__m512bh, _mm512_castps_si512(weights)),
                            REINTERPRET(__m512bh, broadcast_word(inputs)));
}

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
