/* These functions make random layers for driver.c, with a random choice of every feature. */
#include "random_matrices.h"

enum { NUM_PAGES = 8, NUM_STATE_SLOTS = 2, MAX_HEAD_DIM = 80 };

/* Gives a matrix random LoRA weights for adapter 1. */
static void add_random_lora(tw_matrix *matrix) {
    tw_lora *loras = allocate(2 * sizeof *loras);
    int rank = 1 + random_below(20);
    size_t a_count = (size_t)TW_ROUND_UP(rank, TW_TILE) * TW_ROUND_UP(matrix->cols, 2);
    size_t b_count = (size_t)TW_ROUND_UP(matrix->rows, TW_TILE) * TW_ROUND_UP(rank, 2);
    loras[1].format = TW_F32;
    loras[1].rank = rank;
    loras[1].a = (uint8_t *)random_floats(a_count, 0, 0.1f);
    loras[1].b = (uint8_t *)random_floats(b_count, 0, 0.1f);
    matrix->loras = loras;
}

/* Returns a random norm, which is absent a quarter of the time. */
static tw_norm random_norm(int size, int group_size) {
    tw_norm norm = {0};
    if (random_below(4) == 0) {
        return norm;
    }
    norm.size = size;
    norm.group_size = group_size;
    norm.epsilon = 1e-5f;
    norm.weight = random_floats(size, 1, 0.2f);
    if (coin_flip()) {
        norm.bias = random_floats(size, 0, 0.2f);
    }
    norm.subtract_mean = coin_flip();
    return norm;
}

/* Returns a residual connection with random norms and a random scale. */
static tw_residual random_residual(int hidden_size) {
    tw_residual residual = {.scale = coin_flip() ? 1 : 0.5f};
    residual.pre_norm = random_norm(hidden_size, hidden_size);
    if (coin_flip()) {
        residual.post_norm = random_norm(hidden_size, hidden_size);
    }
    return residual;
}

/* Returns an MLP with a random activation, with or without a gate. */
static tw_mlp random_mlp(const tw_context *context, int format, int hidden_size) {
    int intermediate_size = 1 + random_below(100);
    tw_mlp mlp = {.activation = random_below(5)};
    mlp.gate_half = random_below(3) - 1;
    int up_size = mlp.gate_half == TW_NO_GATE ? intermediate_size : 2 * intermediate_size;
    mlp.up[0] = random_matrix(context, format, up_size, hidden_size);
    mlp.down = random_matrix(context, format, hidden_size, intermediate_size);
    if (mlp.gate_half != TW_NO_GATE && coin_flip()) {
        mlp.interleaved = coin_flip();
        mlp.swiglu_alpha = 1.7f;
        mlp.swiglu_limit = 0.5f;
    }
    return mlp;
}

/* Returns a mixture of two to eight random experts. */
static tw_moe random_moe(const tw_context *context, int format, int hidden_size) {
    int num_experts = 2 + random_below(7);
    tw_mlp *experts = allocate(num_experts * sizeof *experts);
    tw_moe moe = {.experts = experts, .scale = 1.5f};
    for (int i = 0; i < num_experts; i++) {
        experts[i] = random_mlp(context, format, hidden_size);
    }
    moe.router = random_matrix(context, TW_F32, num_experts, hidden_size);
    if (coin_flip()) {
        moe.shared_gate = random_matrix(context, format, 1, hidden_size);
    }
    if (coin_flip()) {
        moe.bias = random_floats(num_experts, 0, 0.1f);
    }
    /* Where inputs are rounded, two instruction sets could choose differently at a near tie. */
    moe.top_k = format == TW_F32 ? 1 + random_below(num_experts) : num_experts;
    moe.sigmoid = coin_flip();
    moe.renormalize = coin_flip();
    if (coin_flip()) {
        moe.expert_scales = random_floats(num_experts, 1, 0.5f);
    }
    if (num_experts % 2 == 0 && moe.top_k <= num_experts / 2) {
        moe.num_groups = 2;
        moe.top_groups = 1;
        moe.scored_experts = num_experts > 2 ? 1 + random_below(2) : 1;
    }
    return moe;
}

