/* This is the matmul for float weights. It reads a tile two columns at a time:
 *
 *   F32, F16, FP8  | w(0,k) ... w(15,k) | w(0,k+1) ... w(15,k+1) |       a column pair
 *   BF16           | w(0,k) w(0,k+1) | ... | w(15,k) w(15,k+1) |
 *
 * Each span of FP8 starts with its 16 scales, in float32.
 */

/* Copies an input row and pads it with zeros to whole blocks. Where the CPU multiplies bfloat16,
 * the inputs to such weights are rounded to it, and fill only the first half of `out`. */
TW_INLINE void prepare_float_row(const tw_matrix *matrix, const float *x, float *out) {
    const int cols = matrix->cols;
    for (int col = 0; col < TW_ROUND_UP(cols, TW_BLOCK); col += TW_LANES) {
        f32x16 values = vec_load_partial(x + TW_MIN(col, cols), cols - col);
#if defined(HAS_BF16_DOT)
        if (matrix->format == TW_BF16) {
            vec_store_bf16((uint16_t *)out + col, values);
            continue;
        }
#endif
        vec_store(out + col, values);
    }
}

/* Returns the size of one column pair of a tile. */
TW_INLINE int column_pair_bytes(const int format) {
    return format == TW_FP8 ? 2 * TW_TILE : tw_block_bytes(format) / (TW_BLOCK / 2);
}

/* Loads column 0 or 1 of a column pair, in any float format but FP8. */
TW_INLINE f32x16 load_column(const uint8_t *pair, const int format, int column) {
    if (format == TW_F32) {
        return vec_load(pair + 4 * TW_TILE * column);
    }
    if (format == TW_F16) {
        return vec_load_f16(pair + 2 * TW_TILE * column);
    }
    return column ? vec_load_bf16_odd(pair) : vec_load_bf16_even(pair);
}

/* Multiplies `rows` input rows by one panel, with as many tiles at a time as the registers hold. */
TW_INLINE void float_matmul_panel(const tw_matmul_task *task, const int format, const int rows,
                                  int first_row, int first_tile) {
    const int tiles = VECTORS_PER_ROW(rows);
    const int pair_bytes = column_pair_bytes(format);
    const size_t cols = TW_ROUND_UP(task->matrix->cols, TW_BLOCK);
    const size_t tile_bytes = tw_tile_bytes(task->matrix);
    const float *x = (const float *)task->inputs + first_row * cols;

    for (int tile = first_tile; tile < first_tile + TW_TILES_PER_PANEL; tile += tiles) {
        const uint8_t *pair = task->matrix->data + tile * tile_bytes;
        f32x16 sums[MAX_ROWS][MAX_VECTORS];
        f32x16 weights[MAX_VECTORS];
        f32x16 scales[MAX_VECTORS] = {0};
        size_t span_end = 0;
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            TW_UNROLL
            for (int t = 0; t < tiles; t++) {
                sums[r][t] = vec_broadcast(0);
            }
        }
        for (size_t col = 0; col < cols; col += 2) {
            if (format == TW_FP8 && col == span_end) {
                TW_UNROLL
                for (int t = 0; t < tiles; t++) {
                    scales[t] =
                        vec_mul(vec_load(pair + t * tile_bytes), vec_broadcast(TW_E4M3_FACTOR));
                }
                pair += TW_TILE * sizeof(float);
                span_end += task->matrix->span;
            }
            /* The tiles that come next are prefetched in order of address, not side by side. */
            TW_UNROLL
            for (int offset = 0; offset < tiles * pair_bytes; offset += TW_LINE) {
                const uint8_t *next_tiles = task->matrix->data + (tile + tiles) * tile_bytes;
                prefetch_ahead(next_tiles, col / 2 * tiles * pair_bytes + offset);
            }
#if defined(HAS_BF16_DOT)
            if (format == TW_BF16) {
                TW_UNROLL
                for (int t = 0; t < tiles; t++) {
                    weights[t] = vec_load(pair + t * tile_bytes);
                }
                TW_UNROLL
                for (int r = 0; r < rows; r++) {
                    const uint16_t *input_pair = (const uint16_t *)(x + r * cols) + col;
                    TW_UNROLL
                    for (int t = 0; t < tiles; t++) {
                        sums[r][t] = vec_dot_bf16(sums[r][t], weights[t], input_pair);
                    }
                }
                pair += pair_bytes;
                continue;
            }
#endif
            TW_UNROLL
            for (int column = 0; column < 2; column++) {
                TW_UNROLL
                for (int t = 0; t < tiles; t++) {
                    const uint8_t *own_pair = pair + t * tile_bytes;
                    if (format == TW_FP8) {
                        weights[t] = vec_mul(vec_load_e4m3(own_pair + TW_TILE * column), scales[t]);
                    } else {
                        weights[t] = load_column(own_pair, format, column);
                    }
                }
                TW_UNROLL
                for (int r = 0; r < rows; r++) {
                    TW_UNROLL
                    for (int t = 0; t < tiles; t++) {
                        f32x16 input = vec_broadcast(x[r * cols + col + column]);
                        sums[r][t] = vec_fma(weights[t], input, sums[r][t]);
                    }
                }
            }
            pair += pair_bytes;
        }
        float results[MAX_ROWS * TW_PANEL];
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            TW_UNROLL
            for (int t = 0; t < tiles; t++) {
                vec_store(results + (r * tiles + t) * TW_TILE, sums[r][t]);
            }
        }
        write_outputs(task, first_row, rows, tile, tiles, results);
    }
}

/* Runs a matmul task on F32, F16, BF16 or FP8 weights. */
TW_INLINE void float_matmul(const tw_matmul_task *task, const int format) {
    for (int tile = task->first_tile; tile < task->end_tile; tile += TW_TILES_PER_PANEL) {
        for (int row = task->first_row; row < task->end_row; row += FLOAT_ROWS) {
#define CALL(rows) float_matmul_panel(task, format, rows, row, tile)
            WITH_CONSTANT_ROWS(TW_MIN(FLOAT_ROWS, task->end_row - row), FLOAT_ROWS, CALL);
#undef CALL
        }
    }
}
