/* This quantizes the inputs of avx2_quant.h's matmul to int8. Each block gets the finest scale with
 * which no weights could overflow a 16-bit sum. avx2_dot.h explains those sums.
 */

enum {
    VECTORS_PER_BLOCK = TW_BLOCK / TW_LANES,
    NIBBLE_WEIGHT_OFFSET = 64 /* With this offset, no pair of products can overflow. */
};

/* Returns the magnitude that may become 127, for a block of inputs to weights of this format. */
TW_INLINE float block_input_range(const int format, const f32x16 *values) {
    f32x16 largest = vec_broadcast(1e-30f); /* A block of zeros must not divide by zero. */
    if (format != TW_NIBBLE) {
        TW_UNROLL
        for (int v = 0; v < VECTORS_PER_BLOCK; v++) {
            largest = vec_max(largest, range_for_16_bit_sums(values[v], 127));
        }
        return vec_reduce_max(largest);
    }
    f32x16 magnitude_sums = vec_broadcast(0);
    TW_UNROLL
    for (int v = 0; v < VECTORS_PER_BLOCK; v++) {
        const f32x16 absolute = {{magnitudes(values[v].v[0]), magnitudes(values[v].v[1])}};
        largest = vec_max(largest, absolute);
        magnitude_sums = vec_add(magnitude_sums, absolute);
    }
    const f32x16 for_lanes = range_for_lanes(magnitude_sums, TW_BLOCK, MAX_CODEBOOK_VALUE);
    return vec_reduce_max(vec_max(largest, for_lanes));
}

/* Quantizes up to one block of inputs to int8, for INT8 or NIBBLE weights. */
TW_INLINE void quantize_input_block(const int format, const float *x, int count,
                                    tw_input_block *block) {
    f32x16 values[VECTORS_PER_BLOCK];
    TW_UNROLL
    for (int v = 0; v < VECTORS_PER_BLOCK; v++) {
        values[v] = vec_load_partial(x + TW_MIN(TW_LANES * v, count), count - TW_LANES * v);
    }
    const float range = block_input_range(format, values);

    f32x16 sums = vec_broadcast(0);
    TW_UNROLL
    for (int v = 0; v < VECTORS_PER_BLOCK; v++) {
        const f32x16 rounded = vec_round(vec_mul(values[v], vec_broadcast(127 / range)));
        vec_store_i8(block->values + TW_LANES * v, rounded);
        if (format != TW_NIBBLE) {
            block->corrections[v] = dot_correction(rounded, INT8_WEIGHT_OFFSET);
        }
        sums = vec_add(sums, rounded);
    }
    if (format == TW_NIBBLE) {
        block->corrections[0] = dot_correction(sums, NIBBLE_WEIGHT_OFFSET);
    }
    /* An input that is not finite must spoil the result, and not vanish into an integer. */
    const float total = vec_reduce_sum(sums);
    block->scale = isnan(total) ? total : range / 127;
}
