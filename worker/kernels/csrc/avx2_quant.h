/* This replaces kernel_quant.h on AVX2, where a run of inputs is added up in 16 bits first.
 * avx2_dot.h says why. For int8 weights, a run is 16 inputs. NIBBLE's levels are small enough for
 * a run to be a whole block, which saves a seventh of the arithmetic.
 *
 * With a few input rows, their sums stay in registers while the weights go past. With more, a
 * few rows leave a block of NIBBLE weights decoded in a buffer for the others, and a run of int8
 * weights stays in registers while the rows go past. All these ways do the same arithmetic, so they
 * give the same bits.
 */

#include "avx2_quant_inputs.h"

enum {
    QUADS_PER_BLOCK = TW_BLOCK / 4, /* A quad is four columns, which one dot_add takes. */
    INT8_RUN_COLS = 16,
    INT8_RUN_QUADS = INT8_RUN_COLS / 4,
    INT8_RUNS_PER_BLOCK = TW_BLOCK / INT8_RUN_COLS
};

/* A block reader goes through the blocks of one tile in order. */
typedef struct {
    codebook_table codebook;
    const uint8_t *block;
    const uint8_t *low_lines; /* For PLANES, these are the block's lines in the low plane. */
} block_reader;

/* Moves a reader on to the next block. */
TW_INLINE void next_block(const int format, block_reader *reader) {
    reader->block += tw_block_bytes(format);
    if (format == TW_PLANES) {
        reader->low_lines += TW_BLOCK_LINES * TW_LINE;
    }
}

/* Returns a reader that is at the first block of a tile. */
TW_INLINE block_reader start_block_reader(const int format, const tw_matrix *matrix, int tile) {
    const __m256i excess_offset = _mm256_set1_epi8(INT8_WEIGHT_OFFSET - NIBBLE_WEIGHT_OFFSET);
    const block_reader reader = {
        .codebook = _mm256_sub_epi8(codebook_load(matrix->codebook), excess_offset),
        .block = tw_tile_data(matrix, tile),
        .low_lines = format == TW_PLANES ? tw_low_tile_data(matrix, tile) + TW_LINE : NULL,
    };
    return reader;
}

/* Returns one quad of the reader's block, and issues that quad's share of a turn's prefetches. */
TW_INLINE i8x64 read_quad(const int format, const block_reader *reader, const int quad,
                          const size_t *distances) {
    const int offset = (format == TW_INT8 ? quad : quad / 2) * TW_LINE;
    const uint8_t *line = reader->block + TW_SCALE_BYTES + offset;
    prefetch_for_turn(distances, reader->block, tw_block_bytes(format), quad, QUADS_PER_BLOCK);
    if (format == TW_INT8) {
        return weights_load(line);
    }
    if (format == TW_PLANES) {
        if (quad % 2 == 1) {
            prefetch_ahead(reader->low_lines + offset, PREFETCH_BYTES);
        }
        return weights_load_planes(line, reader->low_lines + offset, quad % 2);
    }
    return codebook_look_up(reader->codebook, weights_load_nibbles(line, quad % 2));
}

/* A wide sum holds a 32-bit integer for each of a tile's rows. */
typedef i8x64 wide_sum;

/* Adds each output's two 16-bit lanes into one of 32 bits. */
TW_INLINE wide_sum widen_sums(i32x16 lanes) {
    RETURN_HALVES(wide_sum, widen_lanes(lanes.v[i]));
}

/* Returns a + b. */
TW_INLINE wide_sum add_sums(wide_sum a, wide_sum b) {
    RETURN_HALVES(wide_sum, _mm256_add_epi32(a.v[i], b.v[i]));
}

/* Returns `total` plus a block's scaled sums. */
TW_INLINE f32x16 add_block_sums(f32x16 total, wide_sum sums, f32x16 weight_scales,
                                const tw_input_block *inputs) {
    const f32x16 dots = {{_mm256_cvtepi32_ps(sums.v[0]), _mm256_cvtepi32_ps(sums.v[1])}};
    return vec_fma(dots, vec_mul(weight_scales, vec_broadcast(inputs->scale)), total);
}

/* Adds the products of `rows` input blocks with one block of int8 weights to their totals. */
TW_INLINE void multiply_int8_rows(const int format, const int rows, const block_reader *reader,
                                  const size_t *distances, const tw_input_block *inputs,
                                  f32x16 *totals) {
    wide_sum sums[QUANT_ROWS];
    TW_UNROLL
    for (int run = 0; run < INT8_RUNS_PER_BLOCK; run++) {
        i32x16 lanes[QUANT_ROWS];
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            lanes[r] = dot_start(&inputs[r].corrections[run]);
        }
        TW_UNROLL
        for (int quad = run * INT8_RUN_QUADS; quad < (run + 1) * INT8_RUN_QUADS; quad++) {
            const i8x64 weights = read_quad(format, reader, quad, distances);
            TW_UNROLL
            for (int r = 0; r < rows; r++) {
                lanes[r] = dot_add(lanes[r], weights, inputs[r].values + 4 * quad);
            }
        }
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            sums[r] = run == 0 ? widen_sums(lanes[r]) : add_sums(sums[r], widen_sums(lanes[r]));
        }
    }
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        totals[r] = add_block_sums(totals[r], sums[r], vec_load_f16(reader->block), inputs + r);
    }
}

