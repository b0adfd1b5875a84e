/* This file repacks a quantized checkpoint's codes into the formats that tokenwell.h defines. */
#include "threads.h"

/* Codes are copied in strips of this many columns, which is the shortest span. */
enum { STRIP_COLS = 32 };

/* A pack job holds the arguments of tw_pack_codes. */
typedef struct {
    const tw_matrix *matrix;
    const tw_codes *codes;
} pack_job;

/* Copies one row's strip, code by code. `out` is the row's place in the strip's first line. */
static void pack_strip(const tw_matrix *matrix, const tw_codes *codes, int row, int first_col,
                       uint8_t *out) {
    const uint8_t *data = codes->data;
    const int64_t row_bit = codes->row_at[row];
    const int64_t *col_bits = codes->col_at + first_col;
    const int64_t flip = codes->flip;
    const uint8_t mask = (uint8_t)((1 << codes->bits) - 1);
    const int num_cols = TW_MIN(STRIP_COLS, matrix->cols - first_col);
    uint8_t strip[STRIP_COLS] = {0};
    for (int col = 0; col < num_cols; col++) {
        int64_t bit = (row_bit + col_bits[col]) ^ flip;
        strip[col] = data[bit >> 3] >> (bit & 7) & mask;
    }

    if (matrix->format == TW_INT8) {
        /* The kernels' range ends at -127, so -128 becomes that. */
        for (int col = 0; col < STRIP_COLS; col++) {
            strip[col] = strip[col] == (uint8_t)-128 ? (uint8_t)-127 : strip[col];
        }
        for (int col = 0; col < STRIP_COLS; col += TW_LANE_BYTES) {
            memcpy(out + col * TW_INT8_COLUMN_BYTES, strip + col, TW_LANE_BYTES);
        }
    } else {
        for (int col = 0; col < STRIP_COLS; col += 8) {
            uint8_t *bytes = out + col * TW_NIBBLE_COLUMN_BYTES;
            for (int i = 0; i < TW_LANE_BYTES; i++) {
                bytes[i] = (uint8_t)(strip[col + i] | strip[col + 4 + i] << 4);
            }
        }
    }
}

/* Copies a strip of nibbles that are contiguous and start on a byte, eight at a time. This is the
 * fast path of pack_strip. With `flip`, the two nibbles of each byte are in the other order. */
static void pack_contiguous_nibbles(const uint8_t *data, int flip, uint8_t *out) {
    for (int col = 0; col < STRIP_COLS; col += 8) {
        uint32_t word;
        memcpy(&word, data + col / 2, sizeof word);
        if (flip) {
            word = (word & 0x0f0f0f0fu) << 4 | (word >> 4 & 0x0f0f0f0fu);
        }
        /* Nibbles 0 1 2 3 4 5 6 7 become 0 1 4 5 2 3 6 7, and then 0 4 1 5 2 6 3 7. */
        word = (word & 0xff0000ffu) | (word & 0x0000ff00u) << 8 | (word >> 8 & 0x0000ff00u);
        word = (word & 0xf00ff00fu) | (word & 0x00f000f0u) << 4 | (word >> 4 & 0x00f000f0u);
        memcpy(out + col * TW_NIBBLE_COLUMN_BYTES, &word, sizeof word);
    }
}

/* Returns whether the strip from `first_col` is whole, and is nibbles that follow one another. */
static bool has_contiguous_nibbles(const tw_matrix *matrix, const tw_codes *codes, int first_col) {
    if (codes->bits != 4 || first_col + STRIP_COLS > matrix->cols) {
        return false;
    }
    for (int col = 1; col < STRIP_COLS; col++) {
        if (codes->col_at[first_col + col] != codes->col_at[first_col] + 4 * col) {
            return false;
        }
    }
    return true;
}

/* Copies the codes, scales and zero points of one tile. */
static void pack_tile(const tw_matrix *matrix, const tw_codes *codes, int tile) {
    const int span_cols = tw_span_cols(matrix);
    const int num_spans = tw_num_spans(matrix);
    const int num_lanes = TW_MIN(TW_TILE, matrix->rows - tile * TW_TILE);
    const int column_bytes =
        matrix->format == TW_INT8 ? TW_INT8_COLUMN_BYTES : TW_NIBBLE_COLUMN_BYTES;
    for (int first_col = 0; first_col < matrix->cols; first_col += STRIP_COLS) {
        const int span = first_col / span_cols;
        const bool contiguous = has_contiguous_nibbles(matrix, codes, first_col);
        uint8_t *header = tw_tile_data(matrix, tile) + span * tw_span_bytes(matrix);
        uint8_t *first_line =
            header + tw_span_header_bytes(matrix) + first_col % span_cols * column_bytes;
        for (int lane = 0; lane < num_lanes; lane++) {
            const int row = tile * TW_TILE + lane;
            const size_t scale_index = (size_t)row * num_spans + span;
            memcpy(header + lane * sizeof(uint16_t), &codes->scales[scale_index], sizeof(uint16_t));
            if (matrix->format == TW_AFFINE) {
                header[TW_SCALE_BYTES + lane] = codes->zeros[scale_index];
            }
            const int64_t first_bit = codes->row_at[row] + codes->col_at[first_col];
            uint8_t *out = first_line + lane * TW_LANE_BYTES;
            if (contiguous && first_bit % 8 == 0) {
                pack_contiguous_nibbles(codes->data + first_bit / 8, codes->flip, out);
            } else {
                pack_strip(matrix, codes, row, first_col, out);
            }
        }
    }
}

/* Does one thread's part of a pack job. A task is one tile. */
static void run_pack_job(tw_thread *thread, const void *arg) {
    const pack_job *job = arg;
    TW_FOR_EACH_TASK(thread, tile, TW_CEIL_DIV(job->matrix->rows, TW_TILE)) {
        pack_tile(job->matrix, job->codes, tile);
    }
}

void tw_pack_codes(const tw_context *context, const tw_matrix *matrix, const tw_codes *codes) {
    pack_job job = {.matrix = matrix, .codes = codes};
    tw_run_parallel(context, run_pack_job, &job);
}
