/* This is the matmul for the block formats, which hold a checkpoint's own integer codes and scales.
 * tokenwell.h shows their layout.
 *
 * The inputs are quantized to int8, with one scale for each strip of 32. A strip's dot products are
 * exact integers, and are then scaled in floats. A few input rows are multiplied by the weights as
 * they are decoded. For more rows, a few strips are decoded into a buffer first. Both ways do the
 * same arithmetic, so they give the same bits.
 */

enum {
    QUADS_PER_STRIP = TW_STRIP / 4, /* A quad is four columns, which one dot_add takes. */
    BUFFERED_STRIPS = 8
};

/* These are the scales of a strip or a span. A weight is its decoded integer * scale - min. */
typedef struct {
    f32x16 scale;
    f32x16 second; /* This is the min, or the scale of the strip's second half. */
} block_scales;

/* A decoded strip is what the buffer holds. */
typedef struct {
    i8x64 weights[QUADS_PER_STRIP];
    block_scales scales;
} decoded_strip;

/* A tile reader goes through the strips of one tile in order. */
typedef struct {
    block_scales span;
    codebook_table codebook;
    const uint8_t *next;
    int strips_per_span;
    int strips_left_in_span;
} tile_reader;

/* Returns a reader that is before the first strip of a tile. */
TW_INLINE tile_reader start_reading(const tw_block_format format, const tw_matrix *matrix,
                                    int tile) {
    int8_t codebook[16];
    for (int i = 0; i < 16; i++) {
        /* codebook_load adds the offset of wide weights, and narrow ones need another. */
        codebook[i] = (int8_t)(matrix->codebook[i] + weight_offset(format) - INT8_WEIGHT_OFFSET);
    }
    tile_reader reader = {
        .span = {vec_broadcast(0), vec_broadcast(0)},
        .codebook = codebook_load(codebook),
        .next = tw_tile_data(matrix, tile),
        .strips_per_span = matrix->span / TW_STRIP,
    };
    return reader;
}

/* Reads the scales of the next span. */
TW_INLINE void read_span_header(const tw_block_format format, tile_reader *reader) {
    const uint8_t *header = reader->next;
    reader->span.scale = format.scale_bytes == 4 ? vec_load(header) : vec_load_f16(header);
    if (format.min == TW_ZERO_POINT) {
        reader->span.second = vec_mul(reader->span.scale, vec_load_f16(header + TW_SCALE_BYTES));
    } else if (format.min == TW_SUB_MINS) {
        reader->span.second = vec_load_f16(header + TW_SCALE_BYTES);
    }
    reader->next += tw_span_header_bytes(format);
    reader->strips_left_in_span = reader->strips_per_span;
}

/* Loads the 16 rows' sub-scales. */
TW_INLINE f32x16 load_sub_scales(const tw_block_format format, const uint8_t *address) {
    if (format.sub_scale_type == TW_E4M3) {
        return vec_mul(vec_load_e4m3(address), vec_broadcast(TW_E4M3_FACTOR));
    }
    f32x16 integers = vec_load_i8(address);
    return format.sub_scale_type == TW_EXPONENT ? vec_pow2(integers) : integers;
}

/* Moves on by one strip. It returns the address of that strip's codes, and gives its scales. */
TW_INLINE const uint8_t *read_strip(const tw_block_format format, tile_reader *reader,
                                    block_scales *scales) {
    if (reader->strips_left_in_span == 0) {
        read_span_header(format, reader);
    }
    const uint8_t *strip = reader->next;
    reader->next += tw_strip_bytes(format);
    reader->strips_left_in_span--;

    *scales = reader->span;
    if (format.num_sub_scales > 0) {
        scales->scale = vec_mul(reader->span.scale, load_sub_scales(format, strip));
    }
    if (format.num_sub_scales == 2) {
        scales->second = vec_mul(reader->span.scale, load_sub_scales(format, strip + TW_TILE));
    } else if (format.min == TW_SUB_MINS) {
        scales->second = vec_mul(reader->span.second, vec_load_i8(strip + TW_TILE));
        if (format.center != 0) { /* The dot products are those of the codes less their center. */
            scales->second = vec_fma(scales->scale, vec_broadcast(-format.center), scales->second);
        }
    } else if (format.min == TW_NO_MIN) {
        scales->second = scales->scale;
    }
    return strip + tw_strip_header_bytes(format);
}

