/* This header declares the state of one forward pass, and the files that work on it.
 *
 * Calls go only downward:
 *
 *   decoder.c                      the loop over the layers, and the residual connections
 *   workspace.c                    the buffers, and what is planned before the threads start
 *   attention.c, latent.c,         the three kinds of mixer
 *     recurrent.c
 *   feed_forward.c, per_layer.c    the other sublayers
 *   experts.c                      the routed experts
 *   paged_attention.c, routing.c,  what the sublayers share
 *     mlp.c, projection.c, norm.c
 *   linear.c                       the matmul
 *   threads.c
 *
 * A function that takes a `thread` is called by every thread of the team, and runs one or more
 * phases. threads.h explains those.
 */
#ifndef TW_FORWARD_STATE_H
#define TW_FORWARD_STATE_H

#include "linear.h"

enum {
    /* Experts run in waves. A wave has at most this many experts. It has at most this many routes,
     * or as many as the batch has rows. */
    TW_WAVE_EXPERTS = TW_MAX_PRODUCTS / 2,
    TW_WAVE_ROUTES = 256,
    /* The workspace holds at most this many softmax states of single segments. */
    TW_MAX_SEGMENT_STATES = 4096
};

/* A query run is consecutive query vectors of one chunk. They are numbered token by token and,
 * within a token, over the heads that share a KV head. */
typedef struct {
    int32_t chunk;
    int32_t first_query;
    int32_t num_queries;
} tw_query_run;

/* A layer plan holds what decides the number of a layer's tasks. Each layer has its own, because a
 * late thread may still read it when the others have moved on. */
typedef struct {
    tw_query_run *query_runs;
    int num_query_runs;
    /* Expert e has entries [expert_starts[e], expert_starts[e + 1]) of routes_by_expert. */
    int32_t *expert_starts;
} tw_layer_plan;

/* A route sends one row to one expert, whose output is then scaled by `weight`. */
typedef struct {
    int32_t row;
    int32_t expert;
    float weight;
} tw_route;

/* A LoRA run is at most TW_MAX_LORA_ROWS consecutive rows that use the same adapter. */
typedef struct {
    int32_t first_row;
    int32_t num_rows;
    int32_t adapter;
} tw_lora_run;

/* The forward state is what all the threads share. Each buffer has one row for each token. */
typedef struct {
    const tw_context *context;
    const tw_model *model;
    const tw_batch *batch;

    /* The residual stream is the batch's `hidden`. */
    tw_buffer residual;
    /* This holds a sublayer's normalized input. Attention later overwrites it with its heads. */
    tw_buffer activations;
    /* This holds q, k and v, or gate and up, or the router's logits. For a wave of experts, it
     * has a row for each route, which holds gate and up and then the expert's output. */
    tw_buffer projected;
    /* This holds a convolution's output and the scan's gates, or the heads of latent attention. */
    tw_buffer intermediate;
    /* These hold a sublayer's output, if it cannot be added straight to the residual stream. */
    tw_buffer mixer_output;
    tw_buffer feed_forward_output;
    /* This holds the prepared inputs of the next matmul. */
    void *prepared;
    /* These are attention's results for single segments, where threads share one query's keys. */
    tw_softmax_state *segment_states;

    int32_t *chunk_of_row; /* A row that no chunk has is marked -1. */
    tw_layer_plan *layer_plans;
    tw_route *routes_by_row; /* This is shaped [rows][top_k]. */
    tw_route *routes_by_expert;
    tw_lora_run *lora_runs;
    int num_lora_runs;
} tw_forward_state;

/* Returns the state for a forward pass, with its buffers in `workspace`. See workspace.c. */
tw_forward_state tw_plan_forward(const tw_context *context, const tw_model *model,
                                 const tw_batch *batch, void *workspace);

/* Splits the batch's queries into runs. The plan must have room for one run for each query of a KV
 * head. See paged_attention.c. */
void tw_plan_attention(const tw_forward_state *state, const tw_attention *attention,
                       tw_layer_plan *plan);

/* Applies RoPE to one head of a row, in place. See paged_attention.c. */
void tw_apply_rope(const tw_forward_state *state, const tw_attention *attention, int row,
                   float *head);

/* Write one row's key or value for one KV head to the cache. See paged_attention.c. */
void tw_store_key(const tw_forward_state *state, const tw_attention *attention, int row,
                  int kv_head, const float *key);
void tw_store_value(const tw_forward_state *state, const tw_attention *attention, int row,
                    int kv_head, const float *value);

/* Computes a layer's attention over its cache. The queries must be rotated and scaled. Each head's
 * result takes head_dim columns of `results`, which may be `queries`. See paged_attention.c. */
void tw_attend(tw_thread *thread, const tw_forward_state *state, int layer_index, tw_buffer queries,
               tw_buffer results);

