/* This bounds the outputs of a PLANES matmul from above, while reading little of the low plane.
 *
 * In one block, with h and l the weights' high and low nibbles and x the quantized inputs, the
 * exact dot product is:
 *
 *   16 * h.x - 128 * sum(x) + l.x
 *
 * By the Cauchy-Schwarz inequality, the last term is at most 7.5 * sum(x) + |l - 7.5| * |x|. The
 * matrix stores the first of those two norms. A few outliers make up much of |x|. So up to one line
 * in eight of the low plane is read after all, where the inputs are largest, and the inequality is
 * applied only to the other columns.
 */

enum { LINE_COLS = TW_BLOCK / TW_BLOCK_LINES, STRIPS_PER_BLOCK = TW_BLOCK / TW_STRIP };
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

/* Chooses the lines of the low plane whose inputs are largest, over all the rows. Each must have at
 * least `outlier_ratio` times the mean energy of the lines that are left. */
TW_NOINLINE void choose_low_lines(const tw_input_block *inputs, int num_rows, int num_blocks,
                                  float outlier_ratio, tw_bound_inputs *bound_inputs) {
    const int num_lines = num_blocks * TW_BLOCK_LINES;
    float *energies = bound_inputs->line_energies;
    float unread_energy = 0;
    for (int line = 0; line < num_lines; line++) {
        energies[line] = 0;
        for (int row = 0; row < num_rows; row++) {
            float scale = inputs[line / TW_BLOCK_LINES * TW_ROW_GROUP + row].scale;
            energies[line] += scale * scale * (float)sum_of_squares(line_inputs(inputs, row, line));
        }
        unread_energy += energies[line];
    }
    bound_inputs->num_low_lines = 0;
    for (int i = 0; i < num_blocks; i++) {
        int best = 0;
        for (int line = 1; line < num_lines; line++) {
            if (energies[line] > energies[best] || energies[best] == READ_LINE) {
                best = line;
            }
        }
        if (energies[best] < outlier_ratio * unread_energy / (float)(num_lines - i)) {
            return;
        }
        bound_inputs->low_lines[i] = best;
        bound_inputs->num_low_lines++;
        unread_energy -= energies[best];
        energies[best] = READ_LINE;
    }
}

/* Fills `bound_inputs` for up to TW_MAX_BOUND_ROWS prepared input rows. */
static void prepare_bounds(const tw_matrix *matrix, const void *inputs, int num_rows,
                           float outlier_ratio, tw_bound_inputs *bound_inputs) {
    const int num_blocks = TW_CEIL_DIV(matrix->cols, TW_BLOCK);
    /* This kernel and the exact one add up terms of at most 1,200 * |x| for each block, in at most
     * 2 * num_blocks + 8 roundings of 2^-24 each. This multiple of |x| covers both their errors. */
    const float rounding_margin = (float)(num_blocks + 4) / 2048;
    choose_low_lines(inputs, num_rows, num_blocks, outlier_ratio, bound_inputs);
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

/* Adds the bound of one block of the high plane to the totals of `rows` input rows. */
TW_INLINE void add_high_block(const int rows, const uint8_t *packed, const uint8_t *low_norms,
                              const tw_input_block *inputs, const tw_bound_terms *terms,
                              const size_t *distances, f32x16 *totals) {
    f32x16 dots[TW_MAX_BOUND_ROWS];
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        dots[r] = vec_broadcast(0);
    }
    TW_UNROLL
    for (int strip = 0; strip < STRIPS_PER_BLOCK; strip++) {
        const int col = strip * TW_STRIP;
        const uint8_t *lines = packed + TW_SCALE_BYTES + col * TW_NIBBLE_COLUMN_BYTES;
        prefetch_for_turn(distances, packed, tw_block_bytes(TW_PLANES), strip, STRIPS_PER_BLOCK);
        add_nibble_dots(rows, lines, TW_STRIP / LINE_COLS, inputs, col, dots);
    }
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        f32x16 bound = vec_fma(dots[r], vec_broadcast(16), vec_broadcast(terms[r].offset));
        bound = vec_fma(vec_load(low_norms), vec_broadcast(terms[r].norm), bound);
        f32x16 scales = vec_mul(vec_load_f16(packed), vec_broadcast(inputs[r].scale));
        totals[r] = vec_fma(bound, scales, totals[r]);
    }
}

