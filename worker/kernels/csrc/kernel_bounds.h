/* This bounds the outputs of a PLANES matmul from above, while reading little of the low plane.
 *
 * In one block, with h and l the weights' high and low nibbles and x the quantized inputs, the
 * exact dot product is:
 *
 *   16 * h.x - 128 * sum(x) + l.x
 *
 * By the Cauchy-Schwarz inequality, the last term is at most 7.5 * sum(x) + |l - 7.5| * |x|. The
 * matrix stores the first of those two norms. A few outliers make up much of |x|. So one line in
 * eight of the low plane is read after all, where the inputs are largest, and the inequality is
 * applied only to the other columns.
 */

enum { LINE_COLS = TW_BLOCK / TW_BLOCK_LINES };
#define READ_LINE (-1.0f) /* This takes the place of a line's energy once the line is chosen. */

/* Returns the quantized inputs of one row that a line of weights is multiplied by. */
TW_INLINE const int8_t *line_inputs(const tw_input_block *inputs, int row, int line) {
    const tw_input_block *block = &inputs[line / TW_BLOCK_LINES * TW_ROW_GROUP + row];
    return block->values + line % TW_BLOCK_LINES * LINE_COLS;
}

/* Returns the sum of the squares of a line's inputs. */
TW_INLINE int sum_of_squares(const int8_t *values) {
    int sum = 0;
    for (int i = 0; i < LINE_COLS; i++) {
        sum += values[i] * values[i];
    }
    return sum;
}

/* Chooses the lines of the low plane whose inputs are largest, over all the rows. */
TW_NOINLINE void choose_low_lines(const tw_input_block *inputs, int num_rows, int num_blocks,
                                  const tw_bound_inputs *bound_inputs) {
    const int num_lines = num_blocks * TW_BLOCK_LINES;
    float *energies = bound_inputs->line_energies;
    for (int line = 0; line < num_lines; line++) {
        energies[line] = 0;
        for (int row = 0; row < num_rows; row++) {
            float scale = inputs[line / TW_BLOCK_LINES * TW_ROW_GROUP + row].scale;
            energies[line] += scale * scale * (float)sum_of_squares(line_inputs(inputs, row, line));
        }
    }
    for (int i = 0; i < num_blocks; i++) {
        int best = 0;
        for (int line = 1; line < num_lines; line++) {
            if (energies[line] > energies[best] || energies[best] == READ_LINE) {
                best = line;
            }
        }
        bound_inputs->low_lines[i] = best;
        energies[best] = READ_LINE;
    }
}

/* Fills `bound_inputs` for up to TW_MAX_BOUND_ROWS prepared input rows. */
static void prepare_bounds(const tw_matrix *matrix, const void *inputs, int num_rows,
                           const tw_bound_inputs *bound_inputs) {
    const int num_blocks = TW_CEIL_DIV(matrix->cols, TW_BLOCK);
    /* This kernel and the exact one add up terms of at most 1,200 * |x| for each block, in at most
     * 2 * num_blocks + 8 roundings of 2^-24 each. This multiple of |x| covers both their errors. */
    const float rounding_margin = (float)(num_blocks + 4) / 2048;
    choose_low_lines(inputs, num_rows, num_blocks, bound_inputs);
    for (int block = 0; block < num_blocks; block++) {
        for (int row = 0; row < num_rows; row++) {
            float offset = 0;
            int all_squares = 0;
            int unread_squares = 0;
            for (int line = block * TW_BLOCK_LINES; line < (block + 1) * TW_BLOCK_LINES; line++) {
                const int8_t *values = line_inputs(inputs, row, line);
                const bool is_read = bound_inputs->line_energies[line] == READ_LINE;
                for (int i = 0; i < LINE_COLS; i++) {
                    offset += (is_read ? -128 : 7.5f - 128) * values[i];
                }
                all_squares += sum_of_squares(values);
                unread_squares += is_read ? 0 : sum_of_squares(values);
            }
            tw_bound_terms *terms = &bound_inputs->terms[block * TW_MAX_BOUND_ROWS + row];
            terms->offset = offset + rounding_margin * sqrtf((float)all_squares);
            terms->norm = sqrtf((float)unread_squares);
        }
    }
}

/* Adds to `dots` the products of `rows` input blocks, from `first_col` on, with up to four lines of
 * nibbles. More lines could overflow AVX2's 16-bit sums. */
