/* Products with zero points: sum((q - zero) * x) = sum(q * x) - zero * sum(x), all of it exact. */

#if !defined(NIBBLE_BIAS)
#define NIBBLE_BIAS 0
#endif

TW_OUTLINE void affine_inputs(const tw_matrix *m, const float *x, int first, tw_input_block *block) {
    float ordered[TW_BLOCK];
    int n = TW_MIN(TW_BLOCK, m->cols - first), sums[2] = {0, 0};
    const int32_t *order = m->order;
    for (int k = 0; order && !first && k < m->cols; k += 16) prefetch(order + k); /* it is cold */
    for (int k = 0; order && k < n; k++) ordered[k] = x[order[first + k]];
    if (n == TW_BLOCK) quantize_inputs(order ? ordered : x + first, TW_BLOCK, block);
    else quantize_inputs(order ? ordered : x + first, n, block);
    for (int half = 0; half < 2; half++) {
        for (int k = 0; k < TW_BLOCK / 2; k++) sums[half] += block->values[half * TW_BLOCK / 2 + k];
        block->sums[half] = (float)sums[half];
    }
    block->sums[2] = (float)(sums[0] + sums[1]);
}

/* One tile by `rows` input rows, `size` inputs at a time: a block, or half of one. */
TW_INLINE void affine_tile(const tw_product *p, const int size, const int rows, int row, int tile) {
    const tw_matrix *m = p->matrix;
    const int blocks = TW_CEIL(m->cols, TW_BLOCK);
    const uint8_t *w = tw_tile(m, tile);
    const tw_input_block *x = p->inputs;
    x += (size_t)(row / TW_GROUP) * blocks * TW_GROUP + row % TW_GROUP;

    vf total[TW_GROUP], sums[TW_GROUP];
    TW_UNROLL for (int r = 0; r < rows; r++) total[r] = vf_set(0);
    for (int k = 0; k < blocks * TW_BLOCK;) {
        prefetch_ahead(w, PREFETCH_BYTES);
        vf scales = vf_load_f16(w), shifts = vf_sub(vf_set(-NIBBLE_BIAS), vf_load_u8(w + TW_SCALE_BYTES));
        w += TW_SCALE_BYTES + TW_TILE;
        for (int end = TW_MIN(k + m->span, blocks * TW_BLOCK); k < end; k += size, w += 8 * size) {
            const tw_input_block *own = x + k / TW_BLOCK * TW_GROUP;
            int first = size == TW_BLOCK ? 0 : k % TW_BLOCK, part = size == TW_BLOCK ? 2 : first / size;
            nibble_sums(rows, size, w, own, first, sums);
            TW_UNROLL for (int r = 0; r < rows; r++) {
                vf centred = vf_fma(shifts, vf_set(own[r].sums[part]), sums[r]);
                total[r] = vf_fma(centred, vf_mul(scales, vf_set(own[r].scale)), total[r]);
            }
        }
    }
    float out[TW_GROUP * TW_TILE];
    TW_UNROLL for (int r = 0; r < rows; r++)
        vf_store(out + r * TW_TILE, vf_mul(total[r], vf_set(m->scale)));
    write_outputs(p, row, rows, tile, 1, out);
}

TW_OUTLINE void affine_product(const tw_product *p) {
    int end = TW_MIN(p->panel_end * (TW_PANEL / TW_TILE), TW_CEIL(p->matrix->rows, TW_TILE));
    for (int tile = p->panel * (TW_PANEL / TW_TILE); tile < end; tile++) {
        for (int row = p->row; row < p->row_end; row += QUANT_ROWS) {
#define CALL(n)                                                                \
    if (p->matrix->span < TW_BLOCK) affine_tile(p, TW_BLOCK / 2, n, row, tile); \
    else affine_tile(p, TW_BLOCK, n, row, tile)
            FOR_ROWS(TW_MIN(QUANT_ROWS, p->row_end - row), QUANT_ROWS, CALL)
#undef CALL
        }
    }
}
