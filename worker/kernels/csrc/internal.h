/* What the kernels' source files share. */
#ifndef TW_INTERNAL_H
#define TW_INTERNAL_H

#include <math.h>
#include <string.h>

#include "tokenwell.h"

#if defined(__x86_64__) || defined(_M_X64)
#define TW_X86 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define TW_ARM 1
/* Only GCC can turn the dot-product intrinsics on for one file in all versions. */
#if defined(__ARM_FEATURE_DOTPROD) || (defined(__linux__) && !defined(__clang__))
#define TW_ARM_DOT 1
#endif
#endif

#if defined(_MSC_VER) && !defined(__clang__)
#define TW_INLINE static __forceinline
#define TW_OUTLINE static __declspec(noinline)
#define TW_UNROLL
#else
#define TW_INLINE static inline __attribute__((always_inline))
#define TW_OUTLINE static __attribute__((noinline))
#define TW_UNROLL _Pragma("GCC unroll 16")
#endif

#define TW_MIN(a, b) ((a) < (b) ? (a) : (b))
#define TW_MAX(a, b) ((a) > (b) ? (a) : (b))
#define TW_CEIL(a, b) (((a) + (b) - 1) / (b))
#define TW_PAD(a, b) (TW_CEIL(a, b) * (b))

enum {
    TW_SCALE_BYTES = 2 * TW_TILE,
    TW_GROUP = 8,   /* input rows whose quantised blocks are interleaved */
    TW_ROW_BLOCK = 96, /* input rows of one task: they stay in L2 while weights stream past */
    TW_THIN_ROWS = 4, /* input rows that share one pass over an adapter's matrices */
    TW_QUERIES = 48 /* most query vectors in one attention task */
};

#define TW_BLOCK_BYTES(format)                                      \
    ((format) == TW_NIBBLE ? TW_SCALE_BYTES + TW_TILE * TW_BLOCK / 2 \
     : (format) == TW_INT8 ? TW_SCALE_BYTES + TW_TILE * TW_BLOCK     \
     : (format) == TW_F32  ? 4 * TW_TILE * TW_BLOCK                  \
                           : 2 * TW_TILE * TW_BLOCK)

/* A span is the inputs that share a scale: a block, in all formats but one. */
static inline int tw_span(const tw_matrix *m) { return m->format == TW_AFFINE ? m->span : TW_BLOCK; }
static inline int tw_spans(const tw_matrix *m) { return TW_CEIL(TW_PAD(m->cols, TW_BLOCK), tw_span(m)); }
static inline int tw_head_bytes(const tw_matrix *m) { return TW_SCALE_BYTES + TW_TILE * (m->format == TW_AFFINE); }

static inline size_t tw_span_bytes(const tw_matrix *m) {
    return m->format == TW_AFFINE ? tw_head_bytes(m) + TW_TILE * m->span / 2 : TW_BLOCK_BYTES(m->format);
}

static inline size_t tw_tile_bytes(const tw_matrix *m) {
    int unused = tw_spans(m) * tw_span(m) - TW_PAD(m->cols, TW_BLOCK);
    return tw_spans(m) * tw_span_bytes(m) - TW_TILE * unused / 2;
}

static inline uint8_t *tw_tile(const tw_matrix *m, size_t tile) { return m->data + tile * tw_tile_bytes(m); }

/* Inputs to a quantised matrix, laid out [row / 8][block][row % 8]. */
typedef struct {
    int8_t values[TW_BLOCK];
    float scale;
    union {
        /* -128 times sums of the values, for dot products that take unsigned weights. */
#if defined(OWN_QUANT)
        int16_t starts[4][2];
#else
        int32_t offset;
#endif
        float sums[2]; /* for zero points: of all values; or, for spans of 32, of the last and first half */
    };
} tw_input_block;

/* Part of a product: input rows [row, row_end) by panels [panel, panel_end). */
typedef struct {
    const tw_matrix *matrix;
    const void *inputs; /* as tw_isa.prepare left them */
    float *out;
    size_t stride;
    int row, row_end, panel, panel_end;
    int accumulate;
} tw_product;

/* Queries that read one KV head of one sequence, in order of position. */
typedef struct {
    const uint8_t *pages; /* this layer's and head's */
    const int32_t *table;
    int format, head_dim, window, count;
    float cap;
    const float *query[TW_QUERIES];
    float *out[TW_QUERIES];
    int position[TW_QUERIES];
    float slope[TW_QUERIES];
} tw_queries;

typedef struct tw_isa {
    const char *name;
    /* Converts one input row to the form that `multiply` reads for `m`. */
    void (*prepare)(const tw_matrix *m, const float *x, int row, void *inputs);
    void (*multiply)(const tw_product *p);
    /* Adds an adapter's part of a product to at most TW_THIN_ROWS rows. */
    void (*adapt)(const tw_matrix *m, const tw_lora *d, const float *x, size_t x_stride, int rows,
                  float *out, size_t stride);
    void (*attend)(const tw_queries *a);
    void (*norm)(const tw_norm *n, int first_weight, const float *x, float *out); /* one span */
    void (*activate)(int kind, float *x, const float *times, int n);             /* or NULL */
    void (*to_half)(const float *x, int n, uint16_t *out); /* n is a multiple of 16 */
} tw_isa;

/* A team works through phases of independent tasks. Every thread runs the same
 * code, `while ((task = tw_next(w, count)) >= 0)` for each phase, and leaves a
 * loop only when all its tasks are done. A phase waits for tasks, not threads,
 * so it completes with any number of them. */
typedef struct tw_worker tw_worker;
void tw_parallel(const tw_context *c, void (*body)(tw_worker *w, const void *arg), const void *arg);
int tw_next(tw_worker *w, int count);

/* One phase: the product of prepared inputs with matrices laid side by side. */
void tw_multiply(tw_worker *w, const tw_context *c, const tw_matrix *matrices, int count,
                 const void *inputs, int rows, float *out, size_t stride, int accumulate);

static inline size_t tw_input_bytes(int cols, int rows) {
    return (size_t)TW_PAD(rows, TW_GROUP) * TW_PAD(cols, TW_BLOCK) * sizeof(float);
}

static inline size_t tw_page_bytes(int format, int head_dim) {
    return (size_t)2 * TW_PAGE * TW_PAD(head_dim, 16) * (format == TW_F32 ? 4 : 2);
}

#endif
