/* An adapter's two thin products, in floats. */

/* Adds x[rows][cols] times a thin matrix transposed to out[rows][outputs]. */
TW_INLINE void thin_product(const uint8_t *w, const int format, int outputs, int cols, const float *x,
                            size_t x_stride, const int rows, float *out, size_t stride) {
    const int pair_bytes = TW_BLOCK_BYTES(format) / (TW_BLOCK / 2);
    for (int first = 0; first < outputs; first += TW_TILE) {
        vf sum[TW_THIN_ROWS];
        TW_UNROLL for (int r = 0; r < rows; r++) sum[r] = load_some(out + r * stride + first, outputs - first);
        for (int k = 0; k < cols; k += 2, w += pair_bytes) {
            TW_UNROLL for (int i = 0; i < pair_bytes; i += 64) prefetch_ahead(w + i, PREFETCH_BYTES);
            vf even = dense_weights(w, format, 0), odd = dense_weights(w, format, 1);
            int next = TW_MIN(k + 1, cols - 1); /* past the end, its weights are zero */
            TW_UNROLL for (int r = 0; r < rows; r++) {
                vf pair = vf_mul(even, vf_set(x[r * x_stride + k]));
                sum[r] = vf_add(sum[r], vf_fma(odd, vf_set(x[r * x_stride + next]), pair));
            }
        }
        TW_UNROLL for (int r = 0; r < rows; r++) store_some(out + r * stride + first, sum[r], outputs - first);
    }
}

TW_OUTLINE void add_thin(const uint8_t *w, int format, int outputs, int cols, const float *x,
                         size_t x_stride, int rows, float *out, size_t stride) {
#define CALL(n)                                                                              \
    if (format == TW_F32) thin_product(w, TW_F32, outputs, cols, x, x_stride, n, out, stride); \
    else thin_product(w, TW_F16, outputs, cols, x, x_stride, n, out, stride)
    FOR_ROWS(rows, TW_THIN_ROWS, CALL)
#undef CALL
}

static void adapt(const tw_matrix *m, const tw_lora *d, const float *x, size_t x_stride, int rows,
                  float *out, size_t stride) {
    float low[TW_THIN_ROWS * TW_MAX_LORA_RANK];
    int padded = TW_PAD(d->rank, TW_TILE);
    memset(low, 0, rows * padded * sizeof *low);
    add_thin(d->a, d->format, padded, m->cols, x, x_stride, rows, low, padded);
    add_thin(d->b, d->format, m->rows, d->rank, low, padded, rows, out, stride);
}
