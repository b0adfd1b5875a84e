/* One step of a decoder: every layer, in one call. ../../runners/fused/layers.py is its twin. */
#include "step.h"

void tw_apply_norm(const tw_isa *isa, const tw_norm *n, const float *x, int first, int count,
                   float *out) {
    if (!n->group_size) memmove(out, x, count * sizeof *x);
    for (int at = 0; n->group_size && at < count; at += n->group_size)
        isa->norm(n, (first + at) % n->size, x + at, out + at);
}

void tw_adapt(tw_worker *w, const tw_step_state *s, const tw_matrix *matrices, int count,
              const float *x, size_t x_stride, float *out, size_t stride) {
    int runs = s->adapted_count;
    for (int task; runs && (task = tw_next(w, runs * count)) >= 0;) {
        const tw_adapted_run *run = s->adapted + task % runs;
        const tw_matrix *m = matrices + task / runs;
        float *y = out + run->row * stride;
        for (const tw_matrix *before = matrices; before < m; before++) y += before->rows;
        if (m->loras && m->loras[run->adapter].rank)
            s->context->isa->adapt(m, m->loras + run->adapter, x + run->row * x_stride, x_stride,
                                   run->count, y, stride);
    }
}

static void note_adapter(tw_step_state *s, int row, int adapter) {
    tw_adapted_run fresh = {row, 1, adapter}, *last = s->adapted + TW_MAX(s->adapted_count - 1, 0);
    if (s->adapted_count && last->adapter == adapter && last->row + last->count == row &&
        last->count < TW_THIN_ROWS)
        last->count++;
    else s->adapted[s->adapted_count++] = fresh;
}

static void norm_stream(tw_worker *w, const tw_step_state *s, const tw_norm *n) {
    if (n->group_size) EACH_ROW(w, s, row) {
        float *x = s->batch->hidden + (size_t)row * s->model->hidden_size;
        tw_apply_norm(s->context->isa, n, x, 0, s->model->hidden_size, x);
    }
}

static void enter(tw_worker *w, const tw_step_state *s, const tw_residual *b, const tw_matrix *first) {
    const tw_isa *isa = s->context->isa;
    int width = s->model->hidden_size;
    EACH_ROW(w, s, row) {
        tw_apply_norm(isa, &b->pre_norm, s->batch->hidden + (size_t)row * width, 0, width, MIXED(s, row));
        if (first->rows) isa->prepare(first, MIXED(s, row), row, s->inputs);
    }
}

static void leave(tw_worker *w, const tw_step_state *s, const tw_residual *b, float *result) {
    size_t width = (size_t)s->model->hidden_size;
    EACH_ROW(w, s, row) {
        float *x = s->batch->hidden + row * width, *y = result + row * width, scale = b->scale;
        if (b->post_norm.group_size) tw_apply_norm(s->context->isa, &b->post_norm, y, 0, (int)width, y);
        for (size_t i = 0; i < width; i++) x[i] += scale * y[i];
    }
}

/* Whether a part can add its result straight to the stream. */
static int is_plain(const tw_residual *b) { return !b->post_norm.group_size && b->scale == 1; }

static void run_step(tw_worker *w, const void *arg) {
    const tw_step_state *s = arg;
    float *hidden = s->batch->hidden;
    norm_stream(w, s, &s->model->embedding_norm);
    for (int index = 0; index < s->model->num_layers; index++) {
        const tw_layer *l = s->model->layers + index;
        int direct = is_plain(&l->mixer_residual) && !l->parallel;
        enter(w, s, &l->mixer_residual, l->mixer.qkv);
        tw_attention_part(w, s, index, direct ? hidden : s->results[0], direct);
        if (!direct && !l->parallel) leave(w, s, &l->mixer_residual, s->results[0]);

        enter(w, s, &l->feed_forward_residual, l->mlp.up);
        if (l->parallel) leave(w, s, &l->mixer_residual, s->results[0]);
        direct = is_plain(&l->feed_forward_residual) && !l->moe.shared_gate.rows;
        tw_feed_forward_part(w, s, index, direct ? hidden : s->results[1], direct);
        if (!direct) leave(w, s, &l->feed_forward_residual, s->results[1]);
    }
    norm_stream(w, s, &s->model->final_norm);
}

