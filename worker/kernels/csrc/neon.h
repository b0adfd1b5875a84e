/* isa_portable.c's operations in NEON. A vector is four registers. */
#include <arm_neon.h>

#define QUANT_ROWS 4
#define DENSE_VECTORS(r) ((r) <= 2 ? 2 : 1)

typedef struct { float32x4_t v[4]; } vf;
typedef struct { int32x4_t v[4]; } vi;
typedef struct { int8x16_t v[4]; } vb;
typedef int8x16_t vtable;

#define QUARTERS(type, value)                               \
    type r;                                                 \
    TW_UNROLL for (int i = 0; i < 4; i++) r.v[i] = (value); \
    return r
#define BYTES(p) vld1q_u8((const uint8_t *)(p) + 16 * i)

TW_INLINE void prefetch(const void *p) {
#if defined(__GNUC__)
    __builtin_prefetch(p);
#else
    (void)p;
#endif
}

TW_INLINE vf vf_set(float x) { QUARTERS(vf, vdupq_n_f32(x)); }
TW_INLINE vf vf_load(const void *p) { QUARTERS(vf, vreinterpretq_f32_u8(BYTES(p))); }
TW_INLINE vf vf_load_f16(const void *p) {
    QUARTERS(vf, vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *)p + 8 * i))));
}
TW_INLINE vf vf_load_bf16_even(const void *p) {
    QUARTERS(vf, vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_u8(BYTES(p)), 16)));
}
TW_INLINE vf vf_load_bf16_odd(const void *p) {
    QUARTERS(vf, vreinterpretq_f32_u32(
                     vandq_u32(vreinterpretq_u32_u8(BYTES(p)), vdupq_n_u32(0xffff0000u))));
}
TW_INLINE vf vf_load_u8(const uint8_t *p) {
    uint16x8_t wide[2] = {vmovl_u8(vld1_u8(p)), vmovl_u8(vld1_u8(p + 8))};
    QUARTERS(vf, vcvtq_f32_u32(vmovl_u16(i % 2 ? vget_high_u16(wide[i / 2]) : vget_low_u16(wide[i / 2]))));
}
TW_INLINE void vf_store(float *p, vf a) {
    TW_UNROLL for (int i = 0; i < 4; i++) vst1q_f32(p + 4 * i, a.v[i]);
}
TW_INLINE void vf_store_f16(uint16_t *p, vf a) {
    TW_UNROLL for (int i = 0; i < 4; i++)
        vst1_u16(p + 4 * i, vreinterpret_u16_f16(vcvt_f16_f32(a.v[i])));
}
TW_INLINE void vf_store_i8(int8_t *p, vf a) {
    TW_UNROLL for (int i = 0; i < 4; i += 2)
        vst1_s8(p + 4 * i, vqmovn_s16(vcombine_s16(vqmovn_s32(vcvtq_s32_f32(a.v[i])),
                                                   vqmovn_s32(vcvtq_s32_f32(a.v[i + 1])))));
}

TW_INLINE vf vf_add(vf a, vf b) { QUARTERS(vf, vaddq_f32(a.v[i], b.v[i])); }
TW_INLINE vf vf_sub(vf a, vf b) { QUARTERS(vf, vsubq_f32(a.v[i], b.v[i])); }
TW_INLINE vf vf_mul(vf a, vf b) { QUARTERS(vf, vmulq_f32(a.v[i], b.v[i])); }
TW_INLINE vf vf_div(vf a, vf b) { QUARTERS(vf, vdivq_f32(a.v[i], b.v[i])); }
TW_INLINE vf vf_fma(vf a, vf b, vf c) { QUARTERS(vf, vfmaq_f32(c.v[i], a.v[i], b.v[i])); }
TW_INLINE vf vf_max(vf a, vf b) { QUARTERS(vf, vmaxq_f32(a.v[i], b.v[i])); }
TW_INLINE vf vf_min(vf a, vf b) { QUARTERS(vf, vminq_f32(a.v[i], b.v[i])); }
TW_INLINE vf vf_round(vf a) { QUARTERS(vf, vrndnq_f32(a.v[i])); }
TW_INLINE vf vf_pow2(vf a) {
    a = vf_add(a, vf_set(127));
    QUARTERS(vf, vreinterpretq_f32_s32(vshlq_n_s32(vcvtq_s32_f32(a.v[i]), 23)));
}
TW_INLINE float vf_sum(vf a) {
    return vaddvq_f32(vaddq_f32(vaddq_f32(a.v[0], a.v[1]), vaddq_f32(a.v[2], a.v[3])));
}
TW_INLINE float vf_largest(vf a) {
    return vmaxvq_f32(vmaxq_f32(vmaxq_f32(a.v[0], a.v[1]), vmaxq_f32(a.v[2], a.v[3])));
}

TW_INLINE vtable vb_table(const int8_t *codebook) { return vld1q_s8(codebook); }
TW_INLINE vb vb_load(const uint8_t *p) { QUARTERS(vb, vreinterpretq_s8_u8(BYTES(p))); }
TW_INLINE vb vb_load_nibbles(const uint8_t *p, int high) {
    QUARTERS(vb, vreinterpretq_s8_u8(high ? vshrq_n_u8(BYTES(p), 4) : vandq_u8(BYTES(p), vdupq_n_u8(15))));
}
TW_INLINE vb vb_look_up(vtable table, vb codes) {
    QUARTERS(vb, vqtbl1q_s8(table, vreinterpretq_u8_s8(codes.v[i])));
}

TW_INLINE vi vi_start(const tw_input_block *x) { (void)x; QUARTERS(vi, vdupq_n_s32(0)); }
TW_INLINE vi vi_dot(vi sum, vb w, const int8_t *x) {
    int32_t word;
    memcpy(&word, x, 4);
    int8x16_t four = vreinterpretq_s8_s32(vdupq_n_s32(word));
#if defined(HAS_INT8_DOT)
    QUARTERS(vi, vdotq_s32(sum.v[i], w.v[i], four));
#else
    /* Both sides lie within +-127, so a sum of two products fits 16 bits. */
    QUARTERS(vi, vpadalq_s16(sum.v[i], vpaddq_s16(vmull_s8(vget_low_s8(w.v[i]), vget_low_s8(four)),
                                                  vmull_high_s8(w.v[i], four))));
#endif
}
TW_INLINE vf vi_to_float(vi a) { QUARTERS(vf, vcvtq_f32_s32(a.v[i])); }
