/* These are a LoRA adapter's two low-rank matmuls, in floats. Its matrices are stored tile after
 * tile, as the column pairs that kernel_float.h shows, with no padding to blocks or panels:
 *
 *   | tile 0: columns 0, 1 | columns 2, 3 | ... | tile 1: columns 0, 1 | ...
 */

/* Adds x[rows][cols] @ weights.T to out[rows][outputs], for a constant format and number of
 * rows. */
TW_INLINE void low_rank_matmul_rows(const uint8_t *weights, const int format, int outputs, int cols,
                                    const float *x, size_t x_stride, const int rows, float *out,
                                    size_t out_stride) {
    const int pair_bytes = column_pair_bytes(format);
    const uint8_t *pair = weights;
    for (int first_output = 0; first_output < outputs; first_output += TW_TILE) {
        const int remaining = outputs - first_output;
        f32x16 sums[TW_MAX_LORA_ROWS];
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            sums[r] = vec_load_partial(out + r * out_stride + first_output, remaining);
        }
        for (int col = 0; col < cols; col += 2) {
            TW_UNROLL
            for (int offset = 0; offset < pair_bytes; offset += TW_LINE) {
                prefetch_ahead(pair + offset, PREFETCH_BYTES);
            }
            f32x16 even_weights = load_column(pair, format, 0);
            f32x16 odd_weights = load_column(pair, format, 1);
            /* A column past the end has zero weights, so any input will do for it. */
            int odd_col = TW_MIN(col + 1, cols - 1);
            TW_UNROLL
            for (int r = 0; r < rows; r++) {
                f32x16 pair_sum = vec_mul(even_weights, vec_broadcast(x[r * x_stride + col]));
                pair_sum = vec_fma(odd_weights, vec_broadcast(x[r * x_stride + odd_col]), pair_sum);
                sums[r] = vec_add(sums[r], pair_sum);
            }
            pair += pair_bytes;
        }
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            vec_store_partial(out + r * out_stride + first_output, sums[r], remaining);
        }
    }
}

/* Adds x[num_rows][cols] @ weights.T to out[num_rows][outputs]. */
TW_NOINLINE void low_rank_matmul(const uint8_t *weights, int format, int outputs, int cols,
                                 const float *x, size_t x_stride, int num_rows, float *out,
                                 size_t out_stride) {
#define CALL(rows)                                                                                \
    if (format == TW_F32) {                                                                       \
        low_rank_matmul_rows(weights, TW_F32, outputs, cols, x, x_stride, rows, out, out_stride); \
    } else {                                                                                      \
        low_rank_matmul_rows(weights, TW_F16, outputs, cols, x, x_stride, rows, out, out_stride); \
    }
    WITH_CONSTANT_ROWS(num_rows, TW_MAX_LORA_ROWS, CALL);
#undef CALL
}

/* Adds x @ a.T @ b.T to `out`, for at most TW_MAX_LORA_ROWS rows. `matrix` gives only the sizes. */
static void add_lora(const tw_matrix *matrix, const tw_lora *lora, const float *x, size_t x_stride,
                     int num_rows, float *out, size_t out_stride) {
    float shrunk[TW_MAX_LORA_ROWS * TW_MAX_LORA_RANK];
    int padded_rank = TW_ROUND_UP(lora->rank, TW_TILE);
    memset(shrunk, 0, num_rows * padded_rank * sizeof *shrunk);
    low_rank_matmul(lora->a, lora->format, padded_rank, matrix->cols, x, x_stride, num_rows, shrunk,
                    padded_rank);
    low_rank_matmul(lora->b, lora->format, matrix->rows, lora->rank, shrunk, padded_rank, num_rows,
                    out, out_stride);
}