static void *take(uintptr_t *cursor, size_t bytes) {
    uintptr_t start = TW_PAD(*cursor, 64);
    *cursor = start + bytes;
    return (void *)start;
}

/* Carves the step's buffers from the workspace at `cursor`; returns where they end.
 * Without a batch, it only measures. */
static uintptr_t lay_out(tw_step_state *s, size_t rows, uintptr_t cursor) {
    const tw_model *m = s->model;
    int mixed = m->hidden_size, projected = m->hidden_size, chosen = 0;
    tw_layer_plan plan = {0};
    s->plans = take(&cursor, m->num_layers * sizeof plan);
    for (int index = 0; index < m->num_layers; index++) {
        const tw_layer *l = m->layers + index;
        const tw_attention *a = &l->mixer, *before = &m->layers[index ? index - 1 : 0].mixer;
        mixed = TW_MAX(mixed, a->num_heads * a->head_dim);
        projected = TW_MAX(projected, (a->num_heads + 2 * a->num_kv_heads) * a->head_dim);
        projected = TW_MAX(projected, TW_MAX(2 * l->mlp.down.cols, l->moe.router.rows));
        for (int i = 0; i < l->moe.router.rows; i++)
            projected = TW_MAX(projected, 2 * l->moe.experts[i].down.cols);
        chosen = TW_MAX(chosen, l->moe.top_k);
        if (!index || a->num_heads != before->num_heads || a->num_kv_heads != before->num_kv_heads) {
            plan.runs = take(&cursor, rows * (a->num_heads / a->num_kv_heads) * sizeof *plan.runs);
            if (s->batch) tw_plan_attention(s, a, &plan);
        }
        plan.routed = take(&cursor, (l->moe.router.rows + 1) * sizeof *plan.routed);
        if (s->batch) s->plans[index] = plan;
    }
    /* An odd number of cache lines, so that rows do not all compete for one cache set. */
    s->projected_stride = (size_t)TW_PAD(projected, 32) + 16;
    s->mixed_stride = (size_t)TW_PAD(mixed, 32) + 16;
    s->projected = take(&cursor, rows * s->projected_stride * sizeof(float));
    s->mixed = take(&cursor, rows * s->mixed_stride * sizeof(float));
    s->inputs = take(&cursor, tw_input_bytes(TW_MAX(mixed, projected), (int)rows));
    for (int i = 0; i < 2; i++) s->results[i] = take(&cursor, rows * m->hidden_size * sizeof(float));
    s->chunk_of_row = take(&cursor, rows * sizeof(int32_t));
    s->adapted = take(&cursor, rows * sizeof(tw_adapted_run));
    s->picks = take(&cursor, rows * chosen * sizeof(tw_route));
    s->routes = take(&cursor, rows * chosen * sizeof(tw_route));
    return cursor;
}

size_t tw_forward_workspace_bytes(const tw_model *m, int rows) {
    tw_step_state s = {.model = m};
    return lay_out(&s, (size_t)rows, 0) + 64;
}

void tw_forward(const tw_context *c, const tw_model *m, const tw_batch *b, void *workspace) {
    tw_step_state s = {.context = c, .model = m, .batch = b};
    lay_out(&s, (size_t)b->num_rows, (uintptr_t)workspace);
    for (const tw_chunk *chunk = b->chunks; chunk < b->chunks + b->num_chunks; chunk++) {
        for (int row = chunk->first_row; row < chunk->first_row + chunk->num_tokens; row++) {
            s.chunk_of_row[row] = (int32_t)(chunk - b->chunks);
            if (chunk->adapter) note_adapter(&s, row, chunk->adapter);
        }
    }
    tw_parallel(c, run_step, &s);
}
