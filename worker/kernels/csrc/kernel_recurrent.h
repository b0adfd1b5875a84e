/* These are the causal convolution and the scan of linear attention.
 *
 * Both take one token after another, and do the same operations for each. So a token's result is
 * the same bits in a prefill chunk of any size, in a decode step, and after a restored snapshot.
 */

#define L2_NORM_EPSILON 1e-6f
enum { SCAN_SUMS = 4 }; /* A sum over a tile's rows is split in this many, to hide FMA latency. */

/* Returns a convolution's input for a token of the task. Earlier tokens have negative indices. */
TW_INLINE const float *conv_input(const tw_conv_task *task, int token) {
    static const float zeros[TW_MAX_CONV_RUN] = {0};
    if (token >= 0) {
        return task->input + token * task->input_stride;
    }
    if (task->tokens.is_first) {
        return zeros;
    }
    return task->past_inputs + (token + task->conv->kernel_size - 1) * task->conv->num_channels;
}

/* Convolves one run of channels, and then keeps its last inputs as the state. */
static void convolve(const tw_conv_task *task) {
    const tw_conv *conv = task->conv;
    const int first_channel = task->run->first_channel;
    const int count = task->run->num_channels;
    const int num_past = conv->kernel_size - 1;
    for (int token = 0; token < task->tokens.num_tokens; token++) {
        const float *inputs[TW_MAX_CONV_TAPS];
        for (int tap = 0; tap <= num_past; tap++) {
            inputs[tap] = conv_input(task, token - num_past + tap);
        }
        for (int i = 0; i < count; i += TW_LANES) {
            f32x16 sum = vec_broadcast(0);
            if (conv->bias) {
                sum = vec_load_partial(conv->bias + first_channel + i, count - i);
            }
            for (int tap = 0; tap <= num_past; tap++) {
                const float *weights = conv->weight + tap * conv->num_channels + first_channel;
                f32x16 input = vec_load_partial(inputs[tap] + i, count - i);
                sum = vec_fma(input, vec_load_partial(weights + i, count - i), sum);
            }
            if (conv->silu) {
                sum = vec_times_sigmoid(sum, sum);
            }
            vec_store_partial(task->out + token * task->out_stride + i, sum, count - i);
        }
    }
    if (task->tokens.updates_state) {
        for (int past = 0; past < num_past; past++) {
            const float *input = conv_input(task, task->tokens.num_tokens - num_past + past);
            copy_floats(task->past_inputs + past * conv->num_channels, input, count);
        }
    }
}

/* Scales a vector to the given length, in place. */
static void l2_normalize(float *x, int count, float length) {
    f32x16 squares = vec_broadcast(0);
    for (int i = 0; i < count; i += TW_LANES) {
        f32x16 values = vec_load_partial(x + i, count - i);
        squares = vec_fma(values, values, squares);
    }
    f32x16 factor = vec_broadcast(length / sqrtf(vec_reduce_sum(squares) + L2_NORM_EPSILON));
    for (int i = 0; i < count; i += TW_LANES) {
        vec_store_partial(x + i, vec_mul(vec_load_partial(x + i, count - i), factor), count - i);
    }
}

/* Returns the total of the partial sums. */
TW_INLINE f32x16 add_partial_sums(const f32x16 *sums) {
    return vec_add(vec_add(sums[0], sums[1]), vec_add(sums[2], sums[3]));
}

/* Returns key @ tile, which is what the state holds for this key so far. */
TW_INLINE f32x16 read_tile(const float *tile, const float *key, int key_dim) {
    const f32x16 zero = vec_broadcast(0);
    f32x16 sums[SCAN_SUMS] = {zero, zero, zero, zero};
    int row = 0;
    for (; row + SCAN_SUMS <= key_dim; row += SCAN_SUMS) {
        TW_UNROLL
        for (int r = 0; r < SCAN_SUMS; r++) {
            f32x16 state = vec_load(tile + (row + r) * TW_LANES);
            sums[r] = vec_fma(state, vec_broadcast(key[row + r]), sums[r]);
        }
    }
    for (; row < key_dim; row++) {
        sums[0] = vec_fma(vec_load(tile + row * TW_LANES), vec_broadcast(key[row]), sums[0]);
    }
    return add_partial_sums(sums);
}

