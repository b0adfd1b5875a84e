/* This replaces kernel_quant.h on AVX2, which cannot sum products of bytes straight into 32 bits.
 *
 * Its maddubs instruction gives 16-bit sums of two products, and widening each one would take half
 * of the multiplier's time. So a run of 16 inputs is added up in 16 bits first, and the inputs'
 * scale is chosen such that no weights could make that overflow. Real inputs have a few large
 * values among small ones, and lose little by it. The sums are still exact, so rows do not affect
 * each other.
 *
 * Each output has two 16-bit lanes, which take the inputs of a run in alternate pairs:
 *
 *   inputs   | 0 1 | 2 3 | 4 5 | 6 7 | ...
 *   lane     |  a  |  b  |  a  |  b  | ...
 *
 * maddubs wants unsigned weights, so they carry +128, and a lane starts at -128 times its inputs'
 * sum. It may wrap on the way: only a pair's sum and the true result have to fit.
 *
 * A vector is two registers here. In the loops, `half` picks one: the tile's first or last 8 rows.
 */

enum {
    QUANT_ROWS = 4,
    RUN_COLS = 16,
    RUNS_PER_BLOCK = TW_BLOCK / RUN_COLS,
    /* The magnitudes of a lane's 8 inputs may add up to this. Rounding can add a half to each. */
    MAX_LANE_MAGNITUDE = 32767 / 127 - RUN_COLS / 4
};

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

