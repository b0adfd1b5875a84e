/* isa_portable.c's operations in AVX-512 with VNNI. A vector is one register. */

#define QUANT_ROWS 8
#define DENSE_VECTORS(r) 4

typedef __m512 vf;
typedef __m512i vi;
typedef __m512i vb;
typedef __m512i vtable;

TW_INLINE void prefetch(const void *p) { _mm_prefetch((const char *)p, _MM_HINT_T0); }

TW_INLINE vf vf_set(float x) { return _mm512_set1_ps(x); }
TW_INLINE vf vf_load(const void *p) { return _mm512_loadu_ps(p); }
TW_INLINE vf vf_load_f16(const void *p) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)p));
}
TW_INLINE vf vf_load_bf16_even(const void *p) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_loadu_si512(p), 16));
}
TW_INLINE vf vf_load_bf16_odd(const void *p) {
    return _mm512_castsi512_ps(_mm512_and_si512(_mm512_loadu_si512(p), _mm512_set1_epi32(-65536)));
}
TW_INLINE vf vf_load_u8(const uint8_t *p) {
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)p)));
}
TW_INLINE void vf_store(float *p, vf a) { _mm512_storeu_ps(p, a); }
TW_INLINE void vf_store_f16(uint16_t *p, vf a) {
    _mm256_storeu_si256((__m256i *)p, _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}
TW_INLINE void vf_store_i8(int8_t *p, vf a) {
    _mm_storeu_si128((__m128i *)p, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(a)));
}

TW_INLINE vf vf_add(vf a, vf b) { return _mm512_add_ps(a, b); }
TW_INLINE vf vf_sub(vf a, vf b) { return _mm512_sub_ps(a, b); }
TW_INLINE vf vf_mul(vf a, vf b) { return _mm512_mul_ps(a, b); }
TW_INLINE vf vf_div(vf a, vf b) { return _mm512_div_ps(a, b); }
TW_INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
TW_INLINE vf vf_max(vf a, vf b) { return _mm512_max_ps(a, b); }
TW_INLINE vf vf_min(vf a, vf b) { return _mm512_min_ps(a, b); }
TW_INLINE vf vf_round(vf a) { return _mm512_roundscale_ps(a, _MM_FROUND_TO_NEAREST_INT); }
TW_INLINE vf vf_pow2(vf a) { return _mm512_scalef_ps(vf_set(1), a); }
TW_INLINE float vf_sum(vf a) { return _mm512_reduce_add_ps(a); }
TW_INLINE float vf_largest(vf a) { return _mm512_reduce_max_ps(a); }

/* dpbusd wants unsigned weights: they carry +128, which the block's offset cancels. */
TW_INLINE vb to_unsigned(vb w) { return _mm512_xor_si512(w, _mm512_set1_epi8(-128)); }
TW_INLINE vtable vb_table(const int8_t *codebook) {
    return to_unsigned(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)codebook)));
}
TW_INLINE vb vb_load(const uint8_t *p) { return to_unsigned(_mm512_loadu_si512(p)); }
TW_INLINE vb vb_load_nibbles(const uint8_t *p, int high) {
    __m512i bytes = _mm512_loadu_si512(p);
    if (high) bytes = _mm512_srli_epi16(bytes, 4);
    return _mm512_and_si512(bytes, _mm512_set1_epi8(15));
}
TW_INLINE vb vb_look_up(vtable table, vb codes) { return _mm512_shuffle_epi8(table, codes); }

TW_INLINE __m512i broadcast_word(const void *p) {
    int32_t word;
    memcpy(&word, p, 4);
    return _mm512_set1_epi32(word);
}
TW_INLINE vi vi_start(const tw_input_block *x) { return _mm512_set1_epi32(x->offset); }
TW_INLINE vi vi_dot(vi sum, vb w, const int8_t *x) {
#if defined(__GNUC__) && !defined(__clang__)
    /* GCC 12 does not fold the broadcast into the instruction, and copies the sum. */
    __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(w), "m"(*(const int8_t(*)[4])x));
    return sum;
#else
    return _mm512_dpbusd_epi32(sum, w, broadcast_word(x));
#endif
}
TW_INLINE vf vi_to_float(vi a) { return _mm512_cvtepi32_ps(a); }
