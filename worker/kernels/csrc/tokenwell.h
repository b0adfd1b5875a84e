/* The CPU kernels' interface. structures.py mirrors these structures for ctypes.
 *
 * Every kernel computes an output element by one fixed sequence of operations,
 * whatever the number of rows or threads. That is what makes a request's logits
 * independent of its neighbours: keep it so.
 */
#ifndef TOKENWELL_H
#define TOKENWELL_H

#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32)
#define TW_API __declspec(dllexport)
#else
#define TW_API __attribute__((visibility("default")))
#endif

enum {
    TW_TILE = 16,  /* output rows stored side by side, one per vector lane */
    TW_PANEL = 64, /* output rows are padded to a multiple of this */
    TW_BLOCK = 64, /* inputs that share a scale; inputs are padded to a multiple */
    TW_PAGE = 16,  /* tokens in a cache page */
    TW_MAX_HEAD_DIM = 256,
    TW_MAX_RANK = 1024
};

/* A matrix is a run of tiles; a tile is a run of blocks. With w(r, k) the weight
 * of the tile's row r and the block's input k, one block holds:
 *
 *   F32, F16  for each k       | w(0,k) | w(1,k) | ... | w(15,k) |
 *
 *   BF16      for each even k  | w(0,k) w(0,k+1) | ... | w(15,k) w(15,k+1) |
 *
 *   INT8      16 float16 scales, one per row, then
 *             for k = 0, 4 ... | w(0,k..k+3) | ... | w(15,k..k+3) |    64 bytes
 *
 *   NIBBLE    16 float16 scales, then indices into the codebook:
 *             for k = 0, 8 ... | row 0 | ... | row 15 |                64 bytes
 *                                  |
 *                byte j of 4:  high nibble w(r,k+4+j), low nibble w(r,k+j)
 *
 * A quantised weight is its int8 value * its block's scale * the matrix's scale.
 *
 * An AFFINE tile is a run of spans instead, each of 32 inputs or a multiple of 64. The last may
 * be shorter.
 *
 *   AFFINE    16 float16 scales, 16 bytes of zero points, then nibbles as above
 *
 * Its weight is (nibble - zero point) * its span's scale * the matrix's scale.
 */
enum { TW_F32, TW_F16, TW_BF16, TW_INT8, TW_NIBBLE, TW_AFFINE };

/* What an adapter adds to a product: x times `a` transposed, times `b` transposed. Both are tiles
 * of F32 or F16, with no padding but that of their rows to 16 and of their inputs to 2. */
typedef struct {
    const uint8_t *a, *b;
    int32_t format, rank; /* rank 0 adds nothing */
} tw_delta;

typedef struct {
    uint8_t *data;
    const float *bias; /* `rows` values, or NULL */
    int32_t format, rows, cols;
    float scale;
    int8_t codebook[16];
    const int32_t *order;   /* AFFINE: the input that each stored column takes, or NULL */
    const tw_delta *deltas; /* one for each adapter, or NULL; only tw_step reads them */
    int32_t span;           /* AFFINE */
} tw_matrix;

/* Codes as a checkpoint holds them: that of row r and column k is at bit
 * (row_at[r] + col_at[k]) ^ flip of `data`, and lies within one byte. */
typedef struct {
    const uint8_t *data;
    const int64_t *row_at, *col_at;
    const uint16_t *scales; /* float16 [rows][blocks or spans] */
    const uint8_t *zeros;   /* the same shape; only for AFFINE */
    int32_t bits, flip;
} tw_codes;

/* GOMP_parallel's signature: runs `body` on a team of threads and waits for it. */
typedef void (*tw_launcher)(void (*body)(void *), void *arg, unsigned threads, unsigned flags);

typedef struct {
    const struct tw_isa *isa;
    tw_launcher launch; /* the host's OpenMP runtime, or NULL for our own pool */
    int32_t threads;
} tw_context;

