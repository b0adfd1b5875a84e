/* This header is the public interface of the CPU kernels. ../structures.py mirrors it for ctypes.
 *
 * The kernels are batch-invariant: each computes an output element by one fixed sequence of
 * operations, whatever the number of rows or threads. That is what makes a request's logits
 * independent of the other requests in its batch, and every change must keep it so.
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
    TW_TILE = 16,  /* A tile is this many weight rows, stored side by side, one per vector lane. */
    TW_PANEL = 64, /* A matrix's rows are padded to a multiple of this: a panel of four tiles. */
    TW_BLOCK = 64, /* A block is this many columns. A matrix is padded to whole blocks. */
    TW_STRIP = 32, /* A strip is this many columns, which are unpacked together. */
    TW_PAGE = 16,  /* A page of the KV cache holds this many tokens. */
    TW_MAX_HEAD_DIM = 576,
    TW_MAX_INPUT_MATRICES = 4, /* A mixer multiplies its input by at most this many matrices. */
    TW_MAX_CONV_TAPS = 8,
    TW_MAX_CONV_RUN = 512,
    TW_MAX_EXPERT_GROUPS = 64,
    TW_MAX_BOUND_ROWS = 4,
    TW_MAX_TOP_K = 64,
    TW_MAX_LORA_RANK = 1024
};

/* These are the weight formats. A matrix is stored tile after tile, and a tile block after block.
 * With w(r, k) the weight in row r of the tile and column k of the block, one block holds:
 *
 *   F32, F16  for each k       | w(0,k) | w(1,k) | ... | w(15,k) |
 *
 *   BF16      for each even k  | w(0,k) w(0,k+1) | ... | w(15,k) w(15,k+1) |
 *
 *   INT8      16 float16 scales, one per row, then
 *             for k = 0, 4 ... | w(0,k..k+3) | ... | w(15,k..k+3) |    a line of 64 bytes
 *
 *   NIBBLE    16 float16 scales, then 4-bit indices into the codebook (as for NF4):
 *             for k = 0, 8 ... | row 0 | ... | row 15 |                a line of 64 bytes
 *                                  |
 *                byte j of 4:  high nibble w(r,k+4+j), low nibble w(r,k+j)
 *
 *   PLANES    This holds the weights of INT8, each plus 128, as two planes of nibbles. The tiles of
 *             the high plane come first, and are laid out as NIBBLE's. Those of the low plane
 *             follow, and their blocks have no scales. A low tile starts with a float32 for each
 *             row: the largest norm that (low nibble - 7.5) has in any block of the row.
 *
 * An INT8, PLANES or NIBBLE weight is its int8 value * its block's scale * the matrix's scale.
 *
 * The remaining formats are block formats, which hold a checkpoint's own codes and scales. Their
 * tile is stored span after span, and a span strip after strip. A span is a quantization group, or
 * in llama.cpp's K-quants a super-block. It has a multiple of 32 columns, and the last may be
 * shorter. Each field has one value for each of the tile's 16 rows:
 *
 *   span      | scales | zero points or scales of the mins | strip | strip | ...
 *   strip     | sub-scales | more sub-scales or the mins | lines of codes | lines of high bits |
 *
 * Lines of 8-bit and 4-bit codes are as above, but FP8 has its codes in the order of F16. A code of
 * 5 or 6 bits has its low nibble there, and the rest in one or two lines of high bits. In those,
 * the byte j of a row has the bits of columns j, 4 + j, 8 + j ... from its lowest bit up. layout.h
 * has a table of each format's fields. A weight is:
 *
 *   ((level - zero point) * scale * sub-scale - min * scale of the mins) * the matrix's scale
 */
enum {
    TW_F32,
    TW_F16,
    TW_BF16,
    TW_INT8,
    TW_PLANES,
    TW_NIBBLE,
    TW_AFFINE, /* This has 4 bits and zero points, as GPTQ and AWQ do. */
    TW_W8,     /* This is int8 with float32 scales. */
    TW_FP8,    /* This is E4M3. Its inputs stay floats. It has no `order`, and no matrix scale. */
    TW_Q4_0,
    TW_Q5_0,
    TW_Q8_0,
    TW_Q4_K,
    TW_Q5_K,
    TW_Q6_K,
    TW_IQ4_NL,
    TW_IQ4_XS,
    TW_MXFP4,
    TW_NVFP4,
    TW_NUM_FORMATS
};

