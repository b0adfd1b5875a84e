/* This file reads rows back out of a packed matrix, as an embedding lookup needs. tokenwell.h shows
 * the formats. A row's "lane" is its index within its tile. */
#include "float16.h"
#include "layout.h"

/* Reads one row of an F32, F16 or BF16 matrix. */
static void unpack_floats(const tw_matrix *matrix, const uint8_t *tile, int lane, float *row) {
    for (int col = 0; col < matrix->cols; col++) {
        if (matrix->format == TW_F32) {
            memcpy(&row[col], tile + sizeof(float) * (col * TW_TILE + lane), sizeof(float));
        } else if (matrix->format == TW_F16) {
            row[col] = float_from_f16(load_uint16(tile, col * TW_TILE + lane));
        } else {
            row[col] = float_from_bf16(load_uint16(tile, 2 * (col / 2 * TW_TILE + lane) + col % 2));
        }
    }
}

/* Returns the value that one code of a strip stands for, before any scale. */
static float read_level(const tw_matrix *matrix, const tw_block_format *format,
                        const uint8_t *lines, int lane, int col) {
    if (format->bits == 8) {
        uint8_t code = lines[tw_byte_code_offset(matrix->format, lane, col)];
        return matrix->format == TW_FP8 ? float_from_e4m3(code) : (int8_t)code;
    }
    const uint8_t *bytes = lines + lane * TW_LANE_BYTES + col % 4;
    const int quad = col / 4;
    int code = bytes[quad / 2 * TW_LINE] >> (quad % 2 * 4) & 15;
    if (format->has_codebook) {
        return matrix->codebook[code];
    }
    const int high_bits = format->bits - 4;
    if (high_bits > 0) {
        uint8_t byte = bytes[(TW_STRIP / 8 + quad * high_bits / 8) * TW_LINE];
        code |= (byte >> (quad * high_bits % 8) & ((1 << high_bits) - 1)) << 4;
    }
    return (float)(format->min == TW_NO_MIN ? code - format->center : code);
}

/* Returns the sub-scale of one column of a strip, or 1 if the format has none. */
static float read_sub_scale(const tw_block_format *format, const uint8_t *strip, int lane,
                            int col) {
    if (format->num_sub_scales == 0) {
        return 1;
    }
    uint8_t byte = strip[col * format->num_sub_scales / TW_STRIP * TW_TILE + lane];
    if (format->sub_scale_type == TW_E4M3) {
        return float_from_e4m3(byte);
    }
    return format->sub_scale_type == TW_EXPONENT ? ldexpf(1, (int8_t)byte) : (int8_t)byte;
}

/* Dequantizes one row's weights in the strip that starts at `first_col`, into their places in
 * `row`. `span` is the header of the strip's span. */
static void unpack_strip(const tw_matrix *matrix, const uint8_t *span, const uint8_t *strip,
                         int lane, int first_col, float *row) {
    const tw_block_format format = tw_block_format_of(matrix->format);
    float scale = float_from_f16(load_uint16(span, lane));
    if (format.scale_bytes == sizeof(float)) {
        memcpy(&scale, span + lane * sizeof(float), sizeof(float));
    }
    scale *= matrix->scale;
    float zero_point = 0;
    float min = 0;
    if (format.min == TW_ZERO_POINT) {
        zero_point = float_from_f16(load_uint16(span + TW_SCALE_BYTES, lane));
    } else if (format.min == TW_SUB_MINS) {
        min = float_from_f16(load_uint16(span + TW_SCALE_BYTES, lane)) * matrix->scale;
        min *= (int8_t)strip[TW_TILE + lane];
    }

    const uint8_t *lines = strip + tw_strip_header_bytes(format);
    for (int col = 0; col < TW_MIN(TW_STRIP, matrix->cols - first_col); col++) {
        int input = matrix->order ? matrix->order[first_col + col] : first_col + col;
        float level = read_level(matrix, &format, lines, lane, col) - zero_point;
        row[input] = scale * read_sub_scale(&format, strip, lane, col) * level - min;
    }
}

/* Dequantizes one row of a matrix that holds codes. */
static void unpack_codes(const tw_matrix *matrix, const uint8_t *tile, int lane, float *row) {
    const tw_block_format format = tw_block_format_of(matrix->format);
    const uint8_t *span = tile;
    const uint8_t *next = tile;
    for (int first_col = 0; first_col < matrix->cols; first_col += TW_STRIP) {
        if (first_col % matrix->span == 0) {
            span = next;
            next += tw_span_header_bytes(format);
        }
        unpack_strip(matrix, span, next, lane, first_col, row);
        next += tw_strip_bytes(format);
    }
}

/* Dequantizes one row of a PLANES matrix. */
static void unpack_planes(const tw_matrix *matrix, size_t tile, int lane, float *row) {
    const uint8_t *high_tile = tw_tile_data(matrix, tile);
    const uint8_t *low_lines = tw_low_tile_data(matrix, tile) + TW_LINE;
    for (int col = 0; col < matrix->cols; col++) {
        const uint8_t *block = high_tile + col / TW_BLOCK * tw_block_bytes(TW_PLANES);
        const int byte = lane * TW_LANE_BYTES + col % 4;
        const int shift = col / 4 % 2 * 4;
        const int high = block[TW_SCALE_BYTES + col % TW_BLOCK / 8 * TW_LINE + byte] >> shift & 15;
        const int low = low_lines[col / 8 * TW_LINE + byte] >> shift & 15;
        const float scale = float_from_f16(load_uint16(block, lane)) * matrix->scale;
        row[col] = scale * (float)(16 * high + low - 128);
    }
}

void tw_unpack_rows(const tw_matrix *matrix, const int64_t *row_ids, int num_rows, float *out) {
    for (int i = 0; i < num_rows; i++) {
        const uint8_t *tile = tw_tile_data(matrix, (size_t)(row_ids[i] / TW_TILE));
        int lane = (int)(row_ids[i] % TW_TILE);
        float *row = out + (size_t)i * matrix->cols;
        if (matrix->format < TW_INT8) {
            unpack_floats(matrix, tile, lane, row);
        } else if (matrix->format == TW_PLANES) {
            unpack_planes(matrix, (size_t)(row_ids[i] / TW_TILE), lane, row);
        } else {
            unpack_codes(matrix, tile, lane, row);
        }
    }
}
