/* This header gives the vector operations in AVX-512 with VNNI. A vector is one register.
 * isa_portable.c says what each operation means. */

#define QUANT_ROWS 8
#define INT8_WEIGHT_OFFSET 128
#define VECTORS_PER_ROW(rows) 4

typedef __m512 f32x16;
typedef __m512i i32x16;
typedef __m512i i8x64;
typedef __m512i codebook_table;

/* Asks the CPU to bring an address into its cache. The address need not be valid. */
TW_INLINE void prefetch(const void *address) {
    _mm_prefetch((const char *)address, _MM_HINT_T0);
}

/* Returns a vector with x in every lane. */
TW_INLINE f32x16 vec_broadcast(float x) {
    return _mm512_set1_ps(x);
}

/* Loads 16 floats. No load or store needs an aligned address. */
TW_INLINE f32x16 vec_load(const void *address) {
    return _mm512_loadu_ps(address);
}

/* Loads 16 float16 values. */
TW_INLINE f32x16 vec_load_f16(const void *address) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)address));
}

/* Loads the first of each of 16 pairs of bfloat16 values. */
TW_INLINE f32x16 vec_load_bf16_even(const void *address) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_loadu_si512(address), 16));
}

/* Loads the second of each of 16 pairs of bfloat16 values. */
TW_INLINE f32x16 vec_load_bf16_odd(const void *address) {
    return _mm512_castsi512_ps(
        _mm512_and_si512(_mm512_loadu_si512(address), _mm512_set1_epi32(~0xffff)));
}

/* Loads 16 signed bytes as floats. */
TW_INLINE f32x16 vec_load_i8(const uint8_t *address) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)address)));
}

/* Loads 16 E4M3 numbers, divided by TW_E4M3_FACTOR. */
TW_INLINE f32x16 vec_load_e4m3(const uint8_t *address) {
    __m256i words = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)address));
    /* The shift leaves a second copy of the sign in bit 14. */
    __m256i halves = _mm256_and_si256(_mm256_slli_epi16(words, 7), _mm256_set1_epi16(~0x4000));
    return _mm512_cvtph_ps(halves);
}

/* Stores 16 floats. */
TW_INLINE void vec_store(float *address, f32x16 a) {
    _mm512_storeu_ps(address, a);
}

/* Stores a vector as float16, rounded to the nearest. */
TW_INLINE void vec_store_f16(uint16_t *address, f32x16 a) {
    _mm256_storeu_si256((__m256i *)address, _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

/* Stores whole numbers within +-127 as bytes. A NaN may become anything. */
TW_INLINE void vec_store_i8(int8_t *address, f32x16 a) {
    _mm_storeu_si128((__m128i *)address, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(a)));
}

/* Returns a + b. */
TW_INLINE f32x16 vec_add(f32x16 a, f32x16 b) {
    return _mm512_add_ps(a, b);
}

/* Returns a - b. */
TW_INLINE f32x16 vec_sub(f32x16 a, f32x16 b) {
    return _mm512_sub_ps(a, b);
}

/* Returns a * b. */
TW_INLINE f32x16 vec_mul(f32x16 a, f32x16 b) {
    return _mm512_mul_ps(a, b);
}

/* Returns a / b. */
TW_INLINE f32x16 vec_div(f32x16 a, f32x16 b) {
    return _mm512_div_ps(a, b);
}

/* Returns a * b + c. */
TW_INLINE f32x16 vec_fma(f32x16 a, f32x16 b, f32x16 c) {
    return _mm512_fmadd_ps(a, b, c);
}

/* Returns the larger of a and b. A NaN in b comes through. */
TW_INLINE f32x16 vec_max(f32x16 a, f32x16 b) {
    return _mm512_max_ps(a, b);
}

/* Returns the smaller of a and b. A NaN in b comes through. */
TW_INLINE f32x16 vec_min(f32x16 a, f32x16 b) {
    return _mm512_min_ps(a, b);
}

/* Rounds to the nearest whole number. A tie goes to the even one. */
TW_INLINE f32x16 vec_round(f32x16 a) {
    return _mm512_roundscale_ps(a, _MM_FROUND_TO_NEAREST_INT);
}

/* Returns 2 to the power of whole numbers within +-126. */
TW_INLINE f32x16 vec_pow2(f32x16 a) {
    return _mm512_scalef_ps(vec_broadcast(1), a);
}

/* Returns the sum of the lanes. */
TW_INLINE float vec_reduce_sum(f32x16 a) {
    return _mm512_reduce_add_ps(a);
}

/* Returns the largest lane. */
TW_INLINE float vec_reduce_max(f32x16 a) {
    return _mm512_reduce_max_ps(a);
}

/* Adds 128 to each weight, because dpbusd wants them unsigned. dot_start cancels that. */
TW_INLINE i8x64 to_unsigned(i8x64 weights) {
    return _mm512_xor_si512(weights, _mm512_set1_epi8(-128));
}

/* Loads the 16 values of a codebook. */
TW_INLINE codebook_table codebook_load(const int8_t *codebook) {
    return to_unsigned(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)codebook)));
}