/* Adds one input row's dot products with a run of weights to its sum. After the block's last run,
 * that sum is scaled and added to the row's total. */
TW_INLINE void multiply_run(const int run, const i8x64 *weights, f32x16 scales,
                            const tw_input_block *inputs, wide_sum *sum, f32x16 *total) {
    i32x16 lanes = dot_start(&inputs->corrections[run]);
    TW_UNROLL
    for (int quad = 0; quad < INT8_RUN_QUADS; quad++) {
        lanes = dot_add(lanes, weights[quad], inputs->values + run * INT8_RUN_COLS + 4 * quad);
    }
    const wide_sum new_sum = run == 0 ? widen_sums(lanes) : add_sums(*sum, widen_sums(lanes));
    if (run < INT8_RUNS_PER_BLOCK - 1) {
        *sum = new_sum;
    } else {
        *total = add_block_sums(*total, new_sum, scales, inputs);
    }
}

/* Adds the products of many input rows with one block of int8 weights to their totals. The inputs
 * of one row group lie `group_stride` blocks before those of the next. */
TW_INLINE void multiply_int8_block(const int format, const block_reader *reader,
                                   const size_t *distances, const tw_input_block *inputs,
                                   int num_rows, int group_stride, f32x16 *totals) {
    const f32x16 scales = vec_load_f16(reader->block);
    wide_sum sums[MAX_TASK_ROWS];
    TW_UNROLL
    for (int run = 0; run < INT8_RUNS_PER_BLOCK; run++) {
        i8x64 weights[INT8_RUN_QUADS];
        TW_UNROLL
        for (int quad = 0; quad < INT8_RUN_QUADS; quad++) {
            weights[quad] = read_quad(format, reader, run * INT8_RUN_QUADS + quad, distances);
        }
        const tw_input_block *group = inputs;
        int row = 0;
        NO_UNROLL
        for (; row + TW_ROW_GROUP <= num_rows; row += TW_ROW_GROUP) {
            TW_UNROLL
            for (int r = 0; r < TW_ROW_GROUP; r++) {
                multiply_run(run, weights, scales, group + r, sums + row + r, totals + row + r);
            }
            group += group_stride;
        }
        NO_UNROLL
        for (int r = 0; row + r < num_rows; r++) {
            multiply_run(run, weights, scales, group + r, sums + row + r, totals + row + r);
        }
    }
}

/* Adds the products of `rows` input blocks with one block of NIBBLE weights to their totals. If
 * `decodes` is set, it fills `weights` on the way. Otherwise an earlier call has filled them. */
TW_INLINE void multiply_nibble_rows(const int rows, const bool decodes, const block_reader *reader,
                                    const size_t *distances, i8x64 *weights,
                                    const tw_input_block *inputs, f32x16 *totals) {
    i32x16 lanes[QUANT_ROWS];
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        lanes[r] = dot_start(&inputs[r].corrections[0]);
    }
    /* The loop is software-pipelined, so that no instruction closely follows one that it needs. A
     * row's products are added one row late. If registers are left, a quad is decoded one early. */
    const int quads_ahead = rows < QUANT_ROWS ? 1 : 0;
    if (decodes && quads_ahead > 0) {
        weights[0] = read_quad(TW_NIBBLE, reader, 0, distances);
    }
    i32x16 pending;
    TW_UNROLL
    for (int quad = 0; quad < QUADS_PER_BLOCK; quad++) {
        if (decodes && quad + quads_ahead < QUADS_PER_BLOCK) {
            i8x64 decoded = read_quad(TW_NIBBLE, reader, quad + quads_ahead, distances);
            KEEP_IN_ORDER(decoded);
            weights[quad + quads_ahead] = decoded;
        }
        const i8x64 quad_weights = weights[quad];
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            const i32x16 products = dot_products(quad_weights, inputs[r].values + 4 * quad);
            if (quad > 0 || r > 0) {
                const int previous_row = (r + rows - 1) % rows;
                lanes[previous_row] = add_products(lanes[previous_row], pending);
            }
            pending = products;
        }
    }
    lanes[rows - 1] = add_products(lanes[rows - 1], pending);

    const f32x16 scales = vec_load_f16(reader->block);
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        totals[r] = add_block_sums(totals[r], widen_sums(lanes[r]), scales, inputs + r);
    }
}

/* This is multiply_int8_block for NIBBLE weights. The last rows go first, since they may be fewer
 * than QUANT_ROWS, and decode the block for the others. */
