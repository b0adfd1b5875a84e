/* These functions make seeded random numbers and matrices for driver.c. */
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "layout.h"

static uint32_t random_state;
static void *allocations[16384];
static int num_allocations;

/* Returns a random number in [0, limit). */
static int random_below(int limit) {
    random_state = random_state * 1664525u + 1013904223u;
    return (int)((random_state >> 8) % (uint32_t)limit);
}

/* Returns true half of the time. */
static bool coin_flip(void) {
    return random_below(2);
}

/* Returns zeroed memory that lasts until free_all. */
static void *allocate(size_t bytes) {
    void *memory = calloc(bytes ? bytes : 1, 1);
    allocations[num_allocations] = memory;
    num_allocations++;
    return memory;
}

/* Frees everything that `allocate` has returned. */
static void free_all(void) {
    for (int i = 0; i < num_allocations; i++) {
        free(allocations[i]);
    }
    num_allocations = 0;
}

/* Returns floats that are uniform within `radius` of `center`. */
static float *random_floats(size_t count, float center, float radius) {
    float *values = allocate(count * sizeof(float));
    for (size_t i = 0; i < count; i++) {
        values[i] = center + radius * (float)(random_below(2001) - 1000) / 1000;
    }
    return values;
}

/* Fills an F16 or BF16 matrix with weights near +-1/32. */
static void fill_16_bit_floats(tw_matrix *matrix) {
    const int one_32nd = matrix->format == TW_F16 ? 0x2800 : 0x3d00;
    const size_t count = tw_matrix_bytes(matrix) / 2;
    for (size_t i = 0; i < count; i++) {
        int magnitude = one_32nd + random_below(256);
        int sign = coin_flip() ? 0x8000 : 0;
        ((uint16_t *)matrix->data)[i] = (uint16_t)(sign | magnitude);
    }
}

/* Returns bytes that are uniform in [first, first + count). */
static uint8_t *random_bytes(size_t size, int first, int count) {
    uint8_t *bytes = allocate(size);
    for (size_t i = 0; i < size; i++) {
        bytes[i] = (uint8_t)(first + random_below(count));
    }
    return bytes;
}

/* Returns float16 values that lie within a quarter above the one with these bits. */
static uint16_t *random_halves(size_t count, int lowest_bits) {
    uint16_t *values = allocate(count * sizeof *values);
    for (size_t i = 0; i < count; i++) {
        values[i] = (uint16_t)(lowest_bits + random_below(256));
    }
    return values;
}

/* Returns sub-scales of the given type, all of which are near 2. */
static uint8_t *random_sub_scales(size_t count, int type) {
    if (type == TW_E4M3) {
        return random_bytes(count, 0x38, 16);
    }
    return random_bytes(count, type == TW_EXPONENT ? 0 : 1, 3);
}

/* Fills a block format with random codes, so that its weights are about as large as those of the
 * other formats. Half of such matrices take their inputs in reverse. */
