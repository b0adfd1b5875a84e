/* This file sets up a forward pass before its threads start. It carves the buffers from the
 * caller's workspace, and groups the batch's rows into runs for attention and for LoRA. */
#include "forward_state.h"

/* These are the largest sizes that any layer needs for one row. */
typedef struct {
    int activations;
    int projected;
    int intermediate;
    int routes;
} row_sizes;

/* Returns the size of a row of `projected` that an MLP needs. */
static int projected_size(const tw_mlp *mlp) {
    return (mlp->interleaved ? 3 : 2) * mlp->down.cols;
}

/* Raises the sizes to what a layer's mixer needs. The absent kinds of mixer are all zeros. */
static void make_room_for_mixer(row_sizes *sizes, const tw_layer *layer) {
    const tw_attention *attention = &layer->attention;
    const tw_recurrent *recurrent = &layer->recurrent;
    sizes->activations = TW_MAX(sizes->activations, attention->out.cols);
    sizes->activations = TW_MAX(sizes->activations, recurrent->out.cols);
    sizes->projected = TW_MAX(sizes->projected, tw_total_outputs(attention->qkv));
    sizes->projected = TW_MAX(sizes->projected, tw_total_outputs(recurrent->inputs));

    int gates_size = recurrent->num_heads * (int)(sizeof(tw_scan_gates) / sizeof(float));
    sizes->intermediate = TW_MAX(sizes->intermediate, recurrent->conv.num_channels + gates_size);
    if (layer->latent.rank > 0) {
        int heads_size = attention->num_heads * attention->head_dim + layer->latent.q_up.rows;
        sizes->intermediate = TW_MAX(sizes->intermediate, heads_size);
    }
}

/* Returns the sizes that one row of each buffer needs. */
static row_sizes measure_rows(const tw_model *model) {
    row_sizes sizes = {.activations = model->hidden_size};
    sizes.projected = TW_MAX(model->hidden_size, model->per_layer_projection.rows);
    for (int layer_index = 0; layer_index < model->num_layers; layer_index++) {
        const tw_layer *layer = &model->layers[layer_index];
        const tw_moe *moe = &layer->moe;
        make_room_for_mixer(&sizes, layer);
        sizes.projected = TW_MAX(sizes.projected, projected_size(&layer->mlp));
        sizes.projected = TW_MAX(sizes.projected, moe->router.rows);
        for (int expert = 0; expert < moe->router.rows; expert++) {
            sizes.projected = TW_MAX(sizes.projected, projected_size(&moe->experts[expert]));
        }
        sizes.routes = TW_MAX(sizes.routes, moe->top_k);
    }
    return sizes;
}

/* Returns memory that starts on the next cache line from `cursor`, and moves `cursor` past it. */
static void *allocate(uintptr_t *cursor, size_t bytes) {
    uintptr_t start = TW_ROUND_UP(*cursor, TW_LINE);
    *cursor = start + bytes;
    return (void *)start;
}

/* Allocates a buffer whose rows start `stride` floats apart. */
static tw_buffer allocate_buffer(uintptr_t *cursor, size_t num_rows, size_t stride) {
    tw_buffer buffer = {.data = allocate(cursor, num_rows * stride * sizeof(float)),
                        .stride = stride};
    return buffer;
}

/* Returns a stride that is an odd number of cache lines, so that the rows do not all compete for
 * one set of the CPU's cache. */
static size_t staggered_stride(int row_size) {
    const int floats_per_line = TW_LINE / sizeof(float);
    return (size_t)TW_ROUND_UP(row_size, 2 * floats_per_line) + floats_per_line;
}

/* Returns whether two layers have the same heads, and so can share their query runs. */
static bool have_same_heads(const tw_attention *first, const tw_attention *second) {
    return first->num_heads == second->num_heads && first->num_kv_heads == second->num_kv_heads;
}

/* Allocates the layers' plans, and fills them unless the workspace is only being measured. */
static void plan_layers(tw_forward_state *state, size_t num_rows, uintptr_t *cursor) {
    const tw_model *model = state->model;
    const bool is_measuring = state->batch == NULL;
    tw_layer_plan plan = {0};
    const tw_attention *planned = NULL; /* `plan` keeps this layer's runs for the next layers. */
    state->layer_plans = allocate(cursor, model->num_layers * sizeof plan);
    for (int layer_index = 0; layer_index < model->num_layers; layer_index++) {
        const tw_layer *layer = &model->layers[layer_index];
        const tw_attention *attention = &layer->attention;
        if (attention->num_heads > 0 && !(planned && have_same_heads(planned, attention))) {
            size_t max_runs = num_rows * (attention->num_heads / attention->num_kv_heads);
            plan.query_runs = allocate(cursor, max_runs * sizeof(tw_query_run));
            planned = attention;
            if (!is_measuring) {
                tw_plan_attention(state, attention, &plan);
            }
        }
        int num_experts = layer->moe.router.rows;
        plan.expert_starts = allocate(cursor, (num_experts + 1) * sizeof(int32_t));
        if (!is_measuring) {
            state->layer_plans[layer_index] = plan;
        }
    }
}