TW_INLINE void multiply_nibble_block(const block_reader *reader, const size_t *distances,
                                     const tw_input_block *inputs, int num_rows, int num_blocks,
                                     f32x16 *totals) {
    i8x64 weights[QUADS_PER_BLOCK];
    const int last_start = (num_rows - 1) / QUANT_ROWS * QUANT_ROWS;
    const tw_input_block *last_inputs = inputs + first_input_block(last_start, num_blocks);
#define CALL(rows) \
    multiply_nibble_rows(rows, true, reader, distances, weights, last_inputs, totals + last_start)
    WITH_CONSTANT_ROWS(num_rows - last_start, QUANT_ROWS, CALL);
#undef CALL
    NO_UNROLL
    for (int row = 0; row < last_start; row += QUANT_ROWS) {
        i8x64 *decoded = weights;
        FORBID_HOISTING(decoded);
        multiply_nibble_rows(QUANT_ROWS, false, reader, distances, decoded,
                             inputs + first_input_block(row, num_blocks), totals + row);
    }
}

/* Multiplies a task's `rows` input rows, which are few, by one tile of each stream. */
TW_INLINE void multiply_stream_tiles(const int format, const int rows, const tw_matmul_task *task,
                                     const stream_plan *streams, int tile) {
    const tw_matrix *matrix = task->matrix;
    const int num_blocks = TW_CEIL_DIV(matrix->cols, TW_BLOCK);
    const size_t low_bytes_apart = streams->tiles_apart * tw_low_tile_bytes(matrix);
    const tw_input_block *inputs = task->inputs;
    inputs += first_input_block(task->first_row, num_blocks);
    stream_totals totals;
    clear_stream_totals(rows, totals);
    prefetch_outputs(task, streams, rows, tile);

    block_reader first_reader = start_block_reader(format, matrix, tile);
    NO_UNROLL
    for (int block = 0; block < num_blocks; block++) {
        NO_UNROLL
        for (int stream = 0; stream < streams->count; stream++) {
            FORBID_HOISTING(inputs);
            block_reader reader = first_reader;
            reader.block += stream * streams->bytes_apart;
            if (format == TW_PLANES) {
                reader.low_lines += stream * low_bytes_apart;
            }
            const size_t *distances = streams->distances[stream];
            if (format == TW_NIBBLE) {
                i8x64 weights[QUADS_PER_BLOCK];
                multiply_nibble_rows(rows, true, &reader, distances, weights, inputs,
                                     totals[stream]);
            } else {
                multiply_int8_rows(format, rows, &reader, distances, inputs, totals[stream]);
            }
        }
        next_block(format, &first_reader);
        inputs += TW_ROW_GROUP;
    }
    for (int stream = 0; stream < streams->count; stream++) {
        write_tile(task, tile + stream * streams->tiles_apart, totals[stream]);
    }
}

/* Multiplies a task's input rows, which are many, by one tile. */
TW_INLINE void multiply_tile(const int format, const tw_matmul_task *task, const size_t *distances,
                             int tile) {
    const int num_rows = task->end_row - task->first_row;
    const int num_blocks = TW_CEIL_DIV(task->matrix->cols, TW_BLOCK);
    const int group_stride = num_blocks * TW_ROW_GROUP;
    const tw_input_block *inputs = task->inputs;
    inputs += first_input_block(task->first_row, num_blocks);
    f32x16 totals[MAX_TASK_ROWS];
    for (int row = 0; row < num_rows; row++) {
        totals[row] = vec_broadcast(0);
    }
    prefetch_tile_outputs(task, num_rows, tile);

    block_reader reader = start_block_reader(format, task->matrix, tile);
    NO_UNROLL
    for (int block = 0; block < num_blocks; block++) {
        if (format == TW_NIBBLE) {
            multiply_nibble_block(&reader, distances, inputs, num_rows, num_blocks, totals);
        } else {
            multiply_int8_block(format, &reader, distances, inputs, num_rows, group_stride, totals);
        }
        next_block(format, &reader);
        inputs += TW_ROW_GROUP;
    }
    write_tile(task, tile, totals);
}

/* Runs a matmul task on INT8, PLANES or NIBBLE weights. */
TW_INLINE void quant_matmul(const tw_matmul_task *task, const int format) {
    const int num_rows = task->end_row - task->first_row;
    const stream_plan streams = start_streams(task, tw_block_bytes(format));
    if (format == TW_PLANES) {
        prefetch_starts(tw_low_tile_data(task->matrix, task->first_tile), 1, 0);
    }
    for (int tile = task->first_tile; tile < task->end_tile; tile++) {
        if (num_rows > TW_MAX_STREAMED_ROWS) {
            multiply_tile(format, task, streams.distances[0], tile);
            continue;
        }
#define CALL(rows) multiply_stream_tiles(format, rows, task, &streams, tile)
        WITH_CONSTANT_ROWS(num_rows, TW_MAX_STREAMED_ROWS, CALL);
#undef CALL
    }
}
