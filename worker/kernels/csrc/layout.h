/* This header gives the sizes and offsets of the packed data: weights, inputs and KV cache pages.
 * tokenwell.h has diagrams of the weight formats and the pages. */
#ifndef TW_LAYOUT_H
#define TW_LAYOUT_H

#include "common.h"

enum {
    TW_TILES_PER_PANEL = TW_PANEL / TW_TILE,
    TW_SCALE_BYTES = 2 * TW_TILE, /* A tile's float16 scales take this many bytes in each block. */
    TW_INT8_COLUMN_BYTES = TW_TILE,
    TW_NIBBLE_COLUMN_BYTES = TW_TILE / 2,
    TW_LANE_BYTES = TW_LINE / TW_TILE, /* Each row of a tile has this many bytes of a line. */
    TW_ROW_GROUP = 8 /* The quantized blocks of this many input rows are interleaved. */
};

/* Returns the size of one block of one tile, in any format but AFFINE. */
static inline int tw_block_bytes(int format) {
    switch (format) {
    case TW_NIBBLE:
        return TW_SCALE_BYTES + TW_BLOCK * TW_NIBBLE_COLUMN_BYTES;
    case TW_INT8:
        return TW_SCALE_BYTES + TW_BLOCK * TW_INT8_COLUMN_BYTES;
    case TW_F32:
        return 4 * TW_TILE * TW_BLOCK;
    default:
        return 2 * TW_TILE * TW_BLOCK;
    }
}

/* Returns the number of columns in a span. In every format but AFFINE, a span is one block. */
static inline int tw_span_cols(const tw_matrix *matrix) {
    return matrix->format == TW_AFFINE ? matrix->span : TW_BLOCK;
}

/* Returns the number of spans in a tile. */
static inline int tw_num_spans(const tw_matrix *matrix) {
    return TW_CEIL_DIV(TW_ROUND_UP(matrix->cols, TW_BLOCK), tw_span_cols(matrix));
}

/* Returns the size of the scales and zero points that come before a quantized span's codes. */
static inline int tw_span_header_bytes(const tw_matrix *matrix) {
    return matrix->format == TW_AFFINE ? TW_SCALE_BYTES + TW_TILE : TW_SCALE_BYTES;
}

/* Returns the size of one whole span of one tile. */
static inline size_t tw_span_bytes(const tw_matrix *matrix) {
    if (matrix->format == TW_AFFINE) {
        return tw_span_header_bytes(matrix) + TW_TILE * matrix->span / 2;
    }
    return tw_block_bytes(matrix->format);
}

/* Returns the size of one tile. The last span of an AFFINE tile may be short. */
static inline size_t tw_tile_bytes(const tw_matrix *matrix) {
    int missing_cols =
        tw_num_spans(matrix) * tw_span_cols(matrix) - TW_ROUND_UP(matrix->cols, TW_BLOCK);
    return tw_num_spans(matrix) * tw_span_bytes(matrix) - TW_TILE * missing_cols / 2;
}

/* Returns the address of a tile. */
static inline uint8_t *tw_tile_data(const tw_matrix *matrix, size_t tile) {
    return matrix->data + tile * tw_tile_bytes(matrix);
}

/* Before a matmul, its input rows are "prepared": converted to the form that the weights' format
 * needs. For float weights, that is rows of floats, padded with zeros to whole blocks. For
 * quantized weights, each block of each row is quantized to int8, and eight rows are interleaved:
 *
 *   | rows 0..7 of block 0 | rows 0..7 of block 1 | ... | rows 8..15 of block 0 | ...
 *
 * An input block is one block of one row. */
typedef struct {
    int8_t values[TW_BLOCK];
    float scale;
    union {
        /* x86's dot products take unsigned weights, so the weights carry +128. To cancel that, a
         * sum starts at -128 times the sum of its inputs. avx2_quant.h keeps eight such sums. */
#if defined(TW_AVX2_QUANT)
        int16_t lane_offsets[4][2];
#else
        int32_t offset;
#endif
        /* AFFINE's zero points need the sum of the values, which is sums[0]. For spans of 32,
         * sums[0] covers only the second half of the block, and sums[1] covers the first. */
        float sums[2];
    };
} tw_input_block;

/* Returns a size that holds the prepared inputs of a matmul in any format. */
static inline size_t tw_prepared_bytes(int cols, int num_rows) {
    return (size_t)TW_ROUND_UP(num_rows, TW_ROW_GROUP) * TW_ROUND_UP(cols, TW_BLOCK) *
           sizeof(float);
}

/* Returns the size of one KV head's keys in one page of the cache. Any values follow them. */
static inline size_t tw_page_key_bytes(int format, int head_dim) {
    int element_bytes = format == TW_F32 ? 4 : 2;
    return (size_t)TW_PAGE * TW_ROUND_UP(head_dim, TW_LANES) * element_bytes;
}

#endif
