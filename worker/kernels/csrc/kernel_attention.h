/* Paged attention with a running softmax.
 *
 * Keys are taken in spans of four pages that start at fixed positions, and a key
 * that a query cannot see changes nothing for it. So a query's result is the same
 * bits in a prefill chunk of any size and in a decode step.
 */

enum { SPAN_PAGES = 4, SPAN = SPAN_PAGES * TW_PAGE };
#define UNSEEN (-1e30f)

typedef struct {
    float out[TW_MAX_HEAD_DIM]; /* weighted values so far */
    float total[16];            /* their weights, summed over lanes at the end */
    float top;                  /* largest score so far */
    float padding[15];
} softmax_state;

typedef struct {
    const uint8_t *page[SPAN_PAGES];
    const uint8_t *next[SPAN_PAGES]; /* to prefetch */
    int start, first_key;
} key_span;

TW_INLINE vf load_cached(const uint8_t *page, const int format, int index) {
    return format == TW_F32 ? vf_load(page + 4 * index) : vf_load_f16(page + 2 * index);
}

TW_INLINE void score_keys(const tw_queries *a, const key_span *span, const int format,
                          const int rows, int first, float scores[][SPAN]) {
    const int pages = DENSE_VECTORS(rows);
    for (int page = 0; page < SPAN_PAGES; page += pages) {
        vf sum[TW_GROUP][4], keys[4];
        TW_UNROLL for (int r = 0; r < rows; r++)
            TW_UNROLL for (int v = 0; v < pages; v++) sum[r][v] = vf_set(0);
        for (int d = 0; d < a->head_dim; d++) {
            TW_UNROLL for (int v = 0; v < pages; v++) {
                prefetch_ahead(span->next[page + v], (size_t)d * (format == TW_F32 ? 128 : 64));
                keys[v] = load_cached(span->page[page + v], format, d * TW_PAGE);
            }
            TW_UNROLL for (int r = 0; r < rows; r++)
                TW_UNROLL for (int v = 0; v < pages; v++)
                    sum[r][v] = vf_fma(keys[v], vf_set(a->query[first + r][d]), sum[r][v]);
        }
        TW_UNROLL for (int r = 0; r < rows; r++)
            TW_UNROLL for (int v = 0; v < pages; v++)
                vf_store(scores[r] + (page + v) * TW_PAGE, sum[r][v]);
    }
}

/* Turns one query's scores into weights; returns the factor for its earlier sums. */
TW_OUTLINE float weigh_keys(const tw_queries *a, int q, int start, float *scores, softmax_state *s) {
    int newest = a->position[q] - start;
    int end = TW_MAX(0, TW_MIN(SPAN, newest + 1));
    int begin = a->window ? TW_MIN(SPAN, TW_MAX(0, newest + 1 - a->window)) : 0;
    if (a->cap != 0)
        for (int i = 0; i < SPAN; i += 16) {
            vf bounded = vf_tanh(vf_mul(vf_load(scores + i), vf_set(1 / a->cap)));
            vf_store(scores + i, vf_mul(bounded, vf_set(a->cap)));
        }
    if (a->slope[q] != 0)
        for (int i = 0; i < SPAN; i++) scores[i] += a->slope[q] * (float)(i - newest);
    for (int i = 0; i < begin; i++) scores[i] = UNSEEN;
    for (int i = end; i < SPAN; i++) scores[i] = UNSEEN;

    vf tops = vf_set(s->top);
    TW_UNROLL for (int i = 0; i < SPAN; i += 16) tops = vf_max(tops, vf_load(scores + i));
    float top = vf_largest(tops);
    TW_UNROLL for (int i = 0; i < SPAN; i += 16)
        vf_store(scores + i, vf_exp(vf_sub(vf_load(scores + i), vf_set(top))));
    for (int i = 0; i < begin; i++) scores[i] = 0;
    for (int i = end; i < SPAN; i++) scores[i] = 0;

    vf factor = top == s->top ? vf_set(1) : vf_exp(vf_set(s->top - top));
    vf total = vf_mul(vf_load(s->total), factor);
    TW_UNROLL for (int i = 0; i < SPAN; i += 16) total = vf_add(total, vf_load(scores + i));
    vf_store(s->total, total);
    s->top = top;
    float lanes[16];
    vf_store(lanes, factor);
    return lanes[0];
}

