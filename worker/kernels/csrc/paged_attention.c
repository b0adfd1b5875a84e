/* This file does what plain and latent attention share: RoPE, the writes to the paged KV cache, and
 * attention over that cache. */
#include "forward_state.h"

enum {
    MIN_RUN_QUERIES = 3,
    RUNS_PER_THREAD = 2,
    /* With fewer tasks than this for each thread, the keys of a long context are split up too. */
    MIN_TASKS_PER_THREAD = 4
};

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

/* Returns the address of one KV head's page. */
static uint8_t *page_data(const tw_kv_cache *cache, int kv_head, int page_id) {
    return cache->data + kv_head * cache->head_stride + page_id * cache->page_stride;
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
    uint8_t *page = page_data(cache, kv_head, page_id);

    const int padded_dim = TW_ROUND_UP(attention->head_dim, TW_LANES);
    const int slot = position % TW_PAGE;
    const int first = is_value ? slot * padded_dim : slot;
    const int step = is_value ? 1 : TW_PAGE;
    if (is_value) {
        page += tw_page_key_bytes(state->model->cache_format, attention->head_dim);
    }
    float padded[TW_MAX_HEAD_DIM];
    memset(padded + padded_dim - TW_LANES, 0, TW_LANES * sizeof(float));
    memcpy(padded, vector, attention->head_dim * sizeof(float));

    if (state->model->cache_format == TW_F32) {
        for (int i = 0; i < padded_dim; i++) {
            ((float *)page)[first + i * step] = padded[i];
        }
        return;
    }
    if (state->model->cache_format == TW_INT8) {
        float *scales = (float *)(page + tw_page_scales_offset(attention->head_dim));
        int8_t codes[TW_MAX_HEAD_DIM];
        for (int dim = 0; dim < padded_dim; dim += TW_KV_GROUP) {
            const int count = TW_MIN(TW_KV_GROUP, padded_dim - dim);
            scales[dim / TW_KV_GROUP * TW_PAGE + slot] =
                state->context->isa->to_int8(padded + dim, count, codes + dim);
        }
        for (int i = 0; i < padded_dim; i++) {
            page[first + i * step] = (uint8_t)codes[i];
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

/* Fills the task for one run of queries and one KV head. */
static void fill_task(const tw_forward_state *state, const tw_layer *layer, int kv_head,
                      const tw_query_run *run, tw_buffer queries, tw_buffer results,
                      tw_attention_task *task) {
    const tw_attention *attention = &layer->attention;
    const tw_chunk *chunk = &state->batch->chunks[run->chunk];
    const int group_size = heads_per_kv_head(attention);
    task->pages = page_data(&attention->cache, kv_head, 0);
    task->page_stride = (size_t)attention->cache.page_stride;
    task->page_table = page_table(state->batch, &attention->cache, chunk);
    task->cache_format = state->model->cache_format;
    task->head_dim = attention->head_dim;
    task->latent_rank = layer->latent.rank;
    task->sliding_window = attention->sliding_window;
    task->softcap = attention->softcap;
    task->has_sinks = attention->sinks != NULL;
    task->num_queries = run->num_queries;
    const int32_t *last_keys = state->batch->last_visible_keys;
    if (last_keys && attention->sliding_window) {
        last_keys += state->batch->num_rows;
    }
    for (int i = 0; i < run->num_queries; i++) {
        int token = (run->first_query + i) / group_size;
        int head_in_group = (run->first_query + i) % group_size;
        int row = chunk->first_row + token;
        int head = kv_head * group_size + head_in_group;
        const float *group_queries = tw_row(queries, row) + kv_head * attention->q_stride;
        task->query[i] = group_queries + head_in_group * (attention->head_dim + attention->q_gap);
        task->out[i] = tw_row(results, row) + head * attention->head_dim;
        task->position[i] = chunk->first_position + token;
        task->last_key[i] = last_keys ? last_keys[row] : task->position[i];
        task->alibi_slope[i] = attention->alibi_slopes ? attention->alibi_slopes[head] : 0;
        task->sink[i] = attention->sinks ? attention->sinks[head] : 0;
    }
}

/* Returns the earliest position that a chunk's queries can see. */
static int oldest_visible(const tw_attention *attention, const tw_chunk *chunk) {
    const int window = attention->sliding_window;
    return window ? TW_MAX(0, chunk->first_position + 1 - window) : 0;
}

/* Tells a task which pages follow it: the first ones that `run` reads of one KV head. */
static void set_next_task(const tw_forward_state *state, const tw_attention *attention, int kv_head,
                          const tw_query_run *run, tw_attention_task *task) {
    const tw_kv_cache *cache = &attention->cache;
    const tw_chunk *chunk = &state->batch->chunks[run->chunk];
    const int32_t *table = page_table(state->batch, cache, chunk);
    const int first_page = oldest_visible(attention, chunk) / TW_PAGE;
    const int last_page = (chunk->first_position + chunk->num_tokens - 1) / TW_PAGE;
    for (int i = 0; i < TW_KEY_BLOCK_PAGES; i++) {
        const int page_id = table[TW_MIN(first_page + i, last_page)];
        task->next_task_pages[i] = page_data(cache, kv_head, page_id);
    }
}

/* Long runs read the cache least often, and short ones keep every thread busy. */
void tw_plan_attention(const tw_forward_state *state, const tw_attention *attention,
                       tw_layer_plan *plan) {
    const tw_batch *batch = state->batch;
    int total_queries = batch->num_rows * attention->num_heads;
    int balanced_size = total_queries / (RUNS_PER_THREAD * state->context->threads);
    /* A query gets a run to itself only if there is a thread for each. */
    int shortest = total_queries <= state->context->threads ? 1 : MIN_RUN_QUERIES;
    int run_size = TW_MAX(shortest, TW_MIN(TW_MAX_TASK_QUERIES, balanced_size));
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

/* Returns the first segment that a chunk's queries can see. */
static int first_segment(const tw_attention *attention, const tw_chunk *chunk) {
    return oldest_visible(attention, chunk) / TW_KEY_SEGMENT;
}

/* Returns the most segments that the queries of any one chunk can see. */
static int most_segments(const tw_batch *batch, const tw_attention *attention) {
    int most = 0;
    for (int i = 0; i < batch->num_chunks; i++) {
        const tw_chunk *chunk = &batch->chunks[i];
        const int end = TW_CEIL_DIV(chunk->first_position + chunk->num_tokens, TW_KEY_SEGMENT);
        most = TW_MAX(most, end - first_segment(attention, chunk));
    }
    return most;
}

/* Returns where the states of one run and one KV head start. They are [num_segments][queries]. */
static tw_softmax_state *states_of_run(const tw_forward_state *state, const tw_attention *attention,
                                       int kv_head, const tw_query_run *run, int num_segments) {
    const tw_batch *batch = state->batch;
    const int first_row = kv_head * batch->num_rows + batch->chunks[run->chunk].first_row;
    const int first_query = first_row * heads_per_kv_head(attention) + run->first_query;
    return state->segment_states + first_query * num_segments;
}

void tw_attend(tw_thread *thread, const tw_forward_state *state, int layer_index, tw_buffer queries,
               tw_buffer results) {
    const tw_isa *isa = state->context->isa;
    const tw_layer *layer = &state->model->layers[layer_index];
    const tw_attention *attention = &layer->attention;
    const tw_layer_plan *plan = &state->layer_plans[layer_index];
    const int num_runs = plan->num_query_runs;
    const int num_tasks = attention->num_kv_heads * num_runs;
    const int num_segments = most_segments(state->batch, attention);
    const int64_t num_states =
        (int64_t)state->batch->num_rows * attention->num_heads * num_segments;
    const bool splits_keys = num_segments > 1 && num_states <= TW_MAX_SEGMENT_STATES &&
                             num_tasks < MIN_TASKS_PER_THREAD * state->context->threads;
    tw_attention_task task; /* An initializer would also clear the long arrays. */

    if (splits_keys) {
        /* The runs that read the same keys are neighbors, so that one thread tends to get them. */
        TW_FOR_EACH_TASK(thread, index, num_tasks * num_segments) {
            const tw_query_run *run = &plan->query_runs[index % num_runs];
            const int segment = index / num_runs % num_segments;
            const int kv_head = index / num_runs / num_segments;
            const int first = first_segment(attention, &state->batch->chunks[run->chunk]);
            tw_softmax_state *states = states_of_run(state, attention, kv_head, run, num_segments);
            fill_task(state, layer, kv_head, run, queries, results, &task);
            /* Only a head's last segment reaches past its pages. The next head follows that one. */
            const int next_kv_head = TW_MIN(kv_head + 1, attention->num_kv_heads - 1);
            set_next_task(state, attention, next_kv_head, &plan->query_runs[0], &task);
            isa->attend_segment(&task, first + segment, states + segment * run->num_queries);
        }
    }
    TW_FOR_EACH_TASK(thread, index, num_tasks) {
        const tw_query_run *run = &plan->query_runs[index % num_runs];
        const int kv_head = index / num_runs;
        fill_task(state, layer, kv_head, run, queries, results, &task);
        if (splits_keys) {
            isa->merge_segments(&task, states_of_run(state, attention, kv_head, run, num_segments),
                                num_segments);
        } else {
            /* A thread usually takes consecutive tasks. */
            const int next = TW_MIN(index + 1, num_tasks - 1);
            const tw_query_run *next_run = &plan->query_runs[next % num_runs];
            set_next_task(state, attention, next / num_runs, next_run, &task);
            isa->attend(&task);
        }
    }
}
