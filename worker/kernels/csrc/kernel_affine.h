/* This is the matmul for AFFINE weights: 4 bits with zero points, as GPTQ and AWQ save them. One
 * span of a tile is:
 *
 *   | 16 float16 scales | 16 uint8 zero points | nibbles of columns 0..7 | of columns 8..15 | ...
 *
 * It uses sum((q - zero) * x) = sum(q * x) - zero * sum(x), in which every term is an exact
 * integer.
 */

/* This many inputs are permuted at once, which avoids store-forwarding stalls. */
enum { GATHER_COLS = 8 * TW_BLOCK };

/* Permutes and quantizes one input row, and records the sums that the zero points need. */
TW_NOINLINE void prepare_affine_row(const tw_matrix *matrix, const float *x,
                                    tw_input_block *block) {
    const int32_t *order = matrix->order;
    float gathered[GATHER_COLS];
    if (order) {
        /* The permutation is cold: it was last read a whole forward pass ago. */
        for (int col = 0; col < matrix->cols; col += TW_LINE / (int)sizeof *order) {
            prefetch(order + col);
        }
    }
    for (int first_col = 0; first_col < matrix->cols; first_col += TW_BLOCK) {
        int remaining = matrix->cols - first_col;
        if (order && first_col % GATHER_COLS == 0) {
            int num_gathered = TW_MIN(GATHER_COLS, remaining);
            for (int i = 0; i < num_gathered; i++) {
                gathered[i] = x[order[first_col + i]];
            }
        }
        const float *values = order ? gathered + first_col % GATHER_COLS : x + first_col;
        float sum;
        /* Passing a constant size lets the compiler specialize the call for whole blocks. */
        if (remaining < TW_BLOCK) {
            sum = quantize_input_block(values, remaining, block);
        } else {
            sum = quantize_input_block(values, TW_BLOCK, block);
        }
        int first_half_sum = 0;
        if (matrix->span < TW_BLOCK) {
            for (int i = 0; i < TW_BLOCK / 2; i++) {
                first_half_sum += block->values[i];
            }
        }
        /* For spans of 32, sums[0] covers the second half. Otherwise it is the whole block's. */
        block->sums[0] = sum - (float)first_half_sum;
        block->sums[1] = (float)first_half_sum;
        block += TW_ROW_GROUP;
    }
}

/* Multiplies `rows` input rows by one tile, `step` columns at a time: a block, or half of one. */
TW_INLINE void affine_matmul_tile(const tw_matmul_task *task, const int step, const int rows,
                                  int first_row, int tile) {
    const tw_matrix *matrix = task->matrix;
    const int num_blocks = TW_CEIL_DIV(matrix->cols, TW_BLOCK);
    const uint8_t *packed = tw_tile_data(matrix, tile);
    const tw_input_block *first_inputs = task->inputs;
    first_inputs += first_input_block(first_row, num_blocks);

    f32x16 totals[MAX_ROWS];
    f32x16 dots[MAX_ROWS];
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        totals[r] = vec_broadcast(0);
    }
    int col = 0;
    while (col < num_blocks * TW_BLOCK) {
        prefetch_ahead(packed, PREFETCH_BYTES);
        f32x16 weight_scales = vec_load_f16(packed);
        f32x16 minus_zero_points = vec_negate(vec_load_u8(packed + TW_SCALE_BYTES));
        packed += TW_SCALE_BYTES + TW_TILE;
        int span_end = TW_MIN(col + matrix->span, num_blocks * TW_BLOCK);
        while (col < span_end) {
            const tw_input_block *inputs = first_inputs + col / TW_BLOCK * TW_ROW_GROUP;
            int first_value = step == TW_BLOCK ? 0 : col % TW_BLOCK;
            int sum_index = first_value + step < TW_BLOCK ? 1 : 0;
            dot_nibbles(rows, step, packed, inputs, first_value, dots);
            TW_UNROLL
            for (int r = 0; r < rows; r++) {
                f32x16 input_sum = vec_broadcast(inputs[r].sums[sum_index]);
                f32x16 centered = vec_fma(minus_zero_points, input_sum, dots[r]);
                f32x16 scales = vec_mul(weight_scales, vec_broadcast(inputs[r].scale));
                totals[r] = vec_fma(centered, scales, totals[r]);
            }
            col += step;
            packed += TW_NIBBLE_COLUMN_BYTES * step;
        }
    }
    float results[MAX_ROWS * TW_TILE];
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        vec_store(results + r * TW_TILE, vec_mul(totals[r], vec_broadcast(matrix->scale)));
    }
    write_outputs(task, first_row, rows, tile, 1, results);
}

/* Runs a matmul task on AFFINE weights. */
TW_NOINLINE void affine_matmul(const tw_matmul_task *task) {
    int end_tile = end_of_tiles(task);
    for (int tile = task->first_panel * TW_TILES_PER_PANEL; tile < end_tile; tile++) {
        for (int row = task->first_row; row < task->end_row; row += QUANT_ROWS) {
#define CALL(rows)                                               \
    if (task->matrix->span < TW_BLOCK) {                         \
        affine_matmul_tile(task, TW_BLOCK / 2, rows, row, tile); \
    } else {                                                     \
        affine_matmul_tile(task, TW_BLOCK, rows, row, tile);     \
    }
            WITH_CONSTANT_ROWS(TW_MIN(QUANT_ROWS, task->end_row - row), QUANT_ROWS, CALL);
#undef CALL
        }
    }
}
