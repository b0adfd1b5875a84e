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
    const int32_t *page_table;
    int cache_format;
    int head_dim;
    int sliding_window;
    int num_queries;
    float softcap;
    const float *query[TW_MAX_TASK_QUERIES];
    float *out[TW_MAX_TASK_QUERIES];
    int position[TW_MAX_TASK_QUERIES];
    float alibi_slope[TW_MAX_TASK_QUERIES];
} tw_attention_task;

/* An ISA is the table of one instruction set's kernels. kernels.h fills it, and the kernel_*.h
 * files document each function. */
typedef struct tw_isa {
    const char *name;
    void (*prepare_row)(const tw_matrix *matrix, const float *x, int row, void *inputs);
    void (*matmul)(const tw_matmul_task *task);
    void (*add_lora)(const tw_matrix *matrix, const tw_lora *lora, const float *x, size_t x_stride,
                     int num_rows, float *out, size_t out_stride);
    void (*attend)(const tw_attention_task *task);
    void (*normalize_group)(const tw_norm *norm, int first_weight, const float *x, float *out);
    void (*activate)(int activation, float *x, const float *multiplier, int count);
    void (*to_float16)(const float *x, int count, uint16_t *out);
} tw_isa;

#endif
