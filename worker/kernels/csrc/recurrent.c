/* This file runs a recurrent mixer: a short convolution, the gated delta rule or Mamba-2.
 *
 * A row of `intermediate` holds the convolution's output, and then each head's tw_scan_gates.
 */
#include "forward_state.h"

/* A smaller decay counts as 0, so that the state never holds subnormal numbers, which are slow. */
#define MIN_DECAY 1e-20f

/* Returns the size of one head's values. */
static int value_dim(const tw_recurrent *recurrent) {
    return recurrent->out.cols / recurrent->num_heads;
}

/* Returns where a head's matrix starts in a chunk's state. The convolution's state follows the last
 * head's. */
static float *head_state(const tw_recurrent *recurrent, const tw_chunk *chunk, int head) {
    float *slot = recurrent->states + chunk->state_slot * recurrent->slot_stride;
    if (recurrent->num_heads == 0) {
        return slot;
    }
    return slot + (size_t)head * recurrent->key_dim * TW_ROUND_UP(value_dim(recurrent), TW_LANES);
}

/* Returns what the kernels need to know of a chunk. */
static tw_scan_tokens tokens_of(const tw_chunk *chunk) {
    tw_scan_tokens tokens = {
        .num_tokens = chunk->num_tokens,
        .is_first = chunk->first_position == 0,
        .updates_state = chunk->draft_row == TW_NO_DRAFT,
    };
    return tokens;
}

/* Returns a row's gates, of which each head has one pair. */
static tw_scan_gates *gates_of(const tw_forward_state *state, const tw_recurrent *recurrent,
                               int row) {
    return (tw_scan_gates *)(tw_row(state->intermediate, row) + recurrent->conv.num_channels);
}

/* Convolves one run of channels of one chunk. */
static void convolve_run(const tw_forward_state *state, const tw_recurrent *recurrent,
                         tw_buffer projected, const tw_chunk *chunk, const tw_conv_run *run) {
    tw_conv_task task = {
        .conv = &recurrent->conv,
        .run = run,
        .tokens = tokens_of(chunk),
        .input = tw_row(projected, chunk->first_row) + run->first_column,
        .input_stride = projected.stride,
        .past_inputs = head_state(recurrent, chunk, recurrent->num_heads) + run->first_channel,
        .out = tw_row(state->intermediate, chunk->first_row) + run->first_channel,
        .out_stride = state->intermediate.stride,
    };
    state->context->isa->convolve(&task);
}

/* Computes one row's gates. Under the delta rule, it also normalizes the row's queries and keys. */
static void prepare_scan(const tw_forward_state *state, const tw_recurrent *recurrent,
                         const float *projected, int row) {
    tw_scan_gates *gates = gates_of(state, recurrent, row);
    for (int head = 0; head < recurrent->num_heads; head++) {
        float dt = tw_softplus(projected[recurrent->a_columns[head]] + recurrent->dt_bias[head]);
        float decay = expf(recurrent->a[head] * dt);
        gates[head].decay = decay < MIN_DECAY ? 0 : decay;
        gates[head].strength = dt;
        if (recurrent->b_columns) {
            gates[head].strength = tw_sigmoid(projected[recurrent->b_columns[head]]);
        }
    }
    if (!recurrent->b_columns) {
        return;
    }
    const tw_isa *isa = state->context->isa;
    const int key_dim = recurrent->key_dim;
    for (int key_head = 0; key_head < recurrent->num_key_heads; key_head++) {
        float *channels = tw_row(state->intermediate, row) + key_head * key_dim;
        isa->l2_normalize(channels + recurrent->q_offset, key_dim, 1 / sqrtf((float)key_dim));
        isa->l2_normalize(channels + recurrent->k_offset, key_dim, 1);
    }
}

/* Scans one head of one chunk, and writes its results to `activations`. */
static void scan_head(const tw_forward_state *state, const tw_recurrent *recurrent,
                      const tw_chunk *chunk, int head) {
    const float *channels = tw_row(state->intermediate, chunk->first_row);
    const int key_head = head / (recurrent->num_heads / recurrent->num_key_heads);
    tw_scan_task task = {
        .tokens = tokens_of(chunk),
        .query = channels + recurrent->q_offset + key_head * recurrent->key_dim,
        .key = channels + recurrent->k_offset + key_head * recurrent->key_dim,
        .value = channels + recurrent->v_offset + head * value_dim(recurrent),
        .gates = gates_of(state, recurrent, chunk->first_row) + head,
        .input_stride = state->intermediate.stride,
        .state = head_state(recurrent, chunk, head),
        .out = tw_row(state->activations, chunk->first_row) + head * value_dim(recurrent),
        .out_stride = state->activations.stride,
        .key_dim = recurrent->key_dim,
        .value_dim = value_dim(recurrent),
        .is_delta_rule = recurrent->b_columns != NULL,
        .skip = recurrent->skip ? recurrent->skip[head] : 0,
    };
    state->context->isa->scan(&task);
}

