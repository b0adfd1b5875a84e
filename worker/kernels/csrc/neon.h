/* This header gives the vector operations in NEON. A vector is four registers.
 * isa_portable.c says what each operation means. */
#include <arm_neon.h>

#define QUANT_ROWS 4
#define INT8_WEIGHT_OFFSET 0
#define VECTORS_PER_ROW(rows) ((rows) <= 2 ? 2 : 1)

typedef struct {
    float32x4_t v[4];
} f32x16;

typedef struct {
    int32x4_t v[4];
} i32x16;

typedef struct {
    int8x16_t v[4];
} i8x64;

typedef int8x16_t codebook_table;

/* This returns a vector whose register i holds `value`, an expression in i. */
#define RETURN_QUARTERS(type, value) \
    type result;                     \
    TW_UNROLL                        \
    for (int i = 0; i < 4; i++) {    \
        result.v[i] = (value);       \
    }                                \
    return result

/* This loads the 16 bytes of register i. */
#define LOAD_BYTES(address) vld1q_u8((const uint8_t *)(address) + 16 * i)

/* Asks the CPU to bring an address into its cache. The address need not be valid. */
TW_INLINE void prefetch(const void *address) {
#if defined(__GNUC__)
    __builtin_prefetch(address);
#else
    (void)address;
#endif
}

/* Returns a vector with x in every lane. */
TW_INLINE f32x16 vec_broadcast(float x) {
    RETURN_QUARTERS(f32x16, vdupq_n_f32(x));
}

/* Loads 16 floats. No load or store needs an aligned address. */
TW_INLINE f32x16 vec_load(const void *address) {
    RETURN_QUARTERS(f32x16, vreinterpretq_f32_u8(LOAD_BYTES(address)));
}

/* Loads 16 float16 values. */
TW_INLINE f32x16 vec_load_f16(const void *address) {
    RETURN_QUARTERS(f32x16,
                    vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *)address + 8 * i))));
}

/* Loads the first of each of 16 pairs of bfloat16 values. */
TW_INLINE f32x16 vec_load_bf16_even(const void *address) {
    RETURN_QUARTERS(
        f32x16, vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_u8(LOAD_BYTES(address)), 16)));
}

/* Loads the second of each of 16 pairs of bfloat16 values. */
TW_INLINE f32x16 vec_load_bf16_odd(const void *address) {
    RETURN_QUARTERS(f32x16,
                    vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_u8(LOAD_BYTES(address)),
                                                    vdupq_n_u32(0xffff0000u))));
}

/* Loads 16 signed bytes as floats. */
TW_INLINE f32x16 vec_load_i8(const uint8_t *address) {
    const int8_t *bytes = (const int8_t *)address;
    int16x8_t wide[2] = {vmovl_s8(vld1_s8(bytes)), vmovl_s8(vld1_s8(bytes + 8))};
    RETURN_QUARTERS(f32x16, vcvtq_f32_s32(vmovl_s16(i % 2 ? vget_high_s16(wide[i / 2])
                                                          : vget_low_s16(wide[i / 2]))));
}

/* Loads 16 E4M3 numbers, divided by TW_E4M3_FACTOR. */
TW_INLINE f32x16 vec_load_e4m3(const uint8_t *address) {
    int16x8_t halves[2];
    TW_UNROLL
    for (int i = 0; i < 2; i++) {
        /* The shift leaves a second copy of the sign in bit 14. */
        int16x8_t shifted = vshll_n_s8(vld1_s8((const int8_t *)address + 8 * i), 7);
        halves[i] = vbicq_s16(shifted, vdupq_n_s16(0x4000));
    }
    RETURN_QUARTERS(f32x16,
                    vcvt_f32_f16(vreinterpret_f16_s16(i % 2 ? vget_high_s16(halves[i / 2])
                                                            : vget_low_s16(halves[i / 2]))));
}

/* Stores 16 floats. */
TW_INLINE void vec_store(float *address, f32x16 a) {
    TW_UNROLL
    for (int i = 0; i < 4; i++) {
        vst1q_f32(address + 4 * i, a.v[i]);
    }
}

/* Stores a vector as float16, rounded to the nearest. */
TW_INLINE void vec_store_f16(uint16_t *address, f32x16 a) {
    TW_UNROLL
    for (int i = 0; i < 4; i++) {
        vst1_u16(address + 4 * i, vreinterpret_u16_f16(vcvt_f16_f32(a.v[i])));
    }
}

/* Stores whole numbers within +-127 as bytes. A NaN may become anything. */
TW_INLINE void vec_store_i8(int8_t *address, f32x16 a) {
    TW_UNROLL
    for (int i = 0; i < 4; i += 2) {
        int16x4_t high = vqmovn_s32(vcvtq_s32_f32(a.v[i + 1]));
        int16x4_t low = vqmovn_s32(vcvtq_s32_f32(a.v[i]));
        vst1_s8(address + 4 * i, vqmovn_s16(vcombine_s16(low, high)));
    }
}

/* Returns a + b. */
TW_INLINE f32x16 vec_add(f32x16 a, f32x16 b) {
    RETURN_QUARTERS(f32x16, vaddq_f32(a.v[i], b.v[i]));
}

/* Returns a - b. */
TW_INLINE f32x16 vec_sub(f32x16 a, f32x16 b) {
    RETURN_QUARTERS(f32x16, vsubq_f32(a.v[i], b.v[i]));
}

/* Returns a * b. */
TW_INLINE f32x16 vec_mul(f32x16 a, f32x16 b) {
    RETURN_QUARTERS(f32x16, vmulq_f32(a.v[i], b.v[i]));
}

