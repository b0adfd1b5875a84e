/* This file runs a layer's feed-forward sublayer: an MLP, a mixture of experts (MoE), or both. */
#include "forward_state.h"

/* Multiplies the sublayer's input by a router or a shared gate, and writes to `projected`. */
static void compute_gate_logits(tw_thread *thread, const tw_forward_state *state,
                                const tw_matrix *gate) {
    tw_prepare_input(thread, state, gate, state->activations);
    tw_matmul(thread, state->context, gate, 1, state->prepared, state->batch->num_rows,
              state->projected, TW_OVERWRITE);
}

/* Scales the shared expert's output, which is in `out`, by the sigmoid of the shared gate. */
static void apply_shared_gate(tw_thread *thread, const tw_forward_state *state, const tw_moe *moe,
                              tw_buffer out) {
    const int hidden_size = state->model->hidden_size;
    compute_gate_logits(thread, state, &moe->shared_gate);
    TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
        const float gate = tw_sigmoid(tw_row(state->projected, row)[0]);
        float *shared_output = tw_row(out, row);
        for (int i = 0; i < hidden_size; i++) {
            shared_output[i] *= gate;
        }
    }
}

/* Adds the routed experts as a branch of their own, to the shared expert's output in `out`. */
static void add_expert_branch(tw_thread *thread, const tw_forward_state *state, const tw_moe *moe,
                              int32_t *expert_starts, tw_buffer out) {
    const tw_isa *isa = state->context->isa;
    const int size = state->model->hidden_size;
    const tw_buffer routed = state->mixer_output; /* The mixer is done with this buffer. */
    TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
        tw_normalize(isa, &moe->router_norm, tw_row(state->residual, row), 0, size,
                     tw_row(state->activations, row));
    }
    compute_gate_logits(thread, state, &moe->router);
    tw_route_rows(thread, state, moe, expert_starts);
    TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
        tw_normalize(isa, &moe->experts_pre_norm, tw_row(state->residual, row), 0, size,
                     tw_row(state->activations, row));
        memset(tw_row(routed, row), 0, size * sizeof(float));
    }
    tw_add_routed_experts(thread, state, moe, expert_starts, routed);
    TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
        float *sum = tw_row(out, row);
        float *experts_output = tw_row(routed, row);
        tw_normalize(isa, &moe->shared_post_norm, sum, 0, size, sum);
        tw_normalize(isa, &moe->experts_post_norm, experts_output, 0, size, experts_output);
        for (int i = 0; i < size; i++) {
            sum[i] += experts_output[i];
        }
    }
}

void tw_run_feed_forward(tw_thread *thread, const tw_forward_state *state, int layer_index,
                         tw_buffer out, tw_write_mode mode) {
    const tw_mlp *mlp = &state->model->layers[layer_index].mlp;
    const tw_moe *moe = &state->model->layers[layer_index].moe;
    if (tw_has_matrix(&mlp->down)) {
        tw_run_mlp(thread, state, mlp, out, mode);
    } else if (mode == TW_OVERWRITE) {
        TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
            memset(tw_row(out, row), 0, state->model->hidden_size * sizeof(float));
        }
    }
    if (tw_has_matrix(&moe->shared_gate)) {
        apply_shared_gate(thread, state, moe, out);
    }
    int32_t *expert_starts = state->layer_plans[layer_index].expert_starts;
    if (tw_has_norm(&moe->router_norm)) {
        add_expert_branch(thread, state, moe, expert_starts, out);
    } else if (moe->top_k > 0) {
        compute_gate_logits(thread, state, &moe->router);
        tw_route_rows(thread, state, moe, expert_starts);
        tw_add_routed_experts(thread, state, moe, expert_starts, out);
    }
}
