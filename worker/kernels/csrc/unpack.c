/* This file reads rows back out of a packed matrix, as an embedding lookup needs. tokenwell.h shows
 * the formats. A row's "lane" is its index within its tile. */
#include "float16.h"
#include "layout.h"

/* Returns a NIBBLE or AFFINE code. `codes` points at the row's bytes in the span's first line. */
static int read_nibble(const uint8_t *codes, int col) {
    uint8_t byte = codes[col / 8 * TW_LINE + col % 4];
    int shift = col & 4; /* The last four of each eight columns are in the high nibbles. */
    return byte >> shift & 15;
}

/* Dequantizes one row's weights in the span that starts at `first_col`, into their places in
 * `row`. */
static void unpack_span(const tw_matrix *matrix, const uint8_t *span, int lane, int first_col,
                        float *row) {
    /* The float formats have no codes, scale or zero point, and ignore these three. */
    const uint8_t *codes = span + tw_span_header_bytes(matrix) + TW_LANE_BYTES * lane;
    const float scale = float_from_f16(load_uint16(span, lane)) * matrix->scale;
    const float zero_point = span[TW_SCALE_BYTES + lane];

    const int num_cols = TW_MIN(tw_span_cols(matrix), matrix->cols - first_col);
    for (int col = 0; col < num_cols; col++) {
        int input = matrix->order ? matrix->order[first_col + col] : first_col + col;
        float *out = &row[input];
        switch (matrix->format) {
        case TW_F32:
            memcpy(out, span + sizeof(float) * (col * TW_TILE + lane), sizeof(float));
            break;
        case TW_F16:
            *out = float_from_f16(load_uint16(span, col * TW_TILE + lane));
            break;
        case TW_BF16:
            *out = float_from_bf16(load_uint16(span, 2 * (col / 2 * TW_TILE + lane) + col % 2));
            break;
        case TW_INT8:
            *out = scale * (int8_t)codes[col / 4 * TW_LINE + col % 4];
            break;
        case TW_NIBBLE:
            *out = scale * matrix->codebook[read_nibble(codes, col)];
            break;
        case TW_AFFINE:
            *out = scale * (read_nibble(codes, col) - zero_point);
            break;
        }
    }
}

void tw_unpack_rows(const tw_matrix *matrix, const int64_t *row_ids, int num_rows, float *out) {
    for (int i = 0; i < num_rows; i++) {
        const uint8_t *span = tw_tile_data(matrix, (size_t)(row_ids[i] / TW_TILE));
        int lane = (int)(row_ids[i] % TW_TILE);
        float *row = out + (size_t)i * matrix->cols;
        for (int first_col = 0; first_col < matrix->cols; first_col += tw_span_cols(matrix)) {
            unpack_span(matrix, span, lane, first_col, row);
            span += tw_span_bytes(matrix);
        }
    }
}