/* Sets one row of a tile to decay * row + key * update, and returns its new values. */
TW_INLINE f32x16 update_row(float *row, f32x16 decay, float key, f32x16 update) {
    f32x16 state = vec_fma(vec_broadcast(key), update, vec_mul(vec_load(row), decay));
    vec_store(row, state);
    return state;
}

/* Updates every row of a tile, and returns query @ tile. */
TW_INLINE f32x16 update_tile(float *tile, f32x16 decay, const float *key, f32x16 update,
                             const float *query, int key_dim) {
    const f32x16 zero = vec_broadcast(0);
    f32x16 sums[SCAN_SUMS] = {zero, zero, zero, zero};
    int row = 0;
    for (; row + SCAN_SUMS <= key_dim; row += SCAN_SUMS) {
        TW_UNROLL
        for (int r = 0; r < SCAN_SUMS; r++) {
            float *values = tile + (row + r) * TW_LANES;
            /* A decode is bound by memory, so the next tile is fetched while this one is in L1. */
            prefetch_ahead(values, key_dim * TW_LANES * sizeof(float));
            f32x16 state = update_row(values, decay, key[row + r], update);
            sums[r] = vec_fma(state, vec_broadcast(query[row + r]), sums[r]);
        }
    }
    for (; row < key_dim; row++) {
        f32x16 state = update_row(tile + row * TW_LANES, decay, key[row], update);
        sums[0] = vec_fma(state, vec_broadcast(query[row]), sums[0]);
    }
    return add_partial_sums(sums);
}

/* Runs the recurrence over all of a task's tokens, for the 16 values from `first_value` on. */
TW_NOINLINE void scan_tile(const tw_scan_task *task, float *tile, int first_value) {
    const int remaining = task->value_dim - first_value;
    for (int token = 0; token < task->tokens.num_tokens; token++) {
        const size_t offset = token * task->input_stride;
        const tw_scan_gates *gates = (const tw_scan_gates *)((const float *)task->gates + offset);
        const float *key = task->key + offset;
        const f32x16 value = vec_load_partial(task->value + offset + first_value, remaining);
        const f32x16 decay = vec_broadcast(gates->decay);

        f32x16 update = value;
        if (task->is_delta_rule) {
            update = vec_sub(value, vec_mul(read_tile(tile, key, task->key_dim), decay));
        }
        update = vec_mul(update, vec_broadcast(gates->strength));
        f32x16 result = update_tile(tile, decay, key, update, task->query + offset, task->key_dim);
        result = vec_fma(value, vec_broadcast(task->skip), result);
        vec_store_partial(task->out + token * task->out_stride + first_value, result, remaining);
    }
}

/* Runs one head's recurrence. The columns of its state are independent of each other, so each tile
 * stays in L1 while all the tokens pass over it. */
static void scan(const tw_scan_task *task) {
    const size_t tile_floats = (size_t)task->key_dim * TW_LANES;
    float scratch_tile[TW_MAX_HEAD_DIM * TW_LANES];
    for (int first_value = 0; first_value < task->value_dim; first_value += TW_LANES) {
        float *stored_tile = task->state + first_value / TW_LANES * tile_floats;
        float *tile = task->tokens.updates_state ? stored_tile : scratch_tile;
        if (task->tokens.is_first) {
            memset(tile, 0, tile_floats * sizeof(float));
        } else if (tile != stored_tile) {
            memcpy(tile, stored_tile, tile_floats * sizeof(float));
        }
        scan_tile(task, tile, first_value);
    }
}