/* Returns one quad of a strip's weights. */
TW_INLINE i8x64 decode_quad(const tw_block_format format, const uint8_t *codes,
                            codebook_table codebook, const int quad) {
    if (format.bits == 8) {
        return weights_load(codes + quad * TW_LINE);
    }
    i8x64 nibbles = weights_load_nibbles(codes + quad / 2 * TW_LINE, quad % 2);
    if (format.has_codebook) {
        return codebook_look_up(codebook, nibbles);
    }
    if (format.bits == 4) {
        return nibbles;
    }
    const int count = format.bits - 4;
    const uint8_t *high_bits = codes + TW_STRIP * TW_NIBBLE_COLUMN_BYTES;
    return weights_add_high_bits(nibbles, high_bits + quad * count / 8 * TW_LINE, quad * count % 8,
                                 count);
}

/* Returns the number of separate sums that a strip's dot products make. */
TW_INLINE int sums_per_strip(const int scaling) {
    return scaling == SCALE_FOR_EACH_HALF ? 2 : 1;
}

/* Returns `total` plus a strip's scaled sums. */
TW_INLINE f32x16 add_scaled(const int scaling, f32x16 total, const i32x16 *sums,
                            const block_scales *scales, const tw_input_strip *inputs) {
    f32x16 product = vec_mul(dot_to_float(sums[0]), scales->scale);
    if (scaling == SCALE_FOR_EACH_HALF) {
        product = vec_fma(dot_to_float(sums[1]), scales->second, product);
    }
    total = vec_fma(product, vec_broadcast(inputs->scale), total);
    if (scaling == SCALE_AND_MIN || scaling == SCALE_AND_MIN_UNCENTERED) {
        total = vec_fma(scales->second, vec_broadcast(inputs->minus_sum), total);
    }
    return total;
}

/* Returns the dot products of one sum of a strip, before its first quad. */
TW_INLINE i32x16 start_sum(const int scaling, const tw_input_strip *inputs, int half) {
    static const int32_t zero = 0;
    return dot_start(scaling == SCALE_AND_MIN_UNCENTERED ? &zero : &inputs->corrections[half]);
}

/* This sets sums[r][half] to the dot products of `rows` input strips with one strip of weights.
 * WEIGHTS is an expression for the weights of the quad with the index `quad`. */
#define SUM_STRIP(sums, scaling, rows, inputs, WEIGHTS)                                \
    TW_UNROLL                                                                          \
    for (int half = 0; half < sums_per_strip(scaling); half++) {                       \
        const int num_quads = QUADS_PER_STRIP / sums_per_strip(scaling);               \
        i32x16 running[MAX_ROWS];                                                      \
        TW_UNROLL                                                                      \
        for (int r = 0; r < (rows); r++) {                                             \
            running[r] = start_sum(scaling, (inputs) + r, half);                       \
        }                                                                              \
        TW_UNROLL                                                                      \
        for (int quad = half * num_quads; quad < (half + 1) * num_quads; quad++) {     \
            const i8x64 weights = WEIGHTS;                                             \
            TW_UNROLL                                                                  \
            for (int r = 0; r < (rows); r++) {                                         \
                running[r] = dot_add(running[r], weights, (inputs)[r].values + 4 * quad); \
            }                                                                          \
        }                                                                              \
        TW_UNROLL                                                                      \
        for (int r = 0; r < (rows); r++) {                                             \
            (sums)[r][half] = running[r];                                              \
        }                                                                              \
    }

/* Returns the most bytes that reading one strip passes over. */
TW_INLINE int max_strip_bytes(const tw_block_format format) {
    return tw_span_header_bytes(format) + tw_strip_bytes(format);
}

