/* This file implements tw_forward, which is the loop over a decoder's layers with their norms and
 * residual connections, and tw_commit_drafts. worker/model/reference/ computes the same in torch.
 */
#include "forward_state.h"

/* Normalizes the residual stream in place, if the model has this norm. */
static void normalize_residual(tw_thread *thread, const tw_forward_state *state,
                               const tw_norm *norm) {
    if (!tw_has_norm(norm)) {
        return;
    }
    TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
        float *residual = tw_row(state->residual, row);
        tw_normalize(state->context->isa, norm, residual, 0, state->model->hidden_size, residual);
    }
}

/* Writes a sublayer's normalized input to `activations`, and prepares it for the sublayer's first
 * matrix. Doing both in one phase saves the threads a wait. */
static void start_sublayer(tw_thread *thread, const tw_forward_state *state,
                           const tw_residual *connection, const tw_matrix *first_matrix) {
    const tw_isa *isa = state->context->isa;
    TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
        const float *residual = tw_row(state->residual, row);
        float *normalized = tw_row(state->activations, row);
        tw_normalize(isa, &connection->pre_norm, residual, 0, state->model->hidden_size,
                     normalized);
        if (tw_has_matrix(first_matrix)) {
            isa->prepare_row(first_matrix, normalized, row, state->prepared);
        }
    }
}

/* Normalizes and scales a sublayer's output, and adds it to the residual stream. */
static void add_to_residual(tw_thread *thread, const tw_forward_state *state,
                            const tw_residual *connection, tw_buffer outputs) {
    const int hidden_size = state->model->hidden_size;
    const float scale = connection->scale;
    TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
        float *residual = tw_row(state->residual, row);
        float *output = tw_row(outputs, row);
        if (tw_has_norm(&connection->post_norm)) {
            tw_normalize(state->context->isa, &connection->post_norm, output, 0, hidden_size,
                         output);
        }
        for (int i = 0; i < hidden_size; i++) {
            residual[i] += scale * output[i];
        }
    }
}

/* Returns whether a connection adds its sublayer's output unchanged. The sublayer's last matmul can
 * then accumulate straight into the residual stream. */
static bool is_plain_sum(const tw_residual *connection) {
    return !tw_has_norm(&connection->post_norm) && connection->scale == 1;
}

/* Runs a layer's mixer, whichever kind it is. */
static void run_mixer(tw_thread *thread, const tw_forward_state *state, int layer_index,
                      tw_buffer out, tw_write_mode mode) {
    const tw_layer *layer = &state->model->layers[layer_index];
    if (tw_has_matrix(&layer->recurrent.out)) {
        start_sublayer(thread, state, &layer->mixer_residual, &layer->recurrent.inputs[0]);
        tw_run_recurrent(thread, state, layer_index, out, mode);
        return;
    }
    start_sublayer(thread, state, &layer->mixer_residual, &layer->attention.qkv[0]);
    if (layer->latent.rank > 0) {
        tw_run_latent_attention(thread, state, layer_index, out, mode);
    } else {
        tw_run_attention(thread, state, layer_index, out, mode);
    }
}

/* Adds a layer's mixer to the residual stream. In a parallel layer, the addition has to wait. */
static void add_mixer(tw_thread *thread, const tw_forward_state *state, int layer_index) {
    const tw_layer *layer = &state->model->layers[layer_index];
    if (layer->parallel) {
        run_mixer(thread, state, layer_index, state->mixer_output, TW_OVERWRITE);
    } else if (is_plain_sum(&layer->mixer_residual)) {
        run_mixer(thread, state, layer_index, state->residual, TW_ACCUMULATE);
    } else {
        run_mixer(thread, state, layer_index, state->mixer_output, TW_OVERWRITE);
        add_to_residual(thread, state, &layer->mixer_residual, state->mixer_output);
    }
}

