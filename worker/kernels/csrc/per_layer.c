/* This file computes per-layer embeddings, and the sublayer in which each layer uses its part. */
#include "forward_state.h"

/* Returns the batch's per-layer inputs. A row has those of all the layers side by side. */
static tw_buffer per_layer_inputs(const tw_forward_state *state) {
    tw_buffer inputs = {.data = state->batch->per_layer_inputs,
                        .stride = (size_t)state->model->per_layer_projection.rows};
    return inputs;
}

/* Multiplies the residual stream by one matrix, and writes to `projected`. */
static void project_residual(tw_thread *thread, const tw_forward_state *state,
                             const tw_matrix *matrix) {
    const tw_buffer residual = state->residual;
    tw_prepare_input(thread, state, matrix, residual);
    tw_project(thread, state, matrix, 1, residual, state->projected, TW_OVERWRITE);
}

void tw_embed_per_layer(tw_thread *thread, const tw_forward_state *state) {
    const tw_model *model = state->model;
    const int size = model->per_layer_projection.rows;
    project_residual(thread, state, &model->per_layer_projection);
    TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
        float *projected = tw_row(state->projected, row);
        float *inputs = tw_row(per_layer_inputs(state), row);
        for (int i = 0; i < size; i++) {
            projected[i] *= model->per_layer_projection_scale;
        }
        tw_normalize(state->context->isa, &model->per_layer_norm, projected, 0, size, projected);
        for (int i = 0; i < size; i++) {
            inputs[i] = (projected[i] + inputs[i]) * model->per_layer_scale;
        }
    }
}

void tw_run_per_layer_input(tw_thread *thread, const tw_forward_state *state, int layer_index,
                            tw_buffer out) {
    const tw_isa *isa = state->context->isa;
    const tw_per_layer_input *sublayer = &state->model->layers[layer_index].per_layer_input;
    const int size = sublayer->gate.rows;
    project_residual(thread, state, &sublayer->gate);
    TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
        float *gate = tw_row(state->projected, row);
        const float *input = tw_row(per_layer_inputs(state), row) + layer_index * size;
        isa->activate(sublayer->activation, gate, input, size);
        isa->prepare_row(&sublayer->out, gate, row, state->prepared);
    }
    tw_project(thread, state, &sublayer->out, 1, state->projected, out, TW_OVERWRITE);
}
