/* This file gives the vector operations in plain C, and so defines what each one means. The other
 * isa_*.c files give the same operations in intrinsics, and kernels.h is written in terms of them.
 */

/* Left to choose, the compiler vectorizes these loops. Forced to inline them, it takes minutes. */
#if !defined(TW_NO_FORCED_INLINING)
#define TW_NO_FORCED_INLINING 1
#endif

#include "float16.h"
#include "isa.h"

#define ISA tw_portable
#define ISA_NAME "portable"

/* This many input rows share one pass over a quantized tile. */
#define QUANT_ROWS 4
/* weights_load and codebook_load add this to each weight, where a CPU wants them unsigned. */
#define INT8_WEIGHT_OFFSET 0
/* A pass over `rows` input rows keeps this many vectors of sums for each: 1, 2 or 4. */
#define VECTORS_PER_ROW(rows) 1

/* A vector is 16 floats. */
typedef struct {
    float v[16];
} f32x16;

/* These are the integer dot products of a tile's 16 rows. */
typedef struct {
    int32_t v[16];
} i32x16;

/* These are four consecutive weights for each of a tile's 16 rows. */
typedef struct {
    int8_t v[64];
} i8x64;

/* These are the 16 values of a codebook. */
typedef struct {
    int8_t v[16];
} codebook_table;

/* This returns a vector whose lane i holds `value`, an expression in i. */
#define RETURN_LANES(type, value)  \
    type result;                   \
    for (int i = 0; i < 16; i++) { \
        result.v[i] = (value);     \
    }                              \
    return result

/* Asks the CPU to bring an address into its cache. The address need not be valid. */
TW_INLINE void prefetch(const void *address) {
    (void)address;
}

/* Returns a vector with x in every lane. */
TW_INLINE f32x16 vec_broadcast(float x) {
    RETURN_LANES(f32x16, x);
}

/* Loads 16 floats. No load or store needs an aligned address. */
TW_INLINE f32x16 vec_load(const void *address) {
    f32x16 result;
    memcpy(&result, address, sizeof result);
    return result;
}

/* Loads 16 float16 values. */
TW_INLINE f32x16 vec_load_f16(const void *address) {
    RETURN_LANES(f32x16, float_from_f16(load_uint16(address, i)));
}

/* Loads the first of each of 16 pairs of bfloat16 values. */
TW_INLINE f32x16 vec_load_bf16_even(const void *address) {
    RETURN_LANES(f32x16, float_from_bf16(load_uint16(address, 2 * i)));
}

/* Loads the second of each of 16 pairs of bfloat16 values. */
TW_INLINE f32x16 vec_load_bf16_odd(const void *address) {
    RETURN_LANES(f32x16, float_from_bf16(load_uint16(address, 2 * i + 1)));
}

/* Loads 16 signed bytes as floats. */
TW_INLINE f32x16 vec_load_i8(const uint8_t *address) {
    RETURN_LANES(f32x16, (int8_t)address[i]);
}

/* Loads 16 E4M3 numbers, divided by TW_E4M3_FACTOR. */
TW_INLINE f32x16 vec_load_e4m3(const uint8_t *address) {
    RETURN_LANES(f32x16, float_from_e4m3(address[i]) / TW_E4M3_FACTOR);
}

/* Stores 16 floats. */
TW_INLINE void vec_store(float *address, f32x16 a) {
    memcpy(address, &a, sizeof a);
}

/* Stores a vector as float16, rounded to the nearest. */
TW_INLINE void vec_store_f16(uint16_t *address, f32x16 a) {
    for (int i = 0; i < 16; i++) {
        address[i] = float_to_f16(a.v[i]);
    }
}

/* Stores whole numbers within +-127 as bytes. A NaN may become anything. */
TW_INLINE void vec_store_i8(int8_t *address, f32x16 a) {
    for (int i = 0; i < 16; i++) {
        address[i] = fabsf(a.v[i]) <= 127 ? (int8_t)a.v[i] : 0;
    }
}

/* Returns a + b. */
TW_INLINE f32x16 vec_add(f32x16 a, f32x16 b) {
    RETURN_LANES(f32x16, a.v[i] + b.v[i]);
}

/* Returns a - b. */
TW_INLINE f32x16 vec_sub(f32x16 a, f32x16 b) {
    RETURN_LANES(f32x16, a.v[i] - b.v[i]);
}

/* Returns a * b. */
TW_INLINE f32x16 vec_mul(f32x16 a, f32x16 b) {
    RETURN_LANES(f32x16, a.v[i] * b.v[i]);
}

/* Returns a / b. */
TW_INLINE f32x16 vec_div(f32x16 a, f32x16 b) {
    RETURN_LANES(f32x16, a.v[i] / b.v[i]);
}

