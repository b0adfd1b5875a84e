/* This file runs a layer's feed-forward sublayer: an MLP, a mixture of experts (MoE), or both. */
#include "forward_state.h"

/* Moves a row's even values to its start, and its odd values to just after its end. */
static void deinterleave(float *values, int num_pairs) {
    for (int i = 0; i < num_pairs; i++) {
        values[2 * num_pairs + i] = values[2 * i + 1];
        values[i] = values[2 * i];
    }
}

/* Runs an MLP on an input that is prepared for its first matrix.
 *
 * `out` may be `projected`, because the down projection's inputs are prepared before it writes. A
 * LoRA adapter would still need them, but only experts write there, and they have no adapters. */
static void run_mlp(tw_thread *thread, const tw_forward_state *state, const tw_mlp *mlp,
                    tw_input input, tw_buffer out, tw_write_mode mode) {
    const tw_isa *isa = state->context->isa;
    const int intermediate_size = mlp->down.cols;
    /* One half of each projected row is activated in place, and multiplied by the other half. */
    tw_input activated = {.buffer = state->projected, .num_rows = input.num_rows};
    tw_buffer multipliers = state->projected;
    const int second_half = mlp->interleaved ? 2 * intermediate_size : intermediate_size;
    if (mlp->gate_half == 1) {
        activated.buffer.data += second_half;
    } else {
        multipliers.data += second_half;
    }

    tw_project(thread, state, mlp->up, 2, input, state->projected, TW_OVERWRITE);
    TW_FOR_EACH_ROW(thread, row, input.num_rows) {
        float *values = tw_row(activated.buffer, row);
        const float *multiplier = mlp->gate_half == TW_NO_GATE ? NULL : tw_row(multipliers, row);
        if (mlp->interleaved) {
            deinterleave(tw_row(state->projected, row), intermediate_size);
        }
        if (mlp->swiglu_alpha != 0) {
            isa->clamped_swiglu(mlp, values, multiplier, intermediate_size);
        } else {
            isa->activate(mlp->activation, values, multiplier, intermediate_size);
        }
        isa->prepare_row(&mlp->down, values, row, state->prepared);
    }
    tw_project(thread, state, &mlp->down, 1, activated, out, mode);
}

/* Multiplies the sublayer's input by a router or a shared gate, and writes to `projected`. */
static void compute_gate_logits(tw_thread *thread, const tw_forward_state *state,
                                const tw_matrix *gate) {
    tw_prepare_input(thread, state, gate, tw_all_activations(state));
    tw_matmul(thread, state->context, gate, 1, state->prepared, state->batch->num_rows,
              state->projected, TW_OVERWRITE);
}

/* Runs one expert on the rows that are routed to it, and adds its weighted outputs to `out`. */
static void add_expert(tw_thread *thread, const tw_forward_state *state, const tw_mlp *expert,
                       const tw_route *routes, int num_routes, tw_buffer out) {
    const int hidden_size = state->model->hidden_size;
    tw_input input = {.buffer = state->activations, .num_rows = num_routes, .routes = routes};
    tw_prepare_input(thread, state, &expert->up[0], input);
    run_mlp(thread, state, expert, input, state->projected, TW_OVERWRITE);
    TW_FOR_EACH_ROW(thread, route, num_routes) {
        const float *expert_output = tw_row(state->projected, route);
        const float weight = routes[route].weight;
        float *sum = tw_row(out, routes[route].row);
        for (int i = 0; i < hidden_size; i++) {
            sum[i] += weight * expert_output[i];
        }
    }
}

/* Adds each row's routed experts to `out`. The experts run in the order of their indices, so a
 * row's sum is the same in any batch. */
static void add_routed_experts(tw_thread *thread, const tw_forward_state *state, const tw_moe *moe,
                               const int32_t *expert_starts, tw_buffer out) {
    for (int expert = 0; expert < moe->router.rows; expert++) {
        const tw_route *routes = &state->routes_by_expert[expert_starts[expert]];
        int num_routes = expert_starts[expert + 1] - expert_starts[expert];
        if (num_routes > 0) {
            add_expert(thread, state, &moe->experts[expert], routes, num_routes, out);
        }
    }
}

/* Scales the shared expert's output, which is in `out`, by the sigmoid of the shared gate. */
static void apply_shared_gate(tw_thread *thread, const tw_forward_state *state, const tw_moe *moe,
                              tw_buffer out) {
    const int hidden_size = state->model->hidden_size;
    compute_gate_logits(thread, state, &moe->shared_gate);
    TW_FOR_EACH_ROW(thread, row, state->batch->num_rows) {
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
    TW_FOR_EACH_ROW(thread, row, state->batch->num_rows) {
        tw_normalize(isa, &moe->router_norm, tw_row(state->residual, row), 0, size,
                     tw_row(state->activations, row));
    }
    compute_gate_logits(thread, state, &moe->router);
    tw_route_rows(thread, state, moe, expert_starts);
    TW_FOR_EACH_ROW(thread, row, state->batch->num_rows) {
        tw_normalize(isa, &moe->experts_pre_norm, tw_row(state->residual, row), 0, size,
                     tw_row(state->activations, row));
        memset(tw_row(routed, row), 0, size * sizeof(float));
    }
    add_routed_experts(thread, state, moe, expert_starts, routed);
    TW_FOR_EACH_ROW(thread, row, state->batch->num_rows) {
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
        run_mlp(thread, state, mlp, tw_all_activations(state), out, mode);
    } else if (mode == TW_OVERWRITE) {
        TW_FOR_EACH_ROW(thread, row, state->batch->num_rows) {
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
        add_routed_experts(thread, state, moe, expert_starts, out);
    }
}
