/* This header gives the dot products of bytes in AVX2, which cannot sum them straight into 32 bits.
 * isa_portable.c says what each operation means.
 *
 * The maddubs instruction gives 16-bit sums of two products, and widening each one would take half
 * of the multiplier's time. So a run of inputs is added up in 16 bits first, and the kernels see to
 * it that no weights could make that overflow. The sums are still exact, so rows do not affect each
 * other.
 *
 * Each output has two 16-bit lanes, which take the inputs of a run in alternate pairs:
 *
 *   inputs   | 0 1 | 2 3 | 4 5 | 6 7 | ...
 *   lane     |  a  |  b  |  a  |  b  | ...
 *
 * maddubs wants unsigned weights, so they carry an offset, and a lane starts at minus that offset
 * times its inputs' sum. It may wrap on the way: only a pair's sum and the true result have to fit.
 * With weights of up to 5 bits, that holds for any 32 inputs, and with 6 bits for any 16. Wider
 * weights and longer runs need the inputs' scale of `range_for_lanes`. Real inputs have a few large
 * values among small ones, and lose little by that.
 */

#define QUANT_ROWS 4
#define INT8_WEIGHT_OFFSET 128
/* A larger codebook would need coarser inputs. NF4's levels fit the integers well at this size. */
#define MAX_CODEBOOK_VALUE 53

typedef struct {
    __m256i v[2];
} i8x64;

typedef i8x64 i32x16; /* Until dot_to_float, each sum is a pair of 16-bit lanes. */
typedef __m256i codebook_table;

/* This makes the compiler compute a vector where the source does. Left to itself, GCC regroups the
 * sums until they no longer fit the registers. It also puts each addition right after its
 * multiplication, which is the slowest order on Zen 3. */
#if defined(__GNUC__)
#define KEEP_IN_ORDER(vector) __asm__ volatile("" : "+x"((vector).v[0]), "+x"((vector).v[1]))
#else
#define KEEP_IN_ORDER(vector)
#endif

/* Returns the magnitude of each element. */
TW_INLINE __m256 magnitudes(__m256 x) {
    return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x);
}

/* Returns the sum of each pair of neighbors, in both their places. */
TW_INLINE __m256 pair_sums(__m256 x) {
    return _mm256_add_ps(x, _mm256_permute_ps(x, _MM_SHUFFLE(2, 3, 0, 1)));
}

/* Returns the sum of a run's inputs to lane a in element 0, and that of lane b in element 2. */
TW_INLINE __m256 lane_sums(__m256 low, __m256 high) {
    __m256 sum = _mm256_add_ps(low, high);
    return pair_sums(_mm256_add_ps(sum, _mm256_permute2f128_ps(sum, sum, 1)));
}

/* Returns a vector whose largest lane may become 127 without overflowing the sums of a run of
 * `run_cols` inputs, for weights of up to the given magnitude. `sums` holds the magnitudes of
 * those inputs, added up vector by vector. */
TW_INLINE f32x16 range_for_lanes(f32x16 sums, const int run_cols, const int max_weight) {
    const int inputs_per_lane = run_cols / 2;
    /* The magnitudes of a lane's inputs may add up to this. Rounding can add a half to each. */
    const int max_lane_magnitude = 32767 / max_weight - inputs_per_lane / 2;
    const __m256 lane_magnitudes = lane_sums(sums.v[0], sums.v[1]);
    RETURN_HALVES(f32x16,
                  _mm256_mul_ps(lane_magnitudes, _mm256_set1_ps(127.0f / max_lane_magnitude)));
}

/* Returns a vector whose largest lane may become 127 when these 16 inputs are quantized, for
 * weights of up to the given magnitude. It covers each input, each pair's sum, and each lane's sum.
 */
TW_INLINE f32x16 range_for_16_bit_sums(f32x16 inputs, const int max_weight) {
    __m256 low = inputs.v[0];
    __m256 high = inputs.v[1];
    f32x16 for_inputs = {{magnitudes(low), magnitudes(high)}};
    f32x16 for_pairs = {{magnitudes(pair_sums(low)), magnitudes(pair_sums(high))}};
    f32x16 for_lanes = range_for_lanes(for_inputs, TW_LANES, max_weight);
    return vec_max(for_lanes, vec_max(for_inputs, for_pairs));
}

/* Returns a register that is filled with copies of four bytes. */
TW_INLINE __m256i broadcast_word(const void *source) {
    int32_t word;
    memcpy(&word, source, sizeof word);
    return _mm256_set1_epi32(word);
}

/* Adds each output's two 16-bit lanes into one of 32 bits. */
TW_INLINE __m256i widen_lanes(__m256i lanes) {
    return _mm256_madd_epi16(lanes, _mm256_set1_epi16(1));
}

