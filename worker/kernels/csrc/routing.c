/* This file chooses each row's experts, and sorts the routes by expert. */
#include "forward_state.h"

/* This replaces the score of an expert that has been chosen, or whose group has been ruled out.
 * Real scores are never negative. */
#define UNAVAILABLE (-1.0f)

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

/* Returns the score by which an expert is chosen. */
static float biased_score(const tw_moe *moe, const float *scores, int expert) {
    return moe->bias ? scores[expert] + moe->bias[expert] : scores[expert];
}

/* Returns the available expert with the highest biased score. The first wins a tie. */
static int best_available_expert(const tw_moe *moe, const float *scores) {
    int best_expert = -1;
    float best_score = 0;
    for (int expert = 0; expert < moe->router.rows; expert++) {
        float score = biased_score(moe, scores, expert);
        if (scores[expert] != UNAVAILABLE && (best_expert < 0 || score > best_score)) {
            best_expert = expert;
            best_score = score;
        }
    }
    return best_expert;
}

/* Returns a group's score, which is its highest biased score or the sum of its highest two. */
static float group_score(const tw_moe *moe, const float *scores, int first_expert, int size) {
    float highest = -INFINITY;
    float second = -INFINITY;
    for (int expert = first_expert; expert < first_expert + size; expert++) {
        float score = biased_score(moe, scores, expert);
        second = TW_MAX(second, TW_MIN(highest, score));
        highest = TW_MAX(highest, score);
    }
    return moe->scored_experts == 1 ? highest : highest + second;
}

/* Makes the experts outside the best groups unavailable. */
static void keep_best_groups(const tw_moe *moe, float *scores) {
    const int size = moe->router.rows / moe->num_groups;
    float group_scores[TW_MAX_EXPERT_GROUPS];
    for (int group = 0; group < moe->num_groups; group++) {
        group_scores[group] = group_score(moe, scores, group * size, size);
    }
    /* A group is dropped if enough others beat it. With a NaN among the scores, fewer are. */
    for (int group = 0; group < moe->num_groups; group++) {
        int num_better = 0;
        for (int other = 0; other < moe->num_groups; other++) {
            bool wins_tie = other < group && group_scores[other] == group_scores[group];
            num_better += group_scores[other] > group_scores[group] || wins_tie;
        }
        for (int i = 0; num_better >= moe->top_groups && i < size; i++) {
            scores[group * size + i] = UNAVAILABLE;
        }
    }
}

/* Fills one row's `top_k` routes. `scores` holds the router's logits, and is overwritten. */
static void route_row(const tw_moe *moe, float *scores, int row, tw_route *routes) {
    const int num_experts = moe->router.rows;
    if (moe->sigmoid) {
        for (int expert = 0; expert < num_experts; expert++) {
            scores[expert] = tw_sigmoid(scores[expert]);
        }
    } else {
        softmax(scores, num_experts);
    }
    if (moe->num_groups > 0) {
        keep_best_groups(moe, scores);
    }

    float total_weight = 0;
    for (int k = 0; k < moe->top_k; k++) {
        int expert = best_available_expert(moe, scores);
        routes[k].row = row;
        routes[k].expert = expert;
        routes[k].weight = scores[expert];
        total_weight += scores[expert];
        scores[expert] = UNAVAILABLE;
    }
    float factor = moe->renormalize ? moe->scale / total_weight : moe->scale;
    for (int k = 0; k < moe->top_k; k++) {
        routes[k].weight *= factor;
        if (moe->expert_scales) {
            routes[k].weight *= moe->expert_scales[routes[k].expert];
        }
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

void tw_route_rows(tw_thread *thread, const tw_forward_state *state, const tw_moe *moe,
                   int32_t *expert_starts) {
    TW_FOR_EACH_TASK(thread, row, state->batch->num_rows) {
        route_row(moe, tw_row(state->projected, row), row, &state->routes_by_row[row * moe->top_k]);
    }
    TW_FOR_EACH_TASK(thread, only_task, 1) {
        sort_routes_by_expert(state, moe, expert_starts);
    }
}