/* The decoder's parts. ../../runners/fused/decoder.py says what their fields mean. A part that is
 * all zeros is absent, as is a matrix with no rows. */

typedef struct {
    const float *weight, *bias; /* `size` values each; the bias may be NULL */
    int32_t size, span, centred;
    float epsilon;
} tw_norm;

/* A layer's cache is [kv head][page], in float16 or float32. With `dim` the head
 * size rounded up to 16, a page holds its keys transposed, then its values:
 *
 *   | dim x 16 tokens | 16 tokens x dim |
 */
typedef struct {
    tw_matrix qkv[3], out;
    tw_norm q_norm, k_norm;
    const float *slopes; /* per head, or NULL */
    uint8_t *cache;
    int32_t count, kv_count, dim, q_stride, k_offset, v_offset, kv_stride;
    int32_t rotary_dim, rotary_adjacent, first_angle, window;
    float scale, cap, clip;
} tw_attention;

enum { TW_SILU, TW_GELU, TW_GELU_TANH, TW_RELU, TW_RELU2 };

typedef struct {
    tw_matrix up[2], down;
    int32_t activation, activated; /* which half gates the other; -1 if there is no gate */
} tw_dense;

typedef struct {
    tw_matrix router, shared_gate;
    const tw_dense *each; /* one for each of the router's rows */
    const float *bias;
    int32_t chosen, sigmoid, normalised;
    float scale;
} tw_experts;

typedef struct {
    tw_norm before, after;
    float scale;
} tw_branch;

typedef struct {
    tw_attention attention;
    tw_dense dense;
    tw_experts experts;
    tw_branch around_attention, around_feed_forward;
    int32_t parallel;
} tw_layer;

typedef struct {
    const tw_layer *layers;
    tw_norm first_norm, final_norm;
    int32_t cache_format, pages, depth, width;
    int32_t angles; /* in a row of tw_batch.angles */
} tw_model;

/* Consecutive tokens of one sequence. `table` indexes tw_batch.page_tables. */
typedef struct {
    int32_t row, count, position, table, adapter;
} tw_chunk;

typedef struct {
    float *hidden;       /* [rows][width]: embeddings in, normed final states out */
    const float *angles; /* a layer finds its cosines, then its sines, at `first_angle` of a row */
    const tw_chunk *chunks;
    const int32_t *page_tables;
    int32_t rows, chunk_count;
} tw_batch;

/* The index-th instruction set that this CPU can run, best first, or NULL. */
TW_API const struct tw_isa *tw_isa_at(int index);
TW_API const char *tw_isa_name(const struct tw_isa *isa);

TW_API size_t tw_matrix_bytes(const tw_matrix *m);

/* Quantises rows [first, first + count) into a zeroed INT8 or NIBBLE matrix.
 * `ranges` ([count][blocks]) is what each block is divided by, `scales` the
 * float16 bits stored with it, and `bounds` the 15 midpoints of the codebook. */
TW_API void tw_quantize(const tw_context *c, const tw_matrix *m, int first, int count,
                        const float *values, const float *ranges, const uint16_t *scales,
                        const float *bounds);

/* Copies saved codes into a zeroed INT8, NIBBLE or AFFINE matrix. */
TW_API void tw_fill(const tw_context *c, const tw_matrix *m, const tw_codes *codes);

/* out[count][m->cols] = the given rows of m, which must exist. */
TW_API void tw_unpack(const tw_matrix *m, const int64_t *ids, int count, float *out);

/* y[rows][m->rows] = x[rows][m->cols] times m transposed, plus the bias. */
TW_API size_t tw_linear_bytes(const tw_matrix *m, int rows);
TW_API void tw_linear(const tw_context *c, const tw_matrix *m, const float *x, int rows, float *y,
                      void *workspace);

/* Runs every layer over a batch, writing its keys and values to the cache. */
TW_API size_t tw_step_bytes(const tw_model *m, int rows);
TW_API void tw_step(const tw_context *c, const tw_model *m, const tw_batch *b, void *workspace);

#endif
