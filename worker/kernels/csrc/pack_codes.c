/* This file repacks a quantized checkpoint's codes into the formats that tokenwell.h defines. */
#include "threads.h"

/* A pack job holds the arguments of tw_pack_codes. */
typedef struct {
    const tw_matrix *matrix;
    const tw_codes *codes;
} pack_job;

/* Reads one row's codes from `first_col` on, each into a byte of `strip`. */
static void read_codes(const tw_codes *codes, int row, int first_col, int num_cols,
                       uint8_t *strip) {
    const uint8_t *data = codes->data;
    const int64_t row_bit = codes->row_at[row];
    const int64_t flip = codes->flip;
    const int mask = (1 << codes->bits) - 1;
    for (int col = 0; col < num_cols; col++) {
        int64_t bit = (row_bit + codes->col_at[first_col + col]) ^ flip;
        strip[col] = (uint8_t)((data[bit >> 3] >> (bit & 7) & mask) ^ codes->code_xor);
    }
    if (codes->high_bits == 0) {
        return;
    }
    const int high_mask = (1 << codes->high_bits) - 1;
    for (int col = 0; col < num_cols; col++) {
        int64_t bit = row_bit + codes->high_col_at[first_col + col];
        strip[col] |= (uint8_t)((data[bit >> 3] >> (bit & 7) & high_mask) << 4);
    }
}

/* Writes codes of 4 to 6 bits. `out` is the row's place in the strip's first line. */
static void write_nibbles(const uint8_t *strip, int bits, uint8_t *out) {
    const uint32_t low_nibbles = 0x0f0f0f0fu;
    uint32_t quads[TW_STRIP / 4];
    memcpy(quads, strip, sizeof quads);
    for (int line = 0; line < TW_STRIP / 8; line++) {
        uint32_t word = (quads[2 * line] & low_nibbles) | (quads[2 * line + 1] & low_nibbles) << 4;
        memcpy(out + line * TW_LINE, &word, sizeof word);
    }
    const int high_bits = bits - 4;
    for (int line = 0; line < high_bits; line++) {
        const int quads_per_line = 8 / high_bits;
        uint32_t word = 0;
        for (int i = 0; i < quads_per_line; i++) {
            word |= (quads[line * quads_per_line + i] >> 4 & low_nibbles) << (i * high_bits);
        }
        memcpy(out + (TW_STRIP / 8 + line) * TW_LINE, &word, sizeof word);
    }
}

/* Writes one row's codes into a strip, whose first line starts at `lines`. */
static void write_codes(int format, const uint8_t *strip, int lane, uint8_t *lines) {
    const int bits = tw_block_format_of(format).bits;
    if (bits < 8) {
        write_nibbles(strip, bits, lines + lane * TW_LANE_BYTES);
        return;
    }
    for (int col = 0; col < TW_STRIP; col++) {
        uint8_t code = strip[col];
        if (format == TW_INT8 && code == (uint8_t)-128) {
            code = (uint8_t)-127; /* That format's range ends there. */
        }
        lines[tw_byte_code_offset(format, lane, col)] = code;
    }
}

/* Copies one row's entry of an array of scales into its lane. */
static void copy_scale(uint8_t *lanes, int lane, const void *scales, size_t index, int bytes) {
    memcpy(lanes + lane * bytes, (const uint8_t *)scales + index * bytes, bytes);
}

/* Copies the codes and scales of one row. */
static void pack_row(const tw_matrix *matrix, const tw_codes *codes, int row) {
    const tw_block_format format = tw_block_format_of(matrix->format);
    const int lane = row % TW_TILE;
    size_t span_index = (size_t)row * TW_CEIL_DIV(matrix->cols, matrix->span);
    size_t strip_index = (size_t)row * TW_CEIL_DIV(matrix->cols, TW_STRIP);
    uint8_t *out = tw_tile_data(matrix, row / TW_TILE);
    for (int first_col = 0; first_col < matrix->cols; first_col += TW_STRIP) {
        if (first_col % matrix->span == 0) {
            copy_scale(out, lane, codes->scales, span_index, format.scale_bytes);
            if (format.min != TW_NO_MIN) {
                copy_scale(out + TW_SCALE_BYTES, lane, codes->mins, span_index, 2);
            }
            out += tw_span_header_bytes(format);
            span_index++;
        }
        for (int i = 0; i < format.num_sub_scales; i++) {
            size_t index = strip_index * format.num_sub_scales + i;
            copy_scale(out + i * TW_TILE, lane, codes->sub_scales, index, 1);
        }
        if (format.min == TW_SUB_MINS) {
            copy_scale(out + TW_TILE, lane, codes->sub_mins, strip_index, 1);
        }
        uint8_t strip[TW_STRIP] = {0};
        read_codes(codes, row, first_col, TW_MIN(TW_STRIP, matrix->cols - first_col), strip);
        write_codes(matrix->format, strip, lane, out + tw_strip_header_bytes(format));
        out += tw_strip_bytes(format);
        strip_index++;
    }
}

/* Does one thread's part of a pack job. A task is one tile. */
static void run_pack_job(tw_thread *thread, const void *arg) {
    const pack_job *job = arg;
    TW_FOR_EACH_TASK(thread, tile, TW_CEIL_DIV(job->matrix->rows, TW_TILE)) {
        int end_row = TW_MIN((tile + 1) * TW_TILE, job->matrix->rows);
        for (int row = tile * TW_TILE; row < end_row; row++) {
            pack_row(job->matrix, job->codes, row);
        }
    }
}

void tw_pack_codes(const tw_context *context, const tw_matrix *matrix, const tw_codes *codes) {
    pack_job job = {.matrix = matrix, .codes = codes};
    tw_run_parallel(context, run_pack_job, &job);
}
