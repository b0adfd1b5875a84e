/* AVX-512 with VNNI and BF16. Inputs to bfloat16 weights are rounded to bfloat16,
 * as torch's are, which doubles the multiplications per instruction. */
#include "internal.h"

#if defined(TW_X86)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(                                                    \
    __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx512vnni,avx512bf16"))), \
    apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,avx512vnni,avx512bf16")
#endif

#define ISA tw_avx512_bf16
#define ISA_NAME "avx512-bf16"
#include "avx512.h"

#if defined(_MSC_VER) && !defined(__clang__)
#define AS(type, x) (x)
#else
#define AS(type, x) ((type)(x))
#endif

#define HAS_BF16_DOT 1
TW_INLINE void vf_store_bf16(uint16_t *p, vf a) {
    _mm256_storeu_si256((__m256i *)p, AS(__m256i, _mm512_cvtneps_pbh(a)));
}
/* sum + w[2i] * x[0] + w[2i + 1] * x[1], where `w` holds the pairs' raw bits. */
TW_INLINE vf vf_dot_bf16(vf sum, vf w, const uint16_t *x) {
    return _mm512_dpbf16_ps(sum, AS(__m512bh, _mm512_castps_si512(w)),
                            AS(__m512bh, broadcast_word(x)));
}

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