/* Quantizes up to one block of inputs to int8, and returns the sum of the quantized values. */
TW_INLINE float quantize_input_block(const float *x, int count, tw_input_block *block) {
    /* The range, which becomes 127, must cover each input, each pair's sum, and each lane's sum. */
    f32x16 values[RUNS_PER_BLOCK];
    f32x16 largest = vec_broadcast(1e-30f); /* A block of zeros must not divide by zero. */
    TW_UNROLL
    for (int run = 0; run < RUNS_PER_BLOCK; run++) {
        values[run] = vec_load_partial(x + TW_MIN(RUN_COLS * run, count), count - RUN_COLS * run);
        __m256 low = values[run].v[0];
        __m256 high = values[run].v[1];
        __m256 lane_magnitudes = lane_sums(magnitudes(low), magnitudes(high));
        __m256 lane_range =
            _mm256_mul_ps(lane_magnitudes, _mm256_set1_ps(127.0f / MAX_LANE_MAGNITUDE));
        f32x16 for_inputs = {{magnitudes(low), magnitudes(high)}};
        f32x16 for_pairs = {{magnitudes(pair_sums(low)), magnitudes(pair_sums(high))}};
        f32x16 for_lanes = {{lane_range, lane_range}};
        largest = vec_max(largest, vec_max(for_lanes, vec_max(for_inputs, for_pairs)));
    }
    float range = vec_reduce_max(largest);

    float total_offset = 0;
    float offsets[8];
    TW_UNROLL
    for (int run = 0; run < RUNS_PER_BLOCK; run++) {
        f32x16 rounded = vec_round(vec_mul(values[run], vec_broadcast(127 / range)));
        vec_store_i8(block->values + RUN_COLS * run, rounded);
        __m256 sums = lane_sums(rounded.v[0], rounded.v[1]);
        _mm256_storeu_ps(offsets, _mm256_mul_ps(sums, _mm256_set1_ps(-128)));
        total_offset += offsets[0] + offsets[2];
        TW_UNROLL
        for (int lane = 0; lane < 2; lane++) {
            block->lane_offsets[run][lane] =
                (int16_t)_mm_cvttss_si32(_mm_set_ss(offsets[2 * lane]));
        }
    }
    /* An input that is not finite must spoil the result, and not vanish into an integer. */
    block->scale = isnan(total_offset) ? total_offset : range / 127;
    return total_offset / -128;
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

/* Left to itself, GCC regroups and unrolls the sums until they no longer fit the registers. */
#if defined(__GNUC__)
#define FORBID_REGROUPING(sum) __asm__("" : "+x"(sum))
#define NO_UNROLL _Pragma("GCC unroll 1")
#else
#define FORBID_REGROUPING(sum)
#define NO_UNROLL
#endif

/* The first input rows decode a block's weights. If more rows follow, they reuse the result. */
enum { DECODE, DECODE_AND_KEEP, REUSE };

/* A decoded block holds one block of a tile as unsigned bytes, four columns to each pair of
 * registers. */
typedef struct {
    __m256i weights[TW_BLOCK / 4][2];
    __m256i codebook;
    f32x16 scales;
} decoded_block;

/* Returns four columns of eight rows as unsigned bytes. For NIBBLE, `high` picks the nibbles. */
TW_INLINE __m256i decode_weights(const int format, const uint8_t *codes, int high,
                                 __m256i codebook) {
    __m256i bytes = _mm256_loadu_si256((const __m256i *)codes);
    if (format == TW_INT8) {
        return to_unsigned(bytes);
    }
    return _mm256_shuffle_epi8(codebook, extract_nibbles(bytes, high));
}

/* Multiplies one block of `rows` input rows by one block of a tile, and adds that to `totals`. */
TW_INLINE void add_block(const int format, const int mode, const int rows, const uint8_t *packed,
                         decoded_block *decoded, const tw_input_block *inputs, f32x16 *totals) {
    const uint8_t *codes = packed + TW_SCALE_BYTES;
    __m256i sums[QUANT_ROWS][2];
    __m256i lanes[QUANT_ROWS][2];
    __m256i weights[2];
    if (mode != REUSE) {
        prefetch_ahead(packed, PREFETCH_BYTES);
    }
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        sums[r][1] = _mm256_setzero_si256();
        sums[r][0] = sums[r][1];
    }
    NO_UNROLL
    for (size_t run = 0; run < RUNS_PER_BLOCK; run++) {
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            lanes[r][1] = broadcast_word(inputs[r].lane_offsets[run]);
            lanes[r][0] = lanes[r][1];
        }
        /* A quad is four columns. An INT8 line holds one quad, and a NIBBLE line holds two. */
        TW_UNROLL
        for (int i = 0; i < RUN_COLS / 4; i++) {
            size_t quad = run * (RUN_COLS / 4) + i;
            size_t line_index = format == TW_INT8 ? quad : run * (RUN_COLS / 8) + i / 2;
            const uint8_t *line = codes + TW_LINE * line_index;
            if (mode != REUSE && (format == TW_INT8 || i % 2 == 0)) {
                prefetch_ahead(line, PREFETCH_BYTES);
            }
            TW_UNROLL
            for (int half = 0; half < 2; half++) {
                if (mode == REUSE) {
                    weights[half] = decoded->weights[quad][half];
                } else {
                    weights[half] =
                        decode_weights(format, line + 32 * half, i % 2, decoded->codebook);
                }
                if (mode == DECODE_AND_KEEP) {
                    decoded->weights[quad][half] = weights[half];
                }
            }
            TW_UNROLL
            for (int r = 0; r < rows; r++) {
                __m256i four_inputs = broadcast_word(inputs[r].values + 4 * quad);
                TW_UNROLL
                for (int half = 0; half < 2; half++) {
                    __m256i products = _mm256_maddubs_epi16(weights[half], four_inputs);
                    lanes[r][half] = _mm256_add_epi16(lanes[r][half], products);
                    FORBID_REGROUPING(lanes[r][half]);
                }
            }
        }
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            TW_UNROLL
            for (int half = 0; half < 2; half++) {
                sums[r][half] = _mm256_add_epi32(sums[r][half], widen_lanes(lanes[r][half]));
            }
        }
    }
    f32x16 weight_scales = mode == REUSE ? decoded->scales : vec_load_f16(packed);
    if (mode == DECODE_AND_KEEP) {
        decoded->scales = weight_scales;
    }
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        f32x16 dots;
        TW_UNROLL
        for (int half = 0; half < 2; half++) {
            dots.v[half] = _mm256_cvtepi32_ps(sums[r][half]);
        }
        f32x16 scales = vec_mul(weight_scales, vec_broadcast(inputs[r].scale));
        totals[r] = vec_fma(dots, scales, totals[r]);
    }
}

/* Runs a matmul task on INT8 or NIBBLE weights. Each block is decoded once for all the task's
 * rows. */
