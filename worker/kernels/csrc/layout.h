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
    TW_BLOCK_LINES = TW_BLOCK / 8,     /* A block of nibbles has this many lines. */
    TW_KV_GROUP = 64, /* In an int8 KV cache, this many dimensions share a scale. */
    TW_ROW_GROUP = 8 /* The quantized blocks of this many input rows are interleaved. */
};

/* Returns the size of one block of one tile, in a format up to NIBBLE. For PLANES, this and the
 * two functions for tiles describe the high plane. */
static inline int tw_block_bytes(int format) {
    switch (format) {
    case TW_PLANES:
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

/* These are the ways in which a format shifts its weights. */
enum { TW_NO_MIN, TW_ZERO_POINT, TW_SUB_MINS };
/* A sub-scale is a byte: a signed integer, the exponent of a power of two, or an FP8 number. */
enum { TW_INTEGER, TW_EXPONENT, TW_E4M3 };
enum { TW_WIDE = -1 };

/* This describes a format that holds codes. */
typedef struct {
    int bits;
    /* The kernels multiply by the levels less this, and by a codebook's levels as they are. None of
     * those exceeds it in magnitude, unless it is 0. TW_WIDE stands for all of int8's range. */
    int center;
    bool has_codebook;
    int scale_bytes;    /* A span's scale is a float16 or a float32. */
    int num_sub_scales; /* A strip has up to two. */
    int sub_scale_type;
    int min;
} tw_block_format;

/* Returns the description of a format from INT8 on. */
TW_INLINE tw_block_format tw_block_format_of(int format) {
    static const tw_block_format formats[TW_NUM_FORMATS] = {
        [TW_INT8] = {8, TW_WIDE, false, 2, 0, TW_INTEGER, TW_NO_MIN},
        [TW_PLANES] = {4, 0, false, 2, 0, TW_INTEGER, TW_NO_MIN}, /* This is its high plane. */
        [TW_NIBBLE] = {4, TW_WIDE, true, 2, 0, TW_INTEGER, TW_NO_MIN},
        [TW_AFFINE] = {4, 0, false, 2, 0, TW_INTEGER, TW_ZERO_POINT},
        [TW_W8] = {8, TW_WIDE, false, 4, 0, TW_INTEGER, TW_NO_MIN},
        [TW_FP8] = {8, TW_WIDE, false, 4, 0, TW_INTEGER, TW_NO_MIN},
        [TW_Q4_0] = {4, 8, false, 2, 0, TW_INTEGER, TW_NO_MIN},
        [TW_Q5_0] = {5, 16, false, 2, 0, TW_INTEGER, TW_NO_MIN},
        [TW_Q8_0] = {8, TW_WIDE, false, 2, 0, TW_INTEGER, TW_NO_MIN},
        [TW_Q4_K] = {4, 0, false, 2, 1, TW_INTEGER, TW_SUB_MINS},
        [TW_Q5_K] = {5, 16, false, 2, 1, TW_INTEGER, TW_SUB_MINS},
        [TW_Q6_K] = {6, 32, false, 2, 2, TW_INTEGER, TW_NO_MIN},
        [TW_IQ4_NL] = {4, TW_WIDE, true, 2, 0, TW_INTEGER, TW_NO_MIN},
        [TW_IQ4_XS] = {4, TW_WIDE, true, 2, 1, TW_INTEGER, TW_NO_MIN},
        [TW_MXFP4] = {4, 12, true, 4, 1, TW_EXPONENT, TW_NO_MIN},
        [TW_NVFP4] = {4, 12, true, 4, 2, TW_E4M3, TW_NO_MIN},
    };
    return formats[format];
}

/* Returns the size of the scales that come before a span's strips. */
TW_INLINE int tw_span_header_bytes(const tw_block_format format) {
    return TW_TILE * format.scale_bytes + (format.min == TW_NO_MIN ? 0 : TW_SCALE_BYTES);
}

/* Returns the size of the sub-scales and mins that come before a strip's codes. */
TW_INLINE int tw_strip_header_bytes(const tw_block_format format) {
    return TW_TILE * (format.num_sub_scales + (format.min == TW_SUB_MINS ? 1 : 0));
}

/* Returns the size of one strip of one tile. */
TW_INLINE int tw_strip_bytes(const tw_block_format format) {
    return tw_strip_header_bytes(format) + TW_TILE * TW_STRIP * format.bits / 8;
}

/* Returns where an 8-bit code lies among the lines of its strip. */
static inline int tw_byte_code_offset(int format, int lane, int col) {
    if (format == TW_FP8) {
        return col * TW_TILE + lane;
    }
    return col / 4 * TW_LINE + lane * TW_LANE_BYTES + col % 4;
}

/* Returns the size of one tile. */
static inline size_t tw_tile_bytes(const tw_matrix *matrix) {
    const size_t cols = TW_ROUND_UP(matrix->cols, TW_BLOCK);
    if (matrix->format <= TW_NIBBLE) {
        return cols / TW_BLOCK * tw_block_bytes(matrix->format);
    }
    const tw_block_format format = tw_block_format_of(matrix->format);
    return TW_CEIL_DIV(cols, matrix->span) * tw_span_header_bytes(format) +
           cols / TW_STRIP * tw_strip_bytes(format);
}

/* Returns the address of a tile. */
static inline uint8_t *tw_tile_data(const tw_matrix *matrix, size_t tile) {
    return matrix->data + tile * tw_tile_bytes(matrix);
}

/* Returns the number of a matrix's tiles, with those that are only padding. */
static inline size_t tw_num_padded_tiles(const tw_matrix *matrix) {
    return TW_ROUND_UP(matrix->rows, TW_PANEL) / TW_TILE;
}

/* Returns the number of tiles in each of `num_streams` equal parts of a matrix, which is 1, 2 or 4.
 * The last parts may end in tiles that are only padding. */
static inline int tw_tiles_per_stream(const tw_matrix *matrix, int num_streams) {
    return TW_CEIL_DIV(matrix->rows, TW_TILE * num_streams);
}

/* Returns the size of one tile of a PLANES matrix's low plane. */
static inline size_t tw_low_tile_bytes(const tw_matrix *matrix) {
    return TW_LINE + (size_t)TW_CEIL_DIV(matrix->cols, TW_BLOCK) * TW_BLOCK_LINES * TW_LINE;
}

/* Returns the address of a tile of the low plane. Its first line holds the rows' norms. */
static inline uint8_t *tw_low_tile_data(const tw_matrix *matrix, size_t tile) {
    return tw_tile_data(matrix, tw_num_padded_tiles(matrix)) + tile * tw_low_tile_bytes(matrix);
}

/* Returns whether a format's matmul reads its inputs as floats, and works on whole panels. */
static inline bool tw_is_float_format(int format) {
    return format < TW_INT8 || format == TW_FP8;
}

/* Before a matmul, its input rows are "prepared": converted to the form that the weights' format
 * needs. For float weights, that is rows of floats, padded with zeros to whole blocks. For
 * INT8, PLANES and NIBBLE, each block of a row is quantized to int8, and 8 rows are interleaved:
 *
 *   | rows 0..7 of block 0 | rows 0..7 of block 1 | ... | rows 8..15 of block 0 | ...
 *
 * An input block is one block of one row. */
typedef struct {
    int8_t values[TW_BLOCK];
    float scale;
    /* x86's dot products take unsigned weights, so the weights carry an offset. To cancel that,
     * a sum starts at minus the offset times the sum of its inputs. AVX2 has a sum for each run. */
#if defined(TW_AVX2_QUANT)
    int32_t corrections[4];
#else
    int32_t correction;
#endif
} tw_input_block;

/* An input strip is the same for the block formats, whose inputs are quantized strip by strip. */
typedef struct {
    int8_t values[TW_STRIP];
    float scale;
    float minus_sum;        /* The weights' mins are multiplied by this. */
    int32_t corrections[2]; /* The second is used if each half of the strip is summed alone. */
} tw_input_strip;

/* Returns a size that holds the prepared inputs of a matmul in any format. */
static inline size_t tw_prepared_bytes(int cols, int num_rows) {
    return (size_t)TW_ROUND_UP(num_rows, TW_ROW_GROUP) * TW_ROUND_UP(cols, TW_BLOCK) *
           sizeof(float);
}

/* Returns the size of one element of a key or a value, in a KV cache of this format. */
static inline int tw_cache_element_bytes(int format) {
    if (format == TW_INT8) {
        return 1;
    }
    return format == TW_F32 ? 4 : 2;
}

/* Returns where the scales of an int8 page's keys or values start, counted from those. */
static inline size_t tw_page_scales_offset(int head_dim) {
    return (size_t)TW_PAGE * TW_ROUND_UP(head_dim, TW_LANES);
}

/* Returns the size of one KV head's keys in one page of the cache. Any values follow them. */
static inline size_t tw_page_key_bytes(int format, int head_dim) {
    if (format == TW_INT8) {
        size_t num_scales = (size_t)TW_PAGE * TW_CEIL_DIV(head_dim, TW_KV_GROUP);
        return tw_page_scales_offset(head_dim) + num_scales * sizeof(float);
    }
    return (size_t)TW_PAGE * TW_ROUND_UP(head_dim, TW_LANES) * tw_cache_element_bytes(format);
}

#endif
