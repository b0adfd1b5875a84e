/* This file runs a layer's attention: the q, k and v projections with their norms, paged attention,
 * any output gate, and the output projection. */
#include "forward_state.h"

/* Limits each value to [-limit, limit], in place. A NaN stays a NaN. */
static void clip(float *values, int count, float limit) {
    for (int i = 0; i < count; i++) {
        if (values[i] > limit) {
            values[i] = limit;
        } else if (values[i] < -limit) {
            values[i] = -limit;
        }
    }
}

/* Returns whether a norm treats all of a token's heads as one vector. They are then contiguous. */
static bool spans_heads(const tw_attention *attention, const tw_norm *norm) {
    return norm->group_size > attention->head_dim;
}

/* Applies a norm that treats each head alone to one head, in place. */
static void normalize_head(const tw_forward_state *state, const tw_attention *attention,
                           const tw_norm *norm, int head, float *values) {
    const int head_dim = attention->head_dim;
    if (tw_has_norm(norm) && !spans_heads(attention, norm)) {
        tw_normalize(state->context->isa, norm, values, head * head_dim, head_dim, values);
    }
}

/* Returns whether some step treats all of a row's heads together, and so must come first. */
static bool has_whole_row_steps(const tw_attention *attention) {
    return attention->clip_qkv != 0 || spans_heads(attention, &attention->q_norm) ||
           spans_heads(attention, &attention->k_norm);
}

/* Clips one row of q, k and v, and applies any norms that span its heads, in place. */
static void apply_whole_row_steps(const tw_forward_state *state, const tw_attention *attention,
                                  int row) {
    const tw_isa *isa = state->context->isa;
    float *projected = tw_row(state->projected, row);
    if (attention->clip_qkv != 0) {
        clip(projected, tw_total_outputs(attention->qkv), attention->clip_qkv);
    }
    if (spans_heads(attention, &attention->q_norm)) {
        const int size = attention->num_heads * attention->head_dim;
        tw_normalize(isa, &attention->q_norm, projected, 0, size, projected);
    }
    if (spans_heads(attention, &attention->k_norm)) {
        float *keys = projected + attention->k_offset;
        const int size = attention->num_kv_heads * attention->head_dim;
        tw_normalize(isa, &attention->k_norm, keys, 0, size, keys);
    }
}

/* Normalizes, rotates and scales one row's queries to one KV head, in place. */
static void prepare_queries(const tw_forward_state *state, const tw_attention *attention, int row,
                            int kv_head) {
    const int head_dim = attention->head_dim;
    const int group_size = attention->num_heads / attention->num_kv_heads;
    float *group = tw_row(state->projected, row) + kv_head * attention->q_stride;
    float scale = attention->scale;
    if (attention->has_query_scale) {
        size_t first_angle = (size_t)row * state->model->angles_per_row;
        scale *= state->batch->angles[first_angle + attention->query_scale_offset];
    }
    for (int head = 0; head < group_size; head++) {
        float *query = group + head * (head_dim + attention->q_gap);
        normalize_head(state, attention, &attention->q_norm, kv_head * group_size + head, query);
        tw_apply_rope(state, attention, row, query);
        for (int i = 0; i < head_dim; i++) {
            query[i] *= scale;
        }
    }
}

/* Normalizes a row's key and value for one KV head, rotates the key, and caches them both. */
static void store_kv(const tw_forward_state *state, const tw_attention *attention, int row,
                     int kv_head) {
    float *head = tw_row(state->projected, row) + kv_head * attention->kv_stride;
    /* The value comes first, because it may be the same columns as the key. */
    float value[TW_MAX_HEAD_DIM];
    tw_normalize(state->context->isa, &attention->v_norm, head + attention->v_offset, 0,
                 attention->head_dim, value);
    tw_store_value(state, attention, row, kv_head, value);

    float *key = head + attention->k_offset;
    normalize_head(state, attention, &attention->k_norm, kv_head, key);
    tw_apply_rope(state, attention, row, key);
    tw_store_key(state, attention, row, kv_head, key);
}

/* Multiplies one row of the heads' results by their output gates. */
static void apply_output_gate(const tw_forward_state *state, const tw_attention *attention,
                              int row) {
    const tw_output_gate *gate = &attention->gate;
    const int head_dim = attention->head_dim;
    for (int head = 0; head < attention->num_heads; head++) {
        float *gates = tw_row(state->projected, row) + gate->offset + head * gate->stride;
        float *result = tw_row(state->activations, row) + head * head_dim;
        if (gate->softplus) {
            for (int i = 0; i < gate->size; i++) {
                gates[i] = tw_softplus(gates[i]);
            }
        } else {
            state->context->isa->activate(TW_SIGMOID, gates, NULL, gate->size);
        }
        const int gate_step = gate->size == 1 ? 0 : 1;
        for (int i = 0; i < head_dim; i++) {
            result[i] *= gates[i * gate_step];
        }
    }
}

void tw_project_qkv(tw_thread *thread, const tw_forward_state *state,
                    const tw_attention *attention) {
    const int num_rows = state->batch->num_rows;
    tw_project(thread, state, attention->qkv, TW_MAX_INPUT_MATRICES, state->activations,
               state->projected, TW_OVERWRITE);
    if (has_whole_row_steps(attention)) {
        TW_FOR_EACH_TASK(thread, row, num_rows) {
            apply_whole_row_steps(state, attention, row);
        }
    }
    TW_FOR_EACH_TASK(thread, task, num_rows * attention->num_kv_heads) {
        const int row = task / attention->num_kv_heads;
        const int kv_head = task % attention->num_kv_heads;
        prepare_queries(state, attention, row, kv_head);
        if (!attention->shares_kv) {
            store_kv(state, attention, row, kv_head);
        }
    }
}

void tw_run_attention(tw_thread *thread, const tw_forward_state *state, int layer_index,
                      tw_buffer out, tw_write_mode mode) {
    const tw_attention *attention = &state->model->layers[layer_index].attention;
    tw_project_qkv(thread, state, attention);
    tw_attend(thread, state, layer_index, state->projected, state->activations);
    TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
        if (attention->gate.size > 0) {
            apply_output_gate(state, attention, row);
        }
        state->context->isa->prepare_row(&attention->out, tw_row(state->activations, row), row,
                                         state->prepared);
    }
    tw_project(thread, state, &attention->out, 1, state->activations, out, mode);
}