/* Adds a layer's feed-forward sublayer to the residual stream. */
static void add_feed_forward(tw_thread *thread, const tw_forward_state *state, int layer_index) {
    const tw_layer *layer = &state->model->layers[layer_index];
    start_sublayer(thread, state, &layer->feed_forward_residual, &layer->mlp.up[0]);
    if (layer->parallel) {
        /* The mixer's output had to wait until both sublayers had read the layer's input. */
        add_to_residual(thread, state, &layer->mixer_residual, state->mixer_output);
    }
    bool changes_shared_output =
        tw_has_matrix(&layer->moe.shared_gate) || tw_has_norm(&layer->moe.router_norm);
    if (is_plain_sum(&layer->feed_forward_residual) && !changes_shared_output) {
        tw_run_feed_forward(thread, state, layer_index, state->residual, TW_ACCUMULATE);
    } else {
        tw_run_feed_forward(thread, state, layer_index, state->feed_forward_output, TW_OVERWRITE);
        add_to_residual(thread, state, &layer->feed_forward_residual, state->feed_forward_output);
    }
}

/* Runs one decoder layer. */
static void run_layer(tw_thread *thread, const tw_forward_state *state, int layer_index) {
    const tw_layer *layer = &state->model->layers[layer_index];
    if (tw_has_matrix(&layer->attention.out) || tw_has_matrix(&layer->recurrent.out)) {
        add_mixer(thread, state, layer_index);
    }
    if (tw_has_matrix(&layer->mlp.down) || layer->moe.top_k > 0) {
        add_feed_forward(thread, state, layer_index);
    }
    if (tw_has_matrix(&layer->per_layer_input.gate)) {
        const tw_residual connection = {.post_norm = layer->per_layer_input.post_norm, .scale = 1};
        tw_run_per_layer_input(thread, state, layer_index, state->feed_forward_output);
        add_to_residual(thread, state, &connection, state->feed_forward_output);
    }
    if (layer->output_scale) {
        const float scale = *layer->output_scale;
        TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
            float *residual = tw_row(state->residual, row);
            for (int i = 0; i < state->model->hidden_size; i++) {
                residual[i] *= scale;
            }
        }
    }
}

/* Does one thread's part of a forward pass. */
static void run_decoder(tw_thread *thread, const void *arg) {
    const tw_forward_state *state = arg;
    const tw_model *model = state->model;
    const tw_batch *batch = state->batch;
    if (batch->first_layer == 0) {
        normalize_residual(thread, state, &model->embedding_norm);
        if (tw_has_matrix(&model->per_layer_projection)) {
            tw_embed_per_layer(thread, state);
        }
    }
    for (int layer_index = batch->first_layer; layer_index < batch->end_layer; layer_index++) {
        run_layer(thread, state, layer_index);
    }
    if (batch->caches_end_layer) {
        const tw_layer *layer = &model->layers[batch->end_layer];
        start_sublayer(thread, state, &layer->mixer_residual, &layer->attention.qkv[0]);
        tw_project_qkv(thread, state, &layer->attention);
    }
    if (batch->end_layer == model->num_layers) {
        normalize_residual(thread, state, &model->final_norm);
    }
}

void tw_forward(const tw_context *context, const tw_model *model, const tw_batch *batch,
                void *workspace) {
    tw_forward_state state = tw_plan_forward(context, model, batch, workspace);
    tw_run_parallel(context, run_decoder, &state);
}

/* Does one thread's part of replaying the draft log through every recurrent layer. */
static void replay_draft_log(tw_thread *thread, const void *arg) {
    const tw_forward_state *state = arg;
    for (int layer_index = 0; layer_index < state->model->num_layers; layer_index++) {
        const tw_recurrent *recurrent = &state->model->layers[layer_index].recurrent;
        if (tw_has_matrix(&recurrent->out)) {
            tw_buffer logged = {.data = state->batch->draft_log + recurrent->draft_log_offset,
                                .stride = (size_t)state->model->draft_log_width};
            tw_recur(thread, state, recurrent, logged);
        }
    }
}

void tw_commit_drafts(const tw_context *context, const tw_model *model, const tw_batch *batch,
                      void *workspace) {
    tw_forward_state state = tw_plan_forward(context, model, batch, workspace);
    tw_run_parallel(context, replay_draft_log, &state);
}
