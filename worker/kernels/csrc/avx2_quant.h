/* This replaces kernel_quant.h on AVX2, where a run of 16 inputs is added up in 16 bits first.
 * avx2_dot.h says why.
 *
 * A few input rows are multiplied by the weights as they are decoded. For more rows, a few blocks
 * are decoded into a buffer first. Both ways do the same arithmetic, so they give the same bits.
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

/* Left to itself, GCC unrolls the blocks until their sums no longer fit the registers. */
#if defined(__GNUC__)
#define NO_UNROLL _Pragma("GCC unroll 1")
#else
#define NO_UNROLL
#endif

enum {
    QUADS_PER_BLOCK = TW_BLOCK / 4, /* A quad is four columns, which one dot_add takes. */
    QUADS_PER_RUN = RUN_COLS / 4,
    BUFFERED_BLOCKS = 8
};

/* A decoded block holds one block of a tile as unsigned bytes. */
typedef struct {
    i8x64 weights[QUADS_PER_BLOCK];
    f32x16 scales;
} decoded_block;

/* A block reader goes through the blocks of one tile in order. */
typedef struct {
    codebook_table codebook;
    const uint8_t *block;
    const uint8_t *low_lines; /* For PLANES, these are the block's lines in the low plane. */
} block_reader;

/* Moves a reader on by so many blocks. */
TW_INLINE void skip_blocks(const int format, block_reader *reader, int count) {
    reader->block += count * tw_block_bytes(format);
    if (format == TW_PLANES) {
        reader->low_lines += count * TW_BLOCK_LINES * TW_LINE;
    }
}

/* Returns one quad of the reader's block. It may also prefetch the weights that follow. */
TW_INLINE i8x64 read_quad(const int format, const block_reader *reader, const int quad,
                          const bool prefetches) {
    const int offset = (format == TW_INT8 ? quad : quad / 2) * TW_LINE;
    const uint8_t *line = reader->block + TW_SCALE_BYTES + offset;
    if (prefetches && quad == 0) {
        prefetch_ahead(reader->block, PREFETCH_BYTES);
    }
    if (prefetches && (format == TW_INT8 || quad % 2 == 0)) {
        prefetch_ahead(line, PREFETCH_BYTES);
    } else if (prefetches && format == TW_PLANES) {
        prefetch_ahead(reader->low_lines + offset, PREFETCH_BYTES);
    }
    if (format == TW_INT8) {
        return weights_load(line);
    }
    if (format == TW_PLANES) {
        return weights_load_planes(line, reader->low_lines + offset, quad % 2);
    }
    return codebook_look_up(reader->codebook, weights_load_nibbles(line, quad % 2));
}

/* This sets sums[r] to the 32-bit dot products of `rows` input blocks with one block of weights.
 * WEIGHTS is an expression for the weights of the quad with the index `quad`. */
#define SUM_BLOCK(sums, rows, inputs, WEIGHTS)                                           \
    TW_UNROLL                                                                            \
    for (int run = 0; run < RUNS_PER_BLOCK; run++) {                                     \
        i32x16 lanes[QUANT_ROWS];                                                        \
        TW_UNROLL                                                                        \
        for (int r = 0; r < (rows); r++) {                                               \
            lanes[r] = dot_start(&(inputs)[r].corrections[run]);                         \
        }                                                                                \
        TW_UNROLL                                                                        \
        for (int quad = run * QUADS_PER_RUN; quad < (run + 1) * QUADS_PER_RUN; quad++) { \
            const i8x64 weights = WEIGHTS;                                               \
            TW_UNROLL                                                                    \
            for (int r = 0; r < (rows); r++) {                                           \
                lanes[r] = dot_add(lanes[r], weights, (inputs)[r].values + 4 * quad);    \
            }                                                                            \
        }                                                                                \
        TW_UNROLL                                                                        \
        for (int r = 0; r < (rows); r++) {                                               \
            const wide_sum run_sum = widen_sums(lanes[r]);                               \
            (sums)[r] = run == 0 ? run_sum : add_sums((sums)[r], run_sum);               \
        }                                                                                \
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

/* Multiplies `rows` input rows by one tile, whose weights it decodes on the way. */
TW_INLINE void multiply_packed_blocks(const int format, const int rows, block_reader reader,
                                      const tw_input_block *inputs, int num_blocks,
                                      f32x16 *totals) {
    NO_UNROLL
    for (int block = 0; block < num_blocks; block++) {
        wide_sum sums[QUANT_ROWS];
        SUM_BLOCK(sums, rows, inputs, read_quad(format, &reader, quad, true))
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            totals[r] = add_block_sums(totals[r], sums[r], vec_load_f16(reader.block), inputs + r);
        }
        skip_blocks(format, &reader, 1);
        inputs += TW_ROW_GROUP;
    }
}

/* Multiplies `rows` input rows by decoded blocks, and adds that to their totals. All the sums come
 * first and their scaling second, so that its long latency holds up no dot product. */