void tw_recur(tw_thread *thread, const tw_forward_state *state, const tw_recurrent *recurrent,
              tw_buffer projected) {
    const tw_batch *batch = state->batch;
    const int num_runs = recurrent->conv.num_runs;
    const int num_heads = recurrent->num_heads;
    TW_FOR_EACH_TASK(thread, task, batch->num_chunks * num_runs) {
        const tw_conv_run *run = &recurrent->conv.runs[task % num_runs];
        convolve_run(state, recurrent, projected, &batch->chunks[task / num_runs], run);
    }
    if (num_heads == 0) {
        return;
    }
    TW_FOR_EACH_TASK(thread, row, batch->num_rows) {
        if (state->chunk_of_row[row] >= 0) {
            prepare_scan(state, recurrent, tw_row(projected, row), row);
        }
    }
    TW_FOR_EACH_TASK(thread, task, batch->num_chunks * num_heads) {
        scan_head(state, recurrent, &batch->chunks[task / num_heads], task % num_heads);
    }
}

/* Multiplies one row's B by its x, in place, which gives a short convolution its input. */
static void apply_input_gate(const tw_forward_state *state, const tw_recurrent *recurrent,
                             int row) {
    const int size = recurrent->conv.num_channels;
    float *projected = tw_row(state->projected, row);
    for (int i = 0; i < size; i++) {
        projected[i] *= projected[2 * size + i];
    }
}

/* Copies one row of `projected` to the draft log, if its chunk has a draft. */
static void log_draft(const tw_forward_state *state, const tw_recurrent *recurrent, int row) {
    const tw_chunk *chunk = &state->batch->chunks[state->chunk_of_row[row]];
    if (chunk->draft_row == TW_NO_DRAFT) {
        return;
    }
    size_t log_row = (size_t)chunk->draft_row + row - chunk->first_row;
    float *logged = state->batch->draft_log + log_row * state->model->draft_log_width;
    memcpy(logged + recurrent->draft_log_offset, tw_row(state->projected, row),
           tw_total_outputs(recurrent->inputs) * sizeof(float));
}

/* Writes one row of the output projection's input to `activations`. */
static void apply_output_gate(const tw_forward_state *state, const tw_recurrent *recurrent,
                              int row) {
    const tw_isa *isa = state->context->isa;
    const int size = recurrent->out.cols;
    float *projected = tw_row(state->projected, row);
    float *results = tw_row(state->activations, row);
    if (recurrent->num_heads == 0) {
        const float *convolved = tw_row(state->intermediate, row);
        for (int i = 0; i < size; i++) {
            results[i] = projected[size + i] * convolved[i];
        }
        return;
    }

    if (!recurrent->gate_before_norm) {
        tw_normalize(isa, &recurrent->norm, results, 0, size, results);
    }
    const int head_size = value_dim(recurrent);
    for (int head = 0; head < recurrent->num_heads; head++) {
        float *gate = projected + recurrent->gate_columns[head];
        isa->activate(TW_SILU, gate, results + head * head_size, head_size);
        memcpy(results + head * head_size, gate, head_size * sizeof(float));
    }
    if (recurrent->gate_before_norm) {
        tw_normalize(isa, &recurrent->norm, results, 0, size, results);
    }
}

void tw_run_recurrent(tw_thread *thread, const tw_forward_state *state, int layer_index,
                      tw_buffer out, tw_write_mode mode) {
    const tw_recurrent *recurrent = &state->model->layers[layer_index].recurrent;
    const tw_buffer activations = state->activations;

    tw_project(thread, state, recurrent->inputs, TW_MAX_INPUT_MATRICES, activations,
               state->projected, TW_OVERWRITE);
    if (recurrent->num_heads == 0) {
        TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
            apply_input_gate(state, recurrent, row);
        }
    }
    tw_recur(thread, state, recurrent, state->projected);
    TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
        log_draft(state, recurrent, row);
        apply_output_gate(state, recurrent, row);
        state->context->isa->prepare_row(&recurrent->out, tw_row(state->activations, row), row,
                                         state->prepared);
    }
    tw_project(thread, state, &recurrent->out, 1, activations, out, mode);
}
