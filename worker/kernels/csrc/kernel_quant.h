/* This is the matmul for INT8, PLANES and NIBBLE weights, on CPUs whose dot product of bytes sums
 * into 32 bits. The inputs are quantized to int8 too, with one scale for each block. One block of a
 * tile is:
 *
 *   INT8      | 16 float16 scales | columns 0..3 | columns 4..7 | ...      16 lines
 *   NIBBLE    | 16 float16 scales | columns 0..7 | columns 8..15 | ...      8 lines
 *
 * A line gives four bytes to each of the tile's rows. In a NIBBLE line, the low nibbles are the
 * first four columns, and the high nibbles the last four.
 */

#define MAX_CODEBOOK_VALUE 127

enum { VECTORS_PER_BLOCK = TW_BLOCK / TW_LANES };

/* Returns the start of a dot product with these inputs, for weights that carry an offset. The
 * inputs are whole numbers. */
TW_INLINE int32_t dot_correction(f32x16 inputs, const int weight_offset) {
    return -weight_offset * (int32_t)vec_reduce_sum(inputs);
}

/* Quantizes up to one block of inputs to int8, in the same way for every format. */
TW_INLINE void quantize_input_block(const int format, const float *x, int count,
                                    tw_input_block *block) {
    (void)format;
    f32x16 values[VECTORS_PER_BLOCK];
    f32x16 largest = vec_broadcast(1e-30f); /* A block of zeros must not divide by zero. */
    f32x16 sum = vec_broadcast(0);
    TW_UNROLL
    for (int v = 0; v < VECTORS_PER_BLOCK; v++) {
        values[v] = vec_load_partial(x + TW_MIN(TW_LANES * v, count), count - TW_LANES * v);
        largest = vec_max(largest, vec_abs(values[v]));
    }
    float range = vec_reduce_max(largest);
    TW_UNROLL
    for (int v = 0; v < VECTORS_PER_BLOCK; v++) {
        values[v] = vec_round(vec_mul(values[v], vec_broadcast(127 / range)));
        vec_store_i8(block->values + TW_LANES * v, values[v]);
        sum = vec_add(sum, values[v]);
    }
    /* An input that is not finite must spoil the result, and not vanish into an integer. */
    float total = vec_reduce_sum(sum);
    block->scale = isnan(total) ? total : range / 127;
    block->correction = isnan(total) ? 0 : dot_correction(sum, INT8_WEIGHT_OFFSET);
}

/* Multiplies `rows` input rows by one tile. Within a block, the sums are exact integers. */
TW_INLINE void quant_matmul_tile(const tw_matmul_task *task, const int format, const int rows,
                                 int first_row, int tile) {
    const tw_matrix *matrix = task->matrix;
    const int num_blocks = TW_CEIL_DIV(matrix->cols, TW_BLOCK);
    const int block_bytes = tw_block_bytes(format);
    const int column_bytes = format == TW_INT8 ? TW_INT8_COLUMN_BYTES : TW_NIBBLE_COLUMN_BYTES;
    const uint8_t *packed = matrix->data + (size_t)tile * num_blocks * block_bytes;
    const uint8_t *low_line = NULL;
    if (format == TW_PLANES) {
        low_line = tw_low_tile_data(matrix, tile) + TW_LINE;
    }
    const tw_input_block *inputs = task->inputs;
    inputs += first_input_block(first_row, num_blocks);
    codebook_table codebook = codebook_load(matrix->codebook);

    f32x16 totals[MAX_ROWS];
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        totals[r] = vec_broadcast(0);
    }
    for (int block = 0; block < num_blocks; block++) {
        const uint8_t *codes = packed + TW_SCALE_BYTES;
        i32x16 sums[MAX_ROWS];
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            sums[r] = dot_start(&inputs[r].correction);
        }
        prefetch_ahead(packed, PREFETCH_BYTES);
        for (int col = 0; col < TW_BLOCK; col += 8) {
            const uint8_t *line = codes + col * column_bytes;
            TW_UNROLL
            for (int half = 0; half < 2; half++) {
                if (format == TW_INT8 || half == 0) {
                    prefetch_ahead(line + TW_LINE * half, PREFETCH_BYTES);
                }
                i8x64 weights;
                if (format == TW_INT8) {
                    weights = weights_load(line + TW_LINE * half);
                } else if (format == TW_PLANES) {
                    weights = weights_load_planes(line, low_line, half);
                } else {
                    weights = codebook_look_up(codebook, weights_load_nibbles(line, half));
                }
                TW_UNROLL
                for (int r = 0; r < rows; r++) {
                    sums[r] = dot_add(sums[r], weights, inputs[r].values + col + 4 * half);
                }
            }
            if (format == TW_PLANES) {
                prefetch_ahead(low_line, PREFETCH_BYTES);
                low_line += TW_LINE;
            }
        }
        f32x16 weight_scales = vec_load_f16(packed);
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            f32x16 scales = vec_mul(weight_scales, vec_broadcast(inputs[r].scale));
            totals[r] = vec_fma(dot_to_float(sums[r]), scales, totals[r]);
        }
        packed += block_bytes;
        inputs += TW_ROW_GROUP;
    }
    float results[MAX_ROWS * TW_TILE];
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        vec_store(results + r * TW_TILE, vec_mul(totals[r], vec_broadcast(matrix->scale)));
    }
    write_outputs(task, first_row, rows, tile, 1, results);
}

/* Runs a matmul task on INT8, PLANES or NIBBLE weights. */
TW_INLINE void quant_matmul(const tw_matmul_task *task, const int format) {
    for (int tile = task->first_tile; tile < task->end_tile; tile++) {
        for (int row = task->first_row; row < task->end_row; row += QUANT_ROWS) {
#define CALL(rows) quant_matmul_tile(task, format, rows, row, tile)
            WITH_CONSTANT_ROWS(TW_MIN(QUANT_ROWS, task->end_row - row), QUANT_ROWS, CALL);
#undef CALL
        }
    }
}
