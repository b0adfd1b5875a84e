/* A layer's feed-forward part: dense, or routed experts and perhaps a shared one. */
#include "step.h"

/* `down` may write over `projected`: its inputs have been prepared by then. Only an expert's does,
 * and those have no loras. */
static void dense(tw_worker *w, const tw_step_state *s, const tw_mlp *d, int rows, float *out,
                  size_t stride, int accumulate) {
    const tw_isa *isa = s->context->isa;
    int n = d->down.cols, first = d->gate_half == 1 ? n : 0;
    tw_multiply(w, s->context, d->up, 2, s->inputs, rows, s->projected, s->projected_stride, 0);
    tw_adapt(w, s, d->up, 2, s->mixed, s->mixed_stride, s->projected, s->projected_stride);
    EACH_OF(w, rows, row) {
        float *x = PROJECTED(s, row) + first;
        isa->activate(d->activation, x, d->gate_half < 0 ? NULL : d->gate_half ? x - n : x + n, n);
        isa->prepare(&d->down, x, row, s->inputs);
    }
    tw_multiply(w, s->context, &d->down, 1, s->inputs, rows, out, stride, accumulate);
    tw_adapt(w, s, &d->down, 1, s->projected + first, s->projected_stride, out, stride);
}

static float sigmoid(float x) { return 1 / (1 + expf(-x)); }

/* From a row's router logits, which it overwrites, to its experts. A tie goes to the first. */
static void pick(const tw_moe *e, float *scores, int row, tw_route *picks) {
    int count = e->router.rows;
    float top = scores[0], total = 0, kept = 0;
    for (int i = 1; i < count; i++) top = TW_MAX(top, scores[i]);
    for (int i = 0; i < count; i++)
        total += scores[i] = e->sigmoid ? sigmoid(scores[i]) : expf(scores[i] - top);
    for (int i = 0; !e->sigmoid && i < count; i++) scores[i] /= total;
    for (int k = 0; k < e->top_k; k++) {
        int best = -1;
        for (int i = 0; i < count; i++) {
            if (scores[i] < 0) continue; /* taken */
            if (best < 0 || scores[i] + (e->bias ? e->bias[i] : 0) >
                                scores[best] + (e->bias ? e->bias[best] : 0))
                best = i;
        }
        tw_route route = {row, best, scores[best]};
        picks[k] = route;
        kept += scores[best];
        scores[best] = -1;
    }
    for (int k = 0; k < e->top_k; k++) picks[k].weight *= e->renormalize ? e->scale / kept : e->scale;
}

static void sort_by_expert(const tw_step_state *s, const tw_moe *e, int32_t *starts) {
    int count = e->router.rows, picks = s->batch->num_rows * e->top_k;
    memset(starts, 0, (count + 1) * sizeof *starts);
    for (int i = 0; i < picks; i++) starts[s->picks[i].expert]++;
    for (int i = 0; i < count; i++) starts[i + 1] += starts[i];
    for (int i = picks - 1; i >= 0; i--) s->routes[--starts[s->picks[i].expert]] = s->picks[i];
}

static void project_again(tw_worker *w, const tw_step_state *s, const tw_matrix *m) {
    EACH_ROW(w, s, row) s->context->isa->prepare(m, MIXED(s, row), row, s->inputs);
    tw_multiply(w, s->context, m, 1, s->inputs, s->batch->num_rows, s->projected, s->projected_stride, 0);
}

/* A row gets its experts in their own order, so its sum is the same in any batch. */
static void add_experts(tw_worker *w, const tw_step_state *s, const tw_moe *e, int32_t *starts,
                        float *out) {
    size_t width = (size_t)s->model->hidden_size;
    project_again(w, s, &e->router);
    EACH_ROW(w, s, row) pick(e, PROJECTED(s, row), row, s->picks + row * e->top_k);
    while (tw_next(w, 1) >= 0) sort_by_expert(s, e, starts);
    for (int expert = 0; expert < e->router.rows; expert++) {
        const tw_route *routes = s->routes + starts[expert];
        const tw_mlp *d = e->experts + expert;
        int rows = starts[expert + 1] - starts[expert];
        if (!rows) continue;
        EACH_OF(w, rows, i) s->context->isa->prepare(d->up, MIXED(s, routes[i].row), i, s->inputs);
        dense(w, s, d, rows, s->projected, s->projected_stride, 0);
        EACH_OF(w, rows, i) {
            float *sum = out + routes[i].row * width, weight = routes[i].weight;
            const float *y = PROJECTED(s, i);
            for (size_t j = 0; j < width; j++) sum[j] += weight * y[j];
        }
    }
}

void tw_feed_forward_part(tw_worker *w, const tw_step_state *s, int layer, float *out, int accumulate) {
    const tw_mlp *d = &s->model->layers[layer].mlp;
    const tw_moe *e = &s->model->layers[layer].moe;
    size_t width = (size_t)s->model->hidden_size;
    if (d->down.rows) dense(w, s, d, s->batch->num_rows, out, width, accumulate);
    else if (!accumulate) EACH_ROW(w, s, row) memset(out + row * width, 0, width * sizeof *out);
    if (e->shared_gate.rows) { /* never with `accumulate` */
        project_again(w, s, &e->shared_gate);
        EACH_ROW(w, s, row) {
            float gate = sigmoid(*PROJECTED(s, row));
            for (size_t j = 0; j < width; j++) out[row * width + j] *= gate;
        }
    }
    if (e->top_k) add_experts(w, s, e, s->plans[layer].routed, out);
}