/* Returns a * b + c. */
TW_INLINE f32x16 vec_fma(f32x16 a, f32x16 b, f32x16 c) {
    RETURN_LANES(f32x16, a.v[i] * b.v[i] + c.v[i]);
}

/* Returns the larger of a and b. A NaN in b comes through. */
TW_INLINE f32x16 vec_max(f32x16 a, f32x16 b) {
    RETURN_LANES(f32x16, a.v[i] > b.v[i] ? a.v[i] : b.v[i]);
}

/* Returns the smaller of a and b. A NaN in b comes through. */
TW_INLINE f32x16 vec_min(f32x16 a, f32x16 b) {
    RETURN_LANES(f32x16, a.v[i] < b.v[i] ? a.v[i] : b.v[i]);
}

/* Rounds to the nearest whole number. A tie goes to the even one. */
TW_INLINE f32x16 vec_round(f32x16 a) {
    RETURN_LANES(f32x16, rintf(a.v[i]));
}

/* Returns 2 to the power of whole numbers within +-126. */
TW_INLINE f32x16 vec_pow2(f32x16 a) {
    /* Adding 2^23 puts the biased exponent in the low bits, from where it is shifted into place. */
    RETURN_LANES(f32x16, float_from_bits(float_to_bits(a.v[i] + (0x1p23f + 127)) << 23));
}

/* Returns the sum of the lanes. */
TW_INLINE float vec_reduce_sum(f32x16 a) {
    for (int i = 1; i < 16; i++) {
        a.v[0] += a.v[i];
    }
    return a.v[0];
}

/* Returns the largest lane. */
TW_INLINE float vec_reduce_max(f32x16 a) {
    for (int i = 1; i < 16; i++) {
        a.v[0] = TW_MAX(a.v[0], a.v[i]);
    }
    return a.v[0];
}

/* Loads the 16 values of a codebook. */
TW_INLINE codebook_table codebook_load(const int8_t *codebook) {
    RETURN_LANES(codebook_table, codebook[i]);
}

/* Loads a line of 8-bit weights. */
TW_INLINE i8x64 weights_load(const uint8_t *address) {
    i8x64 result;
    memcpy(&result, address, sizeof result);
    return result;
}

/* Loads the low or the high nibbles of a line, as values from 0 to 15. */
TW_INLINE i8x64 weights_load_nibbles(const uint8_t *address, int high) {
    i8x64 result;
    for (int i = 0; i < 64; i++) {
        result.v[i] = (int8_t)(high ? address[i] >> 4 : address[i] & 15);
    }
    return result;
}

/* Puts `count` bits of each byte of a line, from `first_bit` on, above the nibbles. */
TW_INLINE i8x64 weights_add_high_bits(i8x64 nibbles, const uint8_t *address, const int first_bit,
                                      const int count) {
    for (int i = 0; i < 64; i++) {
        nibbles.v[i] |= (int8_t)((address[i] >> first_bit & ((1 << count) - 1)) << 4);
    }
    return nibbles;
}

/* Loads four columns of PLANES weights from a line of each plane, as weights_load would. */
TW_INLINE i8x64 weights_load_planes(const uint8_t *high_line, const uint8_t *low_line, int half) {
    i8x64 result;
    for (int i = 0; i < 64; i++) {
        int high = high_line[i] >> 4 * half & 15;
        int low = low_line[i] >> 4 * half & 15;
        result.v[i] = (int8_t)(16 * high + low - 128);
    }
    return result;
}

/* Replaces each code by its value in the codebook. */
TW_INLINE i8x64 codebook_look_up(codebook_table table, i8x64 codes) {
    for (int i = 0; i < 64; i++) {
        codes.v[i] = table.v[codes.v[i]];
    }
    return codes;
}

/* Returns dot products that start at a correction. */
TW_INLINE i32x16 dot_start(const int32_t *correction) {
    RETURN_LANES(i32x16, *correction);
}

/* Adds, in each lane, the dot product of the lane's four weights with the same four inputs. */
TW_INLINE i32x16 dot_add(i32x16 sum, i8x64 weights, const int8_t *inputs) {
    RETURN_LANES(i32x16, sum.v[i] + weights.v[4 * i] * inputs[0] +
                             weights.v[4 * i + 1] * inputs[1] + weights.v[4 * i + 2] * inputs[2] +
                             weights.v[4 * i + 3] * inputs[3]);
}

/* Converts finished dot products to floats. */
TW_INLINE f32x16 dot_to_float(i32x16 a) {
    RETURN_LANES(f32x16, (float)a.v[i]);
}

#include "kernels.h"
