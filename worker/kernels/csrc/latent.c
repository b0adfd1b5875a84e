/* This file runs multi-head latent attention (MLA) in its absorbed form.
 *
 * Each query is multiplied by its head's key matrix, so that it can meet the cached latents
 * directly. Each result is then multiplied by its head's value matrix. Prefills take the same path
 * as decodes, which keeps their results the same bits.
 *
 * A row of `intermediate` holds the absorbed queries, and then the output of any q_up.
 */
#include "forward_state.h"

enum { ROWS_PER_TASK = 16 }; /* This must not exceed any instruction set's max_task_rows. */

/* Returns where the queries are: in `projected`, or after q_up in `intermediate`. */
static tw_buffer full_queries(const tw_forward_state *state, const tw_layer *layer) {
    if (!tw_has_matrix(&layer->latent.q_up)) {
        return state->projected;
    }
    tw_buffer queries = state->intermediate;
    queries.data += layer->attention.num_heads * layer->attention.head_dim;
    return queries;
}

/* Normalizes one row's latent, rotates its rotary key, and caches both as one key. If the queries
 * are low-rank, it also normalizes those and prepares them for q_up. */
static void finish_down_projections(const tw_forward_state *state, const tw_layer *layer, int row) {
    const tw_isa *isa = state->context->isa;
    const tw_attention *attention = &layer->attention;
    const int q_size = attention->qkv[0].rows;
    float *queries = tw_row(state->projected, row);
    float *latent = queries + q_size;
    tw_normalize(isa, &attention->k_norm, latent, 0, layer->latent.rank, latent);
    tw_apply_rope(state, attention, row, latent + layer->latent.rank);
    tw_store_key(state, attention, row, 0, latent);
    if (tw_has_matrix(&layer->latent.q_up)) {
        tw_normalize(isa, &attention->q_norm, queries, 0, q_size, queries);
        isa->prepare_row(&layer->latent.q_up, queries, row, state->prepared);
    }
}

/* Multiplies up to ROWS_PER_TASK rows by one head's small matrix, on this thread alone. */
static void multiply_head(const tw_isa *isa, const tw_matrix *matrix, tw_buffer input, int num_rows,
                          tw_buffer out) {
    float prepared[ROWS_PER_TASK * TW_ROUND_UP(TW_MAX_HEAD_DIM, TW_BLOCK)];
    for (int row = 0; row < num_rows; row++) {
        isa->prepare_row(matrix, tw_row(input, row), row, prepared);
    }
    tw_matmul_task task = {
        .matrix = matrix,
        .inputs = prepared,
        .out = out.data,
        .out_stride = out.stride,
        .end_row = num_rows,
        .end_tile = TW_CEIL_DIV(matrix->rows, TW_TILE),
        .num_streams = 1,
    };
    isa->matmul(&task);
}

/* Returns the part of a buffer that starts at a row and a column. */
static tw_buffer corner(tw_buffer buffer, int row, int column) {
    buffer.data = tw_row(buffer, row) + column;
    return buffer;
}

/* Writes one head's absorbed queries for some rows, with their rotary parts, and scales them. */
static void absorb_queries(const tw_forward_state *state, const tw_layer *layer, int head,
                           int first_row, int num_rows) {
    const tw_attention *attention = &layer->attention;
    const tw_matrix *key_up = &layer->latent.key_up[head];
    const int query_size = key_up->cols + attention->rotary_dim;
    tw_buffer queries = corner(full_queries(state, layer), first_row, head * query_size);
    tw_buffer absorbed = corner(state->intermediate, first_row, head * attention->head_dim);
    multiply_head(state->context->isa, key_up, queries, num_rows, absorbed);
    for (int row = 0; row < num_rows; row++) {
        float *query = tw_row(absorbed, row);
        float *rotary_part = query + layer->latent.rank;
        memcpy(rotary_part, tw_row(queries, row) + key_up->cols,
               attention->rotary_dim * sizeof(float));
        tw_apply_rope(state, attention, first_row + row, rotary_part);
        for (int i = 0; i < attention->head_dim; i++) {
            query[i] *= attention->scale;
        }
    }
}

void tw_run_latent_attention(tw_thread *thread, const tw_forward_state *state, int layer_index,
                             tw_buffer out, tw_write_mode mode) {
    const tw_layer *layer = &state->model->layers[layer_index];
    const tw_attention *attention = &layer->attention;
    const tw_buffer activations = state->activations;
    const int num_rows = state->batch->num_rows;
    const int tasks_per_head = TW_CEIL_DIV(num_rows, ROWS_PER_TASK);

    tw_project(thread, state, attention->qkv, 2, activations, state->projected, TW_OVERWRITE);
    TW_FOR_EACH_TASK(thread, row, num_rows) {
        finish_down_projections(state, layer, row);
    }
    if (tw_has_matrix(&layer->latent.q_up)) {
        tw_project(thread, state, &layer->latent.q_up, 1, state->projected,
                   full_queries(state, layer), TW_OVERWRITE);
    }
    TW_FOR_EACH_TASK(thread, task, attention->num_heads * tasks_per_head) {
        int first_row = task % tasks_per_head * ROWS_PER_TASK;
        int count = TW_MIN(ROWS_PER_TASK, num_rows - first_row);
        absorb_queries(state, layer, task / tasks_per_head, first_row, count);
    }

    tw_attend(thread, state, layer_index, state->intermediate, state->intermediate);

    TW_FOR_EACH_TASK(thread, task, attention->num_heads * tasks_per_head) {
        int head = task / tasks_per_head;
        int first_row = task % tasks_per_head * ROWS_PER_TASK;
        const tw_matrix *value_up = &layer->latent.value_up[head];
        multiply_head(state->context->isa, value_up,
                      corner(state->intermediate, first_row, head * attention->head_dim),
                      TW_MIN(ROWS_PER_TASK, num_rows - first_row),
                      corner(state->activations, first_row, head * value_up->rows));
    }
    tw_prepare_input(thread, state, &attention->out, activations);
    tw_project(thread, state, &attention->out, 1, activations, out, mode);
}
