/* This file implements the two passes over a PLANES matrix. tw_linear_bounds bounds every output
 * from above. tw_linear_top_k then computes tiles exactly, those with the highest bounds first,
 * until no bound that is left reaches the k-th best of the exact scores. */
#include "linear.h"

/* The second pass starts with a round of k tiles and this many more. Each next round doubles. */
enum { EXTRA_TILES = 8 };
/* This share of a score covers the rounding of the scale and the soft cap that follow. */
#define THRESHOLD_MARGIN 1e-4f

/* A pass holds what its threads share. `task` covers the whole matrix. */
typedef struct {
    const tw_context *context;
    tw_matmul_task task;
    tw_bound_inputs bound_inputs;
    const tw_tile_bound *tiles; /* The second pass computes these in its current round. */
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
        .num_streams = 1,
    };
    const pass result = {.context = context, .task = task};
    return result;
}

/* Does one thread's part of the first pass. */
static void compute_bounds(tw_thread *thread, const void *arg) {
    const pass *job = arg;
    tw_matmul_task task = job->task;
    task.num_streams = tw_num_streams(job->context, task.end_tile);
    const int num_tiles = tw_tiles_per_stream(task.matrix, task.num_streams);
    const int num_slices = TW_MIN(num_tiles, job->context->threads * TW_TASKS_PER_THREAD * 4);
    TW_FOR_EACH_TASK(thread, slice, num_slices) {
        task.first_tile = (int)((int64_t)num_tiles * slice / num_slices);
        task.end_tile = (int)((int64_t)num_tiles * (slice + 1) / num_slices);
        job->context->isa->bound_outputs(&task, &job->bound_inputs);
    }
}

void tw_linear_bounds(const tw_context *context, const tw_matrix *matrix, const float *x,
                      int num_rows, float outlier_ratio, float *out, void *workspace) {
    const int num_blocks = TW_CEIL_DIV(matrix->cols, TW_BLOCK);
    pass job = start_pass(context, matrix, x, num_rows, out, workspace);
    tw_bound_inputs *inputs = &job.bound_inputs;
    inputs->terms = (void *)((uint8_t *)workspace + tw_prepared_bytes(matrix->cols, num_rows));
    inputs->low_lines = (int32_t *)(inputs->terms + num_blocks * TW_MAX_BOUND_ROWS);
    inputs->line_energies = (float *)(inputs->low_lines + num_blocks);
    context->isa->prepare_bounds(matrix, workspace, num_rows, outlier_ratio, inputs);
    tw_run_parallel(context, compute_bounds, &job);
}

/* Does one thread's part of the second pass. */
static void compute_tiles(tw_thread *thread, const void *arg) {
    const pass *job = arg;
    tw_matmul_task task = job->task;
    TW_FOR_EACH_TASK(thread, index, job->num_tiles) {
        task.first_tile = job->tiles[index].tile;
        task.end_tile = task.first_tile + 1;
        job->context->isa->matmul(&task);
    }
}

/* Returns a token's score, from its output or its bound. */
static inline float score_of(const tw_topk_params *ranking, const float *out, int token) {
    return ranking->bias ? out[token] + ranking->bias[token] : out[token];
}

/* Returns the largest of a whole tile's values. Halving them lets the compiler use vectors. */
static inline float max_of_tile(const float *values) {
    float maxima[TW_TILE / 4];
    for (int i = 0; i < TW_TILE / 4; i++) {
        const float first_half = TW_MAX(values[i], values[i + 4]);
        const float second_half = TW_MAX(values[i + 8], values[i + 12]);
        maxima[i] = TW_MAX(first_half, second_half);
    }
    return TW_MAX(TW_MAX(maxima[0], maxima[1]), TW_MAX(maxima[2], maxima[3]));
}

/* Returns a bound on the scores of a tile's tokens, as the sampler will rank them. */
static float bound_of_tile(const tw_topk_params *ranking, const float *bounds, int first, int end) {
    if (!ranking->bias && !ranking->changes && end - first == TW_TILE) {
        return max_of_tile(bounds + first);
    }
    float largest = -INFINITY;
    for (int token = first; token < end; token++) {
        const int changes = ranking->changes ? ranking->changes[token] : 0;
        if (!(changes & TW_MASKED)) {
            const float bound = changes & TW_RAISED ? INFINITY : score_of(ranking, bounds, token);
            largest = TW_MAX(largest, bound);
        }
    }
    return largest;
}