/* Each of these runs a layer's mixer. Its normalized input must be in `activations`, and prepared
 * for the first of its matrices. See attention.c, latent.c and recurrent.c. */
void tw_run_attention(tw_thread *thread, const tw_forward_state *state, int layer_index,
                      tw_buffer out, tw_write_mode mode);
void tw_run_latent_attention(tw_thread *thread, const tw_forward_state *state, int layer_index,
                             tw_buffer out, tw_write_mode mode);
void tw_run_recurrent(tw_thread *thread, const tw_forward_state *state, int layer_index,
                      tw_buffer out, tw_write_mode mode);

/* Does the first part of tw_run_attention. It leaves the queries in `projected`, and writes the
 * keys and values to the cache. See attention.c. */
void tw_project_qkv(tw_thread *thread, const tw_forward_state *state,
                    const tw_attention *attention);

/* Runs a recurrent mixer's convolution and scan on the outputs of its projections, and advances the
 * states of the chunks that have no draft. See recurrent.c. */
void tw_recur(tw_thread *thread, const tw_forward_state *state, const tw_recurrent *recurrent,
              tw_buffer projected);

/* Turns the batch's `per_layer_inputs` from rows of the table into the layers' inputs. See
 * per_layer.c. */
void tw_embed_per_layer(tw_thread *thread, const tw_forward_state *state);

/* Runs a layer's `per_layer_input` sublayer, short of its norm, and writes to `out`. See
 * per_layer.c. */
void tw_run_per_layer_input(tw_thread *thread, const tw_forward_state *state, int layer_index,
                            tw_buffer out);

/* Routes every row by the router's logits in `projected`, and fills routes_by_expert and
 * `expert_starts`. See routing.c. */
void tw_route_rows(tw_thread *thread, const tw_forward_state *state, const tw_moe *moe,
                   int32_t *expert_starts);

/* Runs a layer's MLP and experts. Their normalized input must be in `activations`, and prepared for
 * the MLP's first matrix if there is an MLP. A layer with a shared gate or with separate branches
 * must not accumulate. See feed_forward.c. */
void tw_run_feed_forward(tw_thread *thread, const tw_forward_state *state, int layer_index,
                         tw_buffer out, tw_write_mode mode);

/* Runs an MLP on `activations`, which must be prepared for its first matrix. See mlp.c. */
void tw_run_mlp(tw_thread *thread, const tw_forward_state *state, const tw_mlp *mlp, tw_buffer out,
                tw_write_mode mode);

/* Applies an MLP's activation to one row of its up projections' outputs, in place. Returns the
 * address of the result, which is the input of the down projection. See mlp.c. */
float *tw_activate_mlp_row(const tw_isa *isa, const tw_mlp *mlp, float *projected);

/* Runs the experts that the rows of `activations` are routed to, and adds their weighted outputs to
 * `out`. See experts.c. */
void tw_add_routed_experts(tw_thread *thread, const tw_forward_state *state, const tw_moe *moe,
                           const int32_t *expert_starts, tw_buffer out);

/* Returns whether inputs that were prepared for one matrix also serve another. See projection.c. */
bool tw_can_share_inputs(const tw_matrix *prepared_for, const tw_matrix *other);

/* Prepares an input for a matmul with `matrix`. See projection.c. */
void tw_prepare_input(tw_thread *thread, const tw_forward_state *state, const tw_matrix *matrix,
                      tw_buffer input);

/* Multiplies an input by several matrices, and adds each row's LoRA adapter. The outputs lie side
 * by side in `out`. The input must already be prepared for the first matrix. See projection.c. */
void tw_project(tw_thread *thread, const tw_forward_state *state, const tw_matrix *matrices,
                int num_matrices, tw_buffer input, tw_buffer out, tw_write_mode mode);

/* Normalizes `count` values, which start `offset` values into the row that the norm covers. An
 * absent norm copies them. `out` may be `x`. See norm.c. */
void tw_normalize(const tw_isa *isa, const tw_norm *norm, const float *x, int offset, int count,
                  float *out);

/* Returns whether the model has this norm. */
static inline bool tw_has_norm(const tw_norm *norm) {
    return norm->group_size != 0;
}

/* Returns whether the model has this matrix. */
static inline bool tw_has_matrix(const tw_matrix *matrix) {
    return matrix->rows != 0;
}

/* Returns the number of outputs that a mixer's input matrices have together. */
static inline int tw_total_outputs(const tw_matrix *matrices) {
    int total = 0;
    for (int i = 0; i < TW_MAX_INPUT_MATRICES; i++) {
        total += matrices[i].rows;
    }
    return total;
}

/* Returns the logistic function of x. */
static inline float tw_sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

/* Returns log(1 + exp(x)), which from 20 on equals x in float32. */
static inline float tw_softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

#endif