static void fill_block_format(const tw_context *context, tw_matrix *matrix) {
    const tw_block_format format = tw_block_format_of(matrix->format);
    const int rows = matrix->rows;
    const int cols = matrix->cols;
    const size_t num_spans = (size_t)rows * TW_CEIL_DIV(cols, matrix->span);
    const size_t num_strips = (size_t)rows * TW_CEIL_DIV(cols, TW_STRIP);
    int64_t *row_bits = allocate(rows * sizeof *row_bits);
    int64_t *col_bits = allocate(cols * sizeof *col_bits);
    int64_t *high_col_bits = allocate(cols * sizeof *high_col_bits);
    int32_t *order = allocate(cols * sizeof *order);
    for (int row = 0; row < rows; row++) {
        row_bits[row] = 8 * row * cols;
    }
    for (int col = 0; col < cols; col++) {
        col_bits[col] = 8 * col;
        high_col_bits[col] = 8 * col + 4;
        order[col] = cols - 1 - col;
    }
    const int largest_level = format.center == TW_WIDE ? 127 : TW_MAX(format.center, 8);
    for (int i = 0; i < 16; i++) {
        matrix->codebook[i] = (int8_t)(i * 2 * largest_level / 15 - largest_level);
    }
    matrix->scale = (format.num_sub_scales > 0 ? 0.04f : 0.08f) / (float)largest_level;

    uint8_t *data = random_bytes((size_t)rows * cols, 0, 256);
    tw_codes codes = {
        .data = data,
        .row_at = row_bits,
        .col_at = col_bits,
        .high_col_at = high_col_bits,
        .scales = random_halves(num_spans, 0x3c00),
        /* A zero point is near 8. A min of about 2 times its scale centers the weights too. */
        .mins = random_halves(num_spans, format.bits == 5 ? 0x4c00 : 0x4800),
        .sub_scales = random_sub_scales(num_strips * format.num_sub_scales, format.sub_scale_type),
        .sub_mins = random_bytes(num_strips, 1, 3),
        .bits = format.bits == 8 ? 8 : 4,
        .high_bits = format.bits == 8 ? 0 : format.bits - 4,
    };
    if (matrix->format == TW_FP8) {
        for (int i = 0; i < rows * cols; i++) {
            data[i] &= 0xbf; /* The magnitude is then below 2, and so is never a NaN. */
        }
        matrix->scale = 1;
        codes.scales = random_floats(num_spans, 0.1f, 0.02f);
    } else if (format.scale_bytes == sizeof(float)) {
        codes.scales = random_floats(num_spans, 1, 0.2f);
    }
    tw_pack_codes(context, matrix, &codes);
    matrix->order = matrix->format != TW_FP8 && coin_flip() ? order : NULL;
}

/* Fills an INT8, PLANES or NIBBLE matrix by quantizing random weights. */
static void fill_quantized(const tw_context *context, tw_matrix *matrix) {
    const size_t num_blocks = (size_t)matrix->rows * TW_CEIL_DIV(matrix->cols, TW_BLOCK);
    int largest_level = 127; /* The same matrix must suit every instruction set. */
    for (int i = 0; tw_isa_at(i); i++) {
        largest_level = TW_MIN(largest_level, tw_isa_max_codebook_value(tw_isa_at(i)));
    }
    float midpoints[15];
    uint16_t *scales = allocate(num_blocks * sizeof *scales);
    for (int i = 0; i < 16; i++) {
        matrix->codebook[i] = (int8_t)(i * 2 * largest_level / 15 - largest_level);
    }
    for (int i = 0; i < 15; i++) {
        midpoints[i] = (float)(i - 7) / 7.5f;
    }
    for (size_t i = 0; i < num_blocks; i++) {
        scales[i] = (uint16_t)(0x3800 + random_below(1024)); /* This is a float16 from 0.5 to 1. */
    }
    const float *weights = random_floats((size_t)matrix->rows * matrix->cols, 0, 1);
    const float *ranges = random_floats(num_blocks, 1, 0);
    tw_quantize(context, matrix, 0, matrix->rows, weights, ranges, scales, midpoints);
}

/* Returns a matrix of small random weights, with or without a bias. */
static tw_matrix random_matrix(const tw_context *context, int format, int rows, int cols) {
    tw_matrix matrix = {.format = format, .rows = rows, .cols = cols, .scale = 0.1f / 127};
    if (coin_flip()) {
        matrix.bias = random_floats(rows, 0, 0.1f);
    }
    matrix.span = format > TW_NIBBLE ? TW_STRIP * (1 + random_below(5)) : TW_BLOCK;
    size_t bytes = tw_matrix_bytes(&matrix);
    matrix.data = allocate(bytes);
    if (format == TW_F32) {
        memcpy(matrix.data, random_floats(bytes / sizeof(float), 0, 0.1f), bytes);
    } else if (format == TW_F16 || format == TW_BF16) {
        fill_16_bit_floats(&matrix);
    } else if (format > TW_NIBBLE) {
        fill_block_format(context, &matrix);
    } else {
        fill_quantized(context, &matrix);
    }
    return matrix;
}