TW_INLINE void add_nibble_dots(const int rows, const uint8_t *lines, const int num_lines,
                               const tw_input_block *inputs, int first_col, f32x16 *dots) {
    static const int32_t zero = 0;
    i32x16 sums[TW_MAX_BOUND_ROWS];
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        sums[r] = dot_start(&zero);
    }
    TW_UNROLL
    for (int quad = 0; quad < 2 * num_lines; quad++) {
        const i8x64 weights = weights_load_nibbles(lines + quad / 2 * TW_LINE, quad % 2);
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            sums[r] = dot_add(sums[r], weights, inputs[r].values + first_col + 4 * quad);
        }
    }
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        dots[r] = vec_add(dots[r], dot_to_float(sums[r]));
    }
}

/* Bounds the outputs of one tile for `rows` input rows. */
TW_INLINE void bound_tile(const tw_matmul_task *task, const tw_bound_inputs *bound_inputs,
                          const int rows, int tile) {
    const tw_matrix *matrix = task->matrix;
    const int num_blocks = TW_CEIL_DIV(matrix->cols, TW_BLOCK);
    const int block_bytes = tw_block_bytes(TW_PLANES);
    const size_t low_tile_bytes = tw_low_tile_bytes(matrix);
    const uint8_t *high_tile = tw_tile_data(matrix, tile);
    const uint8_t *low_tile = tw_low_tile_data(matrix, tile);
    const tw_input_block *inputs = task->inputs;
    prefetch_ahead(low_tile, low_tile_bytes);

    f32x16 totals[TW_MAX_BOUND_ROWS];
    f32x16 dots[TW_MAX_BOUND_ROWS];
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        totals[r] = vec_broadcast(0);
    }
    for (int block = 0; block < num_blocks; block++) {
        const uint8_t *packed = high_tile + block * block_bytes;
        const tw_input_block *block_inputs = inputs + block * TW_ROW_GROUP;
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            dots[r] = vec_broadcast(0);
        }
        prefetch_ahead(packed, PREFETCH_BYTES);
        TW_UNROLL
        for (int col = 0; col < TW_BLOCK; col += TW_STRIP) {
            const uint8_t *lines = packed + TW_SCALE_BYTES + col * TW_NIBBLE_COLUMN_BYTES;
            TW_UNROLL
            for (int line = 0; line < TW_STRIP / LINE_COLS; line++) {
                prefetch_ahead(lines, PREFETCH_BYTES + line * TW_LINE);
            }
            add_nibble_dots(rows, lines, TW_STRIP / LINE_COLS, block_inputs, col, dots);
        }
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            const tw_bound_terms *terms = &bound_inputs->terms[block * TW_MAX_BOUND_ROWS + r];
            f32x16 bound = vec_fma(dots[r], vec_broadcast(16), vec_broadcast(terms->offset));
            bound = vec_fma(vec_load(low_tile), vec_broadcast(terms->norm), bound);
            f32x16 scales = vec_mul(vec_load_f16(packed), vec_broadcast(block_inputs[r].scale));
            totals[r] = vec_fma(bound, scales, totals[r]);
            dots[r] = vec_broadcast(0);
        }

        /* One line of the low plane goes with each block, which spreads out their prefetches. */
        const int line = bound_inputs->low_lines[block];
        const uint8_t *low_line = low_tile + TW_LINE + line * TW_LINE;
        const uint8_t *line_scales = high_tile + line / TW_BLOCK_LINES * block_bytes;
        block_inputs = inputs + line / TW_BLOCK_LINES * TW_ROW_GROUP;
        prefetch_ahead(low_line, low_tile_bytes);
        prefetch_ahead(line_scales, tw_tile_bytes(matrix));
        add_nibble_dots(rows, low_line, 1, block_inputs, line % TW_BLOCK_LINES * LINE_COLS, dots);
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            f32x16 input_scale = vec_broadcast(block_inputs[r].scale);
            f32x16 scales = vec_mul(vec_load_f16(line_scales), input_scale);
            totals[r] = vec_fma(dots[r], scales, totals[r]);
        }
    }
    float results[TW_MAX_BOUND_ROWS * TW_TILE];
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        vec_store(results + r * TW_TILE, vec_mul(totals[r], vec_broadcast(matrix->scale)));
    }
    write_outputs(task, 0, rows, tile, 1, results);
}

/* Runs a matmul task that starts at row 0, but writes upper bounds in place of its outputs. */
static void bound_outputs(const tw_matmul_task *task, const tw_bound_inputs *bound_inputs) {
    for (int tile = task->first_tile; tile < task->end_tile; tile++) {
#define CALL(rows) bound_tile(task, bound_inputs, rows, tile)
        WITH_CONSTANT_ROWS(task->end_row, TW_MAX_BOUND_ROWS, CALL);
#undef CALL
    }
}
