/* Quantised products, where a dot product of bytes sums into 32 bits. */

/* Returns the sum of the rounded values. */
TW_INLINE float quantize_inputs(const float *x, int n, tw_input_block *block) {
    vf a[4], top = vf_set(1e-30f), sum = vf_set(0);
    TW_UNROLL for (int i = 0; i < 4; i++) {
        a[i] = load_some(x + TW_MIN(16 * i, n), n - 16 * i);
        top = vf_max(top, vf_max(vf_sub(vf_set(0), a[i]), a[i]));
    }
    float range = vf_largest(top);
    TW_UNROLL for (int i = 0; i < 4; i++) {
        a[i] = vf_round(vf_mul(a[i], vf_set(127 / range)));
        vf_store_i8(block->values + 16 * i, a[i]);
        sum = vf_add(sum, a[i]);
    }
    /* An input that is not finite must spoil the result, not vanish into an integer. */
    float total = vf_sum(sum);
    block->scale = isnan(total) ? total : range / 127;
    block->offset = isnan(total) ? 0 : -128 * (int32_t)total;
    return total;
}

/* One tile by `rows` input rows. Within a block the sums are exact integers. */
TW_INLINE void quant_tile(const tw_product *p, const int format, const int rows, int row, int tile) {
    const tw_matrix *m = p->matrix;
    const int blocks = TW_CEIL(m->cols, TW_BLOCK), block_bytes = TW_BLOCK_BYTES(format);
    const uint8_t *w = m->data + (size_t)tile * blocks * block_bytes;
    const tw_input_block *x = p->inputs;
    x += (size_t)(row / TW_GROUP) * blocks * TW_GROUP + row % TW_GROUP;
    vtable table = vb_table(m->codebook);

    vf total[TW_GROUP];
    TW_UNROLL for (int r = 0; r < rows; r++) total[r] = vf_set(0);
    for (int b = 0; b < blocks; b++, w += block_bytes, x += TW_GROUP) {
        const uint8_t *codes = w + TW_SCALE_BYTES;
        vi sum[TW_GROUP];
        TW_UNROLL for (int r = 0; r < rows; r++) sum[r] = vi_start(x + r);
        prefetch_ahead(w, PREFETCH_BYTES);
        for (int k = 0; k < TW_BLOCK; k += 8) {
            const uint8_t *line = codes + k * (format == TW_INT8 ? 16 : 8);
            TW_UNROLL for (int half = 0; half < 2; half++) {
                if (format == TW_INT8 || !half) prefetch_ahead(line + 64 * half, PREFETCH_BYTES);
                vb four = format == TW_INT8 ? vb_load(line + 64 * half)
                                            : vb_look_up(table, vb_load_nibbles(line, half));
                TW_UNROLL for (int r = 0; r < rows; r++)
                    sum[r] = vi_dot(sum[r], four, x[r].values + k + 4 * half);
            }
        }
        vf scales = vf_load_f16(w);
        TW_UNROLL for (int r = 0; r < rows; r++)
            total[r] = vf_fma(vi_to_float(sum[r]), vf_mul(scales, vf_set(x[r].scale)), total[r]);
    }
    float out[TW_GROUP * TW_TILE];
    TW_UNROLL for (int r = 0; r < rows; r++)
        vf_store(out + r * TW_TILE, vf_mul(total[r], vf_set(m->scale)));
    write_outputs(p, row, rows, tile, 1, out);
}

TW_INLINE void quant_product(const tw_product *p, const int format) {
    int end = TW_MIN(p->panel_end * (TW_PANEL / TW_TILE), TW_CEIL(p->matrix->rows, TW_TILE));
    for (int tile = p->panel * (TW_PANEL / TW_TILE); tile < end; tile++) {
        for (int row = p->row; row < p->row_end; row += QUANT_ROWS) {
#define CALL(n) quant_tile(p, format, n, row, tile)
            FOR_ROWS(TW_MIN(QUANT_ROWS, p->row_end - row), QUANT_ROWS, CALL)
#undef CALL
        }
    }
}

/* The dot products of `size` plain nibbles with inputs from `first` on. */
TW_INLINE void nibble_sums(const int rows, const int size, const uint8_t *codes,
                           const tw_input_block *x, int first, vf *out) {
    static const tw_input_block none;
    vi sum[TW_GROUP];
    TW_UNROLL for (int r = 0; r < rows; r++) sum[r] = vi_start(&none);
    for (int k = 0; k < size; k += 8) {
        prefetch_ahead(codes + 8 * k, PREFETCH_BYTES);
        TW_UNROLL for (int half = 0; half < 2; half++) {
            vb four = vb_load_nibbles(codes + 8 * k, half);
            TW_UNROLL for (int r = 0; r < rows; r++)
                sum[r] = vi_dot(sum[r], four, x[r].values + first + k + 4 * half);
        }
    }
    TW_UNROLL for (int r = 0; r < rows; r++) out[r] = vi_to_float(sum[r]);
}
