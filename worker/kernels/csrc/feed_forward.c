/* This file runs a layer's feed-forward sublayer: an MLP, a mixture of experts (MoE), or both. */
#include "forward_state.h"

/* An expert's score is replaced by this once the expert is chosen. Real scores are never
 * negative. */
#define ALREADY_CHOSEN (-1.0f)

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
    if (mlp->gate_half == 1) {
        activated.buffer.data += intermediate_size;
    } else {
        multipliers.data += intermediate_size;
    }

    tw_project(thread, state, mlp->up, 2, input, state->projected, TW_OVERWRITE);
    TW_FOR_EACH_ROW(thread, row, input.num_rows) {
        float *values = tw_row(activated.buffer, row);
        const float *multiplier = mlp->gate_half == TW_NO_GATE ? NULL : tw_row(multipliers, row);
        isa->activate(mlp->activation, values, multiplier, intermediate_size);
        isa->prepare_row(&mlp->down, values, row, state->prepared);
    }
    tw_project(thread, state, &mlp->down, 1, activated, out, mode);
}

/* Returns the logistic function of x. */
static float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

/* Replaces logits by their softmax. */
static void softmax(float *values, int count) {
    float largest = values[0];
    for (int i = 1; i < count; i++) {
        largest = TW_MAX(largest, values[i]);
    }
    float total = 0;
    for (int i = 0; i < count; i++) {
        values[i] = expf(values[i] - largest);
        total += values[i];
    }
    for (int i = 0; i < count; i++) {
        values[i] /= total;
    }
}

/* Returns the expert with the highest biased score that is not yet chosen. The first wins a tie. */
static int best_remaining_expert(const tw_moe *moe, const float *scores) {
    int best_expert = -1;
    float best_score = 0;
    for (int expert = 0; expert < moe->router.rows; expert++) {
        if (scores[expert] == ALREADY_CHOSEN) {
            continue;
        }
        float score = scores[expert];
        if (moe->bias) {
            score += moe->bias[expert];
        }
        if (best_expert < 0 || score > best_score) {
            best_expert = expert;
            best_score = score;
        }
    }
    return best_expert;
}

/* Fills one row's `top_k` routes. `scores` holds the router's logits, and is overwritten. */
static void route_row(const tw_moe *moe, float *scores, int row, tw_route *routes) {
    const int num_experts = moe->router.rows;
    if (moe->sigmoid) {
        for (int expert = 0; expert < num_experts; expert++) {
            scores[expert] = sigmoid(scores[expert]);
        }
    } else {
        softmax(scores, num_experts);
    }

    float total_weight = 0;
    for (int k = 0; k < moe->top_k; k++) {
        int expert = best_remaining_expert(moe, scores);
        routes[k].row = row;
        routes[k].expert = expert;
        routes[k].weight = scores[expert];
        total_weight += scores[expert];
        scores[expert] = ALREADY_CHOSEN;
    }
    float factor = moe->renormalize ? moe->scale / total_weight : moe->scale;
    for (int k = 0; k < moe->top_k; k++) {
        routes[k].weight *= factor;
    }
}

/* Fills routes_by_expert and `expert_starts` from routes_by_row, by a stable counting sort. */
static void sort_routes_by_expert(const tw_forward_state *state, const tw_moe *moe,
                                  int32_t *expert_starts) {
    const int num_experts = moe->router.rows;
    const int num_routes = state->batch->num_rows * moe->top_k;
    memset(expert_starts, 0, (num_experts + 1) * sizeof *expert_starts);
    for (int i = 0; i < num_routes; i++) {
        expert_starts[state->routes_by_row[i].expert]++;
    }
    for (int expert = 0; expert < num_experts; expert++) {
        expert_starts[expert + 1] += expert_starts[expert];
    }
    /* Each entry is its expert's end at this point, and moves back to its start. */
    for (int i = num_routes - 1; i >= 0; i--) {
        tw_route route = state->routes_by_row[i];
        expert_starts[route.expert]--;
        state->routes_by_expert[expert_starts[route.expert]] = route;
    }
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

/* Routes every row, and adds its experts' outputs to `out`. The experts run in the order of their
 * indices, so a row's sum is the same in any batch. */
static void add_routed_experts(tw_thread *thread, const tw_forward_state *state, const tw_moe *moe,
                               int32_t *expert_starts, tw_buffer out) {
    compute_gate_logits(thread, state, &moe->router);
    TW_FOR_EACH_ROW(thread, row, state->batch->num_rows) {
        route_row(moe, tw_row(state->projected, row), row, &state->routes_by_row[row * moe->top_k]);
    }
    TW_FOR_EACH_TASK(thread, only_task, 1) {
        sort_routes_by_expert(state, moe, expert_starts);
    }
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
        const float gate = sigmoid(tw_row(state->projected, row)[0]);
        float *shared_output = tw_row(out, row);
        for (int i = 0; i < hidden_size; i++) {
            shared_output[i] *= gate;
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
    if (moe->top_k > 0) {
        add_routed_experts(thread, state, moe, state->layer_plans[layer_index].expert_starts, out);
    }
}
