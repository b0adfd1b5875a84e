/* These are the entry points of the matmul, and what its formats share.
 *
 * Each vector lane computes one output, so no sum ever crosses lanes, and an output is the same
 * bits however many rows are multiplied at once.
 */

/* Writes sums, shaped [num_rows][num_tiles][16], to the task's output, and adds the bias. */
TW_NOINLINE void write_outputs(const tw_matmul_task *task, int first_row, int num_rows,
                               int first_tile, int num_tiles, const float *sums) {
    const tw_matrix *matrix = task->matrix;
    if (num_tiles == 1 && (first_tile + 1) * TW_TILE <= matrix->rows && !matrix->bias) {
        /* This is the usual case, which needs none of the checks below. */
        const size_t stride = task->out_stride;
        const bool accumulates = task->accumulate;
        float *out = task->out + first_row * stride + first_tile * TW_TILE;
        for (int r = 0; r < num_rows; r++, out += stride) {
            f32x16 result = vec_load(sums + r * TW_TILE);
            vec_store(out, accumulates ? vec_add(result, vec_load(out)) : result);
        }
        return;
    }
    for (int r = 0; r < num_rows; r++) {
        for (int t = 0; t < num_tiles && (first_tile + t) * TW_TILE < matrix->rows; t++) {
            int first_output = (first_tile + t) * TW_TILE;
            int remaining = matrix->rows - first_output;
            float *out = task->out + (first_row + r) * task->out_stride + first_output;
            f32x16 result = vec_load(sums + (r * num_tiles + t) * TW_TILE);
            if (matrix->bias) {
                result = vec_add(result, vec_load_partial(matrix->bias + first_output, remaining));
            }
            if (task->accumulate) {
                result = vec_add(result, vec_load_partial(out, remaining));
            }
            vec_store_partial(out, result, remaining);
        }
    }
}

/* Scales one tile's totals, of which there is one for each of the task's rows, and writes them. */
TW_NOINLINE void write_tile(const tw_matmul_task *task, int tile, f32x16 *totals) {
    const int num_rows = task->end_row - task->first_row;
    for (int row = 0; row < num_rows; row++) {
        totals[row] = vec_mul(totals[row], vec_broadcast(task->matrix->scale));
    }
    write_outputs(task, task->first_row, num_rows, tile, 1, (const float *)totals);
}

/* These are the running totals of one tile of each stream, for each input row. */
typedef f32x16 stream_totals[MAX_STREAMS][TW_MAX_STREAMED_ROWS];

/* Prefetches the place of one tile's outputs, so that writing them does not stall. If they span two
 * cache lines, it takes the second, since the first usually came with the tile before. */
TW_INLINE void prefetch_tile_outputs(const tw_matmul_task *task, const int rows, int tile) {
    const size_t last_output = (size_t)(tile + 1) * TW_TILE - 1;
    for (int r = 0; r < rows; r++) {
        prefetch_for_write(task->out, (task->first_row + r) * task->out_stride + last_output);
    }
}

/* Prefetches the place of the outputs of one tile of each stream. */
TW_INLINE void prefetch_outputs(const tw_matmul_task *task, const stream_plan *streams,
                                const int rows, int tile) {
    for (int stream = 0; stream < streams->count; stream++) {
        prefetch_tile_outputs(task, rows, tile + stream * streams->tiles_apart);
    }
}

/* Sets the totals of `rows` input rows to zero. */
TW_INLINE void clear_stream_totals(const int rows, stream_totals totals) {
    TW_UNROLL
    for (int stream = 0; stream < MAX_STREAMS; stream++) {
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            totals[stream][r] = vec_broadcast(0);
        }
    }
}

/* Returns the index of a row's first quantized input block or strip. Its later ones follow at
 * intervals of TW_ROW_GROUP, as the diagram in layout.h shows. */
TW_INLINE size_t first_input_block(unsigned row, int num_blocks) {
    return (size_t)(row / TW_ROW_GROUP) * num_blocks * TW_ROW_GROUP + row % TW_ROW_GROUP;
}

#include "kernel_float.h"
#if defined(TW_AVX2_QUANT)
#include "avx2_quant.h"
#else
#include "kernel_quant.h"
#endif
#include "kernel_block_inputs.h"
#include "kernel_blocks.h"

/* Quantizes one input row for INT8 or NIBBLE weights, into its place among the prepared inputs. */
TW_INLINE void prepare_quant_row(const int format, const float *x, int cols, int row,
                                 tw_input_block *inputs) {
    tw_input_block *block = inputs + first_input_block(row, TW_CEIL_DIV(cols, TW_BLOCK));
    for (int col = 0; col < cols; col += TW_BLOCK) {
        /* Passing a constant size lets the compiler specialize the call for whole blocks. */
        if (cols - col >= TW_BLOCK) {
            quantize_input_block(format, x + col, TW_BLOCK, block);
        } else {
            quantize_input_block(format, x + col, cols - col, block);
        }
        block += TW_ROW_GROUP;
    }
}

/* Converts one input row to the form that `matmul` reads for this matrix, and stores it as row
 * `row` of `inputs`. See layout.h for those forms. */
static void prepare_row(const tw_matrix *matrix, const float *x, int row, void *inputs) {
    const int cols = matrix->cols;
    if (tw_is_float_format(matrix->format)) {
        prepare_float_row(matrix, x, (float *)inputs + (size_t)row * TW_ROUND_UP(cols, TW_BLOCK));
        return;
    }
    if (matrix->format > TW_NIBBLE) {
        prepare_block_row(matrix, x, row, inputs);
        return;
    }
    if (matrix->format == TW_NIBBLE) {
        prepare_quant_row(TW_NIBBLE, x, cols, row, inputs);
    } else {
        prepare_quant_row(TW_INT8, x, cols, row, inputs);
    }
}

/* Runs a matmul task, with the kernel for its matrix's format. */
static void matmul(const tw_matmul_task *task) {
    switch (task->matrix->format) {
    case TW_FP8:
        float_matmul(task, TW_FP8);
        break;
    case TW_NIBBLE:
        quant_matmul(task, TW_NIBBLE);
        break;
    case TW_INT8:
        quant_matmul(task, TW_INT8);
        break;
    case TW_PLANES:
        quant_matmul(task, TW_PLANES);
        break;
    case TW_BF16:
        float_matmul(task, TW_BF16);
        break;
    case TW_F16:
        float_matmul(task, TW_F16);
        break;
    case TW_F32:
        float_matmul(task, TW_F32);
        break;
    default:
        block_matmul(task);
    }
}