/* Returns a / b. */
TW_INLINE f32x16 vec_div(f32x16 a, f32x16 b) {
    RETURN_QUARTERS(f32x16, vdivq_f32(a.v[i], b.v[i]));
}

/* Returns a * b + c. */
TW_INLINE f32x16 vec_fma(f32x16 a, f32x16 b, f32x16 c) {
    RETURN_QUARTERS(f32x16, vfmaq_f32(c.v[i], a.v[i], b.v[i]));
}

/* Returns the larger of a and b. A NaN in b comes through. */
TW_INLINE f32x16 vec_max(f32x16 a, f32x16 b) {
    RETURN_QUARTERS(f32x16, vmaxq_f32(a.v[i], b.v[i]));
}

/* Returns the smaller of a and b. A NaN in b comes through. */
TW_INLINE f32x16 vec_min(f32x16 a, f32x16 b) {
    RETURN_QUARTERS(f32x16, vminq_f32(a.v[i], b.v[i]));
}

/* Rounds to the nearest whole number. A tie goes to the even one. */
TW_INLINE f32x16 vec_round(f32x16 a) {
    RETURN_QUARTERS(f32x16, vrndnq_f32(a.v[i]));
}

/* Returns 2 to the power of whole numbers within +-126. */
TW_INLINE f32x16 vec_pow2(f32x16 a) {
    a = vec_add(a, vec_broadcast(127));
    RETURN_QUARTERS(f32x16, vreinterpretq_f32_s32(vshlq_n_s32(vcvtq_s32_f32(a.v[i]), 23)));
}

/* Returns the sum of the lanes. */
TW_INLINE float vec_reduce_sum(f32x16 a) {
    return vaddvq_f32(vaddq_f32(vaddq_f32(a.v[0], a.v[1]), vaddq_f32(a.v[2], a.v[3])));
}

/* Returns the largest lane. */
TW_INLINE float vec_reduce_max(f32x16 a) {
    return vmaxvq_f32(vmaxq_f32(vmaxq_f32(a.v[0], a.v[1]), vmaxq_f32(a.v[2], a.v[3])));
}

/* Loads the 16 values of a codebook. */
TW_INLINE codebook_table codebook_load(const int8_t *codebook) {
    return vld1q_s8(codebook);
}

/* Loads a line of 8-bit weights. */
TW_INLINE i8x64 weights_load(const uint8_t *address) {
    RETURN_QUARTERS(i8x64, vreinterpretq_s8_u8(LOAD_BYTES(address)));
}

/* Loads the low or the high nibbles of a line, as values from 0 to 15. */
TW_INLINE i8x64 weights_load_nibbles(const uint8_t *address, int high) {
    RETURN_QUARTERS(i8x64,
                    vreinterpretq_s8_u8(high ? vshrq_n_u8(LOAD_BYTES(address), 4)
                                             : vandq_u8(LOAD_BYTES(address), vdupq_n_u8(15))));
}

/* Puts `count` bits of each byte of a line, from `first_bit` on, above the nibbles. */
TW_INLINE i8x64 weights_add_high_bits(i8x64 nibbles, const uint8_t *address, const int first_bit,
                                      const int count) {
    const uint8x16_t mask = vdupq_n_u8((uint8_t)(((1 << count) - 1) << 4));
    const int8x16_t shift = vdupq_n_s8((int8_t)(4 - first_bit)); /* A negative one goes right. */
    RETURN_QUARTERS(i8x64, vbslq_s8(mask, vreinterpretq_s8_u8(vshlq_u8(LOAD_BYTES(address), shift)),
                                    nibbles.v[i]));
}

/* Loads four columns of PLANES weights from a line of each plane, as weights_load would. */
TW_INLINE i8x64 weights_load_planes(const uint8_t *high_line, const uint8_t *low_line, int half) {
    i8x64 low = weights_load_nibbles(low_line, half);
    i8x64 plus_128 = weights_add_high_bits(low, high_line, 4 * half, 4);
    RETURN_QUARTERS(i8x64, veorq_s8(plus_128.v[i], vdupq_n_s8(-128)));
}

/* Replaces each code by its value in the codebook. */
TW_INLINE i8x64 codebook_look_up(codebook_table table, i8x64 codes) {
    RETURN_QUARTERS(i8x64, vqtbl1q_s8(table, vreinterpretq_u8_s8(codes.v[i])));
}

/* Returns dot products that start at a correction. */
TW_INLINE i32x16 dot_start(const int32_t *correction) {
    RETURN_QUARTERS(i32x16, vdupq_n_s32(*correction));
}

/* Adds, in each lane, the dot product of the lane's four weights with the same four inputs. */
TW_INLINE i32x16 dot_add(i32x16 sum, i8x64 weights, const int8_t *inputs) {
    int32_t word;
    memcpy(&word, inputs, 4);
    int8x16_t four_inputs = vreinterpretq_s8_s32(vdupq_n_s32(word));
#if defined(HAS_INT8_DOT)
    RETURN_QUARTERS(i32x16, vdotq_s32(sum.v[i], weights.v[i], four_inputs));
#else
    /* The inputs lie within +-127, so a sum of two products fits 16 bits. */
    RETURN_QUARTERS(i32x16,
                    vpadalq_s16(sum.v[i], vpaddq_s16(vmull_s8(vget_low_s8(weights.v[i]),
                                                              vget_low_s8(four_inputs)),
                                                     vmull_high_s8(weights.v[i], four_inputs))));
#endif
}

/* Converts finished dot products to floats. */
TW_INLINE f32x16 dot_to_float(i32x16 a) {
    RETURN_QUARTERS(f32x16, vcvtq_f32_s32(a.v[i]));
}
