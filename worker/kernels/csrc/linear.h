/* This header declares the matmul that a team of threads shares. */
#ifndef TW_LINEAR_H
#define TW_LINEAR_H

#include "isa.h"
#include "threads.h"

/* A buffer holds rows of floats that start `stride` floats apart. */
typedef struct {
    float *data;
    size_t stride;
} tw_buffer;

/* Returns the address of one row of a buffer. */
static inline float *tw_row(tw_buffer buffer, int row) {
    return buffer.data + row * buffer.stride;
}

/* A result either replaces what its buffer holds, or is added to it. */
typedef enum { TW_OVERWRITE, TW_ACCUMULATE } tw_write_mode;

enum {
    /* A matmul has about this many tasks for each thread, so that they finish close together. */
    TW_TASKS_PER_THREAD = 16,
    TW_MAX_PRODUCTS = 64
};

/* A product is one matrix, the prepared inputs that it multiplies, and the place for the result. */
typedef struct {
    const tw_matrix *matrix;
    const void *inputs;
    int num_rows;
    tw_buffer out;
} tw_product;

/* This is an upper bound on the scores of one tile of an lm_head. */
typedef struct {
    float bound;
    int32_t tile;
} tw_tile_bound;

/* Returns how many streams each task should read, in a phase that is bound by memory. */
int tw_num_streams(const tw_context *context, int total_tiles);

/* Computes up to TW_MAX_PRODUCTS products in one phase. */
void tw_grouped_matmul(tw_thread *thread, const tw_context *context, const tw_product *products,
                       int num_products, tw_write_mode mode);

/* Multiplies prepared inputs by several matrices, in one phase. The outputs of the matrices lie
 * side by side in each row of `out`. */
void tw_matmul(tw_thread *thread, const tw_context *context, const tw_matrix *matrices,
               int num_matrices, const void *inputs, int num_rows, tw_buffer out,
               tw_write_mode mode);

#endif