/* Moves an entry of a max-heap down to its place. */
static void sift_down(tw_tile_bound *heap, int size, int index) {
    const tw_tile_bound entry = heap[index];
    for (int child = 2 * index + 1; child < size; child = 2 * index + 1) {
        if (child + 1 < size) {
            child += heap[child + 1].bound > heap[child].bound;
        }
        if (heap[child].bound <= entry.bound) {
            break;
        }
        heap[index] = heap[child];
        index = child;
    }
    heap[index] = entry;
}

/* Fills a max-heap with the tiles that have a token which is not masked, and returns its size. */
static int build_heap(const tw_matrix *matrix, const tw_topk_params *ranking, const float *bounds,
                      tw_tile_bound *heap) {
    int size = 0;
    for (int first = 0; first < matrix->rows; first += TW_TILE) {
        const int end = TW_MIN(matrix->rows, first + TW_TILE);
        const tw_tile_bound entry = {bound_of_tile(ranking, bounds, first, end), first / TW_TILE};
        if (entry.bound > -INFINITY) {
            heap[size] = entry;
            size++;
        }
    }
    for (int index = size / 2 - 1; index >= 0; index--) {
        sift_down(heap, size, index);
    }
    return size;
}

/* Adds a tile's exact scores to the k best so far, which are in descending order. A token that is
 * lowered or masked does not count, because it may rank below its score. */
static void rank_tile(const tw_matrix *matrix, const tw_topk_params *ranking, const float *out,
                      int tile, float *best) {
    for (int token = tile * TW_TILE; token < TW_MIN(matrix->rows, (tile + 1) * TW_TILE); token++) {
        const float score = score_of(ranking, out, token);
        const int changes = ranking->changes ? ranking->changes[token] : 0;
        int rank = ranking->k - 1;
        if (changes & (TW_LOWERED | TW_MASKED) || score <= best[rank]) {
            continue;
        }
        for (; rank > 0 && best[rank - 1] < score; rank--) {
            best[rank] = best[rank - 1];
        }
        best[rank] = score;
    }
}

/* Returns a score below which a token's logit is sure to be less than that of the k-th best. */
static float threshold_of(const tw_topk_params *ranking, float kth_best) {
    if (kth_best < -ranking->saturation) {
        return -INFINITY;
    }
    const float score = TW_MIN(kth_best, ranking->saturation);
    return score - THRESHOLD_MARGIN * (1 + fabsf(score));
}

int tw_linear_top_k(const tw_context *context, const tw_matrix *matrix, const float *x,
                    const tw_topk_params *ranking, float *out, void *workspace) {
    pass job = start_pass(context, matrix, x, 1, out, workspace);
    tw_tile_bound *heap = (void *)((uint8_t *)workspace + tw_prepared_bytes(matrix->cols, 1));
    const int num_candidates = build_heap(matrix, ranking, out, heap);
    float best[TW_MAX_TOP_K];
    for (int rank = 0; rank < ranking->k; rank++) {
        best[rank] = -INFINITY;
    }

    int size = num_candidates;
    for (int round_tiles = EXTRA_TILES + ranking->k;; round_tiles *= 2) {
        /* As in heapsort, each tile that leaves the heap goes to the place that this frees. */
        const float threshold = threshold_of(ranking, best[ranking->k - 1]);
        job.num_tiles = 0;
        while (job.num_tiles < round_tiles && size > 0 && heap[0].bound >= threshold) {
            const tw_tile_bound highest = heap[0];
            size--;
            heap[0] = heap[size];
            sift_down(heap, size, 0);
            heap[size] = highest;
            job.num_tiles++;
        }
        if (job.num_tiles == 0) {
            return num_candidates - size;
        }
        job.tiles = heap + size;
        tw_run_parallel(context, compute_tiles, &job);
        for (int i = 0; i < job.num_tiles; i++) {
            rank_tile(matrix, ranking, out, job.tiles[i].tile, best);
        }
    }
}