/* A LoRA adapter adds x @ a.T @ b.T to the result of a matmul. Both matrices are stored as F32 or
 * F16 tiles. Their rows are padded only to a multiple of 16, and their columns to one of 2. */
typedef struct {
    const uint8_t *a;
    const uint8_t *b;
    int32_t format;
    int32_t rank; /* A rank of 0 means that the adapter leaves this matrix alone. */
} tw_lora;

/* A matrix is the packed weight of a linear layer, with `rows` outputs and `cols` inputs. */
typedef struct {
    uint8_t *data;
    const float *bias; /* The bias has `rows` values, or is NULL. */
    int32_t format;
    int32_t rows;
    int32_t cols;
    float scale;
    int8_t codebook[16];  /* This is each 4-bit code's value. See tw_isa_max_codebook_value. */
    const int32_t *order; /* If not NULL, a block format's column k multiplies input order[k]. */
    const tw_lora *loras; /* If not NULL, this is indexed by adapter. Only tw_forward reads it. */
    int32_t span;         /* A span has this many columns. Up to NIBBLE, it is a block. */
} tw_matrix;

/* Codes are quantized weights as a checkpoint holds them. The code of row r and column k starts at
 * bit (row_at[r] + col_at[k]) ^ flip of `data`, and lies within one byte. Any high bits start at
 * bit row_at[r] + high_col_at[k]. The scales have the types that the matrix's format stores. */
typedef struct {
    const uint8_t *data;
    const int64_t *row_at;
    const int64_t *col_at;
    const int64_t *high_col_at;
    const void *scales;        /* The shape is [rows][spans]. */
    const uint16_t *mins;      /* These are the zero points, or the scales of the mins. */
    const uint8_t *sub_scales; /* The shape is [rows][strips][sub-scales of a strip]. */
    const uint8_t *sub_mins;   /* The shape is [rows][strips]. */
    int32_t bits;
    int32_t high_bits;
    int32_t flip;
    int32_t code_xor; /* This is 128 to turn 8-bit codes with that zero point into int8. */
} tw_codes;

/* These bits say what the sampler will do to a token's logit before it ranks the tokens. */
enum { TW_LOWERED = 1, TW_RAISED = 2, TW_MASKED = 4 };

/* This describes the ranking of an lm_head's outputs. A token's score is its output plus its bias.
 */
typedef struct {
    const float *bias;      /* This may be NULL. */
    const uint8_t *changes; /* This has those bits for each token, or is NULL if none is changed. */
    int32_t k;
    float saturation; /* Under a soft cap, scores beyond this magnitude may give equal logits. */
} tw_topk_params;

/* A launcher runs `body` on a team of threads and waits for it. GOMP_parallel is one. */
typedef void (*tw_launcher)(void (*body)(void *), void *arg, unsigned threads, unsigned flags);

/* A trace event is one task of a kernel. threads.h explains tasks and phases. */
typedef struct {
    const char *function;
    int64_t start_ns;
    int64_t end_ns;
    int32_t task; /* This is the task's index within its phase. */
    int32_t thread;
} tw_trace_event;

/* A trace lists the tasks that kernels ran, phase after phase. */
typedef struct {
    tw_trace_event *events;
    int32_t capacity;
    int32_t num_events; /* This also counts those for which there was no room. */
} tw_trace;

/* A context says which instruction set the kernels use, and on which threads they run. */
typedef struct {
    const struct tw_isa *isa;
    tw_launcher launch; /* This is the host's OpenMP runtime, or NULL to use our own pool. */
    tw_trace *trace;    /* This is NULL unless a trace is being taken. */
    int32_t threads;
} tw_context;

/* The structures from here to tw_model mirror the classes of worker/model/spec/, which say what
 * their fields mean. A part that is all zeros is absent, and so is a matrix with no rows. */

/* A norm is an RMSNorm or, with `subtract_mean`, a LayerNorm. */
typedef struct {
    const float *weight;
    const float *bias;  /* The bias may be NULL. */
    int32_t size;       /* The weight and the bias have this many values. */
    int32_t group_size; /* This many values are normalized together. */
    int32_t subtract_mean;
    float epsilon;
} tw_norm;

