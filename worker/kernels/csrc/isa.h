/* This header declares the kernels that each instruction set (ISA) provides, and their tasks. */
#ifndef TW_ISA_H
#define TW_ISA_H

#include "layout.h"

enum {
    /* Up to this many input rows, a matmul is bound by memory. It may then read its weights as
     * several runs of addresses, or "streams", at once. */
    TW_MAX_STREAMED_ROWS = 4,
    /* An attention task has at most this many query vectors. */
    TW_MAX_TASK_QUERIES = 48,
    /* At most this many input rows share one pass over an adapter's matrices. */
    TW_MAX_LORA_ROWS = 4,
    /* Attention takes the keys of this many pages at a time. */
    TW_KEY_BLOCK_PAGES = 4,
    /* Attention is computed over each segment of this many positions alone, and then merged. */
    TW_KEY_SEGMENT = 512
};

/* A matmul task multiplies input rows [first_row, end_row) by tiles [first_tile, end_tile).
 * Its first row starts a row group. For float weights, its first tile starts a panel.
 *
 * The task may cut the matrix into `num_streams` equal parts, which it reads side by side. Its
 * tiles are then those of the first part, and the same ones of every other. kernel_streams.h says
 * why. */
typedef struct {
    const tw_matrix *matrix;
    const void *inputs; /* The inputs are as tw_isa.prepare_row left them. */
    float *out;
    size_t out_stride;
    int first_row;
    int end_row;
    int first_tile;
    int end_tile;
    int num_streams;
    int accumulate; /* If this is set, the result is added to `out`. */
} tw_matmul_task;

/* These are what an upper bound adds to the dot product of one input block with the high plane. */
typedef struct {
    float offset;
    float norm; /* This is multiplied by the norm that the low plane stores for the weights' row. */
} tw_bound_terms;

/* This is what the upper bounds need besides the prepared inputs. kernel_bounds.h explains it. */
typedef struct {
    tw_bound_terms *terms; /* The shape is [blocks][TW_MAX_BOUND_ROWS]. */
    int32_t *low_lines;    /* These lines of each low tile are read, at most one for each block. */
    float *line_energies;  /* This has room for a value for each line of a tile. */
    int num_low_lines;
} tw_bound_inputs;

/* Returns the size of those three arrays together, for a matrix with so many columns. */
static inline size_t tw_bound_inputs_bytes(int cols) {
    size_t bytes_per_block = TW_MAX_BOUND_ROWS * sizeof(tw_bound_terms) + sizeof(int32_t) +
                             TW_BLOCK_LINES * sizeof(float);
    return TW_CEIL_DIV(cols, TW_BLOCK) * bytes_per_block;
}

/* A softmax state is one query's result over some keys. It fills whole cache lines. */
typedef struct {
    float weight_sums[TW_LANES]; /* The lanes are added together at the end. */
    float max_score;
    float padding[TW_LANES - 1];
    float weighted_values[TW_MAX_HEAD_DIM];
} tw_softmax_state;

/* An attention task holds queries that read one KV head of one sequence, in order of position. */
typedef struct {
    const uint8_t *pages; /* These are the pages of this layer and this KV head. */
    size_t page_stride;
    const int32_t *page_table;
    const uint8_t *next_task_pages[TW_KEY_BLOCK_PAGES]; /* These are only prefetched. */
    int cache_format;
    int head_dim;
    int latent_rank; /* Unless this is 0, the values are this many leading channels of the keys. */
    int sliding_window;
    int num_queries;
    float softcap;
    bool has_sinks;
    const float *query[TW_MAX_TASK_QUERIES];
    float *out[TW_MAX_TASK_QUERIES];
    int position[TW_MAX_TASK_QUERIES];
    int last_key[TW_MAX_TASK_QUERIES]; /* This is the position, except in a bidirectional image. */
    float alibi_slope[TW_MAX_TASK_QUERIES];
    float sink[TW_MAX_TASK_QUERIES];
} tw_attention_task;

/* These are consecutive tokens of one sequence, as a recurrent kernel needs to know them. */
typedef struct {
    int num_tokens;
    bool is_first;      /* The sequence starts here, so the state counts as zero. */
    bool updates_state; /* Draft tokens leave the state as it is. */
} tw_scan_tokens;

/* A convolution task covers one run of channels. Each pointer is to the run's first channel. */
typedef struct {
    const tw_conv *conv;
    const tw_conv_run *run;
    tw_scan_tokens tokens;
    const float *input;
    size_t input_stride;
    float *past_inputs;
    float *out;
    size_t out_stride;
} tw_conv_task;

/* These are the two factors that one token applies to one head's state. */
typedef struct {
    float decay;
    float strength;
} tw_scan_gates;

/* A scan task covers one head of linear attention. Each pointer is to the first token's values. */
typedef struct {
    tw_scan_tokens tokens;
    const float *query;
    const float *key;
    const float *value;
    const tw_scan_gates *gates;
    size_t input_stride; /* This is in floats, and applies to all four inputs. */
    float *state;
    float *out;
    size_t out_stride;
    int key_dim;
    int value_dim;
    bool is_delta_rule;
    float skip;
} tw_scan_task;

/* An ISA is the table of one instruction set's kernels. kernels.h fills it, and the kernel_*.h
 * files document each function. */
typedef struct tw_isa {
    const char *name;
    int max_streams;
    int max_task_rows; /* A matmul task may have up to this many input rows. */
    int max_codebook_value;
    void (*prepare_row)(const tw_matrix *matrix, const float *x, int row, void *inputs);
    void (*matmul)(const tw_matmul_task *task);
    void (*prepare_bounds)(const tw_matrix *matrix, const void *inputs, int num_rows,
                           float outlier_ratio, tw_bound_inputs *bound_inputs);
    void (*bound_outputs)(const tw_matmul_task *task, const tw_bound_inputs *bound_inputs);
    void (*add_lora)(const tw_matrix *matrix, const tw_lora *lora, const float *x, size_t x_stride,
                     int num_rows, float *out, size_t out_stride);
    void (*attend)(const tw_attention_task *task);
    void (*attend_segment)(const tw_attention_task *task, int segment, tw_softmax_state *states);
    void (*merge_segments)(const tw_attention_task *task, const tw_softmax_state *states,
                           int num_segments);
    void (*convolve)(const tw_conv_task *task);
    void (*scan)(const tw_scan_task *task);
    void (*l2_normalize)(float *x, int count, float length);
    void (*normalize_group)(const tw_norm *norm, int first_weight, const float *x, float *out);
    void (*activate)(int activation, float *x, const float *multiplier, int count);
    void (*clamped_swiglu)(const tw_mlp *mlp, float *x, const float *multiplier, int count);
    void (*to_float16)(const float *x, int count, uint16_t *out);
    float (*to_int8)(const float *x, int count, int8_t *out);
} tw_isa;

#endif
