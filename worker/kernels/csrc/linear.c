/* Sharing a matrix product among threads. */
#include "internal.h"

enum { TASKS_PER_THREAD = 4 }; /* few, because each task starts with a cold prefetcher */

size_t tw_matrix_bytes(const tw_matrix *m) {
    size_t tiles = TW_PAD(m->rows, TW_PANEL) / TW_TILE;
    return tiles * tw_tile_bytes(m);
}

void tw_multiply(tw_worker *w, const tw_context *c, const tw_matrix *matrices, int count,
                 const void *inputs, int rows, float *out, size_t stride, int accumulate) {
    int panels = 0;
    for (int i = 0; i < count; i++) panels += TW_CEIL(matrices[i].rows, TW_PANEL);
    int parts = TW_MIN(panels, c->threads * TASKS_PER_THREAD);

    for (int task; (task = tw_next(w, parts * TW_CEIL(rows, TW_ROW_BLOCK))) >= 0;) {
        int part = task % parts, row = task / parts * TW_ROW_BLOCK;
        int begin = panels * part / parts, end = panels * (part + 1) / parts;
        tw_product p = {NULL, inputs, out, stride, row, TW_MIN(rows, row + TW_ROW_BLOCK), 0, 0, accumulate};
        for (int i = 0; i < count; i++) {
            int own = TW_CEIL(matrices[i].rows, TW_PANEL);
            p.matrix = matrices + i;
            p.panel = TW_MAX(begin, 0);
            p.panel_end = TW_MIN(end, own);
            if (p.panel < p.panel_end) c->isa->multiply(&p);
            p.out += matrices[i].rows;
            begin -= own;
            end -= own;
        }
    }
}

typedef struct {
    const tw_context *context;
    const tw_matrix *matrix;
    const float *x;
    float *y;
    void *inputs;
    int rows;
} linear_job;

static void run_linear(tw_worker *w, const void *arg) {
    const linear_job *j = arg;
    const tw_matrix *m = j->matrix;
    for (int group; (group = tw_next(w, TW_CEIL(j->rows, TW_GROUP))) >= 0;)
        for (int row = group * TW_GROUP; row < TW_MIN(j->rows, (group + 1) * TW_GROUP); row++)
            j->context->isa->prepare(m, j->x + (size_t)row * m->cols, row, j->inputs);
    tw_multiply(w, j->context, m, 1, j->inputs, j->rows, j->y, (size_t)m->rows, 0);
}

size_t tw_linear_workspace_bytes(const tw_matrix *m, int rows) { return tw_input_bytes(m->cols, rows); }

void tw_linear(const tw_context *c, const tw_matrix *m, const float *x, int rows, float *y,
               void *workspace) {
    linear_job job = {c, m, x, y, workspace, rows};
    tw_parallel(c, run_linear, &job);
}