/* A KV cache holds float32, float16 or int8. With `dim` the head size rounded up to 16, one KV
 * head's page holds its keys transposed, and then its values:
 *
 *   | keys: dim x 16 tokens | values: 16 tokens x dim |
 *
 * In int8, the keys and the values are each followed by their float32 scales. A scale serves 64
 * dimensions of one token, and the scales of the 16 tokens lie side by side.
 *
 * Under latent attention a page has only the keys, which also serve as the values. */
typedef struct {
    uint8_t *data;
    int64_t head_stride; /* The strides are in bytes. */
    int64_t page_stride;
    int32_t group; /* The layer uses this row of tw_batch.page_tables. */
} tw_kv_cache;

/* An output gate is absent if its size is 0. */
typedef struct {
    int32_t offset;
    int32_t stride;
    int32_t size;
    int32_t softplus;
} tw_output_gate;

/* This is softmax attention, or the multi-query attention within latent attention. */
typedef struct {
    tw_matrix qkv[TW_MAX_INPUT_MATRICES]; /* Their outputs lie side by side. */
    tw_matrix out;
    tw_norm q_norm;
    tw_norm k_norm;
    tw_norm v_norm;
    const float *alibi_slopes; /* There is one slope for each head, or this is NULL. */
    const float *sinks;        /* There is one sink for each head, or this is NULL. */
    tw_kv_cache cache;
    tw_output_gate gate;
    int32_t shares_kv; /* An earlier layer has written the cache, and this one has only queries. */
    int32_t num_heads;
    int32_t num_kv_heads;
    int32_t head_dim;
    int32_t q_stride;
    int32_t q_gap;
    int32_t k_offset;
    int32_t v_offset;
    int32_t kv_stride;
    int32_t rotary_dim;
    int32_t rotary_interleaved;
    int32_t angles_offset; /* The layer's cosines, then its sines, start here in a row of angles. */
    int32_t has_query_scale;
    int32_t query_scale_offset; /* The query scale is in this column of a row of angles. */
    int32_t sliding_window;
    float scale;
    float softcap;
    float clip_qkv;
} tw_attention;

/* Latent attention adds these to a tw_attention, whose `qkv` are then the two down projections and
 * whose `k_norm` is the latent's norm. It is absent if its rank is 0. */
typedef struct {
    tw_matrix q_up;
    const tw_matrix *key_up;   /* Each head has one, which takes its query to the latent's size. */
    const tw_matrix *value_up; /* Each head has one, which takes its result from that size. */
    int32_t rank;
} tw_latent;

/* A run is at most TW_MAX_CONV_RUN channels of a convolution, with consecutive input columns. */
typedef struct {
    int32_t first_column;
    int32_t first_channel;
    int32_t num_channels;
} tw_conv_run;

/* This is a depthwise causal convolution. */
typedef struct {
    const float *weight; /* This is shaped [kernel_size][num_channels]. */
    const float *bias;   /* The bias may be NULL. */
    const tw_conv_run *runs;
    int32_t num_runs;
    int32_t num_channels;
    int32_t kernel_size;
    int32_t silu;
} tw_conv;

/* A recurrent mixer is linear attention or, if it has no heads, a short convolution.
 *
 * A state slot holds floats. With each tile 16 columns of a head's matrix, it is laid out as:
 *
 *   | for each head, for each tile: key_dim x 16 | past inputs: (kernel_size - 1) x channels |
 */
typedef struct {
    tw_matrix inputs[TW_MAX_INPUT_MATRICES]; /* Their outputs lie side by side. */
    tw_matrix out;
    tw_conv conv;
    tw_norm norm;
    const int32_t *gate_columns; /* Each head's gate starts at this column of the projections. */
    const int32_t *a_columns;
    const int32_t *b_columns; /* This is NULL in Mamba-2. */
    const float *a;           /* This is -exp(a_log). */
    const float *dt_bias;
    const float *skip; /* This may be NULL. */
    float *states;
    int64_t slot_stride;      /* The state slots start this many floats apart. */
    int32_t draft_log_offset; /* The layer's projections start here in a row of the draft log. */
    int32_t num_heads;
    int32_t num_key_heads;
    int32_t key_dim;
    int32_t q_offset;
    int32_t k_offset;
    int32_t v_offset;
    int32_t gate_before_norm;
} tw_recurrent;

enum { TW_SILU, TW_GELU, TW_GELU_TANH, TW_RELU, TW_RELU2, TW_SIGMOID };
enum { TW_NO_GATE = -1 };