TW_INLINE void add_values(const key_span *span, const int format, const int rows, const int vectors,
                          int dim, int d, int keys, float weights[][SPAN], const float *factor,
                          softmax_state *state) {
    vf sum[TW_GROUP][4], values[4];
    TW_UNROLL for (int r = 0; r < rows; r++)
        TW_UNROLL for (int v = 0; v < vectors; v++)
            sum[r][v] = vf_mul(vf_load(state[r].out + d + 16 * v), vf_set(factor[r]));
    for (int key = span->first_key; key < keys; key++) {
        const uint8_t *page = span->page[key / TW_PAGE];
        TW_UNROLL for (int v = 0; v < vectors; v++)
            values[v] = load_cached(page, format, (TW_PAGE + key % TW_PAGE) * dim + d + 16 * v);
        TW_UNROLL for (int r = 0; r < rows; r++)
            TW_UNROLL for (int v = 0; v < vectors; v++)
                sum[r][v] = vf_fma(values[v], vf_set(weights[r][key]), sum[r][v]);
    }
    TW_UNROLL for (int r = 0; r < rows; r++)
        TW_UNROLL for (int v = 0; v < vectors; v++) vf_store(state[r].out + d + 16 * v, sum[r][v]);
}

TW_INLINE void attend_span(const tw_queries *a, const key_span *span, const int format,
                           const int rows, int first, softmax_state *state) {
    const int vectors = DENSE_VECTORS(rows), dim = TW_PAD(a->head_dim, 16);
    /* Slots past the newest query hold whatever the page's last owner left: never read them. */
    int keys = TW_MIN(SPAN, a->position[first + rows - 1] + 1 - span->start), d = 0;
    if (keys <= 0) return;
    float scores[TW_GROUP][SPAN];
    float factor[TW_GROUP];
    score_keys(a, span, format, rows, first, scores);
    for (int r = 0; r < rows; r++)
        factor[r] = weigh_keys(a, first + r, span->start, scores[r], state + r);
    for (; d + 16 * vectors <= dim; d += 16 * vectors)
        add_values(span, format, rows, vectors, dim, d, keys, scores, factor, state);
    for (; d < dim; d += 16) add_values(span, format, rows, 1, dim, d, keys, scores, factor, state);
}

TW_INLINE void attend_all(const tw_queries *a, const int format, softmax_state *state) {
    size_t page_bytes = tw_page_bytes(format, a->head_dim);
    int newest = a->position[a->count - 1], last_page = newest / TW_PAGE;
    int oldest = a->window ? TW_MAX(0, a->position[0] + 1 - a->window) : 0;
    key_span span;
    for (span.start = oldest / SPAN * SPAN; span.start <= newest; span.start += SPAN) {
        span.first_key = TW_MAX(0, oldest - span.start);
        for (int i = 0, page = span.start / TW_PAGE; i < SPAN_PAGES; i++, page++) {
            span.page[i] = a->pages + a->table[TW_MIN(TW_MAX(page, oldest / TW_PAGE), last_page)] * page_bytes;
            span.next[i] = a->pages + a->table[TW_MIN(page + SPAN_PAGES, last_page)] * page_bytes;
        }
        for (int q = 0; q < a->count; q += DENSE_ROWS) {
#define CALL(n) attend_span(a, &span, format, n, q, state + q)
            FOR_ROWS(TW_MIN(DENSE_ROWS, a->count - q), DENSE_ROWS, CALL)
#undef CALL
        }
    }
}

static void attend(const tw_queries *a) {
    softmax_state state[TW_QUERIES];
    for (int q = 0; q < a->count; q++) {
        for (int d = 0; d < a->head_dim; d += 16) vf_store(state[q].out + d, vf_set(0));
        vf_store(state[q].total, vf_set(0));
        state[q].top = UNSEEN;
    }
    if (a->format == TW_F32) attend_all(a, TW_F32, state);
    else attend_all(a, TW_F16, state);
    for (int q = 0; q < a->count; q++) {
        vf scale = vf_set(1 / vf_sum(vf_load(state[q].total)));
        for (int d = 0; d < a->head_dim; d += 16)
            store_some(a->out[q] + d, vf_mul(vf_load(state[q].out + d), scale), a->head_dim - d);
    }
}
