/* This replaces kernel_quant.h on AVX2, where a run of 16 inputs is added up in 16 bits first.
 * avx2_dot.h says why.
 *
 * A vector is two registers here. In the loops, `half` picks one: the tile's first or last 8 rows.
 */

enum { RUN_COLS = 16, RUNS_PER_BLOCK = TW_BLOCK / RUN_COLS };

/* Quantizes up to one block of inputs to int8. */
TW_INLINE void quantize_input_block(const float *x, int count, tw_input_block *block) {
    f32x16 values[RUNS_PER_BLOCK];
    f32x16 largest = vec_broadcast(1e-30f); /* A block of zeros must not divide by zero. */
    TW_UNROLL
    for (int run = 0; run < RUNS_PER_BLOCK; run++) {
        values[run] = vec_load_partial(x + TW_MIN(RUN_COLS * run, count), count - RUN_COLS * run);
        largest = vec_max(largest, range_for_16_bit_sums(values[run], 127));
    }
    float range = vec_reduce_max(largest);

    f32x16 sum = vec_broadcast(0);
    TW_UNROLL
    for (int run = 0; run < RUNS_PER_BLOCK; run++) {
        f32x16 rounded = vec_round(vec_mul(values[run], vec_broadcast(127 / range)));
        vec_store_i8(block->values + RUN_COLS * run, rounded);
        block->corrections[run] = dot_correction(rounded, INT8_WEIGHT_OFFSET);
        sum = vec_add(sum, rounded);
    }
    /* An input that is not finite must spoil the result, and not vanish into an integer. */
    float total = vec_reduce_sum(sum);
    block->scale = isnan(total) ? total : range / 127;
}

/* Left to itself, GCC unrolls the runs until their sums no longer fit the registers. */
#if defined(__GNUC__)
#define NO_UNROLL _Pragma("GCC unroll 1")
#else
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
            lanes[r][1] = broadcast_word(&inputs[r].corrections[run]);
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
    decoded.codebook = codebook_load(matrix->codebook);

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