/* Returns memory that is full of NaNs, which nothing may read before it has written there. */
static void *allocate_nans(size_t bytes) {
    return memset(allocate(bytes), 0xff, bytes);
}

/* Returns the format of the KV cache in a trial with weights of this format. */
static int cache_format_beside(int format) {
    if (format == TW_F32) {
        return TW_F32;
    }
    return format >= TW_INT8 && format % 3 == 0 ? TW_INT8 : TW_F16;
}

/* Returns a KV cache that holds this many vectors for each token and KV head. */
static tw_kv_cache new_cache(int num_kv_heads, int head_dim, int num_vectors, int format) {
    size_t page_bytes = num_vectors * tw_page_key_bytes(cache_format_beside(format), head_dim);
    tw_kv_cache cache = {.data = allocate_nans(num_kv_heads * NUM_PAGES * page_bytes),
                         .head_stride = NUM_PAGES * page_bytes,
                         .page_stride = page_bytes};
    return cache;
}

/* Returns attention with these heads and a cache, but no matrices. */
static tw_attention bare_attention(int num_heads, int num_kv_heads, int head_dim,
                                   int format) {
    tw_attention attention = {
        .cache = new_cache(num_kv_heads, head_dim, 2, format),
        .num_heads = num_heads,
        .num_kv_heads = num_kv_heads,
        .head_dim = head_dim,
        .q_stride = num_heads / num_kv_heads * head_dim,
        .k_offset = num_heads * head_dim,
        .v_offset = (num_heads + num_kv_heads) * head_dim,
        .kv_stride = head_dim,
        .scale = 1 / sqrtf((float)head_dim),
    };
    return attention;
}

/* Returns attention with random heads and a random choice of every feature. */
static tw_attention random_attention(const tw_context *context, int format, int hidden_size) {
    int num_kv_heads = 1 + random_below(2);
    int num_heads = num_kv_heads * (1 + random_below(4));
    int head_dim = 2 + 2 * random_below(MAX_HEAD_DIM / 2);
    int q_size = num_heads * head_dim;
    int kv_size = num_kv_heads * head_dim;
    tw_attention attention = bare_attention(num_heads, num_kv_heads, head_dim, format);
    attention.qkv[0] = random_matrix(context, format, q_size, hidden_size);
    attention.qkv[1] = random_matrix(context, format, 2 * kv_size, hidden_size);
    attention.out = random_matrix(context, format, hidden_size, q_size);
    add_random_lora(&attention.qkv[1]);
    add_random_lora(&attention.out);
    if (coin_flip()) {
        attention.q_norm = random_norm(q_size, q_size);
        attention.k_norm = random_norm(kv_size, kv_size);
    } else {
        attention.q_norm = random_norm(q_size, head_dim);
        attention.k_norm = random_norm(head_dim, head_dim);
    }
    if (coin_flip()) {
        attention.alibi_slopes = random_floats(num_heads, 0.1f, 0.1f);
    }
    if (coin_flip()) {
        attention.sinks = random_floats(num_heads, 0, 2);
    }
    if (coin_flip()) {
        int size = coin_flip() ? 1 : head_dim;
        tw_output_gate gate = {q_size + 2 * kv_size, size, size, .softplus = coin_flip()};
        attention.gate = gate;
        attention.qkv[2] = random_matrix(context, format, num_heads * size, hidden_size);
    }
    attention.v_norm = random_norm(head_dim, head_dim);
    attention.has_query_scale = coin_flip();
    attention.cache.group = random_below(2);
    attention.rotary_dim = 2 * random_below(head_dim / 2 + 1);
    attention.rotary_interleaved = coin_flip();
    attention.angles_offset = MAX_HEAD_DIM - attention.rotary_dim;
    attention.sliding_window = coin_flip() ? random_below(80) : 0;
    attention.softcap = (float)random_below(3);
    attention.clip_qkv = (float)random_below(2);
    return attention;
}

/* Returns `count` matrices of one shape, which have no biases. */
static tw_matrix *random_head_matrices(const tw_context *context, int format, int count, int rows,
                                       int cols) {
    tw_matrix *matrices = allocate(count * sizeof *matrices);
    for (int i = 0; i < count; i++) {
        matrices[i] = random_matrix(context, format < TW_INT8 ? format : TW_INT8, rows, cols);
        matrices[i].bias = NULL;
    }
    return matrices;
}