/* An MLP is a feed-forward network, with or without a gate. */
typedef struct {
    tw_matrix up[2]; /* Their outputs lie side by side. A fused projection uses only the first. */
    tw_matrix down;
    int32_t activation;
    int32_t gate_half; /* This half (0 or 1) of the outputs gates the other, or TW_NO_GATE. */
    int32_t interleaved;
    float swiglu_alpha; /* Unless this is 0, the activation is the clamped SwiGLU. */
    float swiglu_limit;
} tw_mlp;

/* A mixture of experts routes each token to `top_k` MLPs. */
typedef struct {
    tw_matrix router;
    tw_matrix shared_gate;
    const tw_mlp *experts; /* There is one expert for each row of the router. */
    const float *bias;
    const float *expert_scales;
    /* These are the norms of MoEBranches. The router's has the router's scales in its weight. */
    tw_norm shared_post_norm;
    tw_norm router_norm;
    tw_norm experts_pre_norm;
    tw_norm experts_post_norm;
    int32_t num_groups;
    int32_t top_groups;
    int32_t scored_experts;
    int32_t top_k;
    int32_t sigmoid;
    int32_t renormalize;
    float scale;
} tw_moe;

/* A residual connection computes `residual += scale * post_norm(sublayer(pre_norm(residual)))`. */
typedef struct {
    tw_norm pre_norm;
    tw_norm post_norm;
    float scale;
} tw_residual;

/* This is the sublayer in which a layer uses its part of the per-layer embedding. */
typedef struct {
    tw_matrix gate;
    tw_matrix out;
    tw_norm post_norm;
    int32_t activation;
} tw_per_layer_input;

/* A decoder layer is a token mixer and a feed-forward sublayer. Either may be absent. */
typedef struct {
    tw_attention attention; /* A layer has at most one of `attention` and `recurrent`. */
    tw_latent latent;
    tw_recurrent recurrent;
    tw_mlp mlp; /* In a layer with experts, this is the shared expert. */
    tw_moe moe;
    tw_residual mixer_residual;
    tw_residual feed_forward_residual;
    tw_per_layer_input per_layer_input;
    const float *output_scale; /* This points to one value, or is NULL. */
    int32_t parallel; /* If this is set, both sublayers read the layer's input. */
} tw_layer;

/* A model is a decoder without its embedding and its lm_head. */
typedef struct {
    const tw_layer *layers;
    tw_norm embedding_norm;
    tw_norm final_norm;
    /* These complete the per-layer embedding. The caller looks up its table. */
    tw_matrix per_layer_projection;
    tw_norm per_layer_norm;
    float per_layer_projection_scale;
    float per_layer_scale;
    int32_t draft_log_width;
    int32_t cache_format; /* The KV cache is TW_F32, TW_F16 or TW_INT8. */
    int32_t num_layers;
    int32_t hidden_size;
    int32_t angles_per_row;
} tw_model;

/* A chunk is the consecutive tokens of one sequence in a batch. Each token is one row. */
typedef struct {
    int32_t first_row;
    int32_t num_tokens;
    int32_t first_position;
    int32_t table_offset; /* The sequence's page table starts here in each row of page_tables. */
    int32_t adapter;      /* This indexes tw_matrix.loras. Zero means no adapter. */
    int32_t state_slot;   /* A chunk at position 0 ignores what its slot holds. */
    /* A chunk with draft tokens leaves its state as it is, and fills the draft log from this row
     * on. Any other chunk has TW_NO_DRAFT here, and advances its state. */
    int32_t draft_row;
} tw_chunk;

enum { TW_NO_DRAFT = -1 };

/* A batch is the input of one forward pass.
 *
 * Each KV cache group has one row of `page_tables`, in which the tables of the chunks follow one
 * another. Position p of a chunk lies in this page:
 *
 *   page_tables[cache.group * page_table_stride + table_offset + p / TW_PAGE]
 *
 * A sliding-window layer reads no entry before that of position first_position - window + 1, so the
 * earlier entries may hold anything.
 */
