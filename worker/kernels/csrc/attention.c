/* This file runs a layer's attention: the q, k and v projections, RoPE, the write to the KV cache,
 * paged attention, and the output projection. */
#include "forward_state.h"

enum { MIN_RUN_QUERIES = 3, RUNS_PER_THREAD = 2 };

/* Returns the number of query heads that share one KV head. */
static int heads_per_kv_head(const tw_attention *attention) {
    return attention->num_heads / attention->num_kv_heads;
}

/* Returns the address of one KV head's page in a layer's cache. */
static uint8_t *cache_page(const tw_model *model, const tw_attention *attention, int kv_head,
                           int page) {
    size_t index = (size_t)kv_head * attention->num_pages + page;
    return attention->cache + index * tw_page_bytes(model->cache_format, attention->head_dim);
}

/* Returns a chunk's page table in the layer's KV cache group. */
static const int32_t *page_table(const tw_batch *batch, const tw_attention *attention,
                                 const tw_chunk *chunk) {
    size_t group_start = (size_t)attention->cache_group * batch->page_table_stride;
    return batch->page_tables + group_start + chunk->table_offset;
}

/* Applies RoPE to one head, in place. `angles` holds the cosines, and then the sines. */
static void apply_rope(const tw_attention *attention, const float *angles, float *head) {
    int num_pairs = attention->rotary_dim / 2;
    const float *cosines = angles;
    const float *sines = angles + num_pairs;
    if (attention->rotary_interleaved) {
        for (int i = 0; i < num_pairs; i++) {
            float x = head[2 * i];
            float y = head[2 * i + 1];
            head[2 * i] = x * cosines[i] - y * sines[i];
            head[2 * i + 1] = y * cosines[i] + x * sines[i];
        }
    } else {
        for (int i = 0; i < num_pairs; i++) {
            float x = head[i];
            float y = head[num_pairs + i];
            head[i] = x * cosines[i] - y * sines[i];
            head[num_pairs + i] = y * cosines[i] + x * sines[i];
        }
    }
}

/* Writes one token's key and value to a slot of a page. Keys are stored as [dim][slot], and values
 * as [slot][dim]. */
static void store_kv(const tw_forward_state *state, int head_dim, const float *key,
                     const float *value, uint8_t *page, int slot) {
    int padded_dim = TW_ROUND_UP(head_dim, TW_LANES);
    int value_start = (TW_PAGE + slot) * padded_dim;
    float key_and_value[2 * TW_MAX_HEAD_DIM];
    key_and_value[0] = 0; /* GCC cannot tell that a head is never empty, and would warn. */
    for (int i = 0; i < head_dim; i++) {
        key_and_value[i] = key[i];
        key_and_value[padded_dim + i] = value[i];
    }
    for (int i = head_dim; i < padded_dim; i++) {
        key_and_value[i] = 0;
        key_and_value[padded_dim + i] = 0;
    }

    if (state->model->cache_format == TW_F32) {
        float *elements = (float *)page;
        for (int i = 0; i < padded_dim; i++) {
            elements[i * TW_PAGE + slot] = key_and_value[i];
        }
        memcpy(elements + value_start, key_and_value + padded_dim, padded_dim * sizeof *elements);
    } else {
        uint16_t *elements = (uint16_t *)page;
        uint16_t rounded[2 * TW_MAX_HEAD_DIM];
        state->context->isa->to_float16(key_and_value, 2 * padded_dim, rounded);
        for (int i = 0; i < padded_dim; i++) {
            elements[i * TW_PAGE + slot] = rounded[i];
        }
        memcpy(elements + value_start, rounded + padded_dim, padded_dim * sizeof *elements);
    }
}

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

/* Normalizes the queries or the keys of one token, in place. Each KV head has `size` of those
 * values, and they start `stride` apart. A norm that spans several KV heads needs them to be
 * contiguous. */
static void normalize_heads(const tw_isa *isa, const tw_norm *norm, float *values, int num_kv_heads,
                            int size, int stride) {
    if (!tw_has_norm(norm)) {
        return;
    }
    if (norm->group_size > size) {
        tw_normalize(isa, norm, values, 0, num_kv_heads * size, values);
        return;
    }
    for (int kv_head = 0; kv_head < num_kv_heads; kv_head++) {
        float *head = values + kv_head * stride;
        tw_normalize(isa, norm, head, kv_head * size, size, head);
    }
}

/* Clips, normalizes and rotates one row's queries and keys, and scales its queries, all in place.
 * Then it writes the row's keys and values to the cache. */
