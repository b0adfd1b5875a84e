/* This header converts between float32 and the narrower floats, in plain C.
 *
 *   float32   | sign | 8 exponent bits, bias 127 | 23 fraction bits |
 *   bfloat16  | sign | 8 exponent bits, bias 127 |  7 fraction bits |
 *   float16   | sign | 5 exponent bits, bias  15 | 10 fraction bits |
 *   E4M3      | sign | 4 exponent bits, bias   7 |  3 fraction bits |
 */
#ifndef TW_FLOAT16_H
#define TW_FLOAT16_H

#include "common.h"

enum {
    F16_SIGN = 0x8000,
    F16_MAGNITUDE = 0x7fff,
    F16_INFINITY = 0x7c00,
    F16_NAN = 0x7e00,
    F32_MAGNITUDE = 0x7fffffff,
    F32_INFINITY = 0x7f800000,
    EXTRA_FRACTION_BITS = 23 - 10,
    EXTRA_EXPONENT_BIAS = 127 - 15
};

/* Returns the float that has these bits. */
static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Returns the bits of a float. */
static inline uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Returns one element of an array of 16-bit values, which need not be aligned. */
static inline uint32_t load_uint16(const void *array, int index) {
    uint16_t bits;
    memcpy(&bits, (const char *)array + 2 * index, sizeof bits);
    return bits;
}

/* Returns the value of the bfloat16 that has these bits. */
static inline float float_from_bf16(uint32_t bits) {
    return float_from_bits(bits << 16);
}

/* Returns the value of the float16 that has these bits. */
static inline float float_from_f16(uint32_t bits) {
    /* Shifted into place, the exponent is 112 too small. Scaling mends subnormal numbers too. */
    float shifted = float_from_bits((bits & F16_MAGNITUDE) << EXTRA_FRACTION_BITS);
    uint32_t magnitude = float_to_bits(shifted * 0x1p112f);
    uint32_t not_finite = (bits & F16_INFINITY) == F16_INFINITY ? F32_INFINITY : 0;
    return float_from_bits(magnitude | not_finite | (bits & F16_SIGN) << 16);
}

/* Returns the value of the FP8 (E4M3) number that has these bits, which must not be a NaN's. */
static inline float float_from_e4m3(uint32_t bits) {
    return float_from_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7) * TW_E4M3_FACTOR;
}

/* Returns the bits of the nearest float16. A tie goes to the even one. */
static inline uint16_t float_to_f16(float value) {
    const float first_to_overflow = 65520.0f;
    const float smallest_normal = 0x1p-14f;
    uint32_t sign = float_to_bits(value) >> 16 & F16_SIGN;
    uint32_t magnitude = float_to_bits(value) & F32_MAGNITUDE;
    if (magnitude > F32_INFINITY) {
        return (uint16_t)(sign | F16_NAN);
    }
    if (fabsf(value) >= first_to_overflow) {
        return (uint16_t)(sign | F16_INFINITY);
    }
    if (fabsf(value) < smallest_normal) {
        return (uint16_t)(sign | (uint32_t)lrintf(fabsf(value) * 0x1p24f));
    }
    uint32_t rebiased = magnitude - (EXTRA_EXPONENT_BIAS << 23);
    uint32_t just_under_half = (1 << (EXTRA_FRACTION_BITS - 1)) - 1;
    uint32_t last_kept_bit = magnitude >> EXTRA_FRACTION_BITS & 1;
    return (uint16_t)(sign | (rebiased + just_under_half + last_kept_bit) >> EXTRA_FRACTION_BITS);
}

#endif