/* Returns the low or the high nibble of each byte. */
TW_INLINE __m256i extract_nibbles(__m256i bytes, int high) {
    return _mm256_and_si256(high ? _mm256_srli_epi16(bytes, 4) : bytes, _mm256_set1_epi8(15));
}

/* Adds 128 to each signed byte. */
TW_INLINE __m256i to_unsigned(__m256i bytes) {
    return _mm256_xor_si256(bytes, _mm256_set1_epi8(-128));
}

/* Loads the 16 values of a codebook. */
TW_INLINE codebook_table codebook_load(const int8_t *codebook) {
    return to_unsigned(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)codebook)));
}

/* Loads a line of 8-bit weights. */
TW_INLINE i8x64 weights_load(const uint8_t *address) {
    RETURN_HALVES(i8x64, to_unsigned(LOAD_BYTES(address)));
}

/* Loads the low or the high nibbles of a line, as values from 0 to 15. */
TW_INLINE i8x64 weights_load_nibbles(const uint8_t *address, int high) {
    RETURN_HALVES(i8x64, extract_nibbles(LOAD_BYTES(address), high));
}

/* Moves the bits of each byte from `first_bit` on, so that they start at bit 4. */
TW_INLINE __m256i shift_to_bit_4(__m256i bytes, const int first_bit) {
    if (first_bit > 4) {
        return _mm256_srli_epi16(bytes, first_bit - 4);
    }
    return _mm256_slli_epi16(bytes, 4 - first_bit);
}

/* Puts `count` bits of each byte of a line, from `first_bit` on, above the nibbles. */
TW_INLINE i8x64 weights_add_high_bits(i8x64 nibbles, const uint8_t *address, const int first_bit,
                                      const int count) {
    const __m256i mask = _mm256_set1_epi8((char)(((1 << count) - 1) << 4));
    RETURN_HALVES(
        i8x64,
        _mm256_or_si256(nibbles.v[i],
                        _mm256_and_si256(shift_to_bit_4(LOAD_BYTES(address), first_bit), mask)));
}

/* Loads four columns of PLANES weights from a line of each plane, as weights_load would. */
TW_INLINE i8x64 weights_load_planes(const uint8_t *high_line, const uint8_t *low_line, int half) {
    return weights_add_high_bits(weights_load_nibbles(low_line, half), high_line, 4 * half, 4);
}

/* Replaces each code by its value in the codebook. */
TW_INLINE i8x64 codebook_look_up(codebook_table table, i8x64 codes) {
    RETURN_HALVES(i8x64, _mm256_shuffle_epi8(table, codes.v[i]));
}

/* Returns the start of a dot product with these inputs, for weights that carry an offset. */
TW_INLINE int32_t dot_correction(f32x16 inputs, const int weight_offset) {
    __m256 sums = lane_sums(inputs.v[0], inputs.v[1]);
    __m128 corrections = _mm_mul_ps(_mm256_castps256_ps128(sums), _mm_set1_ps(-weight_offset));
    /* This takes the low halves of elements 0 and 2. A correction must wrap as its sum does. */
    const __m128i low_halves = _mm_set1_epi32(0x09080100);
    return _mm_cvtsi128_si32(_mm_shuffle_epi8(_mm_cvttps_epi32(corrections), low_halves));
}

/* Returns dot products that start at a correction. */
TW_INLINE i32x16 dot_start(const int32_t *correction) {
    RETURN_HALVES(i32x16, broadcast_word(correction));
}

/* Returns, in each 16-bit lane, the sum of two products of its weights with the inputs. */
TW_INLINE i32x16 dot_products(i8x64 weights, const int8_t *inputs) {
    const __m256i four_inputs = broadcast_word(inputs);
    i32x16 products = {{_mm256_maddubs_epi16(weights.v[0], four_inputs),
                        _mm256_maddubs_epi16(weights.v[1], four_inputs)}};
    KEEP_IN_ORDER(products);
    return products;
}

/* Adds the result of dot_products to a sum. */
TW_INLINE i32x16 add_products(i32x16 sum, i32x16 products) {
    i32x16 result = {{_mm256_add_epi16(sum.v[0], products.v[0]),
                      _mm256_add_epi16(sum.v[1], products.v[1])}};
    KEEP_IN_ORDER(result);
    return result;
}

/* Adds, in each lane, the dot product of the lane's four weights with the same four inputs. */
TW_INLINE i32x16 dot_add(i32x16 sum, i8x64 weights, const int8_t *inputs) {
    return add_products(sum, dot_products(weights, inputs));
}

/* Converts finished dot products to floats. */
TW_INLINE f32x16 dot_to_float(i32x16 a) {
    RETURN_HALVES(f32x16, _mm256_cvtepi32_ps(widen_lanes(a.v[i])));
}