/* Carves the state's memory from the address `cursor` on, and returns the address where it ends. If
 * the state has no batch, nothing is written there, so that this only measures. */
static uintptr_t lay_out_workspace(tw_forward_state *state, size_t num_rows, uintptr_t cursor) {
    const row_sizes sizes = measure_rows(state->model);
    const int widest_input = TW_MAX(sizes.activations, sizes.projected);
    plan_layers(state, num_rows, &cursor);
    /* A wave of experts has a row for each route, and each expert starts a new row group. */
    const size_t wave_rows = TW_MAX(num_rows, TW_MIN(TW_WAVE_ROUTES, num_rows * sizes.routes));
    const size_t padding_rows = sizes.routes > 0 ? TW_WAVE_EXPERTS * TW_ROW_GROUP : 0;
    const size_t prepared_rows = wave_rows + padding_rows;
    state->projected = allocate_buffer(&cursor, wave_rows, staggered_stride(sizes.projected));
    state->activations = allocate_buffer(&cursor, num_rows, staggered_stride(sizes.activations));
    state->intermediate = allocate_buffer(&cursor, num_rows, staggered_stride(sizes.intermediate));
    state->prepared = allocate(&cursor, tw_prepared_bytes(widest_input, (int)prepared_rows));
    state->mixer_output = allocate_buffer(&cursor, num_rows, state->model->hidden_size);
    state->feed_forward_output = allocate_buffer(&cursor, num_rows, state->model->hidden_size);
    state->chunk_of_row = allocate(&cursor, num_rows * sizeof(int32_t));
    state->lora_runs = allocate(&cursor, num_rows * sizeof(tw_lora_run));
    state->routes_by_row = allocate(&cursor, num_rows * sizes.routes * sizeof(tw_route));
    state->routes_by_expert = allocate(&cursor, num_rows * sizes.routes * sizeof(tw_route));
    state->segment_states = allocate(&cursor, TW_MAX_SEGMENT_STATES * sizeof(tw_softmax_state));
    return cursor;
}

/* Adds a row to the last LoRA run if it can continue that run, and starts another run otherwise. */
static void add_to_lora_runs(tw_forward_state *state, int row, int adapter) {
    if (state->num_lora_runs > 0) {
        tw_lora_run *last = &state->lora_runs[state->num_lora_runs - 1];
        bool is_next_row = last->first_row + last->num_rows == row;
        if (is_next_row && last->adapter == adapter && last->num_rows < TW_MAX_LORA_ROWS) {
            last->num_rows++;
            return;
        }
    }
    tw_lora_run run = {.first_row = row, .num_rows = 1, .adapter = adapter};
    state->lora_runs[state->num_lora_runs] = run;
    state->num_lora_runs++;
}

size_t tw_forward_workspace_bytes(const tw_model *model, int num_rows) {
    tw_forward_state state = {.model = model};
    /* The extra line lets the workspace start at any address. */
    return lay_out_workspace(&state, (size_t)num_rows, 0) + TW_LINE;
}

tw_forward_state tw_plan_forward(const tw_context *context, const tw_model *model,
                                 const tw_batch *batch, void *workspace) {
    tw_forward_state state = {
        .context = context,
        .model = model,
        .batch = batch,
        .residual = {.data = batch->hidden, .stride = (size_t)model->hidden_size},
    };
    lay_out_workspace(&state, (size_t)batch->num_rows, (uintptr_t)workspace);
    memset(state.chunk_of_row, -1, batch->num_rows * sizeof *state.chunk_of_row);
    for (int chunk_index = 0; chunk_index < batch->num_chunks; chunk_index++) {
        const tw_chunk *chunk = &batch->chunks[chunk_index];
        for (int row = chunk->first_row; row < chunk->first_row + chunk->num_tokens; row++) {
            state.chunk_of_row[row] = chunk_index;
            if (chunk->adapter != 0) {
                add_to_lora_runs(&state, row, chunk->adapter);
            }
        }
    }
    return state;
}