/* Multiplies `rows` input rows by one tile of each stream, whose weights it decodes on the way. */
TW_INLINE void multiply_few_rows(const tw_block_format format, const int rows,
                                 const tw_matmul_task *task, const stream_plan *streams,
                                 tile_reader *readers, const tw_input_strip *inputs,
                                 stream_totals totals) {
    const int scaling = scaling_of(format);
    const int num_strips = TW_CEIL_DIV(task->matrix->cols, TW_STRIP);
    clear_stream_totals(rows, totals);
    for (int strip = 0; strip < num_strips; strip++) {
        NO_UNROLL
        for (int stream = 0; stream < streams->count; stream++) {
            FORBID_HOISTING(inputs);
            tile_reader *reader = &readers[stream];
            prefetch_for_turn(streams->distances[stream], reader->next, max_strip_bytes(format),
                              0, 1);
            block_scales scales;
            const uint8_t *codes = read_strip(format, reader, &scales);
            i32x16 sums[TW_MAX_STREAMED_ROWS][2];
            SUM_STRIP(sums, scaling, rows, inputs,
                      decode_quad(format, codes, reader->codebook, quad))
            TW_UNROLL
            for (int r = 0; r < rows; r++) {
                totals[stream][r] =
                    add_scaled(scaling, totals[stream][r], sums[r], &scales, inputs + r);
            }
        }
        inputs += TW_ROW_GROUP;
    }
}

/* Multiplies `rows` input rows by decoded strips, and adds that to their totals. All the sums come
 * first and their scaling second, so that its long latency holds up no dot product. */
TW_INLINE void multiply_decoded(const int scaling, const int rows, const decoded_strip *strips,
                                int num_strips, const tw_input_strip *inputs, f32x16 *out) {
    i32x16 sums[BUFFERED_STRIPS][QUANT_ROWS][2];
    for (int i = 0; i < num_strips; i++) {
        SUM_STRIP(sums[i], scaling, rows, inputs + i * TW_ROW_GROUP, strips[i].weights[quad])
    }
    f32x16 totals[QUANT_ROWS];
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        totals[r] = out[r];
    }
    for (int i = 0; i < num_strips; i++) {
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            const tw_input_strip *input = inputs + i * TW_ROW_GROUP + r;
            totals[r] = add_scaled(scaling, totals[r], sums[i][r], &strips[i].scales, input);
        }
    }
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        out[r] = totals[r];
    }
}

/* A byte range is a part of the packed weights. */
typedef struct {
    const uint8_t *start;
    size_t size;
} byte_range;

/* Multiplies all of a task's input rows by decoded strips. Every format shares this code. `inputs`
 * is the first row's input for the first of these strips, and `packed` is what was decoded. */
TW_NOINLINE void multiply_rows(int scaling, const tw_matmul_task *task, const decoded_strip *strips,
                               int num_strips, byte_range packed, const tw_input_strip *inputs,
                               f32x16 *totals) {
    const int num_rows = task->end_row - task->first_row;
    const int strips_per_row = TW_CEIL_DIV(task->matrix->cols, TW_STRIP);
    const size_t bytes_per_row = packed.size / num_rows + 1;
    size_t prefetched = 0;
    for (int row = 0; row < num_rows; row += QUANT_ROWS) {
        /* The weights that follow are fetched a little at a time, so that no burst stalls. */
        const size_t prefetch_end = TW_MIN(packed.size, (row + QUANT_ROWS) * bytes_per_row);
        for (; prefetched < prefetch_end; prefetched += TW_LINE) {
            prefetch_ahead(packed.start, PREFETCH_BYTES + prefetched);
        }
        const tw_input_strip *x = inputs + first_input_block(row, strips_per_row);
#define MULTIPLY(scaling, rows) multiply_decoded(scaling, rows, strips, num_strips, x, totals + row)
#define CALL(rows)                                    \
    if (scaling == ONE_SCALE) {                       \
        MULTIPLY(ONE_SCALE, rows);                    \
    } else if (scaling == SCALE_AND_MIN) {            \
        MULTIPLY(SCALE_AND_MIN, rows);                \
    } else if (scaling == SCALE_AND_MIN_UNCENTERED) { \
        MULTIPLY(SCALE_AND_MIN_UNCENTERED, rows);     \
    } else {                                          \
        MULTIPLY(SCALE_FOR_EACH_HALF, rows);          \
    }
        WITH_CONSTANT_ROWS(TW_MIN(QUANT_ROWS, num_rows - row), QUANT_ROWS, CALL);
#undef CALL
#undef MULTIPLY
    }
}

