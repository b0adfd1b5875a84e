/* These are the entry points of attention, which join the key blocks of kernel_attention.h.
 *
 * The keys of each segment always get a softmax state of their own, and those are merged in order.
 * Different threads may then take a long context's segments, as in flash-decoding, and still give
 * the bits that one thread gives.
 */

/* Sets a state to that of no keys. */
TW_INLINE void clear_state(const tw_attention_task *task, tw_softmax_state *state) {
    for (int dim = 0; dim < value_dim(task); dim += TW_LANES) {
        vec_store(state->weighted_values + dim, vec_broadcast(0));
    }
    vec_store(state->weight_sums, vec_broadcast(0));
    state->max_score = MASKED_SCORE;
}

/* Computes a state for each of a task's queries, which are already scaled, over one segment. */
TW_NOINLINE void attend_segment(const tw_attention_task *task, int segment,
                                tw_softmax_state *states) {
    for (int query = 0; query < task->num_queries; query++) {
        clear_state(task, &states[query]);
    }
    if (task->cache_format == TW_F32) {
        attend_key_blocks(task, TW_F32, segment, states);
    } else if (task->cache_format == TW_F16) {
        attend_key_blocks(task, TW_F16, segment, states);
    } else {
        attend_key_blocks(task, TW_INT8, segment, states);
    }
}

/* Sets a query's total to what it is before the first segment. */
TW_INLINE void start_total(const tw_attention_task *task, int query, tw_softmax_state *total) {
    clear_state(task, total);
    if (task->has_sinks) {
        /* A sink counts as a first key, whose value is zero. */
        total->max_score = task->sink[query];
        total->weight_sums[0] = 1;
    }
}

/* Adds a segment's state to a total. A segment in which the query saw no key changes nothing. */
TW_NOINLINE void merge_state(const tw_attention_task *task, const tw_softmax_state *segment,
                             tw_softmax_state *total) {
    const float max_score = TW_MAX(total->max_score, segment->max_score);
    const f32x16 total_factor = vec_exp(vec_broadcast(total->max_score - max_score));
    const f32x16 segment_factor = vec_exp(vec_broadcast(segment->max_score - max_score));
    total->max_score = max_score;
    f32x16 earlier = vec_mul(vec_load(total->weight_sums), total_factor);
    vec_store(total->weight_sums, vec_fma(vec_load(segment->weight_sums), segment_factor, earlier));
    for (int dim = 0; dim < value_dim(task); dim += TW_LANES) {
        earlier = vec_mul(vec_load(total->weighted_values + dim), total_factor);
        f32x16 added = vec_load(segment->weighted_values + dim);
        vec_store(total->weighted_values + dim, vec_fma(added, segment_factor, earlier));
    }
}

/* Writes a query's output, from its total over all the segments. */
TW_NOINLINE void write_result(const tw_attention_task *task, int query,
                              const tw_softmax_state *total) {
    f32x16 inverse_sum = vec_broadcast(1 / vec_reduce_sum(vec_load(total->weight_sums)));
    for (int dim = 0; dim < value_dim(task); dim += TW_LANES) {
        f32x16 result = vec_mul(vec_load(total->weighted_values + dim), inverse_sum);
        vec_store_partial(task->out[query] + dim, result, value_dim(task) - dim);
    }
}

/* Writes a task's outputs from the results of attend_segment, shaped [num_segments][queries]. */
static void merge_segments(const tw_attention_task *task, const tw_softmax_state *states,
                           int num_segments) {
    for (int query = 0; query < task->num_queries; query++) {
        tw_softmax_state total;
        start_total(task, query, &total);
        for (int segment = 0; segment < num_segments; segment++) {
            merge_state(task, &states[segment * task->num_queries + query], &total);
        }
        write_result(task, query, &total);
    }
}

/* Computes attention for a task's queries over all their segments, and writes their outputs. */
static void attend(const tw_attention_task *task) {
    tw_softmax_state totals[TW_MAX_TASK_QUERIES];
    tw_softmax_state states[TW_MAX_TASK_QUERIES];
    for (int query = 0; query < task->num_queries; query++) {
        start_total(task, query, &totals[query]);
    }
    const int last_segment = task->last_key[task->num_queries - 1] / TW_KEY_SEGMENT;
    for (int segment = oldest_visible(task) / TW_KEY_SEGMENT; segment <= last_segment; segment++) {
        attend_segment(task, segment, states);
        for (int query = 0; query < task->num_queries; query++) {
            merge_state(task, &states[query], &totals[query]);
        }
    }
    for (int query = 0; query < task->num_queries; query++) {
        write_result(task, query, &totals[query]);
    }
}
