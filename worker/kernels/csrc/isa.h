/* This header declares the kernels that each instruction set (ISA) provides, and their tasks. */
#ifndef TW_ISA_H
#define TW_ISA_H

#include "layout.h"

enum {
    /* A matmul task has at most this many input rows. They stay in L2 while weights stream past. */
    TW_MAX_TASK_ROWS = 96,
    /* An attention task has at most this many query vectors. */
    TW_MAX_TASK_QUERIES = 48,
    /* At most this many input rows share one pass over an adapter's matrices. */
    TW_MAX_LORA_ROWS = 4
};

/* A matmul task multiplies input rows [first_row, end_row) by panels [first_panel, end_panel). */
typedef struct {
    const tw_matrix *matrix;
    const void *inputs; /* The inputs are as tw_isa.prepare_row left them. */
    float *out;
    size_t out_stride;
    int first_row;
    int end_row;
    int first_panel;
    int end_panel;
    int accumulate; /* If this is set, the result is added to `out`. */
} tw_matmul_task;

/* An attention task holds queries that read one KV head of one sequence, in order of position. */
typedef struct {
    const uint8_t *pages; /* These are the pages of this layer and this KV head. */
    size_t page_stride;
    const int32_t *page_table;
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
    void (*prepare_row)(const tw_matrix *matrix, const float *x, int row, void *inputs);
    void (*matmul)(const tw_matmul_task *task);
    void (*add_lora)(const tw_matrix *matrix, const tw_lora *lora, const float *x, size_t x_stride,
                     int num_rows, float *out, size_t out_stride);
    void (*attend)(const tw_attention_task *task);
    void (*convolve)(const tw_conv_task *task);
    void (*scan)(const tw_scan_task *task);
    void (*l2_normalize)(float *x, int count, float length);
    void (*normalize_group)(const tw_norm *norm, int first_weight, const float *x, float *out);
    void (*activate)(int activation, float *x, const float *multiplier, int count);
    void (*clamped_swiglu)(const tw_mlp *mlp, float *x, const float *multiplier, int count);
    void (*to_float16)(const float *x, int count, uint16_t *out);
} tw_isa;

#endif
