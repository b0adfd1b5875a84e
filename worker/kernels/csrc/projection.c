/* This file runs the linear layers of a forward pass: their matmuls and their LoRA adapters. */
#include "forward_state.h"

void tw_prepare_input(tw_thread *thread, const tw_forward_state *state, const tw_matrix *matrix,
                      tw_buffer input) {
    TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
        state->context->isa->prepare_row(matrix, tw_row(input, row), row, state->prepared);
    }
}

bool tw_can_share_inputs(const tw_matrix *prepared_for, const tw_matrix *other) {
    if (!tw_has_matrix(other)) {
        return true;
    }
    return prepared_for->format == other->format && prepared_for->order == other->order;
}

/* Adds each row's LoRA adapter to the outputs of the matrices. */
static void add_loras(tw_thread *thread, const tw_forward_state *state, const tw_matrix *matrices,
                      int num_matrices, tw_buffer input, tw_buffer out) {
    int num_runs = state->num_lora_runs;
    if (num_runs == 0) {
        return;
    }
    TW_FOR_EACH_TASK(thread, task, num_runs * num_matrices) {
        const tw_lora_run *run = &state->lora_runs[task % num_runs];
        int matrix_index = task / num_runs;
        const tw_matrix *matrix = &matrices[matrix_index];
        if (!matrix->loras || matrix->loras[run->adapter].rank == 0) {
            continue;
        }
        float *outputs = tw_row(out, run->first_row);
        for (int i = 0; i < matrix_index; i++) {
            outputs += matrices[i].rows;
        }
        state->context->isa->add_lora(matrix, &matrix->loras[run->adapter],
                                      tw_row(input, run->first_row), input.stride, run->num_rows,
                                      outputs, out.stride);
    }
}

/* Neighboring matrices that can share their inputs are multiplied in one phase. That is usually all
 * of them. Where the format changes, the input is prepared again. */
void tw_project(tw_thread *thread, const tw_forward_state *state, const tw_matrix *matrices,
                int num_matrices, tw_buffer input, tw_buffer out, tw_write_mode mode) {
    tw_buffer remaining_out = out;
    int first = 0;
    while (first < num_matrices) {
        int end = first + 1;
        while (end < num_matrices && tw_can_share_inputs(&matrices[first], &matrices[end])) {
            end++;
        }
        if (first > 0) {
            tw_prepare_input(thread, state, &matrices[first], input);
        }
        tw_matmul(thread, state->context, &matrices[first], end - first, state->prepared,
                  state->batch->num_rows, remaining_out, mode);
        for (int i = first; i < end; i++) {
            remaining_out.data += matrices[i].rows;
        }
        first = end;
    }
    add_loras(thread, state, matrices, num_matrices, input, out);
}