/* Gives a layer latent attention, with or without low-rank queries. */
static void add_latent_attention(const tw_context *context, int format, int hidden_size,
                                 tw_layer *layer) {
    const int num_heads = 1 + random_below(4);
    const int rank = 1 + random_below(60);
    const int rotary_dim = 2 + 2 * random_below(10);
    const int nope_dim = 1 + random_below(40);
    const int value_dim = 1 + random_below(40);
    const int q_size = num_heads * (nope_dim + rotary_dim);
    const int q_rank = coin_flip() ? 1 + random_below(90) : 0;
    tw_attention attention = bare_attention(num_heads, 1, rank + rotary_dim, format);
    attention.cache = new_cache(1, rank + rotary_dim, 1, format);
    attention.qkv[0] = random_matrix(context, format, q_rank ? q_rank : q_size, hidden_size);
    attention.qkv[1] = random_matrix(context, format, rank + rotary_dim, hidden_size);
    attention.out = random_matrix(context, format, hidden_size, num_heads * value_dim);
    attention.k_norm = random_norm(rank, rank);
    attention.rotary_dim = rotary_dim;
    attention.rotary_interleaved = coin_flip();
    if (q_rank) {
        attention.q_norm = random_norm(q_rank, q_rank);
        layer->latent.q_up = random_matrix(context, format, q_size, q_rank);
    }
    layer->attention = attention;
    layer->latent.rank = rank;
    layer->latent.key_up = random_head_matrices(context, format, num_heads, rank, nope_dim);
    layer->latent.value_up = random_head_matrices(context, format, num_heads, value_dim, rank);
}

/* Returns a convolution whose channels take the first columns of the projections, in two runs. */
static tw_conv random_conv(int num_channels) {
    tw_conv_run *runs = allocate(2 * sizeof *runs);
    runs[0].num_channels = 1 + random_below(num_channels - 1);
    runs[1].first_column = runs[0].num_channels;
    runs[1].first_channel = runs[0].num_channels;
    runs[1].num_channels = num_channels - runs[0].num_channels;
    tw_conv conv = {.runs = runs, .num_runs = 2, .num_channels = num_channels};
    conv.kernel_size = 2 + random_below(3);
    conv.weight = random_floats((size_t)conv.kernel_size * num_channels, 0, 1);
    conv.bias = coin_flip() ? random_floats(num_channels, 0, 0.2f) : NULL;
    conv.silu = coin_flip();
    return conv;
}

/* Returns the column indices first, first + step, and so on. */
static int32_t *columns_from(int first, int step, int count) {
    int32_t *columns = allocate(count * sizeof *columns);
    for (int i = 0; i < count; i++) {
        columns[i] = first + i * step;
    }
    return columns;
}

/* Returns a short convolution. */
static tw_recurrent random_short_conv(const tw_context *context, int format, int hidden_size) {
    const int size = 2 + random_below(70);
    tw_recurrent recurrent = {.conv = random_conv(size)};
    recurrent.inputs[0] = random_matrix(context, format, 3 * size, hidden_size);
    recurrent.out = random_matrix(context, format, hidden_size, size);
    recurrent.slot_stride = (recurrent.conv.kernel_size - 1) * size;
    recurrent.states = allocate_nans(NUM_STATE_SLOTS * recurrent.slot_stride * sizeof(float));
    return recurrent;
}