/* Multiplies all of a task's input rows by one tile, and writes the sums to `totals`. */
TW_INLINE void multiply_many_rows(const tw_block_format format, const tw_matmul_task *task,
                                  tile_reader reader, const tw_input_strip *inputs,
                                  f32x16 *totals) {
    const int num_strips = TW_CEIL_DIV(task->matrix->cols, TW_STRIP);
    for (int row = 0; row < task->end_row - task->first_row; row++) {
        totals[row] = vec_broadcast(0);
    }
    decoded_strip buffer[BUFFERED_STRIPS];
    for (int first = 0; first < num_strips; first += BUFFERED_STRIPS) {
        const int count = TW_MIN(BUFFERED_STRIPS, num_strips - first);
        byte_range packed = {.start = reader.next};
        for (int i = 0; i < count; i++) {
            const uint8_t *codes = read_strip(format, &reader, &buffer[i].scales);
            TW_UNROLL
            for (int quad = 0; quad < QUADS_PER_STRIP; quad++) {
                buffer[i].weights[quad] = decode_quad(format, codes, reader.codebook, quad);
            }
        }
        packed.size = (size_t)(reader.next - packed.start);
        multiply_rows(scaling_of(format), task, buffer, count, packed,
                      inputs + first * TW_ROW_GROUP, totals);
    }
}

/* Runs a matmul task on weights of one block format. */
TW_INLINE void block_matmul_as(const tw_block_format format, const tw_matmul_task *task) {
    const tw_matrix *matrix = task->matrix;
    const int num_strips = TW_CEIL_DIV(matrix->cols, TW_STRIP);
    const int num_rows = task->end_row - task->first_row;
    /* A task always starts at the first row of a row group. */
    const tw_input_strip *inputs = task->inputs;
    inputs += first_input_block(task->first_row, num_strips);

    if (num_rows > TW_MAX_STREAMED_ROWS) {
        for (int tile = task->first_tile; tile < task->end_tile; tile++) {
            f32x16 totals[MAX_TASK_ROWS];
            prefetch_tile_outputs(task, num_rows, tile);
            multiply_many_rows(format, task, start_reading(format, matrix, tile), inputs, totals);
            write_tile(task, tile, totals);
        }
        return;
    }
    const stream_plan streams = start_streams(task, max_strip_bytes(format));
    for (int tile = task->first_tile; tile < task->end_tile; tile++) {
        tile_reader readers[MAX_STREAMS];
        for (int stream = 0; stream < streams.count; stream++) {
            readers[stream] = start_reading(format, matrix, tile + stream * streams.tiles_apart);
        }
        prefetch_outputs(task, &streams, num_rows, tile);
        stream_totals totals;
#define CALL(rows) multiply_few_rows(format, rows, task, &streams, readers, inputs, totals)
        WITH_CONSTANT_ROWS(num_rows, TW_MAX_STREAMED_ROWS, CALL);
#undef CALL
        for (int stream = 0; stream < streams.count; stream++) {
            write_tile(task, tile + stream * streams.tiles_apart, totals[stream]);
        }
    }
}

/* Runs a matmul task on weights of any block format but FP8. Each gets its own copy of the code. */
TW_NOINLINE void block_matmul(const tw_matmul_task *task) {
#define CASE(format)                                       \
    case format:                                           \
        block_matmul_as(tw_block_format_of(format), task); \
        break
    switch (task->matrix->format) {
        CASE(TW_AFFINE);
        CASE(TW_W8);
        CASE(TW_Q4_0);
        CASE(TW_Q5_0);
        CASE(TW_Q8_0);
        CASE(TW_Q4_K);
        CASE(TW_Q5_K);
        CASE(TW_Q6_K);
        CASE(TW_IQ4_NL);
        CASE(TW_IQ4_XS);
        CASE(TW_MXFP4);
        CASE(TW_NVFP4);
    }
#undef CASE
}