typedef struct {
    float *hidden;       /* This is [num_rows][hidden_size]: embeddings in, final states out. */
    const float *angles; /* This is [num_rows][angles_per_row]: the RoPE cosines and sines. */
    /* This is [num_rows][per_layer_projection.rows]. It holds the scaled rows of the per-layer
     * table before the first layer, and the layers' inputs after it. */
    float *per_layer_inputs;
    /* This is [draft rows][draft_log_width]: what each recurrent layer projected for a token. */
    float *draft_log;
    const tw_chunk *chunks;
    const int32_t *page_tables;
    /* If attention is causal, this is NULL. Otherwise it is [2][num_rows]: the position of the last
     * key that each row sees, in layers without a sliding window and in layers with one. Within a
     * chunk it never falls, and it stays before the chunk's end. */
    const int32_t *last_visible_keys;
    int32_t page_table_stride;
    int32_t num_rows;
    int32_t num_chunks;
    int32_t first_layer; /* The pass runs the layers in [first_layer, end_layer). */
    int32_t end_layer;
    /* If this is set, the pass also caches the keys and values of layer `end_layer`, which must
     * have plain attention. */
    int32_t caches_end_layer;
} tw_batch;

/* Returns the index-th instruction set that this CPU can run, best first, or NULL past the last. */
TW_API const struct tw_isa *tw_isa_at(int index);

/* Returns the name of an instruction set, as --kernels takes it. */
TW_API const char *tw_isa_name(const struct tw_isa *isa);

/* Returns the largest magnitude that a NIBBLE matrix's codebook may hold on an instruction set. */
TW_API int tw_isa_max_codebook_value(const struct tw_isa *isa);

/* Returns the size of a matrix's packed data. */
TW_API size_t tw_matrix_bytes(const tw_matrix *matrix);

/* Quantizes `num_rows` rows, from `first_row` on, into a zeroed INT8, PLANES or NIBBLE matrix. Each
 * block is divided by its entry in `ranges` and stored with its float16 entry in `scales`; both are
 * shaped [num_rows][blocks]. `midpoints` holds the 15 midpoints between the codebook's levels. */
TW_API void tw_quantize(const tw_context *context, const tw_matrix *matrix, int first_row,
                        int num_rows, const float *weights, const float *ranges,
                        const uint16_t *scales, const float *midpoints);

/* Repacks a checkpoint's codes into a zeroed matrix of any format from INT8 on but PLANES. */
TW_API void tw_pack_codes(const tw_context *context, const tw_matrix *matrix,
                          const tw_codes *codes);

/* Dequantizes the given rows, which must exist, into out[num_rows][matrix->cols]. */
TW_API void tw_unpack_rows(const tw_matrix *matrix, const int64_t *row_ids, int num_rows,
                           float *out);

/* Returns the size of the workspace that each tw_linear function needs. */
TW_API size_t tw_linear_workspace_bytes(const tw_matrix *matrix, int num_rows);

/* Computes out[num_rows][matrix->rows] = x[num_rows][matrix->cols] @ matrix.T + bias. */
TW_API void tw_linear(const tw_context *context, const tw_matrix *matrix, const float *x,
                      int num_rows, float *out, void *workspace);

/* Computes an upper bound on each output of tw_linear, from little more than the high plane of a
 * PLANES matrix. There may be up to TW_MAX_BOUND_ROWS input rows. The low plane is read only where
 * the inputs' squares are at least `outlier_ratio` times the mean of those in the unread columns.
 * So 0 gives the tightest bounds. */
TW_API void tw_linear_bounds(const tw_context *context, const tw_matrix *matrix, const float *x,
                             int num_rows, float outlier_ratio, float *out, void *workspace);

/* Takes one input row and its bounds in `out`, and replaces by its exact output every bound that
 * might rank among the k best. Returns the number of tiles that it computed. */
TW_API int tw_linear_top_k(const tw_context *context, const tw_matrix *matrix, const float *x,
                           const tw_topk_params *ranking, float *out, void *workspace);

/* Computes GELU's tanh approximation of `count` values. */
TW_API void tw_gelu_tanh(const tw_context *context, const float *x, size_t count, float *out);

/* Returns the size of the workspace that tw_forward needs. */
TW_API size_t tw_forward_workspace_bytes(const tw_model *model, int num_rows);

/* Runs layers over a batch, and updates the KV cache and the recurrent states. */
TW_API void tw_forward(const tw_context *context, const tw_model *model, const tw_batch *batch,
                       void *workspace);

/* Advances recurrent states over tokens of the draft log. Here, a chunk's rows are rows of that
 * log, and the batch needs no other array. The workspace is that of tw_forward. */
TW_API void tw_commit_drafts(const tw_context *context, const tw_model *model,
                             const tw_batch *batch, void *workspace);

#endif