/* Loads a line of 8-bit weights. */
TW_INLINE i8x64 weights_load(const uint8_t *address) {
    return to_unsigned(_mm512_loadu_si512(address));
}

/* Loads the low or the high nibbles of a line, as values from 0 to 15. */
TW_INLINE i8x64 weights_load_nibbles(const uint8_t *address, int high) {
    __m512i bytes = _mm512_loadu_si512(address);
    if (high) {
        bytes = _mm512_srli_epi16(bytes, 4);
    }
    return _mm512_and_si512(bytes, _mm512_set1_epi8(15));
}

/* Puts `count` bits of each byte of a line, from `first_bit` on, above the nibbles. */
TW_INLINE i8x64 weights_add_high_bits(i8x64 nibbles, const uint8_t *address, const int first_bit,
                                      const int count) {
    __m512i bytes = _mm512_loadu_si512(address);
    if (first_bit > 4) {
        bytes = _mm512_srli_epi16(bytes, first_bit - 4);
    } else {
        bytes = _mm512_slli_epi16(bytes, 4 - first_bit);
    }
    const __m512i mask = _mm512_set1_epi8((char)(((1 << count) - 1) << 4));
    return _mm512_or_si512(nibbles, _mm512_and_si512(bytes, mask));
}

/* Loads four columns of PLANES weights from a line of each plane, as weights_load would. */
TW_INLINE i8x64 weights_load_planes(const uint8_t *high_line, const uint8_t *low_line, int half) {
    return weights_add_high_bits(weights_load_nibbles(low_line, half), high_line, 4 * half, 4);
}

/* Replaces each code by its value in the codebook. */
TW_INLINE i8x64 codebook_look_up(codebook_table table, i8x64 codes) {
    return _mm512_shuffle_epi8(table, codes);
}

/* Returns a register that is filled with copies of four bytes. */
TW_INLINE __m512i broadcast_word(const void *address) {
    int32_t word;
    memcpy(&word, address, 4);
    return _mm512_set1_epi32(word);
}

/* Returns dot products that start at a correction. */
TW_INLINE i32x16 dot_start(const int32_t *correction) {
    return _mm512_set1_epi32(*correction);
}

/* Adds, in each lane, the dot product of the lane's four weights with the same four inputs. */
TW_INLINE i32x16 dot_add(i32x16 sum, i8x64 weights, const int8_t *inputs) {
#if defined(__GNUC__) && !defined(__clang__)
    /* GCC 12 does not fold the broadcast into the instruction, and copies the sum. */
    __asm__("vpdpbusd %2%{1to16%}, %1, %0"
            : "+v"(sum)
            : "v"(weights), "m"(*(const int8_t (*)[4])inputs));
    return sum;
#else
    return _mm512_dpbusd_epi32(sum, weights, broadcast_word(inputs));
#endif
}

/* Converts finished dot products to floats. */
TW_INLINE f32x16 dot_to_float(i32x16 a) {
    return _mm512_cvtepi32_ps(a);
}
