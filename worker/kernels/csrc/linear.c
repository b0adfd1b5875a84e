/* This file splits a matmul into tasks for a team of threads, and implements tw_linear. */
#include "linear.h"

/* There are few tasks for each thread, because each task starts with a cold prefetcher. */
enum { TASKS_PER_THREAD = 4 };

size_t tw_matrix_bytes(const tw_matrix *matrix) {
    size_t num_tiles = TW_ROUND_UP(matrix->rows, TW_PANEL) / TW_TILE;
    return num_tiles * tw_tile_bytes(matrix);
}

/* The panels of all the matrices are numbered straight through, and cut into equal slices. A task
 * multiplies one slice by up to TW_MAX_TASK_ROWS input rows. */
void tw_matmul(tw_thread *thread, const tw_context *context, const tw_matrix *matrices,
               int num_matrices, const void *inputs, int num_rows, tw_buffer out,
               tw_write_mode mode) {
    int total_panels = 0;
    for (int i = 0; i < num_matrices; i++) {
        total_panels += TW_CEIL_DIV(matrices[i].rows, TW_PANEL);
    }
    int num_slices = TW_MIN(total_panels, context->threads * TASKS_PER_THREAD);
    int num_tasks = num_slices * TW_CEIL_DIV(num_rows, TW_MAX_TASK_ROWS);

    TW_FOR_EACH_TASK(thread, task_index, num_tasks) {
        int slice = task_index % num_slices;
        int first_row = task_index / num_slices * TW_MAX_TASK_ROWS;
        tw_matmul_task task = {
            .inputs = inputs,
            .out = out.data,
            .out_stride = out.stride,
            .first_row = first_row,
            .end_row = TW_MIN(num_rows, first_row + TW_MAX_TASK_ROWS),
            .accumulate = mode == TW_ACCUMULATE,
        };
        /* The slice's bounds are counted from the first panel of the current matrix. */
        int slice_start = total_panels * slice / num_slices;
        int slice_end = total_panels * (slice + 1) / num_slices;
        for (int i = 0; i < num_matrices; i++) {
            int num_panels = TW_CEIL_DIV(matrices[i].rows, TW_PANEL);
            task.matrix = &matrices[i];
            task.first_panel = TW_MAX(slice_start, 0);
            task.end_panel = TW_MIN(slice_end, num_panels);
            if (task.first_panel < task.end_panel) {
                context->isa->matmul(&task);
            }
            task.out += matrices[i].rows;
            slice_start -= num_panels;
            slice_end -= num_panels;
        }
    }
}

/* A linear job holds the arguments of tw_linear. */
typedef struct {
    const tw_context *context;
    const tw_matrix *matrix;
    const float *x;
    int num_rows;
    tw_buffer out;
    void *prepared;
} linear_job;

/* Does one thread's part of a linear job: it prepares the inputs, and then multiplies them. */
static void run_linear_job(tw_thread *thread, const void *arg) {
    const linear_job *job = arg;
    const tw_matrix *matrix = job->matrix;
    TW_FOR_EACH_ROW(thread, row, job->num_rows) {
        const float *x = job->x + (size_t)row * matrix->cols;
        job->context->isa->prepare_row(matrix, x, row, job->prepared);
    }
    tw_matmul(thread, job->context, matrix, 1, job->prepared, job->num_rows, job->out,
              TW_OVERWRITE);
}

size_t tw_linear_workspace_bytes(const tw_matrix *matrix, int num_rows) {
    return tw_prepared_bytes(matrix->cols, num_rows);
}

void tw_linear(const tw_context *context, const tw_matrix *matrix, const float *x, int num_rows,
               float *out, void *workspace) {
    linear_job job = {
        .context = context,
        .matrix = matrix,
        .x = x,
        .num_rows = num_rows,
        .out = {.data = out, .stride = (size_t)matrix->rows},
        .prepared = workspace,
    };
    tw_run_parallel(context, run_linear_job, &job);
}
