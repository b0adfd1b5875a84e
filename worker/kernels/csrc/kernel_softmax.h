/* This is the online softmax of kernel_attention.h, which takes one block of keys at a time. */

enum { KEY_BLOCK_SIZE = TW_KEY_BLOCK_PAGES * TW_PAGE };
#define MASKED_SCORE (-1e30f)

/* A key range is the keys [start, end) of a block. */
typedef struct {
    int start;
    int end;
} key_range;

/* Returns the keys that a query can see, of the block that starts at `first_position`. */
TW_INLINE key_range visible_keys(const tw_attention_task *task, int query, int first_position) {
    const int own_key = task->position[query] - first_position; /* It may lie outside the block. */
    const int last_key = task->last_key[query] - first_position;
    key_range visible = {.start = 0, .end = TW_MAX(0, TW_MIN(KEY_BLOCK_SIZE, last_key + 1))};
    if (task->sliding_window) {
        visible.start = TW_MIN(KEY_BLOCK_SIZE, TW_MAX(0, own_key + 1 - task->sliding_window));
    }
    return visible;
}

/* Overwrites the scores of a block's keys that are not visible. They may have been NaN. */
TW_INLINE void mask_scores(float *scores, key_range visible, float fill) {
    for (int key = 0; key < visible.start; key++) {
        scores[key] = fill;
    }
    for (int key = visible.end; key < KEY_BLOCK_SIZE; key++) {
        scores[key] = fill;
    }
}

/* Applies any soft cap and ALiBi bias to one query's scores for a block, in place. */
TW_INLINE void adjust_scores(const tw_attention_task *task, int query, int first_position,
                             float *scores) {
    if (task->softcap != 0) {
        for (int key = 0; key < KEY_BLOCK_SIZE; key += TW_LANES) {
            f32x16 scaled = vec_mul(vec_load(scores + key), vec_broadcast(1 / task->softcap));
            f32x16 bounded = vec_tanh(scaled);
            vec_store(scores + key, vec_mul(bounded, vec_broadcast(task->softcap)));
        }
    }
    if (task->alibi_slope[query] != 0) {
        const int own_key = task->position[query] - first_position;
        for (int key = 0; key < KEY_BLOCK_SIZE; key++) {
            scores[key] += task->alibi_slope[query] * (float)(key - own_key);
        }
    }
}

/* Turns the scores of `rows` queries for a block into softmax weights, in place, and updates their
 * states. Lane r of `rescale` gets the factor for the earlier weighted values of query r.
 *
 * Each step is done for all the queries before the next, since one query's steps cannot overlap. */
TW_NOINLINE void update_softmax(const tw_attention_task *task, int first_query, int rows,
                                int first_position, float scores[][KEY_BLOCK_SIZE],
                                tw_softmax_state *states, float *rescale) {
    key_range visible[MAX_ROWS];
    for (int r = 0; r < rows; r++) {
        visible[r] = visible_keys(task, first_query + r, first_position);
        adjust_scores(task, first_query + r, first_position, scores[r]);
        mask_scores(scores[r], visible[r], MASKED_SCORE);
    }

    float max_changes[TW_LANES] = {0};
    for (int r = 0; r < rows; r++) {
        f32x16 maxima = vec_broadcast(states[r].max_score);
        TW_UNROLL
        for (int key = 0; key < KEY_BLOCK_SIZE; key += TW_LANES) {
            maxima = vec_max(maxima, vec_load(scores[r] + key));
        }
        const float max_score = vec_reduce_max(maxima);
        max_changes[r] = states[r].max_score - max_score;
        states[r].max_score = max_score;
    }

    for (int r = 0; r < rows; r++) {
        const f32x16 max_score = vec_broadcast(states[r].max_score);
        TW_UNROLL
        for (int key = 0; key < KEY_BLOCK_SIZE; key += TW_LANES) {
            vec_store(scores[r] + key, vec_exp(vec_sub(vec_load(scores[r] + key), max_score)));
        }
        mask_scores(scores[r], visible[r], 0); /* vec_exp never returns exactly 0. */
    }
    vec_store(rescale, vec_exp(vec_load(max_changes)));

    for (int r = 0; r < rows; r++) {
        f32x16 weight_sums = vec_mul(vec_load(states[r].weight_sums), vec_broadcast(rescale[r]));
        TW_UNROLL
        for (int key = 0; key < KEY_BLOCK_SIZE; key += TW_LANES) {
            weight_sums = vec_add(weight_sums, vec_load(scores[r] + key));
        }
        vec_store(states[r].weight_sums, weight_sums);
    }
}
