/* This file quantizes float weights into the INT8, PLANES and NIBBLE formats of tokenwell.h. */
#include "threads.h"

enum { NUM_MIDPOINTS = 15 };

/* A quantize job holds the arguments of tw_quantize. */
typedef struct {
    const tw_matrix *matrix;
    int first_row;
    int num_rows;
    const float *weights;
    const float *ranges;
    const uint16_t *scales;
    const float *midpoints;
} quantize_job;

/* Writes one row's block of 4-bit codes. `out` is the row's place in the block's first line. */
static void write_nibbles(const int32_t *codes, uint8_t *out) {
    for (int col = 0; col < TW_BLOCK; col += 8) {
        uint8_t *bytes = out + col * TW_NIBBLE_COLUMN_BYTES;
        for (int i = 0; i < TW_LANE_BYTES; i++) {
            bytes[i] = (uint8_t)(codes[col + i] | codes[col + 4 + i] << 4);
        }
    }
}

/* Writes one row's block of scaled weights as nibbles. As in bitsandbytes, a weight's code is the
 * number of midpoints below it. */
static void encode_nibbles(const float *scaled, const float *midpoints, uint8_t *out) {
    int32_t codes[TW_BLOCK] = {0};
    for (int i = 0; i < NUM_MIDPOINTS; i++) {
        for (int col = 0; col < TW_BLOCK; col++) {
            codes[col] += scaled[col] > midpoints[i] ? 1 : 0;
        }
    }
    write_nibbles(codes, out);
}

/* Returns the int8 code of a scaled weight. */
static inline int round_to_int8(float scaled) {
    float clamped = scaled > -1 ? TW_MIN(scaled, 1) : -1;
    /* The cast truncates, which rounds to the nearest code while the value is positive. */
    return (int)(clamped * 127 + 127.5f) - 127;
}

/* Writes one row's block of scaled weights as int8. `out` is the row's place in the first line. */
static void encode_int8(const float *scaled, uint8_t *out) {
    int8_t codes[TW_BLOCK];
    for (int col = 0; col < TW_BLOCK; col++) {
        codes[col] = (int8_t)round_to_int8(scaled[col]);
    }
    for (int col = 0; col < TW_BLOCK; col += TW_LANE_BYTES) {
        memcpy(out + col * TW_INT8_COLUMN_BYTES, codes + col, TW_LANE_BYTES);
    }
}

/* Writes one row's block of scaled weights to both planes. Returns the norm of (low nibble - 7.5)
 * over the block's `num_cols` real columns. */
static float encode_planes(const float *scaled, int num_cols, uint8_t *high_out, uint8_t *low_out) {
    int32_t high[TW_BLOCK];
    int32_t low[TW_BLOCK];
    for (int col = 0; col < TW_BLOCK; col++) {
        const int code = round_to_int8(scaled[col]) + 128;
        high[col] = code >> 4;
        low[col] = code & 15;
    }
    write_nibbles(high, high_out);
    write_nibbles(low, low_out);
    int doubled_squares = 0;
    for (int col = 0; col < num_cols; col++) {
        doubled_squares += (2 * low[col] - 15) * (2 * low[col] - 15);
    }
    return sqrtf((float)doubled_squares) / 2;
}

/* Quantizes one row. `job_row` counts from the job's first row. */
static void quantize_row(const quantize_job *job, int job_row) {
    const tw_matrix *matrix = job->matrix;
    const int num_blocks = TW_CEIL_DIV(matrix->cols, TW_BLOCK);
    const int row = job->first_row + job_row;
    const int lane = row % TW_TILE;
    uint8_t *tile = tw_tile_data(matrix, row / TW_TILE);
    float largest_norm = 0;
    for (int block = 0; block < num_blocks; block++) {
        const size_t scale_index = (size_t)job_row * num_blocks + block;
        const float *weights = job->weights + (size_t)job_row * matrix->cols + block * TW_BLOCK;
        const int num_cols = TW_MIN(TW_BLOCK, matrix->cols - block * TW_BLOCK);
        const float range = job->ranges[scale_index];
        const float inverse_range = fabsf(range) > 1e-38f ? 1 / range : 0;
        float scaled[TW_BLOCK] = {0};
        for (int col = 0; col < num_cols; col++) {
            scaled[col] = weights[col] * inverse_range;
        }

        uint8_t *packed = tile + (size_t)block * tw_block_bytes(matrix->format);
        memcpy(packed + lane * sizeof(uint16_t), &job->scales[scale_index], sizeof(uint16_t));
        uint8_t *codes = packed + TW_SCALE_BYTES + lane * TW_LANE_BYTES;
        if (matrix->format == TW_NIBBLE) {
            encode_nibbles(scaled, job->midpoints, codes);
        } else if (matrix->format == TW_PLANES) {
            uint8_t *low_tile = tw_low_tile_data(matrix, row / TW_TILE);
            uint8_t *low_codes =
                low_tile + (1 + block * TW_BLOCK_LINES) * TW_LINE + lane * TW_LANE_BYTES;
            largest_norm = fmaxf(largest_norm, encode_planes(scaled, num_cols, codes, low_codes));
            memcpy(low_tile + lane * sizeof(float), &largest_norm, sizeof(float));
        } else {
            encode_int8(scaled, codes);
        }
    }
}

/* Does one thread's part of a quantize job. A task is one tile's worth of rows. */
static void run_quantize_job(tw_thread *thread, const void *arg) {
    const quantize_job *job = arg;
    TW_FOR_EACH_TASK(thread, tile, TW_CEIL_DIV(job->num_rows, TW_TILE)) {
        int end_row = TW_MIN(job->num_rows, (tile + 1) * TW_TILE);
        for (int job_row = tile * TW_TILE; job_row < end_row; job_row++) {
            quantize_row(job, job_row);
        }
    }
}

void tw_quantize(const tw_context *context, const tw_matrix *matrix, int first_row, int num_rows,
                 const float *weights, const float *ranges, const uint16_t *scales,
                 const float *midpoints) {
    quantize_job job = {
        .matrix = matrix,
        .first_row = first_row,
        .num_rows = num_rows,
        .weights = weights,
        .ranges = ranges,
        .scales = scales,
        .midpoints = midpoints,
    };
    tw_run_parallel(context, run_quantize_job, &job);
}
