/* A layer's attention: project, norm and rotate, cache, attend, project. */
#include "step.h"

static uint8_t *head_pages(const tw_model *m, const tw_attention *a, int kv_head) {
    return a->cache + (size_t)kv_head * a->num_pages * tw_page_bytes(m->cache_format, a->head_dim);
}

static void rotate(const tw_attention *a, const float *cos, float *head) {
    int half = a->rotary_dim / 2;
    const float *sin = cos + half;
    if (a->rotary_interleaved) {
        for (int i = 0; i < half; i++) {
            float x = head[2 * i], y = head[2 * i + 1];
            head[2 * i] = x * cos[i] - y * sin[i];
            head[2 * i + 1] = y * cos[i] + x * sin[i];
        }
    } else {
        for (int i = 0; i < half; i++) {
            float x = head[i], y = head[half + i];
            head[i] = x * cos[i] - y * sin[i];
            head[half + i] = y * cos[i] + x * sin[i];
        }
    }
}

static void write_slot(const tw_step_state *s, int n, uint8_t *page, int slot, const float *key,
                       const float *value) {
    int dim = TW_PAD(n, 16);
    float both[2 * TW_MAX_HEAD_DIM];
    both[0] = 0; /* GCC cannot tell that a head is never empty */
    for (int d = 0; d < n; d++) both[d] = key[d], both[dim + d] = value[d];
    for (int d = n; d < dim; d++) both[d] = both[dim + d] = 0;
    if (s->model->cache_format == TW_F32) {
        float *out = (float *)page;
        for (int d = 0; d < dim; d++) out[d * TW_PAGE + slot] = both[d];
        memcpy(out + (TW_PAGE + slot) * dim, both + dim, dim * sizeof *out);
    } else {
        uint16_t *out = (uint16_t *)page, halves[2 * TW_MAX_HEAD_DIM];
        s->context->isa->to_half(both, 2 * dim, halves);
        for (int d = 0; d < dim; d++) out[d * TW_PAGE + slot] = halves[d];
        memcpy(out + (TW_PAGE + slot) * dim, halves + dim, dim * sizeof *out);
    }
}

/* Norms `count` pieces of `size` values. A norm wider than a piece needs them to lie together. */
static void norm_heads(const tw_isa *isa, const tw_norm *n, float *x, int count, int size, int stride) {
    if (n->group_size > size) size *= count, count = 1;
    for (int h = 0; n->group_size && h < count; h++)
        tw_apply_norm(isa, n, x + h * stride, h * size, size, x + h * stride);
}

/* Makes a row's queries and keys ready, and caches its keys and values. */
static void place_row(const tw_step_state *s, const tw_attention *a, int row) {
    const tw_model *m = s->model;
    const tw_chunk *chunk = s->batch->chunks + s->chunk_of_row[row];
    const float *angles = s->batch->angles + (size_t)row * m->angles_per_row + a->angles_offset;
    int position = chunk->first_position + row - chunk->first_row, n = a->head_dim, group = a->num_heads / a->num_kv_heads;
    size_t page = (size_t)(s->batch->page_tables + (size_t)a->cache_group * s->batch->page_table_stride)[chunk->table_offset + position / TW_PAGE];
    float *x = PROJECTED(s, row);

    for (int i = 0; a->clip_qkv && i < (a->num_heads + 2 * a->num_kv_heads) * n; i++)
        x[i] = x[i] > a->clip_qkv ? a->clip_qkv : x[i] < -a->clip_qkv ? -a->clip_qkv : x[i];
    norm_heads(s->context->isa, &a->q_norm, x, a->num_kv_heads, group * n, a->q_stride);
    norm_heads(s->context->isa, &a->k_norm, x + a->k_offset, a->num_kv_heads, n, a->kv_stride);
    for (int h = 0; h < a->num_kv_heads; h++) {
        for (int g = 0; g < group; g++) {
            float *query = x + h * a->q_stride + g * n, scale = a->scale;
            rotate(a, angles, query);
            for (int d = 0; d < n; d++) query[d] *= scale;
        }
        float *key = x + a->k_offset + h * a->kv_stride;
        rotate(a, angles, key);
        write_slot(s, n, head_pages(m, a, h) + page * tw_page_bytes(m->cache_format, n),
                   position % TW_PAGE, key, x + a->v_offset + h * a->kv_stride);
    }
}

static void attend_run(const tw_step_state *s, const tw_attention *a, int kv_head,
                       const tw_query_run *run) {
    const tw_chunk *chunk = s->batch->chunks + run->chunk;
    int group = a->num_heads / a->num_kv_heads;
    tw_queries q;
    q.pages = head_pages(s->model, a, kv_head);
    q.table = (s->batch->page_tables + (size_t)a->cache_group * s->batch->page_table_stride) + chunk->table_offset;
    q.format = s->model->cache_format;
    q.head_dim = a->head_dim;
    q.window = a->sliding_window;
    q.cap = a->softcap;
    q.count = run->count;
    for (int i = 0; i < run->count; i++) {
        int token = (run->first + i) / group, g = (run->first + i) % group;
        int row = chunk->first_row + token, head = kv_head * group + g;
        q.query[i] = PROJECTED(s, row) + kv_head * a->q_stride + g * a->head_dim;
        q.out[i] = MIXED(s, row) + head * a->head_dim;
        q.position[i] = chunk->first_position + token;
        q.slope[i] = a->alibi_slopes ? a->alibi_slopes[head] : 0;
    }
    s->context->isa->attend(&q);
}

/* Long runs read the cache least often; short ones keep every thread busy. */
void tw_plan_attention(const tw_step_state *s, const tw_attention *a, tw_layer_plan *plan) {
    int group = a->num_heads / a->num_kv_heads;
    int share = s->batch->num_rows * a->num_heads / (2 * s->context->threads);
    int size = TW_MAX(3, TW_MIN(TW_QUERIES, share));
    plan->run_count = 0;
    for (int c = 0; c < s->batch->num_chunks; c++) {
        int queries = s->batch->chunks[c].num_tokens * group;
        for (int first = 0; first < queries; first += size) {
            tw_query_run run = {c, first, TW_MIN(size, queries - first)};
            plan->runs[plan->run_count++] = run;
        }
    }
}

void tw_attention_part(tw_worker *w, const tw_step_state *s, int layer, float *out, int accumulate) {
    const tw_attention *a = &s->model->layers[layer].mixer;
    const tw_layer_plan *plan = s->plans + layer;
    int rows = s->batch->num_rows;
    tw_multiply(w, s->context, a->qkv, 3, s->inputs, rows, s->projected, s->projected_stride, 0);
    tw_adapt(w, s, a->qkv, 3, s->mixed, s->mixed_stride, s->projected, s->projected_stride);
    EACH_ROW(w, s, row) place_row(s, a, row);
    for (int task; (task = tw_next(w, a->num_kv_heads * plan->run_count)) >= 0;)
        attend_run(s, a, task / plan->run_count, plan->runs + task % plan->run_count);
    EACH_ROW(w, s, row) s->context->isa->prepare(&a->out, MIXED(s, row), row, s->inputs);
    tw_multiply(w, s->context, &a->out, 1, s->inputs, rows, out, (size_t)s->model->hidden_size, accumulate);
    tw_adapt(w, s, &a->out, 1, s->mixed, s->mixed_stride, out, (size_t)s->model->hidden_size);
}