TW_INLINE void quant_matmul(const tw_matmul_task *task, const int format) {
    const tw_matrix *matrix = task->matrix;
    const int num_blocks = TW_CEIL_DIV(matrix->cols, TW_BLOCK);
    const int num_rows = task->end_row - task->first_row;
    const int end_tile = end_of_tiles(task);
    /* A task always starts at the first row of a row group. */
    const tw_input_block *task_inputs =
        (const tw_input_block *)task->inputs + (size_t)task->first_row * num_blocks;
    decoded_block decoded;
    __m128i codebook = _mm_loadu_si128((const __m128i *)matrix->codebook);
    decoded.codebook = to_unsigned(_mm256_broadcastsi128_si256(codebook));

    for (int tile = task->first_panel * TW_TILES_PER_PANEL; tile < end_tile; tile++) {
        const uint8_t *packed = matrix->data + (size_t)tile * num_blocks * tw_block_bytes(format);
        f32x16 totals[TW_MAX_TASK_ROWS];
        for (int row = 0; row < num_rows; row++) {
            totals[row] = vec_broadcast(0);
        }
        for (int block = 0; block < num_blocks; block++) {
            const tw_input_block *inputs = task_inputs + block * TW_ROW_GROUP;
            if (num_rows <= QUANT_ROWS) {
#define CALL(rows) add_block(format, DECODE, rows, packed, &decoded, inputs, totals)
                WITH_CONSTANT_ROWS(num_rows, QUANT_ROWS, CALL);
#undef CALL
            } else {
                add_block(format, DECODE_AND_KEEP, QUANT_ROWS, packed, &decoded, inputs, totals);
                for (int row = QUANT_ROWS; row < num_rows; row += QUANT_ROWS) {
                    int row_in_group = row % TW_ROW_GROUP;
                    const tw_input_block *row_inputs =
                        inputs + (size_t)(row - row_in_group) * num_blocks + row_in_group;
#define CALL(rows) add_block(format, REUSE, rows, packed, &decoded, row_inputs, totals + row)
                    WITH_CONSTANT_ROWS(TW_MIN(QUANT_ROWS, num_rows - row), QUANT_ROWS, CALL);
#undef CALL
                }
            }
            packed += tw_block_bytes(format);
        }
        for (int row = 0; row < num_rows; row++) {
            totals[row] = vec_mul(totals[row], vec_broadcast(matrix->scale));
        }
        write_outputs(task, task->first_row, num_rows, tile, 1, (const float *)totals);
    }
}

/* Computes, for each of `rows` input blocks, the dot products of `num_cols` columns of plain
 * nibbles (0 to 15) with the block's values from `first_value` on. The nibbles are so small that
 * the sums of a whole block fit 16 bits. The AFFINE matmul uses this. */
TW_INLINE void dot_nibbles(const int rows, const int num_cols, const uint8_t *codes,
                           const tw_input_block *inputs, int first_value, f32x16 *out) {
    __m256i lanes[QUANT_ROWS][2];
    __m256i weights[2];
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        lanes[r][1] = _mm256_setzero_si256();
        lanes[r][0] = lanes[r][1];
    }
    TW_UNROLL
    for (int col = 0; col < num_cols; col += 4) {
        const uint8_t *line = codes + col / 8 * TW_LINE;
        if (col % 8 == 0) {
            prefetch_ahead(line, PREFETCH_BYTES);
        }
        TW_UNROLL
        for (int half = 0; half < 2; half++) {
            __m256i bytes = _mm256_loadu_si256((const __m256i *)line + half);
            weights[half] = extract_nibbles(bytes, col % 8 != 0);
        }
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            __m256i four_inputs = broadcast_word(inputs[r].values + first_value + col);
            TW_UNROLL
            for (int half = 0; half < 2; half++) {
                __m256i products = _mm256_maddubs_epi16(weights[half], four_inputs);
                lanes[r][half] = _mm256_add_epi16(lanes[r][half], products);
                FORBID_REGROUPING(lanes[r][half]);
            }
        }
    }
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        TW_UNROLL
        for (int half = 0; half < 2; half++) {
            out[r].v[half] = _mm256_cvtepi32_ps(widen_lanes(lanes[r][half]));
        }
    }
}
