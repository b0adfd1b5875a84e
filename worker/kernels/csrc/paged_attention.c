/* This file does what plain and latent attention share: RoPE, the writes to the paged KV cache, and
 * attention over that cache. */
#include "forward_state.h"

enum { MIN_RUN_QUERIES = 3, RUNS_PER_THREAD = 2 };

/* Returns the number of query heads that share one KV head. */
static int heads_per_kv_head(const tw_attention *attention) {
    return attention->num_heads / attention->num_kv_heads;
}

/* Returns a chunk's page table in the layer's KV cache group. */
static const int32_t *page_table(const tw_batch *batch, const tw_kv_cache *cache,
                                 const tw_chunk *chunk) {
    size_t group_start = (size_t)cache->group * batch->page_table_stride;
    return batch->page_tables + group_start + chunk->table_offset;
}

void tw_apply_rope(const tw_forward_state *state, const tw_attention *attention, int row,
                   float *head) {
    const float *angles = state->batch->angles + (size_t)row * state->model->angles_per_row;
    int num_pairs = attention->rotary_dim / 2;
    const float *cosines = angles + attention->angles_offset;
    const float *sines = cosines + num_pairs;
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

/* Writes a row's key or value to its page. Keys are stored as [dim][slot], and values follow them
 * as [slot][dim]. */
static void store(const tw_forward_state *state, const tw_attention *attention, int row,
                  int kv_head, const float *vector, bool is_value) {
    const tw_kv_cache *cache = &attention->cache;
    const tw_chunk *chunk = &state->batch->chunks[state->chunk_of_row[row]];
    const int position = chunk->first_position + row - chunk->first_row;
    const int page_id = page_table(state->batch, cache, chunk)[position / TW_PAGE];
    uint8_t *page = cache->data + kv_head * cache->head_stride + page_id * cache->page_stride;

    const int padded_dim = TW_ROUND_UP(attention->head_dim, TW_LANES);
    const int slot = position % TW_PAGE;
    const int first = is_value ? (TW_PAGE + slot) * padded_dim : slot;
    const int step = is_value ? 1 : TW_PAGE;
    float padded[TW_MAX_HEAD_DIM];
    memset(padded + padded_dim - TW_LANES, 0, TW_LANES * sizeof(float));
    memcpy(padded, vector, attention->head_dim * sizeof(float));

    if (state->model->cache_format == TW_F32) {
        for (int i = 0; i < padded_dim; i++) {
            ((float *)page)[first + i * step] = padded[i];
        }
        return;
    }
    uint16_t rounded[TW_MAX_HEAD_DIM];
    state->context->isa->to_float16(padded, padded_dim, rounded);
    for (int i = 0; i < padded_dim; i++) {
        ((uint16_t *)page)[first + i * step] = rounded[i];
    }
}

void tw_store_key(const tw_forward_state *state, const tw_attention *attention, int row,
                  int kv_head, const float *key) {
    store(state, attention, row, kv_head, key, false);
}

void tw_store_value(const tw_forward_state *state, const tw_attention *attention, int row,
                    int kv_head, const float *value) {
    store(state, attention, row, kv_head, value, true);
}

/* Computes attention for one run of queries and one KV head. */
static void attend_run(const tw_forward_state *state, const tw_layer *layer, int kv_head,
                       const tw_query_run *run, tw_buffer queries, tw_buffer results) {
    const tw_attention *attention = &layer->attention;
    const tw_chunk *chunk = &state->batch->chunks[run->chunk];
    const int group_size = heads_per_kv_head(attention);
    tw_attention_task task; /* An initializer would also clear the long arrays. */
    task.pages = attention->cache.data + kv_head * attention->cache.head_stride;
    task.page_stride = (size_t)attention->cache.page_stride;
    task.page_table = page_table(state->batch, &attention->cache, chunk);
    task.cache_format = state->model->cache_format;
    task.head_dim = attention->head_dim;
    task.latent_rank = layer->latent.rank;
    task.sliding_window = attention->sliding_window;
    task.softcap = attention->softcap;
    task.has_sinks = attention->sinks != NULL;
    task.num_queries = run->num_queries;
    for (int i = 0; i < run->num_queries; i++) {
        int token = (run->first_query + i) / group_size;
        int head_in_group = (run->first_query + i) % group_size;
        int row = chunk->first_row + token;
        int head = kv_head * group_size + head_in_group;
        const float *group_queries = tw_row(queries, row) + kv_head * attention->q_stride;
        task.query[i] = group_queries + head_in_group * (attention->head_dim + attention->q_gap);
        task.out[i] = tw_row(results, row) + head * attention->head_dim;
        task.position[i] = chunk->first_position + token;
        task.alibi_slope[i] = attention->alibi_slopes ? attention->alibi_slopes[head] : 0;
        task.sink[i] = attention->sinks ? attention->sinks[head] : 0;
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

void tw_attend(tw_thread *thread, const tw_forward_state *state, int layer_index, tw_buffer queries,
               tw_buffer results) {
    const tw_layer *layer = &state->model->layers[layer_index];
    const tw_layer_plan *plan = &state->layer_plans[layer_index];
    TW_FOR_EACH_TASK(thread, task, layer->attention.num_kv_heads * plan->num_query_runs) {
        int kv_head = task / plan->num_query_runs;
        const tw_query_run *run = &plan->query_runs[task % plan->num_query_runs];
        attend_run(state, layer, kv_head, run, queries, results);
    }
}
