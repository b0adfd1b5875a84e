/* This file splits a matmul into tasks for a team of threads, and implements tw_linear. */
#include "linear.h"

size_t tw_matrix_bytes(const tw_matrix *matrix) {
    size_t tile_bytes = tw_tile_bytes(matrix);
    if (matrix->format == TW_PLANES) {
        tile_bytes += tw_low_tile_bytes(matrix);
    }
    return tw_num_padded_tiles(matrix) * tile_bytes;
}

/* More memory streams (kernel_streams.h) make fewer tasks. Each thread must still have so many. */
enum { MIN_TASKS_PER_THREAD = 6 };

/* A grid cuts a product into tasks. Those for the same input rows are numbered consecutively, so a
 * thread reads its weights in order of address. */
typedef struct {
    int rows_per_task;
    int num_streams;
    int tiles_per_task; /* This counts the tiles of one stream. */
    int num_slices;     /* A stream's tiles are cut into this many runs. */
    int first_task;
} task_grid;

/* Returns the number of runs into which a product's input rows are cut. */
static int num_row_runs(const tw_context *context, const tw_product *product) {
    return TW_CEIL_DIV(product->num_rows, context->isa->max_task_rows);
}

/* Returns the number of a product's tiles that are not only padding. */
static int num_tiles(const tw_product *product) {
    return TW_CEIL_DIV(product->matrix->rows, TW_TILE);
}

int tw_num_streams(const tw_context *context, int total_tiles) {
    int num_streams = context->isa->max_streams;
    while (num_streams > 1 && total_tiles < num_streams * context->threads * MIN_TASKS_PER_THREAD) {
        num_streams /= 2;
    }
    return num_streams;
}

/* Fills a grid for each product, and returns the number of all their tasks. */
static int plan_tasks(const tw_context *context, const tw_product *products, int num_products,
                      task_grid *grids) {
    int total_tiles = 0;
    for (int i = 0; i < num_products; i++) {
        total_tiles += num_tiles(&products[i]) * num_row_runs(context, &products[i]);
    }
    const int tiles_per_task = total_tiles / (context->threads * TW_TASKS_PER_THREAD);
    int num_tasks = 0;
    for (int i = 0; i < num_products; i++) {
        const tw_product *product = &products[i];
        const bool has_floats = tw_is_float_format(product->matrix->format);
        const bool is_streamed = !has_floats && product->num_rows <= TW_MAX_STREAMED_ROWS;
        const int num_streams = is_streamed ? tw_num_streams(context, total_tiles) : 1;
        const int multiple = has_floats ? TW_TILES_PER_PANEL : 1;
        const int num_runs = num_row_runs(context, product);
        const int even_rows = TW_CEIL_DIV(product->num_rows, TW_MAX(1, num_runs));
        const int tiles_per_stream = tw_tiles_per_stream(product->matrix, num_streams);
        grids[i].rows_per_task = TW_ROUND_UP(even_rows, TW_ROW_GROUP);
        grids[i].num_streams = num_streams;
        grids[i].tiles_per_task = TW_ROUND_UP(TW_MAX(1, tiles_per_task / num_streams), multiple);
        grids[i].num_slices = TW_CEIL_DIV(tiles_per_stream, grids[i].tiles_per_task);
        grids[i].first_task = num_tasks;
        num_tasks += grids[i].num_slices * num_runs;
    }
    return num_tasks;
}

void tw_grouped_matmul(tw_thread *thread, const tw_context *context, const tw_product *products,
                       int num_products, tw_write_mode mode) {
    task_grid grids[TW_MAX_PRODUCTS];
    const int num_tasks = plan_tasks(context, products, num_products, grids);
    TW_FOR_EACH_TASK(thread, task_index, num_tasks) {
        int i = num_products - 1;
        while (grids[i].first_task > task_index) {
            i--;
        }
        const task_grid *grid = &grids[i];
        const int index_in_grid = task_index - grid->first_task;
        const int first_row = index_in_grid / grid->num_slices * grid->rows_per_task;
        const int first_tile = index_in_grid % grid->num_slices * grid->tiles_per_task;
        const int tiles_per_stream = tw_tiles_per_stream(products[i].matrix, grid->num_streams);
        const tw_matmul_task task = {
            .matrix = products[i].matrix,
            .inputs = products[i].inputs,
            .out = products[i].out.data,
            .out_stride = products[i].out.stride,
            .first_row = first_row,
            .end_row = TW_MIN(products[i].num_rows, first_row + grid->rows_per_task),
            .first_tile = first_tile,
            .end_tile = TW_MIN(tiles_per_stream, first_tile + grid->tiles_per_task),
            .num_streams = grid->num_streams,
            .accumulate = mode == TW_ACCUMULATE,
        };
        context->isa->matmul(&task);
    }
}

void tw_matmul(tw_thread *thread, const tw_context *context, const tw_matrix *matrices,
               int num_matrices, const void *inputs, int num_rows, tw_buffer out,
               tw_write_mode mode) {
    tw_product products[TW_MAX_INPUT_MATRICES];
    for (int i = 0; i < num_matrices; i++) {
        const tw_product product = {&matrices[i], inputs, num_rows, out};
        products[i] = product;
        out.data += matrices[i].rows;
    }
    tw_grouped_matmul(thread, context, products, num_matrices, mode);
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
    TW_FOR_EACH_TASK(thread, row, job->num_rows) {
        const float *x = job->x + (size_t)row * matrix->cols;
        job->context->isa->prepare_row(matrix, x, row, job->prepared);
    }
    tw_matmul(thread, job->context, matrix, 1, job->prepared, job->num_rows, job->out,
              TW_OVERWRITE);
}

size_t tw_linear_workspace_bytes(const tw_matrix *matrix, int num_rows) {
    /* After the inputs, tw_linear_bounds keeps its terms, and tw_linear_top_k its tiles. */
    const size_t tile_list_bytes = tw_num_padded_tiles(matrix) * sizeof(tw_tile_bound);
    return tw_prepared_bytes(matrix->cols, num_rows) +
           TW_MAX(tw_bound_inputs_bytes(matrix->cols), tile_list_bytes);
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
