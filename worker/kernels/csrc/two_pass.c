/* This file implements the two passes over a PLANES matrix. tw_linear_bounds finds the outputs
 * that may be among the largest, and tw_linear_where computes those exactly. */
#include "linear.h"

/* A pass holds what its threads share. `task` covers the whole matrix. */
typedef struct {
    const tw_context *context;
    tw_matmul_task task;
    tw_bound_inputs bound_inputs;
    int32_t *tiles;
    int num_tiles;
} pass;

/* Prepares the input rows in the workspace, and returns a pass that multiplies them. */
static pass start_pass(const tw_context *context, const tw_matrix *matrix, const float *x,
                       int num_rows, float *out, void *workspace) {
    for (int row = 0; row < num_rows; row++) {
        context->isa->prepare_row(matrix, x + (size_t)row * matrix->cols, row, workspace);
    }
    const tw_matmul_task task = {
        .matrix = matrix,
        .inputs = workspace,
        .out = out,
        .out_stride = (size_t)matrix->rows,
        .end_row = num_rows,
        .end_tile = TW_CEIL_DIV(matrix->rows, TW_TILE),
    };
    const pass result = {.context = context, .task = task};
    return result;
}

/* Does one thread's part of the first pass. */
static void compute_bounds(tw_thread *thread, const void *arg) {
    const pass *job = arg;
    const int num_tiles = job->task.end_tile;
    const int num_slices = TW_MIN(num_tiles, job->context->threads * TW_TASKS_PER_THREAD * 4);
    tw_matmul_task task = job->task;
    TW_FOR_EACH_TASK(thread, slice, num_slices) {
        task.first_tile = (int)((int64_t)num_tiles * slice / num_slices);
        task.end_tile = (int)((int64_t)num_tiles * (slice + 1) / num_slices);
        job->context->isa->bound_outputs(&task, &job->bound_inputs);
    }
}

void tw_linear_bounds(const tw_context *context, const tw_matrix *matrix, const float *x,
                      int num_rows, float *out, void *workspace) {
    const int num_blocks = TW_CEIL_DIV(matrix->cols, TW_BLOCK);
    pass job = start_pass(context, matrix, x, num_rows, out, workspace);
    tw_bound_inputs *inputs = &job.bound_inputs;
    inputs->terms = (void *)((uint8_t *)workspace + tw_prepared_bytes(matrix->cols, num_rows));
    inputs->low_lines = (int32_t *)(inputs->terms + num_blocks * TW_MAX_BOUND_ROWS);
    inputs->line_energies = (float *)(inputs->low_lines + num_blocks);
    context->isa->prepare_bounds(matrix, workspace, num_rows, inputs);
    tw_run_parallel(context, compute_bounds, &job);
}

/* Does one thread's part of the second pass. */
static void compute_tiles(tw_thread *thread, const void *arg) {
    const pass *job = arg;
    tw_matmul_task task = job->task;
    TW_FOR_EACH_TASK(thread, index, job->num_tiles) {
        task.first_tile = job->tiles[index];
        task.end_tile = task.first_tile + 1;
        job->context->isa->matmul(&task);
    }
}

/* Returns whether any of `count` scores reaches the threshold. */
static inline bool any_reaches(const float *scores, int count, float threshold) {
    int num_reaching = 0;
    for (int i = 0; i < count; i++) {
        num_reaching += scores[i] >= threshold;
    }
    return num_reaching > 0;
}

int tw_linear_where(const tw_context *context, const tw_matrix *matrix, const float *x,
                    const float *scores, float threshold, float *out, void *workspace) {
    pass job = start_pass(context, matrix, x, 1, out, workspace);
    job.tiles = (void *)((uint8_t *)workspace + tw_prepared_bytes(matrix->cols, 1));
    for (int tile = 0; tile < job.task.end_tile; tile++) {
        const int count = TW_MIN(TW_TILE, matrix->rows - tile * TW_TILE);
        /* Passing a constant size lets the compiler vectorize the test of a whole tile. */
        if (count == TW_TILE ? any_reaches(scores + tile * TW_TILE, TW_TILE, threshold)
                             : any_reaches(scores + tile * TW_TILE, count, threshold)) {
            job.tiles[job.num_tiles] = tile;
            job.num_tiles++;
        }
    }
    tw_run_parallel(context, compute_tiles, &job);
    return job.num_tiles;
}
