/* This file runs an MLP: its up projections, its activation and its down projection. */
#include "forward_state.h"

/* Moves a row's even values to its start, and its odd values to just after its end. */
static void deinterleave(float *values, int num_pairs) {
    for (int i = 0; i < num_pairs; i++) {
        values[2 * num_pairs + i] = values[2 * i + 1];
        values[i] = values[2 * i];
    }
}

/* Returns the column of a projected row at which half 0 or half 1 starts, once it is activated. */
static int start_of_half(const tw_mlp *mlp, int half) {
    return half * (mlp->interleaved ? 2 : 1) * mlp->down.cols;
}

/* Returns the half of a projected row that is activated in place. The other multiplies it. */
static int activated_half(const tw_mlp *mlp) {
    return mlp->gate_half == 1 ? 1 : 0;
}

float *tw_activate_mlp_row(const tw_isa *isa, const tw_mlp *mlp, float *projected) {
    const int intermediate_size = mlp->down.cols;
    float *values = projected + start_of_half(mlp, activated_half(mlp));
    const float *multiplier = NULL;
    if (mlp->gate_half != TW_NO_GATE) {
        multiplier = projected + start_of_half(mlp, 1 - activated_half(mlp));
    }
    if (mlp->interleaved) {
        deinterleave(projected, intermediate_size);
    }
    if (mlp->swiglu_alpha != 0) {
        isa->clamped_swiglu(mlp, values, multiplier, intermediate_size);
    } else {
        isa->activate(mlp->activation, values, multiplier, intermediate_size);
    }
    return values;
}

void tw_run_mlp(tw_thread *thread, const tw_forward_state *state, const tw_mlp *mlp, tw_buffer out,
                tw_write_mode mode) {
    const tw_isa *isa = state->context->isa;
    tw_project(thread, state, mlp->up, 2, state->activations, state->projected, TW_OVERWRITE);
    TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
        const float *values = tw_activate_mlp_row(isa, mlp, tw_row(state->projected, row));
        isa->prepare_row(&mlp->down, values, row, state->prepared);
    }
    tw_buffer activated = state->projected;
    activated.data += start_of_half(mlp, activated_half(mlp));
    tw_project(thread, state, &mlp->down, 1, activated, out, mode);
}
