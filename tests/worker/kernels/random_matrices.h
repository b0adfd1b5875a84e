/* These functions make seeded random numbers and matrices for driver.c. */
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tokenwell.h"

#define CEIL_DIV(value, divisor) (((value) + (divisor) - 1) / (divisor))
#define ROUND_UP(value, multiple) (CEIL_DIV(value, multiple) * (multiple))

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

/* Fills an AFFINE matrix with random codes. Half of such matrices take their inputs in reverse. */
static void fill_affine(const tw_context *context, tw_matrix *matrix) {
    const int rows = matrix->rows;
    const int cols = matrix->cols;
    const size_t num_scales = (size_t)rows * CEIL_DIV(ROUND_UP(cols, TW_BLOCK), matrix->span);
    uint16_t *scales = allocate(num_scales * sizeof *scales);
    uint8_t *zeros = allocate(num_scales);
    int64_t *row_bits = allocate(rows * sizeof *row_bits);
    int64_t *col_bits = allocate(cols * sizeof *col_bits);
    int32_t *order = allocate(cols * sizeof *order);
    uint8_t *data = allocate((size_t)rows * cols);
    for (size_t i = 0; i < num_scales; i++) {
        scales[i] = (uint16_t)(0x4800 + random_below(1024)); /* This is a float16 from 8 to 16. */
        zeros[i] = (uint8_t)(6 + random_below(4));
    }
    for (int row = 0; row < rows; row++) {
        row_bits[row] = 8 * row * cols;
    }
    for (int col = 0; col < cols; col++) {
        col_bits[col] = 8 * col;
        order[col] = cols - 1 - col;
    }
    for (int i = 0; i < rows * cols; i++) {
        data[i] = (uint8_t)random_below(256);
    }
    tw_codes codes = {.data = data,
                      .row_at = row_bits,
                      .col_at = col_bits,
                      .scales = scales,
                      .zeros = zeros,
                      .bits = 4,
                      .flip = 4};
    tw_pack_codes(context, matrix, &codes);
    matrix->order = coin_flip() ? order : NULL;
}

/* Fills an INT8 or NIBBLE matrix by quantizing random weights. */
static void fill_quantized(const tw_context *context, tw_matrix *matrix) {
    const size_t num_blocks = (size_t)matrix->rows * CEIL_DIV(matrix->cols, TW_BLOCK);
    float midpoints[15];
    uint16_t *scales = allocate(num_blocks * sizeof *scales);
    for (int i = 0; i < 16; i++) {
        matrix->codebook[i] = (int8_t)(i * 254 / 15 - 127);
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
    matrix.span = coin_flip() ? 32 : TW_BLOCK * (1 + random_below(3));
    size_t bytes = tw_matrix_bytes(&matrix);
    matrix.data = allocate(bytes);
    if (format == TW_F32) {
        memcpy(matrix.data, random_floats(bytes / sizeof(float), 0, 0.1f), bytes);
    } else if (format == TW_F16 || format == TW_BF16) {
        fill_16_bit_floats(&matrix);
    } else if (format == TW_AFFINE) {
        fill_affine(context, &matrix);
    } else {
        fill_quantized(context, &matrix);
    }
    return matrix;
}
