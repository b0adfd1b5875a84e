/* The vector operations in plain C. This file defines what each one means; the
 * other isa_ files give the same operations in intrinsics, and kernels.h is
 * written once in terms of them. */
#include "internal.h"

#include "halves.h"

/* Left to choose, the compiler vectorises these loops; forced, it takes minutes. */
#undef TW_INLINE
#undef TW_UNROLL
#define TW_INLINE static inline
#define TW_UNROLL

#define ISA tw_portable
#define ISA_NAME "portable"
#define QUANT_ROWS 4       /* input rows that share one pass over a quantised tile */
#define DENSE_VECTORS(r) 1 /* vectors of outputs held for each of r rows: 1, 2 or 4 */

typedef struct { float v[16]; } vf;
typedef struct { int32_t v[16]; } vi;
typedef struct { int8_t v[64]; } vb; /* four consecutive weights for each of 16 lanes */
typedef const int8_t *vtable;

#define LANES(type, value)                         \
    type r;                                        \
    for (int i = 0; i < 16; i++) r.v[i] = (value); \
    return r

TW_INLINE void prefetch(const void *p) { (void)p; }

TW_INLINE vf vf_set(float x) { LANES(vf, x); }
TW_INLINE vf vf_load(const void *p) { vf r; memcpy(&r, p, sizeof r); return r; }
TW_INLINE vf vf_load_f16(const void *p) { LANES(vf, from_half(half_at(p, i))); }
TW_INLINE vf vf_load_bf16_even(const void *p) { LANES(vf, from_bits(half_at(p, 2 * i) << 16)); }
TW_INLINE vf vf_load_bf16_odd(const void *p) { LANES(vf, from_bits(half_at(p, 2 * i + 1) << 16)); }
TW_INLINE vf vf_load_u8(const uint8_t *p) { LANES(vf, p[i]); }
TW_INLINE void vf_store(float *p, vf a) { memcpy(p, &a, sizeof a); }
TW_INLINE void vf_store_f16(uint16_t *p, vf a) {
    for (int i = 0; i < 16; i++) p[i] = to_half_bits(a.v[i]);
}
/* Whole numbers within +-127. A NaN may become anything. */
TW_INLINE void vf_store_i8(int8_t *p, vf a) {
    for (int i = 0; i < 16; i++) p[i] = fabsf(a.v[i]) <= 127 ? (int8_t)a.v[i] : 0;
}

TW_INLINE vf vf_add(vf a, vf b) { LANES(vf, a.v[i] + b.v[i]); }
TW_INLINE vf vf_sub(vf a, vf b) { LANES(vf, a.v[i] - b.v[i]); }
TW_INLINE vf vf_mul(vf a, vf b) { LANES(vf, a.v[i] * b.v[i]); }
TW_INLINE vf vf_div(vf a, vf b) { LANES(vf, a.v[i] / b.v[i]); }
TW_INLINE vf vf_fma(vf a, vf b, vf c) { LANES(vf, a.v[i] * b.v[i] + c.v[i]); }
/* A NaN in `b` comes through. */
TW_INLINE vf vf_max(vf a, vf b) { LANES(vf, a.v[i] > b.v[i] ? a.v[i] : b.v[i]); }
TW_INLINE vf vf_min(vf a, vf b) { LANES(vf, a.v[i] < b.v[i] ? a.v[i] : b.v[i]); }
TW_INLINE vf vf_round(vf a) { LANES(vf, rintf(a.v[i])); }
/* 2 to the power of whole numbers within +-126. */
TW_INLINE vf vf_pow2(vf a) { LANES(vf, from_bits(to_bits(a.v[i] + (0x1p23f + 127)) << 23)); }

TW_INLINE float vf_sum(vf a) {
    for (int i = 1; i < 16; i++) a.v[0] += a.v[i];
    return a.v[0];
}
TW_INLINE float vf_largest(vf a) {
    for (int i = 1; i < 16; i++) a.v[0] = TW_MAX(a.v[0], a.v[i]);
    return a.v[0];
}

TW_INLINE vtable vb_table(const int8_t *codebook) { return codebook; }
TW_INLINE vb vb_load(const uint8_t *p) { vb r; memcpy(&r, p, sizeof r); return r; }
TW_INLINE vb vb_load_nibbles(const uint8_t *p, int high) {
    vb r;
    for (int i = 0; i < 64; i++) r.v[i] = (int8_t)(high ? p[i] >> 4 : p[i] & 15);
    return r;
}
TW_INLINE vb vb_look_up(vtable table, vb codes) {
    for (int i = 0; i < 64; i++) codes.v[i] = table[codes.v[i]];
    return codes;
}

/* A block's dot products: start, add four inputs at a time, convert. */
TW_INLINE vi vi_start(const tw_input_block *x) { (void)x; LANES(vi, 0); }
TW_INLINE vi vi_dot(vi sum, vb w, const int8_t *x) {
    LANES(vi, sum.v[i] + w.v[4 * i] * x[0] + w.v[4 * i + 1] * x[1] + w.v[4 * i + 2] * x[2] +
                  w.v[4 * i + 3] * x[3]);
}
TW_INLINE vf vi_to_float(vi a) { LANES(vf, (float)a.v[i]); }

#include "kernels.h"
