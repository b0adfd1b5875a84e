/* One step in progress, as decoder.c, attention.c and feed_forward.c share it.
 *
 * A thread may join late and run through phases that the others have finished. So whatever
 * decides the number of a phase's tasks is written once, and kept until the step ends.
 */
#ifndef TW_STEP_H
#define TW_STEP_H

#include "internal.h"

/* Query vectors [first, first + count) of a chunk, numbered token by token and,
 * within a token, over the heads that share a KV head. */
typedef struct {
    int32_t chunk, first, count;
} tw_query_run;

typedef struct {
    tw_query_run *runs;
    int run_count;
    int32_t *routed; /* [experts + 1]: where each expert's rows start in `routes` */
} tw_layer_plan;

typedef struct {
    int32_t row, expert;
    float weight;
} tw_route;

/* Consecutive rows with one adapter: at most TW_THIN_ROWS. */
typedef struct {
    int32_t row, count, adapter;
} tw_adapted_run;

typedef struct {
    const tw_context *context;
    const tw_model *model;
    const tw_batch *batch;
    float *projected;  /* [rows][stride]: queries, keys and values, later gate and up */
    float *mixed;      /* [rows][stride]: normed states, and attention's output */
    float *results[2]; /* [rows][width]: of attention and of the feed-forward part */
    void *inputs;      /* the next product's inputs, prepared */
    int32_t *chunk_of_row;
    tw_layer_plan *plans;
    tw_route *picks, *routes; /* [rows][chosen], and the same by expert */
    tw_adapted_run *adapted;
    int adapted_count;
    size_t projected_stride, mixed_stride;
} tw_step_state;

/* One phase that does the statement after it for each of `count` rows. */
#define EACH_OF(w, count, row)                                             \
    for (int group_; (group_ = tw_next(w, TW_CEIL(count, TW_GROUP))) >= 0;) \
        for (int row = group_ * TW_GROUP; row < TW_MIN(count, (group_ + 1) * TW_GROUP); row++)
#define EACH_ROW(w, s, row) EACH_OF(w, (s)->batch->num_rows, row)

#define PROJECTED(s, row) ((s)->projected + (row) * (s)->projected_stride)
#define MIXED(s, row) ((s)->mixed + (row) * (s)->mixed_stride)

/* Each part starts with its normed input in `mixed`, prepared for its first product, and writes
 * or adds its result to `out`, which has rows of the model's width. */
void tw_attention_part(tw_worker *w, const tw_step_state *s, int layer, float *out, int accumulate);
void tw_feed_forward_part(tw_worker *w, const tw_step_state *s, int layer, float *out, int accumulate);

/* One phase, after tw_multiply: adds what each row's adapter makes of its inputs, `x`. */
void tw_adapt(tw_worker *w, const tw_step_state *s, const tw_matrix *matrices, int count,
              const float *x, size_t x_stride, float *out, size_t stride);

/* Fills a plan whose `runs` has room for a run for each query of a KV head. */
void tw_plan_attention(const tw_step_state *s, const tw_attention *a, tw_layer_plan *plan);

/* Norms `count` values that lie `first` into what the norm covers. Without a norm, copies. */
void tw_apply_norm(const tw_isa *isa, const tw_norm *n, const float *x, int first, int count,
                   float *out);

#endif
