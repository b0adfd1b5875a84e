/* One step of a Llama-shaped decoder: every layer, in one call. */
#include "internal.h"

/* Query vectors [first, first + count) of a chunk, numbered token by token and,
 * within a token, over the heads that share a KV head. */
typedef struct {
    int32_t chunk, first, count;
} query_run;

typedef struct {
    const tw_context *context;
    const tw_model *model;
    const tw_batch *batch;
    float *projected; /* [rows][stride]: queries, keys and values, later gate and up */
    float *mixed;     /* [rows][stride]: normed states, later attention's output */
    void *inputs;     /* the next product's inputs, prepared */
    int32_t *chunk_of_row;
    query_run *runs;
    size_t projected_stride, mixed_stride;
    int run_count;
} step;

/* One phase that does `body` for each row. */
#define EACH_ROW(w, s, row)                                                        \
    for (int group_; (group_ = tw_next(w, TW_CEIL((s)->batch->rows, TW_GROUP))) >= 0;) \
        for (int row = group_ * TW_GROUP; row < TW_MIN((s)->batch->rows, (group_ + 1) * TW_GROUP); row++)

static uint8_t *head_pages(const tw_model *m, int layer, int kv_head) {
    size_t head_bytes = m->pages * tw_page_bytes(m->cache_format, m->head_dim);
    return m->cache + ((size_t)layer * m->kv_heads + kv_head) * head_bytes;
}

