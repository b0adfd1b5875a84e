/* Matrix products. A lane is an output, so no sum ever crosses lanes. */

enum { PREFETCH_BYTES = 4096 }; /* how far ahead of the weights being read */

TW_INLINE void prefetch_ahead(const void *p, size_t distance) {
    prefetch((const void *)((uintptr_t)p + distance));
}

/* Writes `sums`, [rows][tiles][16], to their place. */
TW_OUTLINE void write_outputs(const tw_product *p, int row, int rows, int tile, int tiles,
                              const float *sums) {
    const tw_matrix *m = p->matrix;
    for (int r = 0; r < rows; r++) {
        for (int t = 0; t < tiles && (tile + t) * TW_TILE < m->rows; t++) {
            int first = (tile + t) * TW_TILE, n = m->rows - first;
            float *out = p->out + (row + r) * p->stride + first;
            vf y = vf_load(sums + (r * tiles + t) * TW_TILE);
            if (m->bias) y = vf_add(y, load_some(m->bias + first, n));
            if (p->accumulate) y = vf_add(y, load_some(out, n));
            store_some(out, y, n);
        }
    }
}

#if defined(OWN_QUANT)
#include OWN_QUANT
#else
#include "kernel_quant.h"
#endif
#include "kernel_affine.h"

/* The weights of input k + half, where `pair` holds those of inputs k and k + 1. */
TW_INLINE vf dense_weights(const uint8_t *pair, const int format, int half) {
    if (format == TW_F32) return vf_load(pair + 64 * half);
    if (format == TW_F16) return vf_load_f16(pair + 32 * half);
    return half ? vf_load_bf16_odd(pair) : vf_load_bf16_even(pair);
}

/* One panel by `rows` input rows, as many tiles at a time as the registers hold. */
TW_INLINE void dense_panel(const tw_product *p, const int format, const int rows, int row, int panel) {
    const int tiles = DENSE_VECTORS(rows), pair_bytes = TW_BLOCK_BYTES(format) / (TW_BLOCK / 2);
    const size_t cols = TW_PAD(p->matrix->cols, TW_BLOCK), tile_bytes = cols / 2 * pair_bytes;
    const float *x = (const float *)p->inputs + row * cols;

    for (int tile = panel * 4; tile < panel * 4 + 4; tile += tiles) {
        const uint8_t *w = p->matrix->data + tile * tile_bytes;
        vf sum[TW_GROUP][4], weights[4];
        TW_UNROLL for (int r = 0; r < rows; r++)
            TW_UNROLL for (int t = 0; t < tiles; t++) sum[r][t] = vf_set(0);
        for (size_t k = 0; k < cols; k += 2, w += pair_bytes) {
            /* The tiles that come next, read in order rather than side by side. */
            TW_UNROLL for (int i = 0; i < tiles * pair_bytes; i += 64)
                prefetch_ahead(p->matrix->data + (tile + tiles) * tile_bytes,
                               k / 2 * tiles * pair_bytes + i);
#if defined(HAS_BF16_DOT)
            if (format == TW_BF16) {
                TW_UNROLL for (int t = 0; t < tiles; t++) weights[t] = vf_load(w + t * tile_bytes);
                TW_UNROLL for (int r = 0; r < rows; r++)
                    TW_UNROLL for (int t = 0; t < tiles; t++)
                        sum[r][t] = vf_dot_bf16(sum[r][t], weights[t],
                                                (const uint16_t *)(x + r * cols) + k);
                continue;
            }
#endif
            TW_UNROLL for (int half = 0; half < 2; half++) {
                TW_UNROLL for (int t = 0; t < tiles; t++)
                    weights[t] = dense_weights(w + t * tile_bytes, format, half);
                TW_UNROLL for (int r = 0; r < rows; r++)
                    TW_UNROLL for (int t = 0; t < tiles; t++)
                        sum[r][t] = vf_fma(weights[t], vf_set(x[r * cols + k + half]), sum[r][t]);
            }
        }
        float out[TW_GROUP * TW_PANEL];
        TW_UNROLL for (int r = 0; r < rows; r++)
            TW_UNROLL for (int t = 0; t < tiles; t++)
                vf_store(out + (r * tiles + t) * TW_TILE, sum[r][t]);
        write_outputs(p, row, rows, tile, tiles, out);
    }
}

TW_INLINE void dense_product(const tw_product *p, const int format) {
    for (int panel = p->panel; panel < p->panel_end; panel++) {
        for (int row = p->row; row < p->row_end; row += DENSE_ROWS) {
#define CALL(n) dense_panel(p, format, n, row, panel)
            FOR_ROWS(TW_MIN(DENSE_ROWS, p->row_end - row), DENSE_ROWS, CALL)
#undef CALL
        }
    }
}

static void prepare(const tw_matrix *m, const float *x, int row, void *inputs) {
    int cols = m->cols, blocks = TW_CEIL(cols, TW_BLOCK), padded = blocks * TW_BLOCK;
    if (m->format >= TW_INT8) {
        tw_input_block *out = inputs;
        out += (size_t)(row / TW_GROUP) * blocks * TW_GROUP + row % TW_GROUP;
        if (m->format == TW_AFFINE) affine_inputs(m, x, out);
        else for (int k = 0; k < cols; k += TW_BLOCK, out += TW_GROUP) {
            if (cols - k >= TW_BLOCK) quantize_inputs(x + k, TW_BLOCK, out);
            else quantize_inputs(x + k, cols - k, out);
        }
        return;
    }
    float *out = (float *)inputs + (size_t)row * padded;
    for (int k = 0; k < padded; k += 16) {
        vf a = load_some(x + TW_MIN(k, cols), cols - k);
#if defined(HAS_BF16_DOT)
        if (m->format == TW_BF16) {
            vf_store_bf16((uint16_t *)out + k, a);
            continue;
        }
#endif
        vf_store(out + k, a);
    }
}

static void multiply(const tw_product *p) {
    switch (p->matrix->format) {
    case TW_AFFINE: affine_product(p); break;
    case TW_NIBBLE: quant_product(p, TW_NIBBLE); break;
    case TW_INT8: quant_product(p, TW_INT8); break;
    case TW_BF16: dense_product(p, TW_BF16); break;
    case TW_F16: dense_product(p, TW_F16); break;
    case TW_F32: dense_product(p, TW_F32); break;
    }
}
