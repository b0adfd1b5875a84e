/* This prepares the inputs of the block formats' matmul, in the form that each format's sums need.
 * The inputs are quantized to int8, with one scale for each strip of 32.
 */

/* Permuting so many inputs at once avoids store-forwarding stalls. */
enum { GATHER_COLS = 16 * TW_STRIP };

/* These are the ways in which a strip's dot products are scaled. */
enum {
    ONE_SCALE,
    SCALE_AND_MIN,
    SCALE_AND_MIN_UNCENTERED, /* The dot products need no correction, which saves an addition. */
    SCALE_FOR_EACH_HALF
};

/* Returns whether a format's weights may take all of int8's range. */
TW_INLINE bool has_wide_weights(const tw_block_format format) {
    return format.center == TW_WIDE;
}

/* Returns what the decoded weights carry, and dot_correction has to cancel. */
TW_INLINE int weight_offset(const tw_block_format format) {
    return has_wide_weights(format) ? INT8_WEIGHT_OFFSET : format.center;
}

/* Returns how a format's dot products are scaled. */
TW_INLINE int scaling_of(const tw_block_format format) {
#if defined(TW_AVX2_QUANT)
    if (has_wide_weights(format)) {
        return SCALE_FOR_EACH_HALF; /* The scales are equal, but 16 bits hold only half a strip. */
    }
#endif
    if (format.num_sub_scales == 2) {
        return SCALE_FOR_EACH_HALF;
    }
    if (format.min == TW_NO_MIN) {
        return ONE_SCALE;
    }
    return format.center == 0 ? SCALE_AND_MIN_UNCENTERED : SCALE_AND_MIN;
}

/* Returns a vector whose largest lane may become 127 when these inputs are quantized. */
TW_INLINE f32x16 input_range(const tw_block_format format, f32x16 inputs) {
#if defined(TW_AVX2_QUANT)
    if (has_wide_weights(format)) {
        return range_for_16_bit_sums(inputs, 128);
    }
#endif
    (void)format;
    return vec_abs(inputs);
}

/* Quantizes up to one strip of inputs to int8. */
TW_INLINE void quantize_input_strip(const tw_block_format format, const float *x, int count,
                                    tw_input_strip *strip) {
    f32x16 first = vec_load_partial(x, count);
    f32x16 second = vec_load_partial(x + TW_MIN(TW_LANES, count), count - TW_LANES);
    f32x16 largest = vec_max(input_range(format, first), input_range(format, second));
    /* A strip of zeros must not divide by zero. */
    float range = vec_reduce_max(vec_max(vec_broadcast(1e-30f), largest));
    first = vec_round(vec_mul(first, vec_broadcast(127 / range)));
    second = vec_round(vec_mul(second, vec_broadcast(127 / range)));
    vec_store_i8(strip->values, first);
    vec_store_i8(strip->values + TW_LANES, second);

    /* An input that is not finite must spoil the result, and not vanish into an integer. */
    float sum = vec_reduce_sum(vec_add(first, second));
    if (isnan(sum)) {
        range = sum;
        first = vec_broadcast(0);
        second = first;
    }
    strip->scale = range / 127;
    strip->minus_sum = -sum * strip->scale;
    if (scaling_of(format) == SCALE_FOR_EACH_HALF) {
        strip->corrections[0] = dot_correction(first, weight_offset(format));
        strip->corrections[1] = dot_correction(second, weight_offset(format));
    } else {
        strip->corrections[0] = dot_correction(vec_add(first, second), weight_offset(format));
    }
}

/* Permutes and quantizes one input row, into its place among the prepared inputs. */
TW_NOINLINE void prepare_block_row(const tw_matrix *matrix, const float *x, int row, void *inputs) {
    const tw_block_format format = tw_block_format_of(matrix->format);
    const int32_t *order = matrix->order;
    tw_input_strip *strip = inputs;
    strip += first_input_block(row, TW_CEIL_DIV(matrix->cols, TW_STRIP));
    float gathered[GATHER_COLS];
    if (order) {
        /* The permutation is cold: it was last read a whole forward pass ago. */
        for (int col = 0; col < matrix->cols; col += TW_LINE / (int)sizeof *order) {
            prefetch(order + col);
        }
    }
    for (int first_col = 0; first_col < matrix->cols; first_col += TW_STRIP) {
        int remaining = matrix->cols - first_col;
        if (order && first_col % GATHER_COLS == 0) {
            int num_gathered = TW_MIN(GATHER_COLS, remaining);
            for (int i = 0; i < num_gathered; i++) {
                gathered[i] = x[order[first_col + i]];
            }
        }
        const float *values = order ? gathered + first_col % GATHER_COLS : x + first_col;
        /* Passing a constant size lets the compiler specialize the call for whole strips. */
        if (remaining < TW_STRIP) {
            quantize_input_strip(format, values, remaining, strip);
        } else {
            quantize_input_strip(format, values, TW_STRIP, strip);
        }
        strip += TW_ROW_GROUP;
    }
}