/* Returns a gated delta rule or a Mamba-2 mixer. */
static tw_recurrent random_linear_attention(const tw_context *context, int format,
                                            int hidden_size) {
    const int num_key_heads = 1 + random_below(2);
    const int num_heads = num_key_heads * (1 + random_below(2));
    const int key_dim = 2 + random_below(40);
    const int value_dim = 2 + random_below(70);
    const int key_size = num_key_heads * key_dim;
    const int value_size = num_heads * value_dim;
    const int num_channels = 2 * key_size + value_size;
    tw_recurrent recurrent = {.num_heads = num_heads,
                              .num_key_heads = num_key_heads,
                              .key_dim = key_dim,
                              .k_offset = key_size,
                              .v_offset = 2 * key_size};
    recurrent.conv = random_conv(num_channels);
    recurrent.inputs[0] = random_matrix(context, format, num_channels + value_size, hidden_size);
    recurrent.inputs[1] = random_matrix(context, format, 2 * num_heads, hidden_size);
    recurrent.out = random_matrix(context, format, hidden_size, value_size);
    recurrent.norm = random_norm(value_size, value_size);
    recurrent.gate_columns = columns_from(num_channels, value_dim, num_heads);
    recurrent.a_columns = columns_from(num_channels + value_size, 2, num_heads);
    recurrent.a = random_floats(num_heads, -0.5f, 0.4f);
    recurrent.dt_bias = random_floats(num_heads, 0, 1);
    if (coin_flip()) {
        recurrent.b_columns = columns_from(num_channels + value_size + 1, 2, num_heads);
    } else {
        recurrent.skip = random_floats(num_heads, 1, 0.5f);
        recurrent.gate_before_norm = true;
    }
    recurrent.slot_stride = num_heads * key_dim * TW_ROUND_UP(value_dim, 16) +
                            (recurrent.conv.kernel_size - 1) * num_channels;
    recurrent.states = allocate_nans(NUM_STATE_SLOTS * recurrent.slot_stride * sizeof(float));
    return recurrent;
}

enum { ATTENTION, LATENT_ATTENTION, LINEAR_ATTENTION, SHORT_CONV, NUM_MIXER_KINDS };

/* Returns a layer with this kind of mixer, and with an MLP, experts, both or neither. */
static tw_layer random_layer(const tw_context *context, int format, int hidden_size,
                             int mixer_kind) {
    tw_layer layer = {0};
    if (mixer_kind == ATTENTION) {
        layer.attention = random_attention(context, format, hidden_size);
    } else if (mixer_kind == LATENT_ATTENTION) {
        add_latent_attention(context, format, hidden_size, &layer);
    } else if (mixer_kind == LINEAR_ATTENTION) {
        layer.recurrent = random_linear_attention(context, format, hidden_size);
    } else {
        layer.recurrent = random_short_conv(context, format, hidden_size);
    }
    const bool has_mlp = random_below(4) > 0;
    if (has_mlp) {
        layer.mlp = random_mlp(context, format, hidden_size);
        add_random_lora(&layer.mlp.up[0]);
        add_random_lora(&layer.mlp.down);
    }
    if (coin_flip()) {
        layer.moe = random_moe(context, format, hidden_size);
    }
    layer.mixer_residual = random_residual(hidden_size);
    layer.feed_forward_residual = random_residual(hidden_size);
    layer.parallel = has_mlp && coin_flip();
    if (has_mlp && layer.moe.top_k > 0 && !layer.parallel) {
        layer.moe.shared_post_norm = random_norm(hidden_size, hidden_size);
        layer.moe.router_norm = random_norm(hidden_size, hidden_size);
        layer.moe.experts_pre_norm = random_norm(hidden_size, hidden_size);
        layer.moe.experts_post_norm = random_norm(hidden_size, hidden_size);
    }
    layer.output_scale = coin_flip() ? random_floats(1, 1, 0.5f) : NULL;
    return layer;
}

/* Gives a model a per-layer embedding, and each of its layers the sublayer that uses it. */
static void add_per_layer_embedding(const tw_context *context, int format, tw_model *model,
                                    tw_layer *layers) {
    const int size = 2 + random_below(70);
    const int hidden_size = model->hidden_size;
    const int total_size = model->num_layers * size;
    model->per_layer_projection = random_matrix(context, format, total_size, hidden_size);
    model->per_layer_norm = random_norm(size, size);
    model->per_layer_projection_scale = 0.5f;
    model->per_layer_scale = 0.7f;
    for (int i = 0; i < model->num_layers; i++) {
        tw_per_layer_input *sublayer = &layers[i].per_layer_input;
        sublayer->gate = random_matrix(context, format, size, hidden_size);
        sublayer->out = random_matrix(context, format, hidden_size, size);
        sublayer->post_norm = random_norm(hidden_size, hidden_size);
        sublayer->activation = random_below(5);
    }
}