TW_INLINE void multiply_decoded_blocks(const int rows, const decoded_block *blocks, int num_blocks,
                                       const tw_input_block *inputs, f32x16 *out) {
    wide_sum sums[BUFFERED_BLOCKS][QUANT_ROWS];
    NO_UNROLL
    for (int i = 0; i < num_blocks; i++) {
        wide_sum block_sums[QUANT_ROWS];
        SUM_BLOCK(block_sums, rows, inputs + i * TW_ROW_GROUP, blocks[i].weights[quad])
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            sums[i][r] = block_sums[r];
        }
    }
    f32x16 totals[QUANT_ROWS];
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        totals[r] = out[r];
    }
    NO_UNROLL
    for (int i = 0; i < num_blocks; i++) {
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            const tw_input_block *input = inputs + i * TW_ROW_GROUP + r;
            totals[r] = add_block_sums(totals[r], sums[i][r], blocks[i].scales, input);
        }
    }
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        out[r] = totals[r];
    }
}

/* Multiplies all of a task's input rows by decoded blocks. Every format shares this code. `inputs`
 * is the first row's input for the first of these blocks, and `next` is just past what was decoded.
 */
TW_NOINLINE void multiply_rows_by_blocks(const tw_matmul_task *task, const decoded_block *blocks,
                                         int num_blocks, const block_reader *next,
                                         const tw_input_block *inputs, f32x16 *totals) {
    const int num_rows = task->end_row - task->first_row;
    const int blocks_per_row = TW_CEIL_DIV(task->matrix->cols, TW_BLOCK);
    const int next_bytes = BUFFERED_BLOCKS * tw_block_bytes(task->matrix->format);
    const int bytes_per_pass = next_bytes / TW_CEIL_DIV(num_rows, QUANT_ROWS) + 1;
    int prefetched = 0;
    for (int row = 0; row < num_rows; row += QUANT_ROWS) {
        /* The weights that follow are fetched a little at a time, so that no burst stalls. */
        for (; prefetched < (row / QUANT_ROWS + 1) * bytes_per_pass; prefetched += TW_LINE) {
            prefetch_ahead(next->block, prefetched);
            if (next->low_lines) {
                prefetch_ahead(next->low_lines, prefetched);
            }
        }
        const tw_input_block *x = inputs + first_input_block(row, blocks_per_row);
#define CALL(rows) multiply_decoded_blocks(rows, blocks, num_blocks, x, totals + row)
        WITH_CONSTANT_ROWS(TW_MIN(QUANT_ROWS, num_rows - row), QUANT_ROWS, CALL);
#undef CALL
    }
}

/* Multiplies all of a task's input rows by one tile, which is decoded a few blocks at a time. */
TW_INLINE void multiply_through_buffer(const int format, const tw_matmul_task *task,
                                       block_reader reader, const tw_input_block *inputs,
                                       int num_blocks, f32x16 *totals) {
    decoded_block buffer[BUFFERED_BLOCKS];
    for (int first = 0; first < num_blocks; first += BUFFERED_BLOCKS) {
        const int count = TW_MIN(BUFFERED_BLOCKS, num_blocks - first);
        NO_UNROLL
        for (int i = 0; i < count; i++) {
            buffer[i].scales = vec_load_f16(reader.block);
            TW_UNROLL
            for (int quad = 0; quad < QUADS_PER_BLOCK; quad++) {
                buffer[i].weights[quad] = read_quad(format, &reader, quad, false);
            }
            skip_blocks(format, &reader, 1);
        }
        multiply_rows_by_blocks(task, buffer, count, &reader, inputs + first * TW_ROW_GROUP,
                                totals);
    }
}

/* Runs a matmul task on INT8, PLANES or NIBBLE weights. */
TW_INLINE void quant_matmul(const tw_matmul_task *task, const int format) {
    const tw_matrix *matrix = task->matrix;
    const int num_blocks = TW_CEIL_DIV(matrix->cols, TW_BLOCK);
    const int num_rows = task->end_row - task->first_row;
    const tw_input_block *inputs = task->inputs;
    inputs += first_input_block(task->first_row, num_blocks);

    for (int tile = task->first_tile; tile < task->end_tile; tile++) {
        const block_reader reader = {
            .codebook = codebook_load(matrix->codebook),
            .block = matrix->data + (size_t)tile * num_blocks * tw_block_bytes(format),
            .low_lines = format == TW_PLANES ? tw_low_tile_data(matrix, tile) + TW_LINE : NULL,
        };
        f32x16 totals[TW_MAX_TASK_ROWS];
        for (int row = 0; row < num_rows; row++) {
            totals[row] = vec_broadcast(0);
        }
        if (num_rows <= QUANT_ROWS) {
#define CALL(rows) multiply_packed_blocks(format, rows, reader, inputs, num_blocks, totals)
            WITH_CONSTANT_ROWS(num_rows, QUANT_ROWS, CALL);
#undef CALL
        } else {
            multiply_through_buffer(format, task, reader, inputs, num_blocks, totals);
        }
        for (int row = 0; row < num_rows; row++) {
            totals[row] = vec_mul(totals[row], vec_broadcast(matrix->scale));
        }
        write_outputs(task, task->first_row, num_rows, tile, 1, (const float *)totals);
    }
}