static void rotate(const step *s, int row, float *head) {
    int half = s->model->rotary_dim / 2;
    if (!half) return;
    const float *cos = s->batch->cos + (size_t)row * half, *sin = s->batch->sin + (size_t)row * half;
    if (s->model->rotary_adjacent) {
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

static void write_slot(const step *s, uint8_t *page, int slot, const float *key, const float *value) {
    int n = s->model->head_dim, dim = TW_PAD(n, 16);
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

/* Norms and rotates a row's queries and keys, and caches its keys and values. */
static void place_row(const step *s, int index, int row) {
    const tw_model *m = s->model;
    const tw_layer *layer = m->layers + index;
    const tw_isa *isa = s->context->isa;
    const tw_chunk *chunk = s->batch->chunks + s->chunk_of_row[row];
    int position = chunk->position + row - chunk->row, n = m->head_dim;
    size_t page = (size_t)s->batch->page_tables[chunk->table + position / TW_PAGE];
    float *projected = s->projected + row * s->projected_stride, scale = 1 / sqrtf((float)n);

    for (int h = 0; h < m->kv_heads; h++) {
        for (int g = 0; g < m->heads / m->kv_heads; g++) {
            float *query = projected + h * m->q_stride + g * n;
            if (layer->q_norm) isa->rms_norm(query, layer->q_norm, m->epsilon, n, query);
            rotate(s, row, query);
            for (int d = 0; d < n; d++) query[d] *= scale;
        }
        float *key = projected + m->k_offset + h * m->kv_stride;
        if (layer->k_norm) isa->rms_norm(key, layer->k_norm, m->epsilon, n, key);
        rotate(s, row, key);
        write_slot(s, head_pages(m, index, h) + page * tw_page_bytes(m->cache_format, n),
                   position % TW_PAGE, key, projected + m->v_offset + h * m->kv_stride);
    }
}

static void attend_run(const step *s, int index, int kv_head, const query_run *run) {
    const tw_model *m = s->model;
    const tw_chunk *chunk = s->batch->chunks + run->chunk;
    int group = m->heads / m->kv_heads;
    tw_attention a;
    a.pages = head_pages(m, index, kv_head);
    a.table = s->batch->page_tables + chunk->table;
    a.format = m->cache_format;
    a.head_dim = m->head_dim;
    a.window = m->layers[index].window;
    a.count = run->count;
    for (int q = 0; q < run->count; q++) {
        int token = (run->first + q) / group, g = (run->first + q) % group;
        int row = chunk->row + token, head = kv_head * group + g;
        a.query[q] = s->projected + row * s->projected_stride + kv_head * m->q_stride + g * m->head_dim;
        a.out[q] = s->mixed + row * s->mixed_stride + head * m->head_dim;
        a.position[q] = chunk->position + token;
        a.slope[q] = m->slopes ? m->slopes[head] : 0;
    }
    s->context->isa->attend(&a);
}

static void norm_and_project(tw_worker *w, const step *s, const float *norm,
                             const tw_matrix *matrices, int count) {
    const tw_model *m = s->model;
    EACH_ROW(w, s, row) {
        float *normed = s->mixed + row * s->mixed_stride;
        s->context->isa->rms_norm(s->batch->hidden + (size_t)row * m->width, norm, m->epsilon,
                                  m->width, normed);
        s->context->isa->prepare(matrices, normed, row, s->inputs);
    }
    tw_multiply(w, s->context, matrices, count, s->inputs, s->batch->rows, s->projected,
                s->projected_stride, 0);
}

static void run_step(tw_worker *w, const void *arg) {
    const step *s = arg;
    const tw_model *m = s->model;
    const tw_isa *isa = s->context->isa;
    float *hidden = s->batch->hidden;
    int rows = s->batch->rows;

    for (int index = 0; index < m->depth; index++) {
        const tw_layer *layer = m->layers + index;

        norm_and_project(w, s, layer->attention_norm, layer->qkv, 3);
        EACH_ROW(w, s, row) place_row(s, index, row);
        for (int task; (task = tw_next(w, m->kv_heads * s->run_count)) >= 0;)
            attend_run(s, index, task / s->run_count, s->runs + task % s->run_count);
        EACH_ROW(w, s, row) isa->prepare(&layer->out, s->mixed + row * s->mixed_stride, row, s->inputs);
        tw_multiply(w, s->context, &layer->out, 1, s->inputs, rows, hidden, (size_t)m->width, 1);

        norm_and_project(w, s, layer->mlp_norm, layer->gate_up, 2);
        EACH_ROW(w, s, row) {
            float *gate = s->projected + row * s->projected_stride;
            isa->silu_gate(gate, gate + m->ffn, m->ffn);
            isa->prepare(&layer->down, gate, row, s->inputs);
        }
        tw_multiply(w, s->context, &layer->down, 1, s->inputs, rows, hidden, (size_t)m->width, 1);
    }
    EACH_ROW(w, s, row) {
        float *state = hidden + (size_t)row * m->width;
        isa->rms_norm(state, m->final_norm, m->epsilon, m->width, state);
    }
}

/* Long runs read the cache least often; short ones keep every thread busy. */
static void plan_attention(step *s) {
    const tw_model *m = s->model;
    int group = m->heads / m->kv_heads;
    int share = s->batch->rows * m->heads / (2 * s->context->threads);
    int size = TW_MAX(3, TW_MIN(TW_QUERIES, share));
    s->run_count = 0;
    for (int c = 0; c < s->batch->chunk_count; c++) {
        const tw_chunk *chunk = s->batch->chunks + c;
        for (int i = 0; i < chunk->count; i++) s->chunk_of_row[chunk->row + i] = c;
        for (int first = 0; first < chunk->count * group; first += size) {
            query_run run = {c, first, TW_MIN(size, chunk->count * group - first)};
            s->runs[s->run_count++] = run;
        }
    }
}

static void *take(uintptr_t *cursor, size_t bytes) {
    uintptr_t start = TW_PAD(*cursor, 64);
    *cursor = start + bytes;
    return (void *)start;
}

/* Carves the step's buffers from the workspace at `cursor`; returns where they end. */
static uintptr_t lay_out(step *s, const tw_model *m, size_t rows, uintptr_t cursor) {
    int queries = m->heads * m->head_dim, mixed = TW_MAX(m->width, queries);
    int projected = TW_MAX(queries + 2 * m->kv_heads * m->head_dim, 2 * m->ffn);
    /* An odd number of cache lines, so that rows do not all compete for one cache set. */
    s->projected_stride = (size_t)TW_PAD(projected, 32) + 16;
    s->mixed_stride = (size_t)TW_PAD(mixed, 32) + 16;
    s->projected = take(&cursor, rows * s->projected_stride * sizeof(float));
    s->mixed = take(&cursor, rows * s->mixed_stride * sizeof(float));
    s->inputs = take(&cursor, tw_input_bytes(TW_MAX(mixed, m->ffn), (int)rows));
    s->chunk_of_row = take(&cursor, rows * sizeof(int32_t));
    s->runs = take(&cursor, rows * (m->heads / m->kv_heads) * sizeof(query_run));
    return cursor;
}

size_t tw_step_bytes(const tw_model *m, int rows) {
    step s;
    return lay_out(&s, m, (size_t)rows, 0) + 64;
}

void tw_step(const tw_context *c, const tw_model *m, const tw_batch *b, void *workspace) {
    step s;
    s.context = c;
    s.model = m;
    s.batch = b;
    lay_out(&s, m, (size_t)b->rows, (uintptr_t)workspace);
    plan_attention(&s);
    tw_parallel(c, run_step, &s);
}