/* Adds the exact products with one line of the low plane. `inputs` and `scales` are its block's. */
TW_INLINE void add_low_line(const int rows, const uint8_t *low_line, const uint8_t *scales,
                            const tw_input_block *inputs, int first_col, f32x16 *totals) {
    f32x16 dots[TW_MAX_BOUND_ROWS];
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        dots[r] = vec_broadcast(0);
    }
    add_nibble_dots(rows, low_line, 1, inputs, first_col, dots);
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        f32x16 both_scales = vec_mul(vec_load_f16(scales), vec_broadcast(inputs[r].scale));
        totals[r] = vec_fma(dots[r], both_scales, totals[r]);
    }
}

/* Bounds the outputs of one tile of each stream, for `rows` input rows. */
TW_INLINE void bound_tiles(const tw_matmul_task *task, const tw_bound_inputs *bound_inputs,
                           const stream_plan *streams, const int rows, int tile) {
    const tw_matrix *matrix = task->matrix;
    const int num_blocks = TW_CEIL_DIV(matrix->cols, TW_BLOCK);
    const int block_bytes = tw_block_bytes(TW_PLANES);
    const size_t low_tile_bytes = tw_low_tile_bytes(matrix);
    const size_t low_bytes_apart = streams->tiles_apart * low_tile_bytes;
    const uint8_t *high_tile = tw_tile_data(matrix, tile);
    const uint8_t *low_tile = tw_low_tile_data(matrix, tile);
    const tw_input_block *inputs = task->inputs;
    stream_totals totals;
    clear_stream_totals(rows, totals);
    prefetch_outputs(task, streams, rows, tile);

    for (int block = 0; block < num_blocks; block++) {
        const tw_bound_terms *terms = &bound_inputs->terms[block * TW_MAX_BOUND_ROWS];
        /* With each block goes the prefetch of one line of the next low tile, or of its norms. */
        const int line = block < bound_inputs->num_low_lines ? bound_inputs->low_lines[block] : -1;
        NO_UNROLL
        for (int stream = 0; stream < streams->count; stream++) {
            FORBID_HOISTING(inputs);
            const uint8_t *packed = high_tile + stream * streams->bytes_apart + block * block_bytes;
            const uint8_t *low = low_tile + stream * low_bytes_apart;
            prefetch_ahead(low, low_tile_bytes + (1 + line) * TW_LINE);
            add_high_block(rows, packed, low, inputs + block * TW_ROW_GROUP, terms,
                           streams->distances[stream], totals[stream]);
        }
    }
    for (int stream = 0; stream < streams->count; stream++) {
        const uint8_t *high = high_tile + stream * streams->bytes_apart;
        const uint8_t *low = low_tile + stream * low_bytes_apart;
        prefetch_ahead(low, low_tile_bytes);
        for (int i = 0; i < bound_inputs->num_low_lines; i++) {
            const unsigned line = bound_inputs->low_lines[i];
            const unsigned block = line / TW_BLOCK_LINES;
            add_low_line(rows, low + (1 + line) * TW_LINE, high + block * block_bytes,
                         inputs + block * TW_ROW_GROUP, line % TW_BLOCK_LINES * LINE_COLS,
                         totals[stream]);
        }
        write_tile(task, tile + stream * streams->tiles_apart, totals[stream]);
    }
}

/* Runs a matmul task that starts at row 0, but writes upper bounds in place of its outputs. */
static void bound_outputs(const tw_matmul_task *task, const tw_bound_inputs *bound_inputs) {
    const stream_plan streams = start_streams(task, tw_block_bytes(TW_PLANES));
    for (int tile = task->first_tile; tile < task->end_tile; tile++) {
#define CALL(rows) bound_tiles(task, bound_inputs, &streams, rows, tile)
        WITH_CONSTANT_ROWS(task->end_row, TW_MAX_BOUND_ROWS, CALL);
#undef CALL
    }
}