static void rope_and_store_kv(const tw_forward_state *state, const tw_attention *attention,
                              int row) {
    const tw_isa *isa = state->context->isa;
    const tw_batch *batch = state->batch;
    const int head_dim = attention->head_dim;
    const int num_kv_heads = attention->num_kv_heads;
    const int group_size = heads_per_kv_head(attention);
    const float scale = attention->scale;
    float *queries = tw_row(state->projected, row);
    float *keys = queries + attention->k_offset;
    const float *values = queries + attention->v_offset;

    if (attention->clip_qkv != 0) {
        clip(queries, (attention->num_heads + 2 * num_kv_heads) * head_dim, attention->clip_qkv);
    }
    normalize_heads(isa, &attention->q_norm, queries, num_kv_heads, group_size * head_dim,
                    attention->q_stride);
    normalize_heads(isa, &attention->k_norm, keys, num_kv_heads, head_dim, attention->kv_stride);

    const tw_chunk *chunk = &batch->chunks[state->chunk_of_row[row]];
    int position = chunk->first_position + row - chunk->first_row;
    int page_id = page_table(batch, attention, chunk)[position / TW_PAGE];
    const float *angles =
        batch->angles + (size_t)row * state->model->angles_per_row + attention->angles_offset;
    for (int kv_head = 0; kv_head < num_kv_heads; kv_head++) {
        for (int head_in_group = 0; head_in_group < group_size; head_in_group++) {
            float *query = queries + kv_head * attention->q_stride + head_in_group * head_dim;
            apply_rope(attention, angles, query);
            for (int i = 0; i < head_dim; i++) {
                query[i] *= scale;
            }
        }
        float *key = keys + kv_head * attention->kv_stride;
        const float *value = values + kv_head * attention->kv_stride;
        apply_rope(attention, angles, key);
        uint8_t *page = cache_page(state->model, attention, kv_head, page_id);
        store_kv(state, head_dim, key, value, page, position % TW_PAGE);
    }
}

/* Computes attention for one run of queries and one KV head, and writes it to `activations`. */
static void attend_run(const tw_forward_state *state, const tw_attention *attention, int kv_head,
                       const tw_query_run *run) {
    const tw_chunk *chunk = &state->batch->chunks[run->chunk];
    const int group_size = heads_per_kv_head(attention);
    tw_attention_task task; /* An initializer would also clear the long arrays. */
    task.pages = cache_page(state->model, attention, kv_head, 0);
    task.page_table = page_table(state->batch, attention, chunk);
    task.cache_format = state->model->cache_format;
    task.head_dim = attention->head_dim;
    task.sliding_window = attention->sliding_window;
    task.softcap = attention->softcap;
    task.num_queries = run->num_queries;
    for (int i = 0; i < run->num_queries; i++) {
        int token = (run->first_query + i) / group_size;
        int head_in_group = (run->first_query + i) % group_size;
        int row = chunk->first_row + token;
        int head = kv_head * group_size + head_in_group;
        const float *group_queries = tw_row(state->projected, row) + kv_head * attention->q_stride;
        task.query[i] = group_queries + head_in_group * attention->head_dim;
        task.out[i] = tw_row(state->activations, row) + head * attention->head_dim;
        task.position[i] = chunk->first_position + token;
        task.alibi_slope[i] = attention->alibi_slopes ? attention->alibi_slopes[head] : 0;
    }
    state->context->isa->attend(&task);
}

/* Long runs read the cache least often, and short ones keep every thread busy. */
void tw_plan_attention(const tw_forward_state *state, const tw_attention *attention,
                       tw_layer_plan *plan) {
    const tw_batch *batch = state->batch;
    int total_queries = batch->num_rows * attention->num_heads;
    int balanced_size = total_queries / (RUNS_PER_THREAD * state->context->threads);
    int run_size = TW_MAX(MIN_RUN_QUERIES, TW_MIN(TW_MAX_TASK_QUERIES, balanced_size));
    plan->num_query_runs = 0;
    for (int chunk = 0; chunk < batch->num_chunks; chunk++) {
        int chunk_queries = batch->chunks[chunk].num_tokens * heads_per_kv_head(attention);
        for (int first_query = 0; first_query < chunk_queries; first_query += run_size) {
            tw_query_run *run = &plan->query_runs[plan->num_query_runs];
            run->chunk = chunk;
            run->first_query = first_query;
            run->num_queries = TW_MIN(run_size, chunk_queries - first_query);
            plan->num_query_runs++;
        }
    }
}

void tw_run_attention(tw_thread *thread, const tw_forward_state *state, int layer_index,
                      tw_buffer out, tw_write_mode mode) {
    const tw_attention *attention = &state->model->layers[layer_index].mixer;
    const tw_layer_plan *plan = &state->layer_plans[layer_index];
    const tw_input activations = tw_all_activations(state);

    tw_project(thread, state, attention->qkv, 3, activations, state->projected, TW_OVERWRITE);
    TW_FOR_EACH_ROW(thread, row, state->batch->num_rows) {
        rope_and_store_kv(state, attention, row);
    }
    TW_FOR_EACH_TASK(thread, task, attention->num_kv_heads * plan->num_query_runs) {
        int kv_head = task / plan->num_query_runs;
        attend_run(state, attention, kv_head, &plan->query_runs[task % plan->num_query_runs]);
    }
    tw_prepare_input(thread, state, &attention->out, activations);
    tw_project(thread, state, &attention->out, 1, activations, out, mode);
}
